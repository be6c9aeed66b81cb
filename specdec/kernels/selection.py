"""Picks the back end for a device. Back ends are imported on demand: a machine may lack the others."""

from importlib.util import find_spec

import torch

from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels
from specdec.kernels.machine import default_threads, own_cores


def create_kernels(
    device: str = "auto", threads: int | None = None, instruction_set: str | None = None, rank: int = 0, ranks: int = 1
) -> Kernels:
    """`auto` is the GPU if there is one, unless an instruction set asks for the CPU. `ranks` divide its cores."""
    if device == "cuda" and instruction_set:
        raise ConfigError(f"the instruction_set {instruction_set} is a CPU's, but the device is 'cuda'")
    if device == "cuda" or (device == "auto" and not instruction_set and _has_gpu()):
        return _gpu_kernels()
    from specdec.kernels.cpu.backend import CpuKernels

    threads = threads or max(1, default_threads() // ranks)
    return CpuKernels(threads, instruction_set, cores=own_cores(threads, rank, ranks))


def count_gpus() -> int:
    return torch.cuda.device_count() if _has_gpu() else 0


def _has_gpu() -> bool:
    # A ROCm build of PyTorch answers to `cuda` too, but the kernels hold PTX.
    return torch.version.cuda is not None and torch.cuda.is_available()


def _gpu_kernels() -> Kernels:
    if not find_spec("triton"):
        raise ConfigError("a GPU needs the triton package, which is not installed; install it or set the device to cpu")
    from specdec.kernels.cuda.backend import TritonKernels
    from specdec.kernels.cuda.numerics import INTERPRETED

    if not INTERPRETED and not _has_gpu():
        raise ConfigError("device is 'cuda', but PyTorch finds no NVIDIA GPU")
    return TritonKernels()
