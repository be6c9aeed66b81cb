"""Streams that each have an adapter of their own, beside as many on the base model.

Run as `python -m benchmarks.adapters MODEL`. The adapters are random, and change every projection. They are weak, so
that the replies stay text and a drafter is right about as often. The prompts are cached, and the sides take turns.
"""

import json
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import torch
import typer
from safetensors.torch import save_file

from specdec import Engine
from specdec.bench.prompts import BUILT_IN, read_prompts
from specdec.checkpoints.files import ADAPTER_CONFIG
from specdec.checkpoints.tensors import Checkpoint


def save_random_adapter(model: str, folder: Path, rank: int) -> int:
    """Returns its number of weights."""
    checkpoint = Checkpoint(model)
    tensors = {}
    for name in sorted(name for name in checkpoint.names() if name.endswith("_proj.weight")):
        outputs, inputs = checkpoint.shape(name)
        module = f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
        tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return sum(tensor.numel() for tensor in tensors.values())


def main(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    drafter: str | None = None,
    precision: str = "bf16",
    streams: int = 8,
    rank: int = 16,
    max_tokens: int = 32,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    torch.manual_seed(0)
    prompts = sorted((prompt.text for prompt in read_prompts(BUILT_IN)), key=len)
    names = [f"adapter-{index}" for index in range(streams)]
    colocated = {"model": drafter, "placement": "colocated", "precision": "w5a8"} if drafter else None
    engine = Engine(model, colocated, name="base", precision=precision, draft_from_history=False)

    def run(models: list[str], speculation: str, max_tokens: int) -> tuple[float, float]:
        """Tokens a second, and a pass."""
        requests = [
            {"model": name, "messages": [{"role": "user", "content": prompts[index % len(prompts)]}]}
            for index, name in enumerate(models)
        ]
        fields = {"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens, "speculation": speculation}
        started, passes = time.perf_counter(), 0
        for reply in engine.generate_many(requests, **fields):
            if isinstance(reply, Exception):
                raise reply
            assert reply.specdec
            passes += reply.specdec.verifier_passes
        return streams * max_tokens / (time.perf_counter() - started), streams * max_tokens / passes

    with engine, tempfile.TemporaryDirectory() as folder:
        weights = sum(save_random_adapter(model, Path(folder, name), rank) for name in names)
        before = psutil.Process().memory_full_info().uss
        for name in names:
            engine.load_adapter(name, Path(folder, name))
        growth = psutil.Process().memory_full_info().uss - before
        print(f"the adapters take {growth / 2**20:.0f} MiB, and have {2 * weights / 2**20:.0f} MiB in bf16")

        modes, sides = ("off", "auto"), (["base"] * streams, names)
        for mode, models in product(modes, sides):
            run(models, mode, 4)
        turns = [{mode: [run(models, mode, max_tokens) for models in sides] for mode in modes} for _ in range(repeats)]
    for mode in modes:
        (base, base_yield), (adapted, adapted_yield) = np.median([turn[mode] for turn in turns], 0)
        speeds = f"base {base:6.1f} tokens/s, adapters {adapted:6.1f}: {adapted / base:.2f}"
        print(f"{mode:5} {speeds}, with {base_yield:.2f} and {adapted_yield:.2f} tokens a pass")


if __name__ == "__main__":
    typer.run(main)
