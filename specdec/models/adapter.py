"""A PEFT LoRA adapter, merged into each tensor as it is read."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from specdec.errors import ConfigError
from specdec.models.checkpoint import Part, TensorSource, map_tensor, tensor_names
from specdec.models.digests import contents_digest
from specdec.models.files import ADAPTER_CONFIG, adapter_weights, read_json
from specdec.models.matrices import dense
from specdec.models.vision.tensors import canonical_name

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
# What follows a module's name in an adapter's file: the tensor of the module that it changes, and its part in that.
_ROLES = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_embedding_A": ("weight", "embedding down"),
    "lora_embedding_B": ("weight", "embedding up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "base_layer.weight": ("weight", "replacement"),
    "base_layer.bias": ("bias", "replacement"),
    "weight": ("weight", "replacement"),
    "bias": ("bias", "replacement"),
}


class Adapted(TensorSource):
    """A changed tensor comes out in fp32, so that it is rounded only once, also where the base is quantised."""

    def __init__(self, base: TensorSource, adapter: str, *, ties_embeddings: bool) -> None:
        self.name = f"{base.name} with the adapter {adapter}"
        self._base = base
        self._path = adapter_weights(adapter)
        self._config = read_json(self._path.with_name(ADAPTER_CONFIG))
        self._stored_names = {name: name for name in base.names()}
        by_canonical_name = {canonical_name(name): name for name in base.names()}
        changes = _group_changes(self._path)
        if ties_embeddings and _HEAD not in by_canonical_name and changes.keys() & {_EMBEDDING, _HEAD}:
            # PEFT changes each of the two by itself, so they are tied no longer.
            self._stored_names[_HEAD] = by_canonical_name[_EMBEDDING]
            by_canonical_name[_HEAD] = _HEAD
        if unknown := changes.keys() - by_canonical_name.keys():
            raise ConfigError(f"{self.name}: the adapter changes {min(unknown)}, which the model does not have")
        self._changes = {by_canonical_name[name]: roles for name, roles in changes.items()}

    def names(self) -> set[str]:
        return set(self._stored_names)

    def read(self, name: str, *shape: int) -> Part:
        part = self._base.read(self._stored_names.get(name, name), *shape)
        if name not in self._changes:
            return part
        stored_names = self._changes[name]
        tensors = {role: map_tensor(self._path, stored).float() for role, stored in stored_names.items()}
        weight = tensors.pop("replacement") if "replacement" in tensors else dense(part).float()
        self.check_shape(name, tuple(weight.shape), shape)
        if not tensors:
            return weight
        module, _ = _module(next(iter(stored_names.values())))  # they all belong to one
        try:
            return self._merge(weight, tensors, module)
        except (KeyError, RuntimeError, ValueError) as error:
            shapes = ", ".join(f"{stored_names[role]} {tuple(tensor.shape)}" for role, tensor in tensors.items())
            raise ConfigError(f"{self.name}: {shapes} do not fit {name} {shape}: {error}") from error

    def read_slice(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Part:
        if name in self._changes:
            return super().read_slice(name, shape, rows, columns)
        return self._base.read_slice(self._stored_names.get(name, name), shape, rows, columns)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._base.shape(self._stored_names.get(name, name))

    def digest(self) -> str:
        return self._base.digest() + contents_digest([self._path, self._path.with_name(ADAPTER_CONFIG)])

    def _merge(self, weight: Tensor, tensors: dict[str, Tensor], module: str) -> Tensor:
        is_embedding = "embedding down" in tensors
        down, up = (tensors[f"embedding {role}" if is_embedding else role] for role in ("down", "up"))
        rank = self._setting("r", "rank_pattern", module)
        if len(down) != rank:
            raise ValueError(f"the adapter's config says rank {rank}")
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        change = (up @ down) * (alpha / divisor)
        by_output = weight.T if is_embedding else weight
        if change.shape != by_output.shape:
            raise ValueError("it was made for another model")
        merged = by_output + change
        if "magnitude" in tensors:  # DoRA
            merged *= (tensors["magnitude"] / merged.norm(dim=1))[:, None]
        return merged.T if is_embedding else merged

    def _setting(self, key: str, patterns_key: str, module: str) -> Any:
        for pattern, value in (self._config.get(patterns_key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._config[key]


def _module(stored_name: str) -> tuple[str, str]:
    """The module that a tensor of the adapter belongs to, and the rest of its name."""
    name = stored_name.removeprefix("base_model.model.")
    ending = next((ending for ending in _ROLES if name.endswith(f".{ending}")), "")
    if not ending or re.search(r"\.(lora_|token_adapter)", name.removesuffix(ending)):
        raise ConfigError(f"an adapter's tensor {stored_name} is not supported")
    return name.removesuffix(f".{ending}"), ending


def _group_changes(path: Path) -> dict[str, dict[str, str]]:
    """By the canonical name of each changed tensor, the adapter's tensors by their roles."""
    changes: dict[str, dict[str, str]] = defaultdict(dict)
    for stored_name in tensor_names(path):
        module, ending = _module(stored_name)
        kind, role = _ROLES[ending]
        changes[canonical_name(f"{module}.{kind}")][role] = stored_name
    if not changes:
        raise ConfigError(f"{path} holds no tensors")
    return changes
