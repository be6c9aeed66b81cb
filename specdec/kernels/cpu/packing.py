"""The CPU's weight layout, and the memory that holds it.

A matrix is a run of panels of 32 outputs, and a panel a run of groups of 32 channels. A group is lines of 128 bytes,
which are dealt out in turn to planes: four for floats, and one for each bit of an integer. A *round* is one line of
each plane, and the codes' shape is [planes, rounds, bytes]. A product reads them front to back, as it does each
factor, whose shape is [panels, runs of channels, 32 outputs]. A line holds, by the layout:

    fp32, bf16, bytes   a 32-bit word for each output, with its next 1, 2 or 4 channels
    fp16, fp8           2 or 4 channels in turn, each with all the outputs
    nibbles             a word for each output. Its low nibbles hold four channels and its high nibbles the next four.

Nibbles count from zero. A code of more than four bits has its highest four there, and each further bit takes one more
plane. In those, a word's four bytes again hold four channels at a time, from their lowest bits up.

Compressed bf16 has three lines in place of every four. The first holds the low bytes of two of them, and the second
those of the other two. Those two lines take turns by the processor's vectors, and each such vector holds the low bytes
of two neighbouring ones, eight of each in turn. The third line has a nibble for each of those bytes, the first line's
in its low nibbles, which picks the weight's high byte from its group's table. These lines are dealt out to six planes.
An *escape* corrects a weight whose high byte is not in the table: it is the weight's place in the uncompressed panel,
times 256, plus that byte. -1 ends a panel's escapes.

Some cores read several streams faster than one, and others the reverse. So the planes lie far apart, or else with
`one_stream` the rounds follow each other. Either way, the low nibbles of split bytes lie apart from the high ones.
"""

import contextlib
import math
import mmap
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.coded import Factor, Factors
from specdec.kernels.formats import BF16, SPLIT_INT8, Layout, WeightFormat
from specdec.kernels.interface import Matrix
from specdec.precision import GROUP_SIZE

_PANEL_SIZE = 32
_NUM_PLANES = 4
_LINE = 4 * _PANEL_SIZE  # bytes
_CACHE_LINE = 64
_PLANE_GAP = 17 * _CACHE_LINE  # keeps the planes out of each other's cache sets
_ARENA_BYTES = 256 << 20
_COMPRESSED_BITS = 12
_COMPRESSED_PLANES = 6
_TABLE_SIZE = 16
_MAX_COMPRESSED_INPUTS = 1 << 18  # an escape has 24 bits for its place


class HighBytes(NamedTuple):
    tables: Tensor  # uint8 [panels * groups, 16]
    escapes: Tensor  # int32
    first_escapes: Tensor  # int32 [panels]


@dataclass(frozen=True, kw_only=True)
class CompressedMatrix(Matrix):
    """bf16 in 12 bits a weight, with no loss. See csrc/compressed.h."""

    high_bytes: HighBytes

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.codes, *self.high_bytes


def on_huge_pages(size: int) -> Tensor:
    """Those spare a pass over the weights most of its TLB misses."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every build
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class HugePageArena:
    """Lets small matrices share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        if size >= len(self._free):
            self._free = on_huge_pages(max(size, _ARENA_BYTES))
        taken = self._free[:size]
        aligned_size = math.ceil(size / _CACHE_LINE) * _CACHE_LINE
        self._free = self._free[aligned_size:]
        return taken


def empty_matrix(
    outputs: int,
    inputs: int,
    weight_format: WeightFormat,
    arena: HugePageArena,
    like: Factors | None = None,
    *,
    one_stream: bool,
    compresses: bool,
) -> Matrix:
    """Room for a matrix with factors like these, or else with the scales that csrc/pack.h makes."""
    num_panels = math.ceil(outputs / _PANEL_SIZE)
    num_groups = math.ceil(inputs / GROUP_SIZE)
    is_compressed = compresses and weight_format == BF16 and inputs <= _MAX_COMPRESSED_INPUTS
    stored_bits = weight_format.bits
    num_planes = stored_bits if weight_format.layout >= Layout.BYTES else _NUM_PLANES
    if is_compressed:
        stored_bits, num_planes = _COMPRESSED_BITS, _COMPRESSED_PLANES
    num_rounds = num_panels * num_groups * stored_bits // num_planes
    parts = [_NUM_PLANES, _NUM_PLANES] if weight_format == SPLIT_INT8 else [num_planes]
    if one_stream:
        codes = [arena.allocate(num_rounds * count * _LINE).view(-1, count, _LINE).transpose(0, 1) for count in parts]
    else:
        planes = arena.allocate(num_planes * (num_rounds * _LINE + _PLANE_GAP)).view(num_planes, -1)
        codes = list(planes[:, :-_PLANE_GAP].unflatten(1, (-1, _LINE)).split(parts))

    if is_compressed:
        tables = arena.allocate(num_panels * num_groups * _TABLE_SIZE).view(-1, _TABLE_SIZE)
        none_yet = torch.empty(0, dtype=torch.int32)
        high_bytes = HighBytes(tables, none_yet, none_yet)
        return CompressedMatrix(weight_format, outputs, inputs, tuple(codes), high_bytes=high_bytes)
    if like is None and weight_format.is_scaled:
        like = {"scale": Factor(torch.empty(0, num_groups, dtype=torch.bfloat16), GROUP_SIZE)}
    factors = {}
    for name, (values, span) in (like or {}).items():
        shape = num_panels, values.shape[1], _PANEL_SIZE
        factors[name] = Factor(arena.allocate(math.prod(shape) * values.itemsize).view(values.dtype).view(shape), span)
    return Matrix(weight_format, outputs, inputs, tuple(codes), factors)


def with_escapes(matrix: Matrix, packed: bytes) -> Matrix:
    """Completes a matrix with what the native packer has returned for its blocks."""
    if not isinstance(matrix, CompressedMatrix):
        return matrix
    escapes = np.frombuffer(packed, np.int32)
    ends = np.flatnonzero(escapes == -1) + 1
    first_escapes = torch.tensor([0, *ends[:-1].tolist()], dtype=torch.int32)
    return replace(matrix, high_bytes=HighBytes(matrix.high_bytes.tables, torch.tensor(escapes), first_escapes))


def write_factors(matrix: Matrix, factors: Factors, first_row: int) -> None:
    for name, (values, _) in factors.items():
        panels = _by_panel(values)
        matrix.factors[name].values[first_row // _PANEL_SIZE :][: len(panels)] = panels


def write_by_channel(matrix: Matrix, rows: Tensor, first_row: int) -> None:
    """The layouts fp16 and fp8, which csrc/pack.h does not write."""
    rows = pad(rows.to(matrix.format.dtype), (0, -matrix.inputs % GROUP_SIZE))
    rounds = _by_panel(rows).contiguous().view(torch.uint8).view(-1, _NUM_PLANES, _LINE)
    start = first_row * rows.shape[1] * rows.itemsize // (_NUM_PLANES * _LINE)
    matrix.codes[0][:, start : start + len(rounds)] = rounds.transpose(0, 1)


def _by_panel(rows: Tensor) -> Tensor:
    """[panels, columns, outputs]."""
    return pad(rows, (0, 0, 0, -len(rows) % _PANEL_SIZE)).unflatten(0, (-1, _PANEL_SIZE)).mT
