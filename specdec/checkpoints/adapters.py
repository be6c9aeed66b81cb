"""Reads a PEFT LoRA adapter that requests choose, and that therefore stays apart from the model's weights."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.digests import contents_digest
from specdec.checkpoints.files import ADAPTER_CONFIG, adapter_settings, adapter_weights
from specdec.checkpoints.lora import group_changes, module_of
from specdec.checkpoints.tensors import map_tensor
from specdec.errors import ConfigError
from specdec.kernels.low_rank import MAX_RANK

# Neither a table, nor in a vision tower, nor in an expert.
_PROJECTION = re.compile(r"model\.layers\.(\d+)\.(?!.*experts?\.).+|model\.per_layer_model_projection")


class Pair(NamedTuple):
    """A module's weight grows by `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float


def adapter_digest(adapter: str) -> str:
    adapter_settings(adapter)  # refuses what is no adapter, before its weights are fetched
    path = adapter_weights(adapter)
    return contents_digest([path, path.with_name(ADAPTER_CONFIG)])


def check_adapter(adapter: str, architecture: Architecture) -> int:
    """Refuses one that requests cannot choose, as far as that shows without the model. Returns its bytes in bf16."""
    pairs = read_pairs(adapter, architecture).values()
    return sum(pair.down.numel() + pair.up.numel() for pair in pairs) * torch.bfloat16.itemsize


def read_pairs(adapter: str, architecture: Architecture) -> dict[str, Pair]:
    """By the canonical name of each module that it changes. The tensors are mapped."""
    settings = adapter_settings(adapter)
    path = adapter_weights(adapter)
    if settings.uses_dora:
        raise needs_merging(adapter, "uses DoRA")
    pairs = {}
    for name, roles in sorted(group_changes(path).items()):
        if roles.keys() - {"down", "up"}:
            raise needs_merging(adapter, f"changes {name}")
        if len(roles) == 1:
            raise ConfigError(f"the adapter {adapter} has only one of the two matrices for {name}")
        module, _ = module_of(roles["down"])
        down, up = (_matrix(path, roles[role]) for role in ("down", "up"))
        if problem := settings.problem_with(module, len(down)):
            raise ConfigError(f"the adapter {adapter} cannot change {module}: {problem}")
        if up.shape[1] != len(down):
            raise ConfigError(f"the adapter {adapter} has matrices of different ranks for {module}")
        if not up.any():  # as it starts. Training on text alone leaves a vision tower's so.
            continue
        if not (place := _PROJECTION.fullmatch(name.removesuffix(".weight"))):
            raise needs_merging(adapter, f"changes {name}")
        if len(down) > MAX_RANK:
            raise needs_merging(adapter, f"has a rank above {MAX_RANK}")
        if int(place[1] or 0) >= len(architecture.layers) or architecture.hidden_size not in (len(up), down.shape[1]):
            raise ConfigError(f"the adapter {adapter} was made for another model: its {module} does not fit")
        pairs[place[0]] = Pair(down, up, settings.scale(module))
    return pairs


def needs_merging(adapter: str, reason: str) -> ConfigError:
    return ConfigError(
        f"the adapter {adapter} {reason}, so it cannot share a model with others: "
        "give it a model of its own, as `verifier.adapter`"
    )


def _matrix(path: Path, name: str) -> Tensor:
    tensor = map_tensor(path, name)
    if tensor.ndim != 2 or not tensor.is_floating_point() or not tensor.float().isfinite().all():
        raise ConfigError(f"{path}: {name} is no matrix of finite numbers")
    return tensor
