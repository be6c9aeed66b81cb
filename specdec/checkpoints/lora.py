"""A PEFT LoRA adapter, merged into each tensor as it is read."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from specdec.checkpoints.digests import contents_digest
from specdec.checkpoints.files import ADAPTER_CONFIG, adapter_settings, adapter_weights
from specdec.checkpoints.matrices import dense
from specdec.checkpoints.tensors import Part, TensorSource, map_tensor, tensor_names
from specdec.checkpoints.towers import canonical_name
from specdec.errors import ConfigError

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_TABLES = {_EMBEDDING, _HEAD}
_FP64_BITS = 53
_ROWS_AT_ONCE = 256
# What follows a module's name in an adapter's file: the tensor of the module that it changes, and its part in that.
_ROLES = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_embedding_A": ("weight", "embedding down"),
    "lora_embedding_B": ("weight", "embedding up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "token_adapter.trainable_tokens_delta": ("weight", "rows"),
    "token_adapter.base_layer.weight": ("weight", "replacement"),
    "base_layer.weight": ("weight", "replacement"),
    "base_layer.bias": ("bias", "replacement"),
    "modules_to_save.weight": ("weight", "replacement"),
    "weight": ("weight", "replacement"),
    "bias": ("bias", "replacement"),
}


class Adapted(TensorSource):
    """A changed tensor comes out in fp32, so that it is rounded only once, also where the base is quantised."""

    def __init__(self, base: TensorSource, adapter: str, *, ties_embeddings: bool) -> None:
        self.name = f"{base.name} with the adapter {adapter}"
        self._base = base
        self._path = adapter_weights(adapter)
        self._settings = adapter_settings(adapter)
        self._stored_names = {name: name for name in base.names()}
        by_canonical_name = {canonical_name(name): name for name in base.names()}
        changes = group_changes(self._path)
        if ties_embeddings and changes.keys() & _TABLES:
            if rows := changes.get(_EMBEDDING, {}).get("rows"):  # PEFT saves only one set, if both tables take it
                changes[_HEAD].setdefault("rows", rows)
            if self._settings.keeps_tables_tied and not changes.keys() >= _TABLES:
                raise ConfigError(f"{self.name}: the adapter sets ensure_weight_tying, but changes only one table")
            _share_base_table(changes)
            if _HEAD not in by_canonical_name:  # PEFT changes each of the two by itself, so they are tied no longer
                self._stored_names[_HEAD] = by_canonical_name[_EMBEDDING]
                by_canonical_name[_HEAD] = _HEAD
        if unknown := changes.keys() - by_canonical_name.keys():
            raise ConfigError(f"{self.name}: the adapter changes {min(unknown)}, which the model does not have")
        self._changes = {by_canonical_name[name]: roles for name, roles in changes.items()}

    def names(self) -> set[str]:
        return set(self._stored_names)

    def read(self, name: str, *shape: int) -> Part:
        read_base = partial(self._base.read, self._stored_names.get(name, name), *shape)
        if name not in self._changes:
            return read_base()
        stored_names = self._changes[name]
        tensors = {role: map_tensor(self._path, stored).float() for role, stored in stored_names.items()}
        weight = tensors.pop("replacement") if "replacement" in tensors else dense(read_base()).float()
        self.check_shape(name, tuple(weight.shape), shape)
        if not tensors:
            return weight
        module, _ = module_of(stored_names[next(iter(tensors))])  # they all belong to one
        try:
            return self._merge(weight, tensors, module)
        except (KeyError, IndexError, RuntimeError, TypeError, ValueError) as error:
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
        if "rows" in tensors:
            return weight.index_copy(0, torch.tensor(self._settings.trained_tokens(module)).long(), tensors["rows"])
        is_embedding = "embedding down" in tensors
        down, up = (tensors[f"embedding {role}" if is_embedding else role] for role in ("down", "up"))
        if problem := self._settings.problem_with(module, len(down)):
            raise ValueError(problem)
        if self._settings.uses_dora != ("magnitude" in tensors):
            raise ValueError(f"the adapter's config says use_dora {self._settings.uses_dora}")
        by_output = weight.T if is_embedding else weight
        if (len(up), down.shape[1]) != by_output.shape:
            raise ValueError("it was made for another model")
        merged = torch.empty_like(by_output)
        columns = _rounded_for_exact_sums(down.T).T
        for start in range(0, len(merged), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            change = (_rounded_for_exact_sums(up[rows]) @ columns).float()
            merged[rows] = by_output[rows] + change * self._settings.scale(module)
            if self._settings.uses_dora:
                norms = _rounded_for_exact_sums(merged[rows]).square().sum(1).sqrt().float()
                merged[rows] *= (tensors["magnitude"].view(len(merged))[rows] / norms)[:, None]
        return merged.T if is_embedding else merged


def _rounded_for_exact_sums(rows: Tensor) -> Tensor:
    """In fp64, with so few bits that the dot product of two such rows is never rounded.

    It is then the same in any order, so neither the number of threads nor the processor decides a bit of it.
    """
    bits = (_FP64_BITS - rows.shape[1].bit_length()) // 2
    exponents = rows.abs().amax(1).frexp().exponent.tolist()
    steps = torch.tensor([math.ldexp(1, exponent - bits) for exponent in exponents], dtype=torch.float64)[:, None]
    return (rows / steps).round() * steps


def module_of(stored_name: str) -> tuple[str, str]:
    """The module that a tensor of the adapter belongs to, and the rest of its name."""
    name = stored_name.removeprefix("base_model.model.")
    ending = next((ending for ending in _ROLES if name.endswith(f".{ending}")), "")
    if not ending or re.search(r"\.(lora_|token_adapter)", name.removesuffix(ending)):
        raise ConfigError(f"an adapter's tensor {stored_name} is not supported")
    return name.removesuffix(f".{ending}"), ending


def _share_base_table(changes: dict[str, dict[str, str]]) -> None:
    """PEFT saves the table that it adapts, and loads it into the one tensor that a tied model has."""
    for table, other in (_EMBEDDING, _HEAD), (_HEAD, _EMBEDDING):
        stored_name = changes.get(table, {}).get("replacement", "")
        if stored_name.endswith(".base_layer.weight"):
            changes.setdefault(other, {}).setdefault("replacement", stored_name)


def group_changes(path: Path) -> dict[str, dict[str, str]]:
    """By the canonical name of each changed tensor, the adapter's tensors by their roles."""
    changes: dict[str, dict[str, str]] = defaultdict(dict)
    for stored_name in tensor_names(path):
        if ".original_module." in stored_name:  # beside a resized table in `modules_to_save`, which replaces it
            continue
        module, ending = module_of(stored_name)
        kind, role = _ROLES[ending]
        changes[canonical_name(f"{module}.{kind}")][role] = stored_name
    if not changes:
        raise ConfigError(f"{path} holds no tensors")
    return changes
