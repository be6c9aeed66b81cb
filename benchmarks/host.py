"""The host's own work for a round on a GPU, from the router inwards, beside a simulated device.

Run as `python -m benchmarks.host`. The real router and verifier run on one thread, one round a step, with every message
pickled and read back. The model's kernels are stubs. The clock is that thread's processor time, without what a GPU
would do: replaying a graph, and running an operator. Launching either counts as 10 µs.
"""

import asyncio
import gc
import itertools
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from torch import Tensor

from specdec.config import ServerConfig
from specdec.doctor.random_weights import save_random_checkpoint
from specdec.doctor.sizes import qwen2
from specdec.kernels.reference import ReferenceKernels
from specdec.kernels.waiting import Download, Stopwatch
from specdec.plan.checks import read_architectures
from specdec.protocol.channel import LocalChannel
from specdec.protocol.pages import prompt_page_hashes
from specdec.protocol.requests import DraftSettings, Prompt, Sampling, TokenizedRequest
from specdec.protocol.steps import Step, StepResult
from specdec.protocol.submissions import Cancel, Submit, SubmittedPrompt
from specdec.router import scheduler
from specdec.router.router import Router
from specdec.worker.loading import load_verifier
from specdec.worker.verifier import Verifier

# With so few tokens, PyTorch's own operators cost about what a launch does.
_VOCAB_SIZE = 512
_MAX_ROWS = 4096
_CONTEXT_LENGTH = 32_768
_ERROR_RATE = 0.15  # of either model
_LONG_PROMPT = 32_000
_PASS_SECONDS = 0.005
_DRAFT_SECONDS = 0.0003
_LAUNCH_SECONDS = 10e-6
SIDES = {
    "plain": DraftSettings("off"),
    "a chain of 3": DraftSettings("drafter", 3),
    "a tree of 8": DraftSettings("drafter", 8, "tree"),
    "auto": DraftSettings("auto"),
}


