"""How a product is cut into programs. Only `steps_per_part` decides bits, and it never sees the row count."""

from typing import NamedTuple

import torch
from triton import cdiv

from specdec.kernels.cuda.activations import operand_type
from specdec.kernels.cuda.packing import count_steps, step_channels
from specdec.kernels.formats import Layout
from specdec.kernels.interface import Matrix

MAX_PARTS = 8
_MULTIPROCESSORS = 132  # an H100's; on another GPU the cuts are merely less apt
RESIDENT_PROGRAMS = 3 * _MULTIPROCESSORS
_SHORTEST_PART = 512  # channels; a shorter one would end before its pipeline had filled


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int


# By weight bits and operand type, then by the most rows that they serve. Weights take the tensor cores' 64-high
# side. The narrowest tiles keep about 40 KB of weights in flight, and three of them fit in a multiprocessor.
# With 4 bits they are twice as high, or they would read as many bytes of activations as of weights.
_TILES: dict[tuple[int, torch.dtype], dict[int | None, Tile]] = {
    (32, torch.float32): {None: Tile(64, 16, 4, 2)},
    (16, torch.bfloat16): {16: Tile(64, 16, 4, 6), 128: Tile(64, 64, 4, 4), None: Tile(128, 128, 8, 4)},
    (8, torch.int8): {48: Tile(64, 16, 4, 6), None: Tile(128, 64, 8, 3)},
    (4, torch.bfloat16): {16: Tile(128, 16, 4, 5), 128: Tile(128, 64, 8, 3), None: Tile(128, 128, 8, 3)},
    (4, torch.int8): {48: Tile(128, 16, 4, 5), None: Tile(128, 64, 8, 3)},
}


def choose_tile(weight: Matrix, rows: int) -> Tile:
    operand = operand_type(weight)
    is_unpacked = weight.format.layout in (Layout.NIBBLES, Layout.FP8)  # in registers, whatever its bits
    tiles = _TILES[4 if is_unpacked else weight.format.bits, operand]
    return next(tile for limit, tile in tiles.items() if limit is None or rows <= limit)


def steps_per_part(weight: Matrix) -> int:
    """Splits the sum over channels so that a single row has programs for the whole GPU, in one wave."""
    programs = cdiv(weight.outputs, choose_tile(weight, 1).outputs)
    parts = max(1, min(RESIDENT_PROGRAMS // programs, MAX_PARTS))
    return max(cdiv(count_steps(weight), parts), _SHORTEST_PART // step_channels(weight.format))


def spreads_parts(tile_count: int, rows: int) -> bool:
    """Whether each part gets a program. If not, one program sums a tile's parts in turn, to the same bits."""
    return tile_count < (RESIDENT_PROGRAMS if rows <= 64 else _MULTIPROCESSORS)
