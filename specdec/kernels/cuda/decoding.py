# mypy: allow-untyped-defs
"""Reads one step of packed weights, in any format, and looks up rows with that.

`weights` and `form` are `weight_tensors` and `format_constants` of packing.py. A tile is [outputs, channels].
"""

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.nibbles import sixteenfold_int8
from specdec.kernels.cuda.numerics import INTERPRETED
from specdec.kernels.cuda.packing import (
    BYTES,
    FP8,
    GROUP,
    NIBBLES,
    PANEL,
    STEP,
    STEP_GROUPS,
    count_steps,
    format_constants,
    row_starts,
    weight_tensors,
)
from specdec.kernels.interface import Matrix

_FP8_UNIT = tl.constexpr(256.0)  # E4M3's bits, moved into fp16's places, stand for its value over this
_LINE_BITS = tl.constexpr(512)
_PREFETCHED_LINES = tl.constexpr(512)  # 13 MB for a wave of programs, which an H100 reads in 4 µs


@triton.jit
def load_codes(weights, outputs, slices, index, width: tl.constexpr, first: tl.constexpr, count: tl.constexpr):
    """Some columns of a slice. With a descriptor, `weights` ends with the first of the outputs, which are a run."""
    if isinstance(weights[0], tl.tensor_descriptor):
        codes = weights[0].load([(weights[6] // PANEL * slices + index) * PANEL + weights[6] % PANEL, first])
    else:
        codes = _load_columns(weights[0] + first, outputs, slices, index, width, count)
    return codes


@triton.jit
def _load_columns(codes, outputs, slices, index, width: tl.constexpr, count: tl.constexpr):
    starts = row_starts(outputs, slices, width)[:, None] + tl.arange(0, count)[None, :]
    return tl.load(codes + starts + index * (PANEL * width))


@triton.jit
def prefetch_codes(codes, form: tl.constexpr, first_output, output_count: tl.constexpr, steps, start, stop):
    """Asks the L2 cache for the beginning of these steps, and does not wait."""
    if not INTERPRETED:
        width: tl.constexpr = form[2]
        slices_each: tl.constexpr = STEP_GROUPS if form[0] == BYTES else 1
        cells = tl.arange(0, _PREFETCHED_LINES) * (_LINE_BITS // codes.dtype.element_ty.primitive_bitwidth)
        indices = tl.minimum(start * slices_each + cells // (output_count * width), stop * slices_each - 1)
        codes += row_starts(first_output, steps * slices_each, width) + cells % (output_count * width)
        addresses = (codes + indices * (PANEL * width)).to(tl.int64)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def load_nibbles(weights, form: tl.constexpr, outputs, steps, step):
    """A step's words of high nibbles, and of low bits moved down to its first group. Zeros for what it lacks."""
    highs = 0
    lows = 0
    if form[0] == NIBBLES:
        highs = load_codes(weights, outputs, steps, step, GROUP, 0, GROUP)
        if form[1] > 4:
            steps_each: tl.constexpr = 4 // (form[1] - 4)
            words = _load_columns(weights[1], outputs, tl.cdiv(steps, steps_each), step // steps_each, GROUP, GROUP)
            lows = words.to(tl.int32) >> step % steps_each * (16 // steps_each)
    return highs, lows


@triton.jit
def load_bytes(weights, form: tl.constexpr, outputs, steps, step, group: tl.constexpr, highs, lows):
    """A group's codes, moved to the top of an int8."""
    if form[0] == NIBBLES:
        codes = sixteenfold_int8(highs, group)
        if form[1] > 4:
            low_bits: tl.constexpr = form[1] - 4
            codes |= (((lows >> (group * low_bits)) & ((1 << low_bits) - 1)) << (4 - low_bits)).to(tl.int8)
    elif form[0] == FP8:
        codes = load_codes(weights, outputs, steps, step, STEP, group * GROUP, GROUP).to(tl.int8, bitcast=True)
    else:
        codes = load_codes(weights, outputs, steps * STEP_GROUPS, step * STEP_GROUPS + group, GROUP, 0, GROUP)
    return codes


@triton.jit
def to_values(codes, form: tl.constexpr):
    """What these bytes stand for, in fp32."""
    if form[0] == FP8:
        bits = (codes.to(tl.int16) << 7) & -0x4080
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * _FP8_UNIT
    else:
        values = (codes.to(tl.float32) * (1 / (1 << (8 - form[1]))) + form[3]) * form[4]
    return values


@triton.jit
def load_scales(weights, form: tl.constexpr, outputs, steps, step, half: tl.constexpr):
    """[outputs, 1] for each group of a step, or for this half of each."""
    return _load_product(weights[2], weights[3], form[5], form[6], outputs, steps, step, half)


@triton.jit
def load_offsets(weights, form: tl.constexpr, outputs, steps, step):
    """Likewise, if there are any."""
    if form[7] > 0:
        offsets = _load_product(weights[4], weights[5], form[7], form[8], outputs, steps, step, 0)
    else:
        offsets = 0.0, 0.0, 0.0, 0.0
    return offsets


@triton.jit
def by_group(values):
    """The four columns of a step's values."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _load_product(
    first, second, first_span: tl.constexpr, second_span: tl.constexpr, outputs, steps, step, half: tl.constexpr
):
    values = _load_factor(first, first_span, outputs, steps, step, half)
    if second_span > 0:
        values *= _load_factor(second, second_span, outputs, steps, step, half)
    return by_group(values)


@triton.jit
def _load_factor(values, span: tl.constexpr, outputs, steps, step, half: tl.constexpr):
    width: tl.constexpr = STEP // span if span < STEP else 1
    steps_each: tl.constexpr = span // STEP if span > STEP else 1
    columns = tl.arange(0, STEP_GROUPS)
    if span != GROUP:
        columns = (columns * GROUP + half * (GROUP // 2)) // span
    starts = row_starts(outputs, tl.cdiv(steps, steps_each), width) + step // steps_each * (PANEL * width)
    return tl.load(values + starts[:, None] + columns[None, :]).to(tl.float32)


def embed(token_ids: Tensor, table: Matrix, out: Tensor) -> None:
    steps = count_steps(table)
    form = format_constants(table)
    _embed[len(token_ids), steps](
        token_ids, weight_tensors(table), out, table.inputs, steps, form, enable_fp_fusion=False
    )


@triton.jit(do_not_specialize=["token_ids", "steps"])
def _embed(token_ids, weights, out, inputs, steps, form: tl.constexpr):
    row, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(token_ids + row + tl.arange(0, 1))
    columns = tl.arange(0, form[2] if form[1] > 8 else GROUP)[None, :]
    out += row * inputs
    if form[1] > 8:
        channels = step * form[2] + columns
        values = load_codes(weights, token, steps, step, form[2], 0, form[2])
        tl.store(out + channels, values.to(tl.float32), channels < inputs)
    else:
        highs, lows = load_nibbles(weights, form, token, steps, step)
        scales = load_scales(weights, form, token, steps, step, 0)
        later_scales = load_scales(weights, form, token, steps, step, 1)
        offsets = load_offsets(weights, form, token, steps, step)
        for group in tl.static_range(STEP_GROUPS):
            values = to_values(load_bytes(weights, form, token, steps, step, group, highs, lows), form)
            values *= tl.where(columns < GROUP // 2, scales[group][:, None], later_scales[group][:, None])
            if form[7] > 0:
                values -= offsets[group][:, None]
            channels = step * STEP + group * GROUP + columns
            tl.store(out + channels, values, channels < inputs)
