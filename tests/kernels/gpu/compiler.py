"""Compiles what the back end launches, for a GPU that is not there. Meta tensors are the placeholders."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.runtime import jit

from specdec.kernels.cuda import dependent_launch


@dataclass(frozen=True, eq=False)
class Binary:
    name: str
    constants: dict
    ptx: str
    shared_bytes: int
    spilled_bytes: int  # of each thread
    operand_widths: frozenset  # how many neighbouring channels a thread hands to a tensor core
    sum_lengths: frozenset  # of its `tl.sum`s of floats, whose order is the compiler's choice
    fuses_products: bool
    launches_early: bool

    @property
    def waits_first(self):
        """For the kernel before it, before it touches the GPU's memory."""
        first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red)\.\S*global|cp\.async", self.ptx)
        return first[0] == "griddepcontrol.wait"


@contextmanager
def compiled_for(capability):
    """Turns launches into compilations. Afterwards, the list holds each distinct binary."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",  # the key of a kernel's cache of binaries
        get_current_stream=lambda device: 0,
    )
    kernels, binaries, run = {}, [], jit.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with (
        patch.object(jit, "driver", SimpleNamespace(active=driver)),
        patch.object(target_info, "driver", SimpleNamespace(active=driver)),
        patch.object(jit.JITFunction, "run", compile_only),
        dependent_launch.forced(capability >= 90),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.compilation.disable_line_info = True  # only a debugger reads it, and it is slow to make
        yield binaries
    binaries += map(_describe, kernels.values())


@cache
def _describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return Binary(
        name=kernel.name,
        constants={kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()},
        ptx=kernel.asm["ptx"],
        shared_bytes=kernel.metadata.shared,
        spilled_bytes=int(re.search(r"STACK:(\d+)", usage)[1]),
        operand_widths=frozenset(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])),
        sum_lengths=_sum_lengths(kernel.asm["ttgir"]),
        fuses_products=kernel.metadata.enable_fp_fusion,
        launches_early=kernel.metadata.launch_pdl,
    )


def _sum_lengths(ttgir):
    reductions = re.findall(r'"tt\.reduce".*?axis = (\d+)(.*?)\}\) : \(tensor<([\dx]+)x', ttgir, re.DOTALL)
    return frozenset(int(shape.split("x")[int(axis)]) for axis, body, shape in reductions if "arith.addf" in body)
