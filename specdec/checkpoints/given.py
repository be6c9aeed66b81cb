"""Tensors that a program hands over, in place of a checkpoint's files."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.disk_cache import json_digest
from specdec.checkpoints.tensors import TensorSource
from specdec.checkpoints.towers import canonical_name
from specdec.errors import ConfigError
from specdec.validation import quote

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

# As safetensors spells them, in the order in which it writes them.
_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class GivenTensors(TensorSource):
    name = "the given tensors"

    def __init__(self, pairs: NamedTensors, architecture: Architecture) -> None:
        """Reads them all, so whatever `pairs` raises comes before anything has changed."""
        if architecture.is_quantized:
            raise ConfigError("this model's checkpoint is quantised, so its new weights have to come from a folder")
        self._architecture = architecture
        self._tensors: dict[str, Tensor] = {}
        for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
            match pair:
                case str(name), Tensor() as tensor if tensor.dtype in _TYPES and not tensor.is_meta:
                    if name in self._tensors:
                        raise ConfigError(f"{self.name}: {quote(name)} comes twice")
                    # A generator may fill one buffer again and again.
                    may_change = isinstance(pairs, Iterator) and not isinstance(tensor, torch.nn.Parameter)
                    self._tensors[name] = tensor.detach().to("cpu", copy=may_change).contiguous()
                case str(name), _:
                    raise ConfigError(f"{self.name}: {quote(name)} is not a tensor of 16 to 64-bit floats")
                case _:
                    raise ConfigError(f"{self.name}: expected pairs of a name and a tensor, not {type(pair).__name__}")
        if architecture.ties_embeddings:
            self._drop_tied_head()
        _alive[id(self)] = self

    def named_as(self, checkpoint: TensorSource) -> "GivenTensors":
        """transformers renames a video model's tensors when it loads them, and back again when it saves them."""
        stored = {canonical_name(name): name for name in checkpoint.names()}
        renamed = GivenTensors({}, self._architecture)
        renamed._tensors = {stored.get(canonical_name(name), name): tensor for name, tensor in self._tensors.items()}
        return renamed if len(renamed._tensors) == len(self._tensors) else self  # whose twins the loader will refuse

    def names(self) -> set[str]:
        return set(self._tensors)

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        self.check_shape(name, self.shape(name), shape)
        return self._tensors[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape) if name in self._tensors else ()

    def digest(self) -> str:
        """That of the one file which transformers would save them in."""
        order = sorted(self._tensors.items(), key=lambda pair: (list(_TYPES).index(pair[1].dtype), pair[0]))
        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        start = 0
        for name, tensor in order:
            offsets = [start, start := start + tensor.nbytes]
            entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        digest = hashlib.sha256(len(header).to_bytes(8, "little") + header)
        for _, tensor in order:
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return json_digest([digest.hexdigest()])

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Rank 0 pickles its calls, but here the other ranks are threads, and need no copy."""
        return _find, (id(self),)

    def _drop_tied_head(self) -> None:
        """A state dict has the table under both names, and a checkpoint under one."""
        stored = {canonical_name(name): name for name in self._tensors}
        table, head = stored.get("model.embed_tokens.weight"), stored.get("lm_head.weight")
        if table and head and torch.equal(self._tensors[table], self._tensors[head]):
            del self._tensors[head]


_alive = WeakValueDictionary[int, GivenTensors]()


def _find(key: int) -> GivenTensors:
    return _alive[key]
