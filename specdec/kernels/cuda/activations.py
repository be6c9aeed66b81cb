# mypy: allow-untyped-defs
"""Normalises, rotates and rounds a product's input, once for all the product's programs.

A *task* is some blocks of one row. With few rows the product's own programs do the tasks, and with many a kernel
before it does. No sum's order is left to the compiler, so both give the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.numerics import aligned, inverse_rms, narrow
from specdec.kernels.cuda.packing import GROUP, STEP, count_steps, step_channels
from specdec.kernels.cuda.parts import as_cuts, border, count_runs, part_borders
from specdec.kernels.interface import Matrix, Norm
from specdec.kernels.quantization import LARGEST_FP8
from specdec.precision import GROUP_SIZE

# Those of `Input.arguments` that change from launch to launch, and would each double the binaries.
UNSPECIALIZED = ["row_count", "row_tasks", "is_normed"]

_BLOCK = tl.constexpr(2048)
_SWEEP = tl.constexpr(4096)  # the channels at a time, where a whole row is read
_SWEEP_BITS = tl.constexpr(_SWEEP.value.bit_length() - 1)
_ENOUGH_TASKS = 256
_WHOLE = tl.constexpr(1.5 * 2**23)  # a sum with it keeps no fraction
_GROUP_BITS = tl.constexpr(GROUP_SIZE.bit_length() - 1)
_ORTHONORMAL = tl.constexpr(GROUP_SIZE**-0.5)
_LARGEST_FP8 = tl.constexpr(LARGEST_FP8)


def operand_type(weight: Matrix) -> torch.dtype:
    """What the product multiplies. A codebook's entries are no integers, so they meet every activation as bf16."""
    if weight.format.has_fp8_activations:
        return torch.float8_e4m3fn
    if weight.activation_bits <= 8 and not weight.format.codebook:
        return torch.int8
    return torch.float32 if weight.activation_bits == 32 else torch.bfloat16


