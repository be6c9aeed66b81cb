"""The host's own time for a round on a GPU, with every kernel stubbed out. The GPU idles if it is the longer.

Run as `python -m benchmarks.host`.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor

from specdec.config import ModelConfig
from specdec.doctor.random_weights import save_random_checkpoint
from specdec.doctor.sizes import qwen2
from specdec.kernels.interface import Draw
from specdec.kernels.reference import ReferenceKernels
from specdec.plan.checks import read_architectures
from specdec.protocol.requests import DraftSettings, Prompt, Sampling, TokenizedRequest
from specdec.protocol.steps import NewSequence, Step
from specdec.worker.loading import load_verifier
from specdec.worker.verifier import Verifier

# A pass is one graph, whatever the depth. With so few tokens, PyTorch's own operators cost about what a launch does.
_VOCAB_SIZE = 512
_MAX_ROWS = 2048
_ROUNDS = 100
_ERROR_RATE = 0.15  # of either model
_SIDES = {
    "plain": DraftSettings("off"),
    "a chain of 3": DraftSettings("drafter", 3),
    "a tree of 8": DraftSettings("drafter", 8, "tree"),
}


class _IdleKernels(ReferenceKernels):
    is_asynchronous = True

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def _skip(self, *arguments: Any, **options: Any) -> None:
        pass

    embed = linear = attention = _skip

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._skip

    def top_tokens(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> tuple[Tensor, Tensor]:
        """Mostly token 0, so that drafts are accepted about as often as real ones."""
        is_error = self._random.random((len(draws), 1)) < _ERROR_RATE
        token_ids = (is_error + np.arange(count)).astype(np.int32)
        return torch.from_numpy(token_ids), logits[:, :count]


def _time_rounds(verifier: Verifier, drafting: DraftSettings, streams: int, context: int) -> tuple[float, float]:
    """The median seconds of a round, and a stream's mean tokens. Qwen2.5's default penalty is on."""
    verifier.reset()
    for stream in range(streams):
        prompt = Prompt(np.random.default_rng(stream).integers(_VOCAB_SIZE, size=context).tolist())
        request = TokenizedRequest(prompt, Sampling(repetition_penalty=1.05), drafting, verifier.runner.context_length)
        result = verifier.step(Step(admitted=[NewSequence(stream, stream, request)], rows={stream: _MAX_ROWS}))
        while not result.outputs:
            result = verifier.step(Step(rows={stream: _MAX_ROWS}))
    seconds = []
    num_tokens = 0
    for _ in range(_ROUNDS):
        step = Step(rows=dict.fromkeys(range(streams), 1), spare_pages=4 * streams, spare_rows=_MAX_ROWS - streams)
        started = time.perf_counter()
        num_tokens += verifier.step(step).statistics.num_tokens
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), num_tokens / _ROUNDS / streams


def main(
    streams: Annotated[list[int] | None, typer.Option(min=1, max=64, help="By default 1 and 32.")] = None,
    context: Annotated[int, typer.Option(min=1, max=30_000, help="Each prompt's tokens.")] = 25_000,
) -> None:
    streams = streams or [1, 32]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        save_random_checkpoint(qwen2(1, 32, 32, 2, 1, 16, _VOCAB_SIZE), Path(folder), torch.device("cpu"))
        worker = {"model": folder, "cache_tokens": max(streams) * (context + 2000)}
        config = ModelConfig.parse(
            {"name": "idle", "verifier": worker, "drafter": {"model": "self"}, "max_rows": _MAX_ROWS}
        )
        verifier = load_verifier(config, read_architectures(config), kernels=_IdleKernels())
    print(f"{'drafts':14} streams  ms a round  tokens a round")
    for name, drafting in _SIDES.items():
        for count in streams:
            seconds, tokens = _time_rounds(verifier, drafting, count, context)
            print(f"{name:14} {count:7} {1000 * seconds:11.2f} {tokens:15.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
