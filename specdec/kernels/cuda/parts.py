# mypy: allow-untyped-defs
"""The order of a product's sums: where its channels are cut into *parts*, and how the parts are added.

The parts are the matrix's leaves, or else follow from the whole matrix's shape. They are added in pairs as in
kernels/leaves.py, by one program or by several. So no tile, no row count and no number of ranks decides a bit.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from specdec.kernels.cuda.packing import BF16, count_steps, step_channels
from specdec.kernels.cuda.steps import add_step
from specdec.kernels.formats import Layout
from specdec.kernels.interface import Matrix

_MAX_PARTS = tl.constexpr(8)
_MULTIPROCESSORS = 132  # an H100's; on another GPU the cuts are merely less apt
RESIDENT_PROGRAMS = 3 * _MULTIPROCESSORS
_PART_CHANNELS = 512  # a much shorter part would end before its pipeline had filled
_LARGE_MODEL_INPUTS = 8192  # from this width on, the cuts are apt for four ranks


def part_borders(weight: Matrix) -> list[int]:
    """In steps, with both ends. Without leaves, a single row gets programs for the whole GPU, in one wave."""
    if weight.leaves:
        return [triton.cdiv(border, step_channels(weight.format)) for border in weight.leaves]
    outputs = weight.whole_outputs or weight.outputs
    if weight.whole_outputs and weight.inputs >= _LARGE_MODEL_INPUTS:
        outputs = triton.cdiv(outputs, 4)
    programs = triton.cdiv(outputs, 128 if weight.format.layout is Layout.NIBBLES else 64)
    most = triton.cdiv(weight.stored_channels, _PART_CHANNELS)
    count = _power_of_two(RESIDENT_PROGRAMS // programs, most, _MAX_PARTS.value)
    return [count_steps(weight) * part // count for part in range(count + 1)]


def count_parts(weight: Matrix) -> int:
    return len(part_borders(weight)) - 1


def count_sharers(part_count: int, tile_count: int, tile_rows: int) -> int:
    """The programs of one tile. Each sums a subtree of the parts."""
    if tile_rows > 64 and tile_count >= _MULTIPROCESSORS:
        return 1
    return _power_of_two(part_count, RESIDENT_PROGRAMS // tile_count, _most_sharers(tile_rows))


@triton.constexpr_function
def _most_sharers(tile_rows):
    """Whose sums the registers hold at once."""
    return 8 if tile_rows <= 16 else 4 if tile_rows <= 64 else 2


def _power_of_two(*limits: int) -> int:
    return 1 << max(1, min(limits)).bit_length() - 1


def as_cuts(borders: Sequence[int]) -> tuple[float, ...]:
    """For `count_runs` and `border`. In floats, since Triton would compile anew for some values of integers."""
    padding = [borders[-1]] * (_MAX_PARTS.value + 1 - len(borders))
    return tuple(map(float, [*borders, *padding, len(borders) - 1]))


@triton.jit
def count_runs(cuts):
    return tl.full((), cuts[_MAX_PARTS + 1], tl.float32).to(tl.int32)


@triton.jit
def border(cuts, index):
    found = tl.full((), cuts[0], tl.float32)
    for each in tl.static_range(1, _MAX_PARTS + 1):
        found = tl.where(index == each, cuts[each], found)
    return found.to(tl.int32)


@triton.jit
def sum_whole(x, weights, outputs, steps, form: tl.constexpr, table: tl.constexpr, stages: tl.constexpr):
    """Of a matrix with one part, in half the registers."""
    total = tl.full((outputs.shape[0], x[2].shape[0]), 0, tl.float32)
    for step in tl.range(0, steps, num_stages=stages):
        total = add_step(total, x, weights, outputs, steps, step, form, table)
    if form[9] > 0:
        total *= tl.load(x[1] + x[2], x[3], 0.0)[None, :]
    return total


@triton.jit
def sum_parts(
    x,
    weights,
    outputs,
    steps,
    cuts,
    first,
    end,
    leaves,
    waiting_sums,
    form: tl.constexpr,
    table: tl.constexpr,
    stages: tl.constexpr,
):
    """Of a subtree. The registers hold a pair of parts. Sums that await their partners lie in memory."""
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    total = tl.full((outputs.shape[0], x[2].shape[0]), 0, tl.float32)
    # A lone part has an empty one before it. What the compiler would hoist from this loop takes too many registers.
    for right in tl.range(tl.minimum(first + 1, end - 1), end, 2, disable_licm=True):
        left = tl.maximum(right - 1, first)
        middle = border(cuts, right)
        earlier, part = tl.full(total.shape, 0, tl.float32), tl.full(total.shape, 0, tl.float32)
        # A loop for each part would drain the pipeline at each cut. With the cut after a step, the tensor cores work on
        # into the next one. On weights that are unpacked in registers they cannot, and ptxas would serialise them.
        for step in tl.range(border(cuts, left), border(cuts, right + 1), num_stages=stages):
            if form[0] != BF16:
                earlier, part = _cut(earlier, part, step == middle)
            part = add_step(part, x, weights, outputs, steps, step, form, table)
            if form[0] == BF16:
                earlier, part = _cut(earlier, part, step + 1 == middle)
        if form[9] > 0:  # FP8's steps leave the input's scales to the finished part
            earlier *= _leaf_scales(x, left % count_runs(leaves))
            part *= _leaf_scales(x, right % count_runs(leaves))
        total = earlier + part

        # As in counting by binary digits, the second pair joins the first, and the fourth joins the third and those.
        pair = (right - first) // 2
        joined = pair % 2 + pair // 3
        for level in range(joined):
            total = tl.load(_cells(waiting_sums, 2 * program + level, total)) + total
        if right + 1 < end:
            tl.store(_cells(waiting_sums, 2 * program + joined, total), total)
            tl.debug_barrier()  # another thread may load it
    return total


@triton.jit
def _cut(earlier, part, is_due):
    if is_due:
        earlier, part = earlier + part, tl.full(part.shape, 0, tl.float32)
    return earlier, part


@triton.jit
def _leaf_scales(x, leaf):
    """They are [leaves, rows]. A matrix's parts are its leaves, or all lie in one."""
    first_row, row_count = x[4], x[5]
    cells = leaf * row_count + first_row + tl.arange(0, x[2].shape[0])
    return tl.load(x[1] + cells, cells < (leaf + 1) * row_count, 0.0)[None, :]


