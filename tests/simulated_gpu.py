"""Has the CPU's kernels behave as a GPU's do towards the host: late results, padded passes, and strict graphs."""

import torch
from torch.utils._pytree import tree_leaves

from specdec.kernels.cpu import backend
from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.cpu.graphs import Recorder
from specdec.kernels.cuda.backend import TritonKernels


class StrictRecorder(Recorder):
    """Refuses what a CUDA graph cannot hold."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert "lift_fresh" not in str(operator), "a graph cannot upload"
        assert "index" not in str(operator) or not any(_is_mask(each) for each in tree_leaves(arguments))
        return super().__torch_dispatch__(operator, types, arguments, options)


def simulate_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "Recorder", StrictRecorder)
    monkeypatch.setattr(backend, "POOL_BYTES", 1 << 30)  # so that every stage is replayed
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)
    monkeypatch.setattr(CpuKernels, "captures_at_start", True)
    monkeypatch.setattr(CpuKernels, "_pads_rows", True, raising=False)
    monkeypatch.setattr(CpuKernels, "padded_rows", TritonKernels.padded_rows)


def _is_mask(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool
