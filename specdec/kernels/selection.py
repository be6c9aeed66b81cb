"""Picks the back end for a device. Back ends are imported on demand: a machine may lack the others."""

import os

import psutil

from specdec.kernels.interface import Kernels


def create_kernels(device: str = "auto", threads: int | None = None, instruction_set: str | None = None) -> Kernels:
    from specdec.kernels.cpu.backend import CpuKernels

    return CpuKernels(threads or default_threads(), instruction_set)


def default_threads() -> int:
    """One for each physical core that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