class _IdleKernels(ReferenceKernels):
    """It does at once what it is told, but keeps the time at which a GPU would have got that far."""

    is_asynchronous = True

    def __init__(self) -> None:
        self.speed = 0.0  # 1 for passes that take their time
        self.done_at = 0.0
        self.busy_seconds = 0.0
        self._clock_offset = 0.0
        self._is_on_the_device = False
        self._random = np.random.default_rng(0)

    def now(self) -> float:
        return self._launched_at if self._is_on_the_device else time.thread_time() + self._clock_offset

    def wait_until(self, moment: float) -> None:
        self._clock_offset += max(0, moment - self.now())

    def work(self, seconds: float) -> None:
        self.done_at = max(self.done_at, self.now()) + self.speed * seconds
        self.busy_seconds += seconds

    def _skip(self, *arguments: Any, **options: Any) -> None:
        pass

    embed = linear = attention = _skip

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._skip

    def graph(self, run: Callable[[], None]) -> Callable[[], None]:
        self._on_the_device(run)
        return partial(self._on_the_device, run)

    def launch(self, name: str, items: int, *arguments: int, lanes: int = 1) -> None:
        self._on_the_device(partial(super().launch, name, items, *arguments))

    def _on_the_device(self, run: Callable[[], None]) -> None:
        if self._is_on_the_device:
            return run()
        profile = sys.getprofile()
        sys.setprofile(None)
        self._launched_at = self.now() + _LAUNCH_SECONDS
        self._is_on_the_device = True
        run()
        self._is_on_the_device = False
        self._clock_offset = self._launched_at - time.thread_time()
        return sys.setprofile(profile)

    def top_tokens(self, logits: Tensor, draws: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """Mostly token 0, so that drafts are accepted about as often as real ones."""
        is_error = self._random.random((len(draws), 1)) < _ERROR_RATE
        scores = np.broadcast_to(-2.0 * np.arange(count), (len(draws), count))
        return torch.from_numpy((is_error + np.arange(count)).astype(np.int32)), torch.tensor(scores).float()

    def download(self, tensor: Tensor) -> Download:
        return _LateDownload(tensor.numpy().copy(), self)

    def start_stopwatch(self) -> Stopwatch:
        return _DeviceStopwatch(self)


class _LateDownload(Download):
    def __init__(self, array: np.ndarray, kernels: _IdleKernels) -> None:
        super().__init__(array)
        self._kernels = kernels
        self._due = kernels.done_at

    def has_arrived(self) -> bool:
        return self._kernels.now() >= self._due

    def result(self) -> np.ndarray:
        self._kernels.wait_until(self._due)
        return super().result()


class _DeviceStopwatch(Stopwatch):
    def __init__(self, kernels: _IdleKernels) -> None:
        self._kernels = kernels
        self._started = kernels.busy_seconds

    def stop(self) -> None:
        self._stopped = self._kernels.busy_seconds


@dataclass
class Simulation:
    """It is the router's directory of verifiers, and its link to the one that there is."""

    config: ServerConfig
    kernels: _IdleKernels
    verifier: Verifier
    num_tokens: int = 0
    _ids: Iterator[int] = field(default_factory=itertools.count)

    @classmethod
    def load(cls, max_streams: int, context: int) -> "Simulation":
        kernels = _IdleKernels()
        with tempfile.TemporaryDirectory() as folder:
            shape = qwen2(1, 32, 32, 2, 1, 16, _VOCAB_SIZE)
            shape.max_position_embeddings = _CONTEXT_LENGTH
            save_random_checkpoint(shape, Path(folder), torch.device("cpu"))
            worker = {"model": folder, "cache_tokens": max_streams * (context + 5000) + 4 * _CONTEXT_LENGTH}
            model = {"name": "idle", "verifier": worker, "drafter": {"model": "self"}, "max_rows": _MAX_ROWS}
            config = ServerConfig.parse({"models": [model | {"max_sequences": max_streams + 1}]})
            verifier = load_verifier(config.models[0], read_architectures(config.models[0]), kernels=kernels)
        assert verifier.drafter
        for runner, seconds in (verifier.runner, _PASS_SECONDS), (verifier.drafter, _DRAFT_SECONDS):
            runner.decoder.forward = _taking(runner.decoder.forward, kernels, seconds)  # type: ignore[method-assign]
        return cls(config, kernels, verifier)

    @asynccontextmanager
    async def streaming(self, drafting: DraftSettings, streams: int, context: int) -> AsyncIterator[None]:
        """Every stream has begun to decode."""
        self._stepped = asyncio.Event()
        self.kernels.speed = 0
        router = Router(self.config, {"idle": {"verifier": self}})
        self._ingress, theirs = LocalChannel.pair()
        theirs.send = pickle.dumps  # type: ignore[method-assign, assignment]
        with patch.object(scheduler, "SLICE_SECONDS", 0), patch.object(time, "perf_counter", self.kernels.now):
            await router.start()
            router.attach(theirs)
            for stream in range(streams):
                self._ingress.send(self.submission(drafting, context, seed=stream))
            while np.count_nonzero(self.verifier.table.num_outputs * self.verifier.table.admissions) < streams:
                await self.rounds(1)
            await self.rounds(20)
            yield
        router.stop()

    def submission(self, drafting: DraftSettings, length: int, seed: int) -> Submit:
        """Qwen2.5's default penalty is on."""
        prompt = Prompt(np.random.default_rng(seed).integers(_VOCAB_SIZE, size=length).tolist(), cache_key=b"shared")
        request = TokenizedRequest(prompt, Sampling(repetition_penalty=1.05), drafting, _CONTEXT_LENGTH)
        return Submit(next(self._ids), "idle", [SubmittedPrompt(request, prompt_page_hashes(prompt), {0: []})], 0)

    async def rounds(self, count: int) -> None:
        for _ in range(count):
            await self._stepped.wait()
            self._stepped.clear()

    async def host_seconds(self, rounds: int) -> float:
        """The mean, so that what happens only at pages' borders counts."""
        started = self.kernels.now()
        await self.rounds(rounds)
        return (self.kernels.now() - started) / rounds

    async def calls(self, rounds: int) -> float:
        """Python's and C's, in a round."""
        with _counting_calls() as count:
            await self.rounds(rounds)
        return next(count) / rounds

    async def busy_share(self, drafting: DraftSettings, rounds: int, *, with_long_prompts: bool) -> float:
        """Each long prompt comes twice, so the second finds it cached. It leaves 16 rounds after it came."""
        arrivals = [self.submission(drafting, _LONG_PROMPT, seed=1000 + each // 2) for each in range(rounds // 20)]
        messages = [pickle.dumps(each) for each in arrivals]
        kernels = self.kernels
        kernels.speed = 1
        await self.rounds(5)
        started, busy_before = kernels.done_at, kernels.busy_seconds
        for arrival, message in zip(arrivals, messages, strict=True):
            if with_long_prompts:
                self._ingress.send(pickle.loads(message))
            await self.rounds(16)
            self._ingress.send(Cancel(arrival.id))
            await self.rounds(4)
        return (kernels.busy_seconds - busy_before) / (kernels.done_at - started)

    async def check_membership(self, load: int) -> Mapping[str, Any]:
        return {"idle": self}

    async def connect(self) -> Any:
        self.kernels.speed = 1
        info = self.verifier.reset()
        self.kernels.speed = 0
        return info

    async def step(self, step: Step) -> StepResult:
        await asyncio.sleep(0)
        result = pickle.loads(pickle.dumps(self.verifier.step(pickle.loads(pickle.dumps(step)))))
        self.num_tokens += result.statistics.num_tokens
        self._stepped.set()
        return result

    async def wait_closed(self) -> None:
        await asyncio.Event().wait()

    def close(self) -> None:
        pass


def _taking(forward: Callable[..., Tensor], kernels: _IdleKernels, seconds: float) -> Callable[..., Tensor]:
    def timed(*arguments: Any) -> Tensor:
        kernels.work(seconds)
        return forward(*arguments)

    return timed


@contextmanager
def _counting_calls() -> Iterator[Iterator[int]]:
    count = itertools.count()
    sys.setprofile(lambda frame, event, argument: next(count) if event in ("call", "c_call") else None)
    try:
        yield count
    finally:
        sys.setprofile(None)


async def _measure(streams: list[int], context: int, rounds: int) -> None:
    simulation = Simulation.load(max(streams), context)
    gc.freeze()  # as a rank and the router do
    print(f"{'drafts':14} streams  ms a round  calls  tokens a round  busy %  with long prompts")
    for name, drafting in SIDES.items():
        for count in streams:
            async with simulation.streaming(drafting, count, context):
                simulation.num_tokens = 0
                seconds = statistics.median([await simulation.host_seconds(rounds // 5) for _ in range(5)])
                tokens = simulation.num_tokens / rounds / count
                calls = await simulation.calls(rounds // 5)
                quiet, crowded = [
                    100 * await simulation.busy_share(drafting, rounds, with_long_prompts=each)
                    for each in (False, True)
                ]
            print(
                f"{name:14} {count:7} {1000 * seconds:11.2f} {calls:6.0f} {tokens:15.2f} {quiet:7.1f} {crowded:18.1f}"
            )


def main(
    streams: Annotated[list[int] | None, typer.Option(min=1, max=256, help="By default 1, 32 and 256.")] = None,
    context: Annotated[int, typer.Option(min=1, max=27_000, help="Each prompt's tokens.")] = 25_000,
    rounds: Annotated[int, typer.Option(min=20, max=300)] = 160,
) -> None:
    torch.set_num_threads(1)
    asyncio.run(_measure(streams or [1, 32, 256], context, rounds))


if __name__ == "__main__":
    typer.run(main)
