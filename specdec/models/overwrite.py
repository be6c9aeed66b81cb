"""Puts new weights where the old ones lie, so that captured graphs, and all who share a tensor, follow them.

The new ones are loaded in full first, into the host's memory: a GPU has no room for both.
"""

from copy import copy
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.interface import Kernels, Matrix


def staging(kernels: Kernels) -> Kernels:
    """Packs as these do, but moves each matrix to the host."""

    def pack(*arguments: Any) -> Matrix:
        matrix = kernels.pack(*arguments)
        for tensor in matrix.tensors:
            tensor.data = tensor.cpu()
        return matrix

    staged = copy(kernels)
    vars(staged).update(pack=pack, tune=lambda matrices: None)  # the old weights have had these shapes tuned
    return staged


class Overwrite:
    """Whatever can fail does so in `add`, which changes nothing."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers: list[tuple[object, str, float]] = []

    @property
    def keeps_programs(self) -> bool:
        """They hold addresses, and numbers such as a layer's scalar."""
        return not self._numbers and all(_fits(old, new) for old, new in self._tensors.values())

    def add(self, old: Any, new: Any, place: str = "weights") -> None:
        """Two loads of one model, or like parts of them."""
        if old is new:
            return
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if self._tensors.setdefault(id(old), (old, new))[1] is not new:
                raise _unlike(f"{place} is tied to another tensor in the running ones, and not in these")
            if not _fits(old, new):  # the size of a compressed matrix, or of one in act-order, follows its values
                new.data = new.to(old.device)
        elif type(old) is not type(new):
            raise _unlike(f"{place} differs")
        elif is_dataclass(old):
            for name, part in vars(old).items():
                if isinstance(part, float) and part != getattr(new, name):
                    self._numbers.append((old, name, getattr(new, name)))
                else:
                    self.add(part, getattr(new, name), f"{place}.{name}")
        elif isinstance(old, dict) and old.keys() == new.keys():
            for key, part in old.items():
                self.add(part, new[key], f"{place}.{key}")
        elif isinstance(old, list | tuple) and len(old) == len(new):
            for index, part in enumerate(old):
                self.add(part, new[index], f"{place}.{index}")
        elif old != new:
            raise _unlike(f"{place} differs")

    def apply(self) -> None:
        for old, new in self._tensors.values():
            if _fits(old, new):
                old.copy_(new)
            else:
                old.data = new
        for owner, name, number in self._numbers:
            object.__setattr__(owner, name, number)


def _fits(old: Tensor, new: Tensor) -> bool:
    return (old.shape, old.dtype) == (new.shape, new.dtype)


def _unlike(problem: str) -> ConfigError:
    return ConfigError(
        f"these weights are stored in another form than the running ones, so they need a restart: {problem}"
    )
