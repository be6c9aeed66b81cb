# mypy: allow-untyped-defs
"""The two thin products of the rows' adapters. kernels/low_rank.py has the layout.

A sequence's rows are neighbours, so a tile of rows falls into a few *runs* that each have one adapter. A run is one
product on the tensor cores, as an expert's rows are. While tiles are few, their runs go to different programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.numerics import dot, narrow
from specdec.kernels.cuda.packing import GROUP
from specdec.kernels.low_rank import MAX_RANK, Adaptation

_TILE = tl.constexpr(16)  # rows, and ranks
_CHANNELS = tl.constexpr(128)
_MAX_RANK = tl.constexpr(MAX_RANK)
_ENOUGH_PROGRAMS = 128  # along the rows
_UNSPECIALIZED = ["full", "reduced", "slots", "row_count", "width", "sharers"]


def shrink(x: Tensor, adaptation: Adaptation, out: Tensor) -> None:
    _launch(_shrink, x, out, adaptation, out.shape[1], adaptation.leaves)


def expand(reduced: Tensor, adaptation: Adaptation, out: Tensor) -> None:
    _launch(_expand, out, reduced, adaptation, triton.cdiv(out.shape[1], _CHANNELS.value), reduced.shape[1])


def _launch(kernel, full: Tensor, reduced: Tensor, adaptation: Adaptation, pieces: int, leaves: Tensor | int) -> None:
    rows, width = full.shape
    table, slots, projections, _ = adaptation
    tiles = triton.cdiv(rows, _TILE.value)
    sharers = min(rows, _TILE.value, triton.cdiv(_ENOUGH_PROGRAMS, tiles))
    dtype = tl.float32 if table.dtype == torch.float32 else tl.bfloat16
    kernel[tiles * sharers, len(projections), pieces](
        full, reduced, table.addresses, slots, projections, rows, width, sharers, leaves, dtype,
        **launch_options(full.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _shrink(full, reduced, addresses, slots, projections, row_count, width, sharers, leaves, dtype: tl.constexpr):
    await_inputs()
    rows, own_slots, runs = _runs(slots, row_count, sharers)
    leaf = tl.program_id(2)
    start, stop = tl.load(leaves + leaf), tl.load(leaves + leaf + 1)
    targets = reduced + ((rows * tl.num_programs(2) + leaf) * tl.num_programs(1) + tl.program_id(1)) * _MAX_RANK
    for run in range(tl.program_id(0) % sharers, tl.max(runs) + 1, sharers):
        live = (runs == run)[:, None]
        down, _, rank, _ = _entry(addresses, tl.max(tl.where(runs == run, own_slots, 0)), projections, dtype)
        for first_rank in range(0, rank, _TILE):
            ranks = (first_rank + tl.arange(0, _TILE))[None, :]
            total = tl.full((_TILE, _TILE), 0, tl.float32)
            for first in range(start, stop, _CHANNELS):
                channels = first + tl.arange(0, _CHANNELS)
                x = tl.load(full + rows[:, None] * width + channels[None, :], live & (channels < stop)[None, :], 0.0)
                total = dot(narrow(x, dtype), _weights(down, ranks, rank, channels[:, None], stop), total)
            tl.store(targets[:, None] + ranks, total, live & (ranks < rank))


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _expand(
    full, reduced, addresses, slots, projections, row_count, width, sharers, leaves: tl.constexpr, dtype: tl.constexpr
):
    await_inputs()
    projection = projections + 4 * tl.program_id(1)
    first_output, step, count = tl.load(projection + 1), tl.load(projection + 2), tl.load(projection + 3)
    if tl.program_id(2) * _CHANNELS < count:
        rows, own_slots, runs = _runs(slots, row_count, sharers)
        outputs = (tl.program_id(2) * _CHANNELS + tl.arange(0, _CHANNELS))[None, :]
        sources = reduced + (rows * leaves * tl.num_programs(1) + tl.program_id(1)) * _MAX_RANK
        for run in range(tl.program_id(0) % sharers, tl.max(runs) + 1, sharers):
            live = (runs == run)[:, None]
            _, up, rank, scale = _entry(addresses, tl.max(tl.where(runs == run, own_slots, 0)), projections, dtype)
            total = tl.full((_TILE, _CHANNELS), 0, tl.float32)
            for first_rank in range(0, rank, _TILE):
                ranks = first_rank + tl.arange(0, _TILE)
                x = _sum_leaves(sources[:, None] + ranks[None, :], live & (ranks < rank)[None, :], leaves)
                total = dot(narrow(x, dtype), _weights(up, ranks[:, None], rank, outputs, count), total)
            targets = full + rows[:, None] * width + first_output + outputs * step
            tl.store(targets, total * scale, live & (outputs < count))


@triton.jit
def _runs(slots, row_count, sharers):
    """The tile's rows, their slots, and the number of each one's run, which is -1 past the last row."""
    places = tl.arange(0, _TILE)
    rows = (tl.program_id(0) // sharers).to(tl.int64) * _TILE + places
    own = tl.load(slots + rows, rows < row_count, 0)
    before = tl.load(slots + rows - 1, (places > 0) & (rows < row_count), -1)
    return rows, own, tl.where(rows < row_count, tl.cumsum((own != before).to(tl.int32), 0) - 1, -1)


@triton.jit
def _entry(addresses, slot, projections, dtype: tl.constexpr):
    entry = tl.load(addresses + slot).to(tl.pointer_type(tl.int64)) + 3 * tl.load(projections + 4 * tl.program_id(1))
    down, up = tl.load(entry).to(tl.pointer_type(dtype)), tl.load(entry + 1).to(tl.pointer_type(dtype))
    numbers = tl.load(entry + 2)
    rank, scale = numbers.to(tl.int32), (numbers >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.multiple_of(down, 16), tl.multiple_of(up, 16), rank, scale


@triton.jit
def _weights(panels, ranks, rank, channels, stop):
    places = (channels // GROUP * rank + ranks) * GROUP + channels % GROUP
    return tl.load(panels + places, (ranks < rank) & (channels // GROUP < tl.cdiv(stop, GROUP)), 0.0)


@triton.jit
def _sum_leaves(first, inside, count: tl.constexpr):
    """See kernels/leaves.py."""
    if count > 1:
        middle = first + count // 2 * tl.num_programs(1) * _MAX_RANK
        total = _sum_leaves(first, inside, count // 2) + _sum_leaves(middle, inside, count // 2)
    else:
        total = tl.load(first, inside, 0.0)
    return total
