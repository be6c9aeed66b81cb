"""Has the CPU's kernels behave as a GPU's do towards the host: late results, padded passes, and graphs."""

import threading
from functools import partial
from types import SimpleNamespace

import _specdec_cpu
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.cuda.backend import TritonKernels

_recording = threading.local()


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operators on the same addresses, and none of the Python around them."""

    def __init__(self, run):
        super().__init__()
        self._run = run
        self._steps = None

    def __call__(self):
        if self._steps is None:
            self._steps = _recording.steps = []
            try:
                with self:
                    self._run()
            finally:
                _recording.steps = None
        else:
            with _disable_current_modes():
                for step in self._steps:
                    step()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not {torch.Tag.data_dependent_output} & set(operator.tags), f"{operator} would read the device"
        assert "lift_fresh" not in str(operator), "a graph cannot upload"
        assert "index" not in str(operator) or not any(_is_mask(each) for each in tree_leaves(arguments))
        result = operator(*arguments, **options or {})

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options or {})), strict=True):
                if old.data_ptr() != new.data_ptr() and "empty" not in str(operator):
                    old.copy_(new)

        self._steps.append(again)
        return result


def simulate_a_gpu(monkeypatch):
    def recorded(function):
        def call(*arguments):
            if getattr(_recording, "steps", None) is not None:
                _recording.steps.append(partial(function, *arguments))
            return function(*arguments)

        return call

    def with_recorded_calls(*arguments):
        real = processor(*arguments)
        calls = {name: recorded(getattr(real, name)) for name in ("run", "top_tokens", "log_sum_exp")}
        return SimpleNamespace(pack=real.pack, **calls)

    processor = _specdec_cpu.Processor
    monkeypatch.setattr(_specdec_cpu, "Processor", with_recorded_calls)
    monkeypatch.setattr(_specdec_cpu, "launch", recorded(_specdec_cpu.launch))
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)
    monkeypatch.setattr(CpuKernels, "has_graphs", True)
    monkeypatch.setattr(CpuKernels, "_pads_rows", True, raising=False)
    monkeypatch.setattr(CpuKernels, "padded_rows", TritonKernels.padded_rows)
    monkeypatch.setattr(CpuKernels, "graph", lambda kernels, run: run() or Graph(run))


def _is_mask(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool
