"""Reads safetensors files one tensor at a time."""

import re
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.architectures.keys import Keys
from specdec.checkpoints.digests import contents_digest
from specdec.checkpoints.files import model_folder, read_json, weight_files
from specdec.checkpoints.formats.methods import find_method, find_settings
from specdec.checkpoints.slices import read_slice
from specdec.errors import ConfigError
from specdec.kernels.coded import Coded

Part = Tensor | Coded

_PART_OF_A_WEIGHT = re.compile(
    r"(.+?)\.(weight\..+|weight_(?:packed|scale|scale_inv|shape|zero_point|g_idx)|qweight|qzeros|scales|g_idx)"
)
# Activations are scaled as they come, and the KV cache is not quantised.
_ACTIVATION_SCALE = re.compile(r".+(\.|_proj_)(input|output|activation|q|k|v|kv)_(scale|zero_point|scale_ub)")
# By the ending of the stack of gates and ups, that of the downs.
_STACKS = {"experts.gate_up_proj": "experts.down_proj", "input_linear.weight": "output_linear.weight"}
_SCALES_OF_A_STACK = re.compile(rf"(.+)\.({'|'.join(_STACKS)})(_scale|_scale_inv)")


class TensorSource(ABC):
    """Tensors under the names that transformers gives them."""

    name: str

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def read(self, name: str, *shape: int) -> Part:
        """The tensor, which must have this shape. Only a quantised checkpoint's matrices are not tensors."""

    def read_slice(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Part:
        """Of a matrix. A source that can do so leaves the other rows unread, and maps nothing."""
        return self.read(name, *shape)[rows, columns]

    @abstractmethod
    def digest(self) -> str:
        """Tells one set of weights from another."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]:
        """As it is stored; empty if there is no such tensor."""

    def check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise ConfigError(f"{self.name}: {name} has shape {found}, but its config says {expected}")

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @cached_property
    def _names(self) -> set[str]:
        return self.names()


class Checkpoint(TensorSource):
    """`read` maps a tensor: it costs only the pages that are touched, until it is dropped."""

    def __init__(self, model: str) -> None:
        self.name = model
        self.paths = weight_files(model)
        self._files = {name: path for path in self.paths for name in tensor_names(path)}
        config = model_folder(model) / "config.json"
        self._settings = find_settings(read_json(config) if config.is_file() else {})
        self._in_stacks: dict[str, tuple[str, int, bool]] = {}  # the stack, the expert, and whether it lies by input
        matches = filter(None, map(_SCALES_OF_A_STACK.fullmatch, self._files))
        stacks = {name for match in matches for name in self._unstack(*match.groups())}
        self._plain: set[str] = set()
        self._quantized: dict[str, list[str]] = {}  # by a weight's name, the last names of the tensors that hold it
        for name in self._files.keys() - stacks | self._in_stacks.keys():
            if match := _PART_OF_A_WEIGHT.fullmatch(name):
                self._quantized.setdefault(f"{match[1]}.weight", []).append(match[2])
            elif not (self._settings and _ACTIVATION_SCALE.fullmatch(name)):
                self._plain.add(name)

    def names(self) -> set[str]:
        return self._plain | self._quantized.keys()

    def read(self, name: str, *shape: int) -> Part:
        if name not in self:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        part = self._decode(name, shape) if name in self._quantized else self._map(name)
        if isinstance(part, Tensor) and not _has_usable_type(name, part):
            raise ConfigError(f"{self.name}: {name} holds {part.dtype} without scales, which is not supported")
        self.check_shape(name, tuple(part.shape), shape)
        return part

    def read_slice(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Part:
        whole = self.read(name, *shape)
        if name in self._quantized or isinstance(whole, Coded):
            return whole[rows, columns]
        return read_slice(self._files[name], name, whole, rows, columns)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._map(name).shape) if name in self._files else ()

    def digest(self) -> str:
        return contents_digest(self.paths)

    def _decode(self, name: str, shape: tuple[int, ...]) -> Part:
        module = name.removesuffix(".weight")
        if not self._settings:
            raise ConfigError(f"{self.name}: {name} is quantised, but config.json has no quantization_config")
        last_names = self._quantized[name] + (["weight"] if name in self._plain else [])
        tensors = Keys({last_name: self._map(f"{module}.{last_name}") for last_name in last_names})
        try:
            part = find_method(self._settings).decode(tensors, shape, self._settings)
        except (KeyError, StopIteration, RuntimeError, ValueError, IndexError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise ConfigError(f"{self.name}: the quantisation state of {name} is damaged: {cause}") from error
        for last_name, tensor in tensors.unread("weight_shape").items():
            if tensor.float().any():
                raise ConfigError(f"{self.name}: its quantisation method has no use for {module}.{last_name}")
        return part

    def _unstack(self, block: str, first_stack: str, scales: str) -> list[str]:
        """Shows a layer's FP8 stacks as a quantised module for each expert. Returns the tensors that those replace."""
        stacks = {"gate_up_proj": f"{block}.{first_stack}", "down_proj": f"{block}.{_STACKS[first_stack]}"}
        gate_up, down = map(self.shape, stacks.values())
        for stack in stacks.values():
            if len(self.shape(stack)) != 3 or self.shape(stack + scales)[:1] != gate_up[:1]:
                raise ConfigError(f"{self.name}: {stack} and {stack}{scales} must each hold all of a layer's experts")
        is_by_input = gate_up[1:] != (2 * down[2], down[1])
        for (module, stack), expert, ending in product(stacks.items(), range(gate_up[0]), ("", scales)):
            self._in_stacks[f"{block}.experts.{expert}.{module}.weight{ending}"] = stack + ending, expert, is_by_input
        return [stack + ending for stack in stacks.values() for ending in ("", scales)]

    def _map(self, name: str) -> Tensor:
        if name not in self._in_stacks:
            return map_tensor(self._files[name], name)
        stack, expert, is_by_input = self._in_stacks[name]
        tensor = self._map(stack)[expert]
        return tensor.mT if is_by_input and tensor.ndim == 2 else tensor


class Renamed(TensorSource):
    """Some of a source's tensors, under other names."""

    def __init__(self, source: TensorSource, stored_names: dict[str, str]) -> None:
        self.name = source.name
        self._source = source
        self._stored_names = stored_names

    def names(self) -> set[str]:
        return set(self._stored_names)

    def read(self, name: str, *shape: int) -> Part:
        return self._source.read(self._stored_name(name), *shape)

    def read_slice(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Part:
        return self._source.read_slice(self._stored_name(name), shape, rows, columns)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._source.shape(self._stored_names[name]) if name in self._stored_names else ()

    def digest(self) -> str:
        return self._source.digest()

    def _stored_name(self, name: str) -> str:
        if name not in self._stored_names:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        return self._stored_names[name]


def map_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def tensor_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            return file.keys()
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged or incomplete: {error}") from error


def _has_usable_type(name: str, tensor: Tensor) -> bool:
    if name.endswith(("_blocks", "_scales")):  # MXFP4
        return tensor.dtype == torch.uint8
    if name.endswith("d2t"):  # a draft head's map of tokens
        return True
    return tensor.is_floating_point() and tensor.itemsize >= 2
