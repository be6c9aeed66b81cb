"""Replays a stage of a round without its Python, as a CUDA graph does.

A pass sweeps the interpreter out of the caches, so the few calls around it take about a millisecond, on one core.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import _specdec_cpu as _native
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

POOL_BYTES = 16 << 20  # a stage that needs more is so long that its Python is lost in it
_ALIGNMENT = 64


class Recorder(TorchDispatchMode):
    """Notes PyTorch's operators and our own as they run. The tensors that they make move into the pool.

    All graphs share that pool, since none of those tensors outlives its stage.
    """

    def __init__(self, pool: Tensor, run_natively: Callable[[Any], None]) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self._pool = pool
        self._num_bytes = 0
        self._run_natively = run_natively
        self._program: Any = None

    @property
    def fits(self) -> bool:
        return self._num_bytes <= len(self._pool)

    @property
    def program(self) -> Any:
        """Where our operators go. Those that follow each other are one native call."""
        if self._program is None:
            self._program = _native.Program()
            self.steps.append(partial(self._run_natively, self._program))
        return self._program

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it: seconds, and 100 MB

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        assert torch.Tag.data_dependent_output not in operator.tags, f"a graph cannot hand {operator} to Python"
        call = partial(operator, *arguments, **options or {})
        result = call()
        if operator._schema.is_mutable:
            self._add(call)
        elif not _storages(result) <= _storages([arguments, options]):  # or else it is a view
            result = tree_map_only(Tensor, self._move_into_pool, result)
            if "empty" not in operator.name():
                self._add(partial(_overwrite, tree_leaves(result), call))
        return result

    def _add(self, step: Callable[[], object]) -> None:
        self.steps.append(step)
        self._program = None

    def _move_into_pool(self, tensor: Tensor) -> Tensor:
        start = self._num_bytes
        self._num_bytes += -(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
        if not self.fits:
            return tensor
        own = self._pool[start : self._num_bytes].view(tensor.dtype)
        return own.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Graph:
    """It is recorded at its first call, so a shape that comes only once costs nothing."""

    def __init__(self, run: Callable[[], None], record: Callable[[Callable[[], None]], Recorder]) -> None:
        self._run = run
        self._record = record
        self._steps: list[Callable[[], object]] | None = None

    def __call__(self) -> None:
        if self._steps is None:
            recorder = self._record(self._run)
            self._steps = recorder.steps if recorder.fits else [self._run]
            return
        for step in self._steps:
            step()


def _storages(values: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, Tensor)}


def _overwrite(targets: list[Tensor], compute: Callable[[], Any]) -> None:
    values = compute()
    for target, value in zip(targets, [values] if isinstance(values, Tensor) else values, strict=True):
        target.copy_(value)
