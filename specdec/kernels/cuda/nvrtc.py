"""Compiles the operators of kernels/round/ for a GPU, with the compiler that comes with PyTorch, and launches them."""

import ctypes
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

SOURCES = sorted((Path(__file__).parents[1] / "round").glob("*.h"))

_Arguments = ctypes.c_int64 * 6
# Without contraction, penalties round as they do on a processor.
_OPTIONS = ["--std=c++20", "--device-as-default-execution-space", "--fmad=false", f"-I{SOURCES[0].parent}"]


@cache
def cached_operators(major: int, minor: int) -> bytes:
    """Kept beside Triton's kernels."""
    identity = major, minor, nvrtc.nvrtcVersion()[1:], _OPTIONS[:-1], [path.read_bytes() for path in SOURCES]
    files = get_cache_manager(hashlib.sha256(repr(identity).encode()).hexdigest())
    path = files.get_file("operators.cubin") or files.put(compile_operators(major, minor), "operators.cubin")
    return Path(path).read_bytes()


def compile_operators(major: int, minor: int) -> bytes:
    options = [option.encode() for option in [*_OPTIONS, f"--gpu-architecture=sm_{major}{minor}"]]
    [program] = _check(nvrtc.nvrtcCreateProgram(b'#include "operators.h"', b"operators.cu", 0, [], []))
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    if status:
        log = bytearray(*_check(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(f"NVRTC cannot compile the round's operators: {log.decode()}")
    cubin = bytearray(*_check(nvrtc.nvrtcGetCUBINSize(program)))
    _check(nvrtc.nvrtcGetCUBIN(program, cubin))
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)


class RoundOperators:
    def __init__(self, device: torch.device) -> None:
        self._cubin = cached_operators(*torch.cuda.get_device_capability(device))
        [self._library] = _check(driver.cuLibraryLoadData(self._cubin, [], [], 0, [], [], 0))
        self._kernels: dict[str, Any] = {}

    def launch(self, name: str, items: int, lanes: int, arguments: Sequence[int]) -> None:
        if name not in self._kernels:
            [self._kernels[name]] = _check(driver.cuLibraryGetKernel(self._library, f"specdec_{name}".encode()))
        values = _Arguments(*arguments)
        parameters = ctypes.c_void_p(ctypes.addressof(values))  # a list of one
        stream = torch.cuda.current_stream().cuda_stream
        shape = items, 1, 1, lanes, 1, 1
        _check(driver.cuLaunchKernel(self._kernels[name], *shape, 0, stream, ctypes.addressof(parameters), 0))


def _check(results: tuple[Any, ...]) -> list[Any]:
    status, *values = results
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return values
