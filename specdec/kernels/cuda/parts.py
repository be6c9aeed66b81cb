# mypy: allow-untyped-defs
"""The order of a product's sums: where its channels are cut into *parts*, and how the parts are added.

The cuts follow from the matrix alone. Each part starts from zero, and they are added from the first to the last, by one
program or by several. So no tile and no row count decides a bit.
"""

import triton
import triton.language as tl

from specdec.kernels.cuda.packing import BF16, count_steps, step_channels
from specdec.kernels.cuda.steps import add_step
from specdec.kernels.formats import Layout
from specdec.kernels.interface import Matrix

_MAX_PARTS = tl.constexpr(8)
_MULTIPROCESSORS = 132  # an H100's; on another GPU the cuts are merely less apt
RESIDENT_PROGRAMS = 3 * _MULTIPROCESSORS
_SHORTEST_PART = 512  # channels; a shorter one would end before its pipeline had filled


def steps_per_part(weight: Matrix) -> int:
    """Splits the sum over channels so that a single row has programs for the whole GPU, in one wave."""
    programs = triton.cdiv(weight.outputs, 128 if weight.format.layout is Layout.NIBBLES else 64)
    parts = max(1, min(RESIDENT_PROGRAMS // programs, _MAX_PARTS.value))
    return max(triton.cdiv(count_steps(weight), parts), _SHORTEST_PART // step_channels(weight.format))


def count_parts(weight: Matrix) -> int:
    return triton.cdiv(count_steps(weight), steps_per_part(weight))


def spreads_parts(tile_count: int, rows: int) -> bool:
    """Whether each part gets a program. If not, one program sums a tile's parts in turn, to the same bits."""
    return tile_count < (RESIDENT_PROGRAMS if rows <= 64 else _MULTIPROCESSORS)


@triton.jit
def own_steps(steps, part_steps):
    """The first and the end, of a program in a grid whose last axis is one or all of the parts."""
    start, stop = 0, steps
    if part_steps is not None:
        start = tl.program_id(2) * part_steps
        stop = tl.where(tl.program_id(2) == tl.num_programs(2) - 1, steps, start + part_steps)
    return start, stop


@triton.jit
def sum_steps(
    x, weights, outputs, steps, start, stop, part_steps, form: tl.constexpr, table: tl.constexpr, stages: tl.constexpr
):
    """The sum of the parts from `start` to `stop`. With no `part_steps` it is one part, in half the registers."""
    total = tl.full((outputs.shape[0], x[2].shape[0]), 0, tl.float32)
    part, part_start = total, start
    # A loop for each part would drain the pipeline at each cut. With the cut after a step, the tensor cores work on
    # into the next one. On weights that are unpacked in registers they cannot, and ptxas would serialise them.
    for step in tl.range(start, stop, num_stages=stages):
        if part_steps is not None and form[0] != BF16:
            total, part, part_start = _cut(total, part, part_start, part_steps, step)
        part = add_step(part, x, weights, outputs, steps, step, form, table)
        if part_steps is not None and form[0] == BF16:
            total, part, part_start = _cut(total, part, part_start, part_steps, step + 1)
    return total + part


@triton.jit
def _cut(total, part, part_start, part_steps, next_step):
    if next_step == part_start + part_steps:
        total, part, part_start = total + part, tl.full(part.shape, 0, tl.float32), next_step
    return total, part, part_start


@triton.jit
def gather_parts(part: tl.tensor, partial_sums, arrivals, live):
    """Publishes a part. The last of a tile's programs to arrive adds them all, in their order and not in theirs."""
    height, size = part.shape[0], part.shape[0] * part.shape[1]
    tile, sharers = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    partial_sums += tile * sharers * size + tl.arange(0, part.shape[0])[:, None] + tl.arange(0, part.shape[1]) * height
    tl.store(partial_sums + tl.program_id(2) * size, part, live[None, :])
    # One thread counts for the program, so every thread's stores must come before it.
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == sharers - 1
    total = tl.full(part.shape, 0, tl.float32)
    if is_last:
        tl.store(arrivals + tile, 0)
        at_once: tl.constexpr = max(1, _MAX_PARTS * 16 // part.shape[1])  # as many as the registers hold
        for first in range(0, sharers, at_once):
            for offset in tl.static_range(at_once):
                index = first + offset
                exists = live[None, :] & (index < sharers)
                total += tl.load(partial_sums + index * size, exists, 0.0, cache_modifier=".cg")
    return total, is_last
