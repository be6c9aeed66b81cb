"""Reads safetensors files one tensor at a time."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import ConfigError
from specdec.models.bitsandbytes import CodebookMatrix, decode
from specdec.models.files import weight_files

Part = Tensor | CodebookMatrix

_SAMPLE_BYTES = 1024
_SAMPLES_PER_FILE = 4096


class TensorSource(ABC):
    """Tensors under the names that transformers gives them."""

    name: str

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def read(self, name: str, *shape: int) -> Part:
        """The tensor, which must have this shape. Only a quantised checkpoint's matrices are not tensors."""

    @abstractmethod
    def digest(self) -> str:
        """Tells one set of weights from another."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]:
        """As it is stored; empty if there is no such tensor."""

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @cached_property
    def _names(self) -> set[str]:
        return self.names()


class Checkpoint(TensorSource):
    """Tensors are mapped, not copied: a slice costs only the pages it covers, until it is dropped."""

    def __init__(self, model: str) -> None:
        self.name = model
        self._paths = weight_files(model)
        self._files = {name: path for path in self._paths for name in _tensor_names(path)}
        self._states: dict[str, list[str]] = {}  # what bitsandbytes saves beside each weight
        for name in self._files:
            module, separator, suffix = name.partition(".weight.")
            if separator:
                self._states.setdefault(f"{module}.weight", []).append(suffix)

    def names(self) -> set[str]:
        return {name for name in self._files if ".weight." not in name}

    def read(self, name: str, *shape: int) -> Part:
        if name not in self._files:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        tensor = self._map(name)
        part: Part = tensor
        if name in self._states:
            try:
                state = {suffix: self._map(f"{name}.{suffix}") for suffix in self._states[name]}
                part = decode(tensor, state)
            except (KeyError, StopIteration, RuntimeError, ValueError) as error:
                raise ConfigError(f"{self.name}: the quantisation state of {name} is damaged: {error!r}") from error
        elif not _has_usable_type(name, tensor):
            raise ConfigError(f"{self.name}: {name} holds {tensor.dtype}, which is not supported")
        if part.shape != shape:
            raise ConfigError(f"{self.name}: {name} has shape {tuple(part.shape)}, but its config says {shape}")
        return part

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._map(name).shape) if name in self._files else ()

    def digest(self) -> str:
        """Hashes evenly spread samples of each file: all of a 72B model would take minutes."""
        digest = hashlib.sha256()
        for path in self._paths:
            size = path.stat().st_size
            stride = max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, stride):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def _map(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)


def _has_usable_type(name: str, tensor: Tensor) -> bool:
    if name.endswith(("_blocks", "_scales")):  # MXFP4
        return tensor.dtype == torch.uint8
    return tensor.is_floating_point() and tensor.itemsize >= 2


def _tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            return file.keys()
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from error
