"""A GGUF model's tensors, under transformers' names and in its order of rows."""

from pathlib import Path

import numpy as np
import torch

from specdec.checkpoints.digests import contents_digest
from specdec.checkpoints.files import model_folder, read_json
from specdec.checkpoints.formats.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from specdec.checkpoints.formats.gguf.index import GGUF_INDEX, Entry
from specdec.checkpoints.tensors import Part, TensorSource
from specdec.errors import ConfigError


class GgufCheckpoint(TensorSource):
    def __init__(self, model: str) -> None:
        self.name = model
        index = read_json(model_folder(model) / GGUF_INDEX)
        self._entries = {name: Entry(**fields) for name, fields in index.items()}

    def names(self) -> set[str]:
        return set(self._entries)

    def read(self, name: str, *shape: int) -> Part:
        if name not in self._entries:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        entry = self._entries[name]
        self.check_shape(name, tuple(entry.shape), shape)
        data = torch.from_numpy(np.fromfile(entry.path, np.uint8, entry.num_bytes, offset=entry.offset))
        if len(data) < entry.num_bytes:
            raise ConfigError(f"{entry.path} is incomplete: it ends within {name}")
        rows = data.view(shape[0], -1)
        if entry.paired_heads:
            rows = rows.unflatten(0, (entry.paired_heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        if entry.type in FLOAT_TYPES:
            tensor = rows.view(FLOAT_TYPES[entry.type]).view(shape)
            return tensor.float() - entry.excess if entry.excess else tensor
        block_type = BLOCK_TYPES[entry.type]
        return block_type.decode(rows.unflatten(1, (-1, block_type.block_bytes)))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name].shape) if name in self._entries else ()

    def digest(self) -> str:
        return contents_digest(sorted({Path(entry.path) for entry in self._entries.values()}))
