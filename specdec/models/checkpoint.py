"""Reads safetensors files one tensor at a time."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import ConfigError
from specdec.models.files import model_folder

_SAMPLE_BYTES = 1024
_SAMPLES_PER_FILE = 4096


class TensorSource(ABC):
    """Tensors under the names that transformers gives them."""

    name: str

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor, which must have this shape."""

    @abstractmethod
    def digest(self) -> str:
        """Tells one set of weights from another."""


class Checkpoint(TensorSource):
    """Tensors are mapped, not copied: a slice costs only the pages it covers, until it is dropped."""

    def __init__(self, model: str) -> None:
        self.name = model
        self._paths = sorted(model_folder(model, with_weights=True).glob("model*.safetensors"))
        if not self._paths:
            raise ConfigError(f"{model} has no model.safetensors; pickled weights are never loaded")
        self._files = {name: path for path in self._paths for name in _tensor_names(path)}

    def names(self) -> set[str]:
        return set(self._files)

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        with safe_open(self._files[name], "pt") as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"{self.name}: {name} has shape {tuple(tensor.shape)}, but its config says {shape}")
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ConfigError(f"{self.name}: {name} holds {tensor.dtype}, which is not supported")
        return tensor

    def digest(self) -> str:
        """Hashes evenly spread samples of each file: all of a 72B model would take minutes."""
        digest = hashlib.sha256()
        for path in self._paths:
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()


def _tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            return file.keys()
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from error
