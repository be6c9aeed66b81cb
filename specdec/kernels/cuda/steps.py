# mypy: allow-untyped-defs
"""One step of a product on the tensor cores. A tile is [outputs, rows], and takes in its channels in order.

`x` holds the rounded input and its scales, the tile's rows and which of them exist. Where the rows are a run, the first
of them and the input's row count follow.
"""

import triton
import triton.language as tl

from specdec.kernels.cuda.decoding import (
    by_group,
    load_bytes,
    load_codes,
    load_nibbles,
    load_offsets,
    load_scales,
    to_values,
)
from specdec.kernels.cuda.nibbles import scaled_bf16
from specdec.kernels.cuda.numerics import dot, narrow
from specdec.kernels.cuda.packing import GROUP, NIBBLES, STEP, STEP_GROUPS


@triton.jit
def add_step(total, x, weights, outputs, steps, step, form: tl.constexpr, table: tl.constexpr):
    if form[1] > 8:
        total = _add_float_step(total, x, weights, outputs, steps, step, form)
    elif form[9] > 0:
        total = _add_fp8_step(total, x, weights, outputs, steps, step, form)
    elif x[1] is None:
        total = _add_bf16_step(total, x, weights, outputs, steps, step, form, table)
    else:
        total = _add_int8_step(total, x, weights, outputs, steps, step, form)
    return total


@triton.jit
def _load_input(x, padded, first, count: tl.constexpr):
    """[rows, count]. Rows that do not exist are zeros."""
    if isinstance(x[0], tl.tensor_descriptor):
        values = x[0].load([x[4], first])
    else:
        cells = x[0] + x[2].to(tl.int64)[:, None] * padded + tl.arange(0, count)[None, :]
        values = tl.load(cells + first, x[3][:, None], 0.0)
    return values


@triton.jit
def _add_float_step(total, x, weights, outputs, steps, step, form: tl.constexpr):
    width: tl.constexpr = form[2]
    values = load_codes(weights, outputs, steps, step, width, 0, width)
    step_x = tl.trans(_load_input(x, steps * width, step * width, width))
    if values.dtype == tl.float16:  # which two bf16 numbers hold exactly
        wide = values.to(tl.float32)
        leading = narrow(wide, tl.bfloat16)
        total = dot(narrow(wide - leading.to(tl.float32), tl.bfloat16), step_x, dot(leading, step_x, total))
    else:
        total = dot(values, step_x, total)
    return total


@triton.jit
def _add_fp8_step(total, x, weights, outputs, steps, step, form: tl.constexpr):
    """Hopper sums FP8 products in fewer bits than fp32 has, so no such sum is longer than a step."""
    count: tl.constexpr = form[9]
    scales = load_scales(weights, form, outputs, steps, step, 0)
    for first in tl.static_range(0, STEP, count):
        values = load_codes(weights, outputs, steps, step, STEP, first, count)
        own_x = tl.trans(_load_input(x, steps * STEP, step * STEP + first, count))
        sums = dot(values, own_x, tl.full(total.shape, 0, tl.float32))
        total = tl.fma(sums, scales[first // GROUP][:, None], total)
    return total


@triton.jit
def _add_bf16_step(total, x, weights, outputs, steps, step, form: tl.constexpr, table: tl.constexpr):
    """The tensor cores need each weight rounded to bf16."""
    highs, lows = load_nibbles(weights, form, outputs, steps, step)
    scales = load_scales(weights, form, outputs, steps, step, 0)
    offsets = load_offsets(weights, form, outputs, steps, step)
    step_weights = weights, outputs, steps, step, highs, lows, scales, offsets
    joined = tl.join(
        tl.join(_bf16_group(step_weights, form, table, 0), _bf16_group(step_weights, form, table, 1)),
        tl.join(_bf16_group(step_weights, form, table, 2), _bf16_group(step_weights, form, table, 3)),
    )
    values = tl.reshape(tl.permute(joined, (0, 3, 2, 1)), (total.shape[0], STEP))
    return dot(values, tl.trans(_load_input(x, steps * STEP, step * STEP, STEP)), total)


@triton.jit
def _bf16_group(step_weights, form: tl.constexpr, table: tl.constexpr, group: tl.constexpr):
    weights, outputs, steps, step, highs, lows, scales, offsets = step_weights
    # With one scale in bf16 and nothing else, two weights at a time go through a single instruction.
    is_plain: tl.constexpr = form[0] == NIBBLES and form[3] == 0 and form[6] == 0 and form[7] == 0
    if table is not None or (is_plain and weights[2].dtype.element_ty == tl.bfloat16):
        values = scaled_bf16(highs, narrow(scales[group], tl.bfloat16)[:, None], group, table)
    else:
        wide = to_values(load_bytes(weights, form, outputs, steps, step, group, highs, lows), form)
        wide *= scales[group][:, None]
        if form[7] > 0:
            wide -= offsets[group][:, None]
        values = narrow(wide, tl.bfloat16)
    return values


@triton.jit
def _add_int8_step(total, x, weights, outputs, steps, step, form: tl.constexpr):
    highs, lows = load_nibbles(weights, form, outputs, steps, step)
    offsets = load_offsets(weights, form, outputs, steps, step)
    scale_cells = x[1] + x[2][:, None] * steps * STEP_GROUPS + tl.arange(0, STEP_GROUPS)[None, :]
    row_scales = by_group(tl.load(scale_cells + step * STEP_GROUPS, x[3][:, None], 0.0))
    halves: tl.constexpr = 2 if form[5] == GROUP // 2 or form[6] == GROUP // 2 else 1
    excess: tl.constexpr = 1 << (8 - form[1])  # of a byte over its code
    for half in tl.static_range(halves):
        scales = load_scales(weights, form, outputs, steps, step, half)
        is_counted = (tl.arange(0, GROUP) // (GROUP // halves) == half)[None, :]
        for group in tl.static_range(STEP_GROUPS):
            codes = load_bytes(weights, form, outputs, steps, step, group, highs, lows)
            if halves == 2:
                codes = tl.where(is_counted, codes, 0)
            group_x = _load_input(x, steps * STEP, step * STEP + group * GROUP, GROUP)
            exact = tl.dot(codes, tl.trans(group_x), out_dtype=tl.int32).to(tl.float32)
            if form[3] != 0 or form[7] > 0:
                x_sums = tl.sum(tl.where(is_counted, group_x, 0).to(tl.int32), 1).to(tl.float32)
                exact += (x_sums * (form[3] * excess))[None, :]
                if form[7] > 0:
                    total = tl.fma(-offsets[group][:, None], (x_sums * row_scales[group])[None, :], total)
            own_scales = scales[group] * (form[4] / excess)
            total = tl.fma(exact, own_scales[:, None] * row_scales[group][None, :], total)
    return total
