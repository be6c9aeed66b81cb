"""How work on a device is timed, and what that device could do at best."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from specdec.doctor.sizes import Sizes
from specdec.kernels.interface import Kernels

Row = list[str]

BESIDE_THE_LIMIT = ["ms", "limit: ms", "limited by", "share of the limit"]


class Limits(NamedTuple):
    bytes_per_second: float  # read and written by a copy
    products_per_second: float  # of cuBLAS in bf16, on square matrices

    @classmethod
    def measure(cls, kernels: Kernels, sizes: Sizes) -> "Limits":
        side = 2 * sizes.max_rows
        source, target = torch.randn(2, 16 * side**2, device=kernels.device)
        left, right, out = torch.randn(3, side, side, device=kernels.device, dtype=torch.bfloat16)
        copying, multiplying = (
            seconds_per_call(kernels, sizes, [call] * sizes.repeats)
            for call in (partial(target.copy_, source), partial(torch.mm, left, right.T, out=out))
        )
        return cls(2 * source.nbytes / copying, side**3 / multiplying)

    def beside(self, seconds: float, num_bytes: float, num_products: float) -> Row:
        """The columns of `BESIDE_THE_LIMIT`."""
        reading, multiplying = num_bytes / self.bytes_per_second, num_products / self.products_per_second
        return compare(seconds, *max((reading, "bandwidth"), (multiplying, "cuBLAS")))


def compare(seconds: float, limit: float, name: str) -> Row:
    return [f"{1e3 * seconds:.3f}", f"{1e3 * limit:.3f}", name, f"{limit / seconds:.2f}"]


def seconds_of(kernels: Kernels, sizes: Sizes, run: Callable[[], object]) -> float:
    """The median. A first run, which may compile and capture, is left out."""
    wait = torch.get_device_module(kernels.device).synchronize
    samples = []
    for _ in range(1 + sizes.repeats):
        started = time.perf_counter()
        run()
        wait()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples[1:])


def seconds_per_call(kernels: Kernels, sizes: Sizes, calls: Sequence[Callable[[], object]]) -> float:
    """In one graph, which must be long enough to dwarf the cost of starting it and of waiting for it."""

    def run() -> None:
        for call in calls:
            call()

    return seconds_of(kernels, sizes, kernels.capture(run)) / len(calls)
