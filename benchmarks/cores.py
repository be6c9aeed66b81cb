"""Predicts how well a pass would use many cores, on a machine that has few.

It cuts a real pass into the tasks that so many threads would get, and times each on one thread. Then it deals them
out as the runtime does, and adds a fixed cost for each barrier. Whatever lies outside the tasks, Python included,
stays serial, and the efficiency is given with and without it.

It knows nothing of the memory's limit, so it also prints the bandwidth that the prediction would need. Nor does it know
what it costs to read another core's cache, beyond the barrier's cost.

Run as `python -m benchmarks.cores MODEL`.
"""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from itertools import product
from typing import Annotated, NamedTuple

import numpy as np
import typer

from specdec.config import ModelConfig
from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.interface import Draw
from specdec.models.decoder import Decoder
from specdec.models.segments import Segment, StateUpdate, load_pass
from specdec.plan.checks import read_architectures
from specdec.precision import Precision
from specdec.worker.loading import load_verifier

_DRAW = Draw(temperature=0.8, top_p=0.95)  # among the dearest to sample


class Recording(NamedTuple):
    outside: float  # the seconds between tasks, which are mostly Python's
    serial: float  # those of the tasks that the caller does alone, with no barrier
    stages: list[np.ndarray]  # those of each task, between two barriers

    @property
    def total(self) -> float:
        return self.outside + self.serial + sum(stage.sum() for stage in self.stages)

    def predict(self, threads: int, barrier: float) -> float:
        shared = sum(stage_seconds(stage.tolist(), threads) + barrier for stage in self.stages)
        return self.outside + self.serial + shared


def stage_seconds(tasks: Sequence[float], threads: int) -> float:
    """Follows csrc/runtime.cpp: a thread walks its own lane, then steals from the ends of some others."""
    lanes = [deque(tasks[len(tasks) * lane // threads : len(tasks) * (lane + 1) // threads]) for lane in range(threads)]
    some = [1 << bit for bit in range((threads - 1).bit_length())]
    working = [(0.0, thread) for thread in range(threads) if lanes[thread] or thread == 0]
    now = 0.0
    while working:
        now, thread = heapq.heappop(working)
        others = (lanes[(thread + offset) % threads] for offset in (some if thread else range(threads)))
        if lanes[thread]:
            heapq.heappush(working, (now + lanes[thread].popleft(), thread))
        elif victim := next(filter(None, others), None):
            heapq.heappush(working, (now + victim.pop(), thread))
    return now


def record(kernels: CpuKernels, run: Callable[[], None], teams: Sequence[int], repeats: int) -> list[Recording]:
    """One for each number of threads. Those take turns, so that the machine's drift hits them alike.

    Each time is the lower quartile of its repeats, which leaves out those that another program interrupted.
    """
    run()
    recordings = []
    for samples in zip(*([kernels.time_tasks(run, threads) for threads in teams] for _ in range(repeats)), strict=True):
        seconds, counts, tasks = zip(*samples, strict=True)
        outside = np.quantile(seconds - np.sum(tasks, 1), 0.25)
        stages = np.split(np.quantile(tasks, 0.25, axis=0), np.cumsum(counts[0])[:-1])
        serial = sum(stage.sum() for stage in stages if len(stage) == 1)
        recordings.append(Recording(outside, serial, [stage for stage in stages if len(stage) > 1]))
    return recordings


def sampled_pass(decoder: Decoder, rows: int, context: int) -> Callable[[], None]:
    """From the token ids to the sampled tokens, as a round replays it. What the cache holds changes no work."""
    slots = np.arange(context + rows, dtype=np.int32)
    segment = Segment(slots, range(context, context + rows), state=StateUpdate(0, context, 1, context + 1))
    load_pass(decoder, range(100, 100 + rows), [segment])
    draws = decoder.kernels.draws([_DRAW._replace(noise_key=row) for row in range(rows)])

    def run() -> None:
        decoder.kernels.top_tokens(decoder.logits(decoder.forward(rows)), draws)

    return decoder.kernels.graph(run) or run


def main(
    model: str,
    precision: Annotated[list[Precision] | None, typer.Option(help="By default bf16.")] = None,
    rows: Annotated[list[int] | None, typer.Option(min=1, help="By default 1 and 4.")] = None,
    context: Annotated[list[int] | None, typer.Option(min=1, help="Cached tokens. By default 128 and 4,096.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=2, help="By default 16, 32 and 64.")] = None,
    barrier_microseconds: Annotated[float, typer.Option(min=0, help="Assumed, not measured.")] = 2,
    repeats: Annotated[int, typer.Option(min=1)] = 9,
) -> None:
    rows, context, threads = rows or [1, 4], context or [128, 4096], threads or [16, 32, 64]
    print(f"A prediction, not a measurement: {barrier_microseconds:g} µs a barrier, and no limit to the bandwidth.")
    print("                                     ms of                                      efficiency     weights")
    print("precision context rows threads    work outside serial barriers predicted ms   whole  kernels     GB/s")
    for each in precision or [Precision.BF16]:
        worker = {"model": model, "precision": each, "device": "cpu", "cache_tokens": max(context) + max(rows)}
        config = ModelConfig.parse({"name": model, "verifier": worker})
        decoder = load_verifier(config, read_architectures(config)).runner.decoder
        assert isinstance(decoder.kernels, CpuKernels)
        for storage in *decoder.cache.groups.values(), *decoder.cache.states.values():
            storage.fill_(1)  # untouched pages would all be one
        for length, count in product(context, rows):
            alone, *recordings = record(decoder.kernels, sampled_pass(decoder, count, length), [1, *threads], repeats)
            for team, recording in zip(threads, recordings, strict=True):
                seconds = recording.predict(team, barrier_microseconds / 1e6)
                of_kernels = (alone.total - alone.outside) / team / (seconds - recording.outside)
                print(
                    f"{decoder.architecture.label(each):9} {length:7} {count:4} {team:7} {1000 * alone.total:7.1f}",
                    f"{1000 * recording.outside:7.2f} {1000 * recording.serial:6.2f} {len(recording.stages):8}",
                    f"{1000 * seconds:12.2f} {alone.total / team / seconds:7.0%} {of_kernels:8.0%}",
                    f"{decoder.weights.bytes_read(count) / seconds / 1e9:8.0f}",
                )


if __name__ == "__main__":
    typer.run(main)