@triton.jit
def _cells(tiles, index, like):
    """Of one of these, which are [rows, outputs]."""
    tiles += index.to(tl.int64) * (like.shape[0] * like.shape[1])
    return tiles + tl.arange(0, like.shape[0])[:, None] + tl.arange(0, like.shape[1]) * like.shape[0]


@triton.jit
def gather_parts(own: tl.tensor, partial_sums, arrivals, live):
    """Publishes a subtree's sum. The last of a tile's programs to arrive adds them all, in a fixed order."""
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    first = tile * tl.num_programs(2)
    tl.store(_cells(partial_sums, first + tl.program_id(2), own), own, live[None, :])
    # One thread counts for the program, so every thread's stores must come before it.
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == tl.num_programs(2) - 1
    total = tl.full(own.shape, 0, tl.float32)
    if is_last:
        tl.store(arrivals + tile, 0)
        total = _add_published(_cells(partial_sums, first, own), live, 0, _most_sharers(own.shape[1]))
    return total, is_last


@triton.jit
def _add_published(cells, live, first: tl.constexpr, count: tl.constexpr):
    """Sharers that do not exist give zeros, which change no sum."""
    if count == 1:
        exists = live[None, :] & (first < tl.num_programs(2))
        total = tl.load(cells + first * cells.shape[0] * cells.shape[1], exists, 0.0, cache_modifier=".cg")
    else:
        half: tl.constexpr = count // 2
        total = _add_published(cells, live, first, half) + _add_published(cells, live, first + half, half)
    return total
