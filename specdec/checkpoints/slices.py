"""Reads a slice of a matrix in a safetensors file, in large sequential reads.

A mapped file comes in by page faults, a few kilobytes each, which takes a network volume far longer.
"""

import json
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from specdec.errors import ConfigError

_BYTES_AT_ONCE = 16 << 20


def read_slice(path: Path, name: str, like: Tensor, rows: slice, columns: slice) -> Tensor:
    """`like` has the whole matrix's shape and type. No other rows are read.

    The columns are too short for a read each, so whole rows pass through a buffer.
    """
    num_rows, num_columns = like.shape
    row_bytes = num_columns * like.itemsize
    out = torch.empty(like[rows, columns].shape, dtype=like.dtype)
    is_whole_width = out.shape[1] == num_columns
    with path.open("rb") as file:
        first_row, _, _ = rows.indices(num_rows)
        file.seek(_offset(file, name) + first_row * row_bytes)
        for block in out.split(max(1, _BYTES_AT_ONCE // row_bytes)):
            stored = block if is_whole_width else torch.empty(len(block), num_columns, dtype=like.dtype)
            if file.readinto(stored.view(torch.uint8).numpy().data) < stored.nbytes:
                raise ConfigError(f"{path} is damaged or incomplete: it ends within {name}")
            if not is_whole_width:
                block.copy_(stored[:, columns])
    return out


def _offset(file: BinaryIO, name: str) -> int:
    """The library would read a whole tensor for a slice of it, and does not say where one lies."""
    header_bytes = int.from_bytes(file.read(8), "little")
    start, _ = json.loads(file.read(header_bytes))[name]["data_offsets"]
    return 8 + header_bytes + start
