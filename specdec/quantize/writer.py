"""Writes a compressed-tensors checkpoint a shard at a time."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized import pack_to_int32
from safetensors.torch import save_file
from torch import Tensor

from specdec.checkpoints.files import ADAPTER_CONFIG, read_json, small_files
from specdec.quantize.grids import Grid, Scheme

_SHARD_BYTES = 1 << 30
_TOWER = "vision|visual|connector|projector|audio"


class Writer:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._folder = folder
        self._dtype = dtype
        self._pending: dict[str, Tensor] = {}
        self._weight_map: dict[str, str] = {}
        self._total_bytes = 0
        self._modules: dict[Scheme, list[str]] = defaultdict(list)

    def add(self, name: str, tensor: Tensor) -> None:
        if sum(each.nbytes for each in self._pending.values()) >= _SHARD_BYTES:
            self._flush()
        self._pending[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def add_quantized(self, module: str, scheme: Scheme, codes: Tensor, grid: Grid) -> None:
        self._modules[scheme].append(module)
        self.add(f"{module}.weight_packed", pack_to_int32(codes, scheme.bits))
        self.add(f"{module}.weight_scale", grid.scales.to(self._dtype))
        self.add(f"{module}.weight_shape", torch.tensor(codes.shape))
        if scheme.has_zero_points:
            zero_points = pack_to_int32(grid.zero_points.to(torch.int8), scheme.bits, packed_dim=0)
            self.add(f"{module}.weight_zero_point", zero_points)

    def finish(self, original: Path, *, has_tower: bool) -> None:
        """Adds the index, and the small files of the original."""
        self._flush()
        for path in small_files(original):
            if path.name != ADAPTER_CONFIG and not path.name.endswith(".index.json"):
                target = self._folder / path.relative_to(original)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        config = read_json(original / "config.json")
        for key in "transformers_weights", "gguf_quantization":
            config.pop(key, None)
        config["quantization_config"] = self._quantization_config(has_tower=has_tower)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._weight_map}
        (self._folder / "config.json").write_text(json.dumps(config, indent=2))
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        for name in set(self._weight_map.values()):  # safetensors leaves them to their owner alone, whatever the umask
            shutil.copymode(self._folder / "config.json", self._folder / name)

    def _flush(self) -> None:
        name = f"model-{len(set(self._weight_map.values())) + 1:05}.safetensors"
        save_file(self._pending, self._folder / name, metadata={"format": "pt"})
        self._weight_map |= dict.fromkeys(self._pending, name)
        self._total_bytes += sum(tensor.nbytes for tensor in self._pending.values())
        self._pending = {}

    def _quantization_config(self, *, has_tower: bool) -> dict[str, Any]:
        def target(module: str) -> str:
            if not has_tower:
                return module
            # Each program that loads a video model puts its own prefix before the layers.
            return rf"re:(?!.*({_TOWER}|mtp)).*\.{re.escape(module[module.index('layers.') :])}$"

        groups = {}
        for number, (scheme, modules) in enumerate(self._modules.items()):
            weights = {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": not scheme.has_zero_points,
                "strategy": "group" if scheme.group_size else "channel",
                "group_size": scheme.group_size,
            }
            targets = list(map(target, modules))
            groups[f"group_{number}"] = {"targets": targets, "weights": weights, "format": "pack-quantized"}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ["lm_head", f"re:.*({_TOWER}).*"] if has_tower else ["lm_head"],
        }
