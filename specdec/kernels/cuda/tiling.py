"""How a product's outputs and rows are cut into programs. Nothing here decides a bit, so a GPU's timings may choose."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from specdec.kernels.cuda.activations import operand_type
from specdec.kernels.cuda.packing import format_constants
from specdec.kernels.cuda.parts import count_parts
from specdec.kernels.formats import Layout
from specdec.kernels.interface import Matrix


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int
    uses_tma: bool = False
    prepares_input: bool = False  # as every tile with a limit on its rows does, so that decoding has fewer kernels

    @property
    def holds_one_part(self) -> bool:
        """A second sum of this size would not fit in the registers."""
        return self.outputs * self.rows > 128 * 128


Tiles = dict[int | None, Tile]  # by the most rows that they serve
TUNED: dict[Hashable, Tiles] = {}  # by `kind_of`

# By weight bits (4 for all nibbles) and operand type, then by the most rows that they serve. The first of each list
# serves until they have been timed. Weights take the tensor cores' 64-high side. The narrowest tiles keep about 40 KB
# of weights in flight, and three of them fit in a multiprocessor. With 4 bits they are twice as high, or they would
# read as many bytes of activations as of weights.
_CANDIDATES: dict[tuple[int, torch.dtype], dict[int | None, list[Tile]]] = {
    (32, torch.float32): {128: [Tile(64, 16, 4, 2)], None: [Tile(64, 16, 4, 2)]},
    (16, torch.bfloat16): {
        16: [Tile(64, 16, 4, 6), Tile(64, 16, 4, 4), Tile(128, 16, 4, 5)],
        128: [Tile(64, 64, 4, 4), Tile(128, 64, 8, 4), Tile(128, 128, 8, 4)],
        None: [Tile(128, 128, 8, 4), Tile(128, 128, 8, 5, True), Tile(128, 256, 8, 4, True)],
    },
    (8, torch.float8_e4m3fn): {
        16: [Tile(64, 16, 4, 6), Tile(64, 16, 4, 4), Tile(128, 16, 4, 5)],
        128: [Tile(64, 64, 4, 4), Tile(128, 64, 8, 4)],
        None: [Tile(128, 64, 8, 4), Tile(128, 64, 8, 4, True), Tile(128, 128, 8, 5, True)],
    },
    (8, torch.bfloat16): {16: [Tile(64, 16, 4, 6)], 128: [Tile(128, 64, 8, 3)], None: [Tile(128, 64, 8, 3)]},
    (8, torch.int8): {
        48: [Tile(64, 16, 4, 6), Tile(64, 16, 4, 4)],
        128: [Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)],
        None: [Tile(128, 64, 8, 3), Tile(128, 64, 8, 4, True)],
    },
    (4, torch.bfloat16): {
        16: [Tile(128, 16, 4, 5), Tile(128, 16, 8, 5), Tile(64, 16, 4, 6)],
        128: [Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)],
        None: [Tile(128, 128, 8, 3), Tile(128, 128, 8, 4, True), Tile(128, 256, 8, 3, True)],
    },
    (4, torch.int8): {
        48: [Tile(128, 16, 4, 5), Tile(128, 16, 8, 5), Tile(64, 16, 4, 6)],
        128: [Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)],
        None: [Tile(128, 64, 8, 3), Tile(128, 64, 8, 4, True)],
    },
}


def candidates(weight: Matrix, has_tma: bool) -> dict[int | None, list[Tile]]:
    is_cut = count_parts(weight) > 1
    return {
        limit: [
            tile._replace(prepares_input=limit is not None)
            for tile in tiles
            if (has_tma or not tile.uses_tma) and not (is_cut and tile.holds_one_part)
        ]
        for limit, tiles in _table(weight).items()
    }


def default_tile(weight: Matrix, rows: int) -> Tile:
    limit, (tile, *_) = next(entry for entry in _table(weight).items() if _serves(entry[0], rows))
    return tile._replace(prepares_input=limit is not None)


def choose_tile(weight: Matrix, rows: int) -> Tile:
    tuned = TUNED.get(kind_of(weight), {})
    return next((tile for limit, tile in tuned.items() if _serves(limit, rows)), None) or default_tile(weight, rows)


def kind_of(weight: Matrix) -> tuple[Hashable, ...]:
    """The GPU, and then all that a product's code and time depend on."""
    types = tuple(tensor.dtype for tensor in weight.tensors)
    rounding = weight.activation_bits, weight.is_rotated, weight.order is None
    form = format_constants(weight), weight.format.codebook
    return weight.codes[0].device, weight.outputs, weight.stored_channels, count_parts(weight), types, rounding, form


def _table(weight: Matrix) -> dict[int | None, list[Tile]]:
    return _CANDIDATES[4 if weight.format.layout is Layout.NIBBLES else weight.format.bits, operand_type(weight)]


def _serves(limit: int | None, rows: int) -> bool:
    return limit is None or rows <= limit
