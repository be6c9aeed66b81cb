"""Times `Engine.update_weights` beside loading the same weights alone.

Run as `python -m benchmarks.updates MODEL`. The folder is written anew before each update, as a trainer's would be, so
its digest is never known already. Its files are in the page cache on both sides.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from safetensors.torch import load_file

from specdec import Engine
from specdec.checkpoints.files import model_folder, small_files, weight_files
from specdec.plan.checks import read_architectures
from specdec.worker.loaded_model import LoadedModel
from specdec.worker.loading import worker_kernels


def main(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    precision: str = "bf16",
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    with tempfile.TemporaryDirectory() as folder, Engine(model, precision=precision, cache_tokens=1024) as engine:
        paths = [Path(shutil.copy(path, folder)) for path in weight_files(model)]
        for path in small_files(model_folder(model)):
            shutil.copy(path, folder)
        tensors = {name: tensor.clone() for path in paths for name, tensor in load_file(path).items()}
        config = engine.config.model_copy(update={"verifier": engine.config.verifier.model_copy(update=_at(folder))})
        architectures, kernels = read_architectures(config), worker_kernels(config.verifier)

        def load() -> LoadedModel:
            return LoadedModel.load(config.verifier, architectures, kernels, None)

        ways: dict[str, Callable[[], object]] = {
            "loading alone": load,
            "loading, then the digest, as at a start": lambda: load().tensors.digest(),
            "an update from a folder": lambda: engine.update_weights(folder),
            "an update from tensors": lambda: engine.update_weights(tensors),
        }
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(repeats):
            for name, run in ways.items():
                for path in paths:
                    path.touch()
                started = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - started)
    alone, *_ = medians = [statistics.median(each) for each in seconds.values()]
    for name, median in zip(ways, medians, strict=True):
        print(f"{name:40} {median:6.2f} s {median / alone:5.2f}x")


def _at(folder: str) -> dict[str, str | None]:
    return {"model": folder, "revision": None}


if __name__ == "__main__":
    typer.run(main)
