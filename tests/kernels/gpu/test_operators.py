"""The round's operators on their way to a GPU. Everywhere else in the tests, the same source runs on the processor."""

import ctypes
import re
from types import SimpleNamespace

import torch
from cuda.bindings import driver

from specdec.kernels.cuda import nvrtc
from specdec.kernels.round.structs import STRUCTS

OPERATORS = re.findall(r"X\((\w+)\)", (nvrtc.SOURCES[0].parent / "operators.h").read_text())


def test_they_compile_once_with_the_structs_as_numpy_lays_them_out(monkeypatch, tmp_path):
    checks = [f"static_assert(sizeof({name}) == {dtype.itemsize});" for name, dtype in STRUCTS.items()]
    for name, dtype in STRUCTS.items():
        checks += [f"static_assert(sizeof({name}::{field}) == {dtype[field].itemsize});" for field in dtype.names]
    source = f'#include "operators.h"\nusing namespace specdec::rounds;\n{"".join(checks)}'.encode()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    create = nvrtc.nvrtc.nvrtcCreateProgram
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcCreateProgram", lambda _, *rest: create(source, *rest))
    cubin = nvrtc.cached_operators.__wrapped__(9, 0)
    assert len(OPERATORS) > 10
    assert all(f"specdec_{name}\0".encode() in cubin for name in OPERATORS)
    monkeypatch.delattr(nvrtc, "compile_operators")
    assert nvrtc.cached_operators.__wrapped__(9, 0) == cubin


def test_a_launch_hands_the_driver_one_struct_of_arguments(monkeypatch):
    def launch(kernel, *arguments):
        *shape, shared_bytes, stream, parameters, extra = arguments
        values = (ctypes.c_int64 * 6).from_address(ctypes.c_void_p.from_address(parameters).value)
        launches.append((kernel, shape, shared_bytes, stream, list(values), extra))
        return (driver.CUresult.CUDA_SUCCESS,)

    launches = []
    monkeypatch.setattr(nvrtc, "cached_operators", lambda *_: b"")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=5))
    monkeypatch.setattr(driver, "cuLibraryLoadData", lambda *_: (0, "library"))
    monkeypatch.setattr(driver, "cuLibraryGetKernel", lambda _, name: (0, name))
    monkeypatch.setattr(driver, "cuLaunchKernel", launch)
    nvrtc.RoundOperators(torch.device("cuda")).launch("penalise", 3, 256, [1 << 40, 7, -1])
    assert launches == [(b"specdec_penalise", [3, 1, 1, 256, 1, 1], 0, 5, [1 << 40, 7, -1, 0, 0, 0], 0)]
