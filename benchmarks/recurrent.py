"""What recurrent layers add to verifying a tree: Qwen3.5-0.8B's shape, beside the same with attention in every layer.

Run as `python -m benchmarks.recurrent`. The weights are random.
"""

import statistics
import timeit
from functools import partial
from typing import Annotated, Any

import typer
from transformers import AutoConfig

from benchmarks.passes import sample_pass
from specdec.checkpoints.configs import describe
from specdec.doctor.decoders import random_decoder
from specdec.kernels.machine import default_threads
from specdec.kernels.selection import create_kernels
from specdec.precision import Precision

_SHAPE: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
_RECURRENT = ["linear_attention"] * 3 + ["full_attention"]
_TREE = [-1, 0, 0, 1, 1, 2, 2, 3, 3]  # the last token, and 8 nodes of a binary tree
_REPEATS = 15


def main(
    precision: Precision = Precision.BF16,
    layers: Annotated[int, typer.Option(min=4, help="A multiple of 4.")] = 24,
    vocab_size: int = 248_320,
    context: Annotated[int, typer.Option(min=1, help="Cached tokens before the rows.")] = 128,
) -> None:
    kernels = create_kernels("cpu", default_threads())
    runs = {}
    for name, kinds in {"recurrent": _RECURRENT, "attention": ["full_attention"] * 4}.items():
        sizes = {"num_hidden_layers": layers, "layer_types": kinds * (layers // 4), "vocab_size": vocab_size}
        architecture = describe(AutoConfig.for_model("qwen3_5_text", **_SHAPE, **sizes))
        length = context + len(_TREE)
        run = sample_pass(random_decoder(kernels, architecture, precision, length, length, has_biases=False), context)
        runs[name, "one row"] = partial(run, 1)
        runs[name, "a tree of 8"] = partial(run, len(_TREE), _TREE)

    # They take turns, so that the machine's drift hits them alike.
    samples = [{key: timeit.timeit(run, number=1) for key, run in runs.items()} for _ in range(_REPEATS)]
    for rows in "one row", "a tree of 8":
        recurrent = statistics.median(sample["recurrent", rows] for sample in samples)
        attention = statistics.median(sample["attention", rows] for sample in samples)
        times = f"{1000 * recurrent:.1f} ms with recurrent layers, {1000 * attention:.1f} without"
        print(f"{rows}: {times}, a ratio of {recurrent / attention:.2f}")


if __name__ == "__main__":
    typer.run(main)
