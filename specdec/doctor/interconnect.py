"""Joins this machine's GPUs as tensor-parallel ranks, or two processes on its CPU, and has them add up."""

import multiprocessing
import secrets
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from specdec.doctor.checks import Check
from specdec.kernels.leaves import add_in_pairs
from specdec.kernels.selection import create_kernels
from specdec.parallel.group import RankGroup, join_rendezvous, open_rendezvous

_HOST = "127.0.0.1"
_HIDDEN_SIZE = 8192  # a 72B model's
_ROWS = (1, 256)
_REPEATS = 20
_PATIENCE_SECONDS = 180


class _Outcome(NamedTuple):
    is_right: bool
    seconds: float


def check_interconnect(num_gpus: int) -> Iterator[Check]:
    device, size = ("cuda", num_gpus) if num_gpus > 1 else ("cpu", 2)
    name = f"{size} ranks on {device} add up"
    _store, port = open_rendezvous(_HOST)
    with multiprocessing.get_context("spawn").Pool(size) as processes:
        run_rank = partial(_run_rank, size=size, device=device, port=port, secret=secrets.token_bytes())
        running = processes.map_async(run_rank, range(size), 1)
        try:
            by_rank = running.get(_PATIENCE_SECONDS)
        except multiprocessing.TimeoutError:
            yield Check(name, False, f"no answer in {_PATIENCE_SECONDS} s; NCCL_DEBUG=INFO may show why")
            return
    for rows, outcomes in zip(_ROWS, zip(*by_rank, strict=True), strict=True):
        seconds = max(outcome.seconds for outcome in outcomes)
        received = (size - 1) * rows * _HIDDEN_SIZE * 4
        evidence = f"{1e6 * seconds:.0f} µs, {received / seconds / 1e9:.1f} GB/s into each"
        yield Check(f"{name} {rows} x {_HIDDEN_SIZE}", all(outcome.is_right for outcome in outcomes), evidence)


def _run_rank(rank: int, size: int, device: str, port: int, secret: bytes) -> list[_Outcome]:
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    kernels = create_kernels(device, threads=1)
    group = RankGroup(join_rendezvous(_HOST, port), rank, size, kernels.device, secret)
    outcomes = []
    for rows in _ROWS:
        generators = (torch.Generator().manual_seed(seed) for seed in range(size))
        parts = [torch.randn(rows, _HIDDEN_SIZE, generator=generator).to(kernels.device) for generator in generators]
        total = torch.zeros_like(parts[0])

        def add_up(part: torch.Tensor = parts[rank], total: torch.Tensor = total) -> None:
            total.copy_(group.add_up(part))

        run = kernels.capture(add_up) if group.can_be_captured else add_up
        run()
        is_right = torch.equal(total, add_in_pairs(parts))
        started = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        total[0, 0].item()  # waits for a GPU
        outcomes.append(_Outcome(is_right, (time.perf_counter() - started) / _REPEATS))
    group.least(0)  # nobody leaves while another still reads from it
    return outcomes
