"""What a pass costs after a long context, with each precision of the KV cache. The cached keys and values are random.

Run as `python -m benchmarks.long_context MODEL`.
"""

import statistics
import timeit
from collections import defaultdict
from functools import partial
from typing import Annotated, get_args

import numpy as np
import torch
import typer

from specdec.architectures.specs import DeltaNetSpec
from specdec.config import ModelConfig
from specdec.doctor.decoders import logits_of
from specdec.kernels.cache_rows import encode
from specdec.models.cache_layout import CacheLayout
from specdec.models.decoder import Decoder
from specdec.models.kv_cache import KVCache
from specdec.models.segments import Segment
from specdec.parallel.sharding import WHOLE
from specdec.plan.checks import read_architectures
from specdec.precision import CachePrecision, Precision
from specdec.worker.loaded_model import LoadedModel
from specdec.worker.loading import worker_kernels


def filled_decoder(model: LoadedModel, cache_precision: CachePrecision, length: int, rows: int) -> Decoder:
    layout = CacheLayout.of(model.architecture, WHOLE, model.precision, cache_precision)
    cache = KVCache(layout, layout.sizes(length, 1, length), model.kernels)
    for shape, layers in cache.groups.items():
        layers[:] = encode(torch.randn(*layers.shape[1:-1], shape.size, device=layers.device), layers)
    parts = model.architecture, model.weights, model.kernels, cache
    return Decoder(*parts, max_rows=rows, max_sequences=1, context_length=length)


def run_pass(decoder: Decoder, context: int, rows: int) -> None:
    segment = Segment(np.arange(context + rows, dtype=np.int32), range(context, context + rows))
    logits_of(decoder, range(rows), segment)[0, 0].item()  # which waits for a GPU


def main(
    model: str,
    precision: Precision = Precision.BF16,
    context: Annotated[int, typer.Option(min=1, help="Cached tokens before the rows.")] = 8000,
    rows: Annotated[list[int] | None, typer.Option(min=1, help="By default 1, 4 and 32.")] = None,
    repeats: Annotated[int, typer.Option(min=1)] = 9,
) -> None:
    """The precisions take turns, so that the machine's drift hits them alike."""
    rows = rows or [1, 4, 32]
    config = ModelConfig.parse({"name": model, "verifier": {"model": model, "precision": precision}})
    loaded = LoadedModel.load(config.verifier, read_architectures(config), worker_kernels(config.verifier), None)
    if loaded.architecture.blocks(DeltaNetSpec):
        raise typer.BadParameter("a recurrent layer's state needs a real prefill")
    decoders = {name: filled_decoder(loaded, name, context + max(rows), max(rows)) for name in get_args(CachePrecision)}

    seconds = defaultdict(list)
    for _ in range(1 + repeats):  # the first records each pass
        for count in rows:
            for name, decoder in decoders.items():
                seconds[name, count].append(timeit.timeit(partial(run_pass, decoder, context, count), number=1))
    print(f"after {context} tokens, in median ms\ncache    MiB" + "".join(f"{count:5} rows" for count in rows))
    for name, decoder in decoders.items():
        mebibytes = sum(layers.nbytes for layers in decoder.cache.groups.values()) >> 20
        times = "".join(f"{1000 * statistics.median(seconds[name, count][1:]):10.1f}" for count in rows)
        print(f"{name:5} {mebibytes:6}{times}")


if __name__ == "__main__":
    typer.run(main)