class Input:
    """Room for `x`, padded with zeros to whole steps, and for its scales: int8's by group, and FP8's by leaf."""

    def __init__(self, x: Tensor, weight: Matrix, norm: Norm | None) -> None:
        x, rows = aligned(x), len(x)
        padded = count_steps(weight) * step_channels(weight.format)
        self.rounded = x.new_empty(rows, padded, dtype=operand_type(weight))
        borders = (
            part_borders(weight) if weight.leaves and weight.format.has_fp8_activations else [0, count_steps(weight)]
        )
        leaf_count = len(borders) - 1
        scale_count = {torch.int8: padded // GROUP_SIZE, torch.float8_e4m3fn: leaf_count}.get(self.rounded.dtype)
        self.scales = x.new_empty(rows * scale_count) if scale_count else None
        leaf_tasks = min(triton.cdiv(padded, leaf_count * _BLOCK.value), triton.cdiv(_ENOUGH_TASKS, leaf_count * rows))
        row_tasks = leaf_count * leaf_tasks
        self._task_count = rows * row_tasks
        leaves = as_cuts(borders)
        gain, eps = norm or (x, 0)
        source = x, weight.order, gain, float(eps), weight.inputs, weight.stored_channels, padded, leaves
        self.arguments = source, rows, row_tasks, int(norm is not None)
        self.rounding = weight.activation_bits, weight.is_rotated

    def prepare(self) -> tuple[Tensor, Tensor | None]:
        """In a kernel of its own."""
        options = launch_options(self.rounded.device)
        _prepare[(self._task_count,)](self.rounded, self.scales, *self.arguments, self.rounding, num_warps=8, **options)
        return self.rounded, self.scales


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _prepare(rounded, scales, source, row_count, row_tasks, is_normed, rounding: tl.constexpr):
    await_inputs()
    _do_task(tl.program_id(0), rounded, scales, source, row_count, row_tasks, is_normed, rounding)


@triton.jit
def prepare_together(counters, rounded, scales, source, row_count, row_tasks, is_normed, rounding: tl.constexpr):
    """All of a grid's programs call this, and return once every task is done. The two counters start and end at 0.

    Tasks go to whichever programs ask first, so none waits for a program that has not started.
    """
    taken, done = counters, counters + 1
    task_count = row_count * row_tasks
    task = tl.atomic_add(taken, 1, sem="relaxed")
    while task < task_count:
        _do_task(task, rounded, scales, source, row_count, row_tasks, is_normed, rounding)
        tl.debug_barrier()  # one thread counts for the program
        tl.atomic_add(done, 1, sem="release")
        task = tl.atomic_add(taken, 1, sem="relaxed")
    while tl.atomic_add(done, 0, sem="acquire") < task_count:
        pass
    # The count goes on with the programs that have seen it, so that the last one knows to clear up.
    programs = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
    if tl.atomic_add(done, 1, sem="relaxed") == task_count + programs - 1:
        tl.store(counters + tl.arange(0, 2), 0)
    tl.debug_barrier()


@triton.jit
def _do_task(task, rounded, scales, source, row_count, row_tasks, is_normed, rounding: tl.constexpr):
    x, gain, inputs, padded = source[0], source[2], source[4], source[6]
    bits: tl.constexpr = rounding[0]
    dtype: tl.constexpr = rounded.dtype.element_ty
    row = (task // row_tasks).to(tl.int64)
    x += row * inputs
    inverse = tl.full((), 1, tl.float32)
    if is_normed:
        inverse = inverse_rms(_sum_of_squares(x, inputs), inputs, source[3])
    start, stop, first_block, leaf_tasks = 0, padded, task % row_tasks, row_tasks
    if dtype == tl.float8e4nv:
        leaf_count = count_runs(source[7])
        leaf, first_block, leaf_tasks = task % leaf_count, first_block // leaf_count, row_tasks // leaf_count
        start, stop = border(source[7], leaf) * STEP, border(source[7], leaf + 1) * STEP
        row_scale = tl.div_rn(_peak(x, gain, inverse, is_normed, start, tl.minimum(stop, inputs)), _LARGEST_FP8)
        tl.store(scales + leaf * row_count + row, row_scale, first_block == 0)

    for block in range(first_block, (stop - start + _BLOCK - 1) // _BLOCK, leaf_tasks):
        groups = start // GROUP + block * (_BLOCK // GROUP) + tl.arange(0, _BLOCK // GROUP)
        channels = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        places = channels
        if source[1] is not None:
            places = tl.load(source[1] + channels, channels < source[5], -1)
            places = tl.where(places < 0, inputs, places)
        values = _load_normed(x, gain, inverse, is_normed, places, inputs)
        if rounding[1]:
            for bit in tl.static_range(_GROUP_BITS):
                values = _butterfly(values, 1 << bit)
            values *= _ORTHONORMAL
        if dtype == tl.float8e4nv:
            values = tl.div_rn(values, tl.where(row_scale == 0, 1.0, row_scale))
        elif bits <= 8:
            scale = tl.div_rn(tl.max(tl.abs(values), 1), (1 << bits - 1) - 1.0)
            values = tl.div_rn(values, tl.where(scale == 0, 1.0, scale)[:, None]) + _WHOLE - _WHOLE
            if scales is None:
                values *= scale[:, None]
            else:
                tl.store(scales + row * (padded // GROUP) + groups, scale, groups < padded // GROUP)
        tl.store(rounded + row * padded + channels, narrow(values, dtype), channels < stop)


@triton.jit
def _load_normed(x, gain, inverse, is_normed, places, inputs):
    inside = places < inputs
    return tl.load(x + places, inside, 0.0) * inverse * tl.load(gain + places, inside & (is_normed != 0), 1.0)


@triton.jit
def _sum_of_squares(x, inputs):
    """By pairs of neighbours. A longer `tl.sum` would follow the layout, and so the number of warps."""
    sums = tl.full((_SWEEP,), 0, tl.float32)
    for start in range(0, inputs, _SWEEP):
        places = start + tl.arange(0, _SWEEP)
        values = tl.load(x + places, places < inputs, 0.0)
        sums += values * values
    for _ in tl.static_range(_SWEEP_BITS - 1):
        sums = tl.sum(tl.reshape(sums, (sums.shape[0] // 2, 2)), 1)
    return tl.sum(sums)


@triton.jit
def _peak(x, gain, inverse, is_normed, start, stop):
    peaks = tl.full((_SWEEP,), 0, tl.float32)
    for first in range(start, stop, _SWEEP):
        places = first + tl.arange(0, _SWEEP)
        peaks = tl.maximum(peaks, tl.abs(_load_normed(x, gain, inverse, is_normed, places, stop)))
    return tl.max(peaks)


@triton.jit
def _butterfly(values, distance: tl.constexpr):
    """One round of the Hadamard transform: channels `distance` apart become their sum and their difference."""
    pairs = tl.reshape(values, (values.shape[0], GROUP // (2 * distance), 2, distance))
    is_first = (tl.arange(0, 2) == 0)[None, None, :, None]
    sums, differences = tl.sum(pairs, 2, True), tl.sum(tl.where(is_first, pairs, -pairs), 2, True)
    return tl.reshape(tl.where(is_first, sums, differences), values.shape)
