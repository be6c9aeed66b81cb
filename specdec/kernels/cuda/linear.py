# mypy: allow-untyped-defs
"""The matrix product. A tile is [outputs, rows]: its sums run over channels in order, whatever its size."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.activation import SILU, Activation
from specdec.kernels.cuda import tiling
from specdec.kernels.cuda.activations import prepare
from specdec.kernels.cuda.decoding import (
    by_group,
    load_bytes,
    load_nibbles,
    load_offsets,
    load_scales,
    load_slice,
    to_values,
)
from specdec.kernels.cuda.elementwise import activate
from specdec.kernels.cuda.nibbles import lookup_table, scaled_bf16
from specdec.kernels.cuda.numerics import EXACT, dot, narrow
from specdec.kernels.cuda.packing import (
    GROUP,
    NIBBLES,
    STEP,
    STEP_GROUPS,
    count_steps,
    format_constants,
    weight_tensors,
)
from specdec.kernels.interface import Matrix, Norm

_MAX_PARTS = tl.constexpr(tiling.MAX_PARTS)


class Epilogue(NamedTuple):
    """What becomes of a product's sums."""

    bias: Tensor | None
    gated: bool = False
    activation: Activation = SILU
    scale: float = 1
    accumulate: bool = False

    def arguments(self) -> tuple[object, ...]:
        """The last five of `finish`."""
        switches = int(self.bias is not None), int(self.gated), int(self.accumulate)
        return *switches, float(self.scale), tuple(map(float, self.activation))


def linear(x: Tensor, weight: Matrix, out: Tensor, arrivals: Tensor, norm: Norm | None, epilogue: Epilogue) -> None:
    """`arrivals` is `tiling.RESIDENT_PROGRAMS` int32 zeros, and is left so."""
    rows, steps, part_steps = len(x), count_steps(weight), tiling.steps_per_part(weight)
    tile = tiling.choose_tile(weight, rows)
    row_tiles, output_tiles = triton.cdiv(rows, tile.rows), triton.cdiv(weight.outputs, tile.outputs)
    sharers = triton.cdiv(steps, part_steps) if tiling.spreads_parts(row_tiles * output_tiles, rows) else 1
    partial_sums = x.new_empty(row_tiles * output_tiles * sharers if sharers > 1 else 1, tile.outputs, tile.rows)
    _product[row_tiles, output_tiles, sharers](
        *prepare(x, weight, norm),
        weight_tensors(weight),
        out if epilogue.bias is None else epilogue.bias,
        out,
        out.stride(0),
        partial_sums,
        arrivals,
        rows,
        weight.outputs,
        steps,
        part_steps,
        *epilogue.arguments(),
        **product_constants(weight, tile),
    )


def product_constants(weight: Matrix, tile: tiling.Tile) -> dict[str, object]:
    return {
        "form": format_constants(weight),
        "table": lookup_table(weight.format.codebook),
        "tile_outputs": tile.outputs,
        "tile_rows": tile.rows,
        "stages": tile.stages,
        "num_warps": tile.warps,
        **EXACT,
    }


# Shapes and switches are run-time values, so all the matrices of a model share one binary for each tile.
@triton.jit(
    do_not_specialize=[
        "out_stride",
        "row_count",
        "output_count",
        "steps",
        "part_steps",
        "biased",
        "gated",
        "accumulate",
    ]
)
def _product(
    x,
    x_scales,
    weights,
    bias,
    out,
    out_stride,
    partial_sums,
    arrivals,
    row_count,
    output_count,
    steps,
    part_steps,
    biased,
    gated,
    accumulate,
    scale,
    activation,
    form: tl.constexpr,
    table: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    stages: tl.constexpr,
):
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    first_output = tl.program_id(1) * tile_outputs
    outputs = first_output + tl.arange(0, tile_outputs)
    live = rows < row_count
    sharers = tl.num_programs(2)

    total = tl.full((tile_outputs, tile_rows), 0, tl.float32)
    for start in range(tl.program_id(2) * part_steps, steps, sharers * part_steps):
        stop = tl.minimum(start + part_steps, steps)
        total += sum_steps(x, x_scales, weights, rows, live, outputs, steps, start, stop, form, table, stages)

    is_last = sharers == 1
    if sharers > 1:
        total, is_last = _gather_parts(total, partial_sums, arrivals, live)
    if is_last:
        targets = out + rows.to(tl.int64) * out_stride
        finish(total, bias, targets, live, first_output, output_count, biased, gated, accumulate, scale, activation)


@triton.jit
def sum_steps(
    x,
    x_scales,
    weights,
    rows,
    live,
    outputs,
    steps,
    start,
    stop,
    form: tl.constexpr,
    table: tl.constexpr,
    stages: tl.constexpr,
):
    """The tile of these outputs and rows, summed over the steps from `start` to `stop`."""
    width: tl.constexpr = form[2]
    step_channels: tl.constexpr = STEP if form[1] <= 8 else width
    x += rows.to(tl.int64)[:, None] * steps * step_channels + tl.arange(0, width)[None, :]
    if x_scales is not None:
        x_scales += rows[:, None] * steps * STEP_GROUPS + tl.arange(0, STEP_GROUPS)[None, :]

    part = tl.full((outputs.shape[0], rows.shape[0]), 0, tl.float32)
    for step in tl.range(start, stop, num_stages=stages):
        step_x = x + step * step_channels
        if form[1] > 8:
            part = _add_float_step(part, load_slice(weights[0], outputs, steps, step, width), step_x, live)
        elif x_scales is None:
            part = _add_bf16_step(part, weights, form, table, outputs, steps, step, step_x, live)
        else:
            step_x_scales = tl.load(x_scales + step * STEP_GROUPS, live[:, None], 0.0)
            part = _add_int8_step(part, weights, form, outputs, steps, step, step_x, step_x_scales, live)
    return part


@triton.jit
def finish(total, bias, targets, live, first_output, output_count, biased, gated, accumulate, scale, activation):
    """Applies an `Epilogue` to a tile, and writes it. `targets` point to its rows in the output."""
    outputs = first_output + tl.arange(0, total.shape[0])
    total += tl.load(bias + outputs, (outputs < output_count) & (biased != 0), 0.0)[:, None]
    if gated:
        _, _, limit, up_offset = activation
        gate, up = tl.split(tl.reshape(tl.trans(total), (total.shape[1], total.shape[0] // 2, 2)))
        values = activate(gate, activation) * (tl.minimum(tl.maximum(up, -limit), limit) + up_offset)
        _write(targets, values * scale, live, first_output // 2, output_count // 2, accumulate)
    else:
        _write(targets, tl.trans(total) * scale, live, first_output, output_count, accumulate)


@triton.jit
def _add_float_step(total, weights, x, live):
    x = tl.trans(tl.load(x, live[:, None], 0.0))
    if weights.dtype == tl.float16:  # which two bf16 numbers hold exactly
        wide = weights.to(tl.float32)
        leading = narrow(wide, tl.bfloat16)
        total = dot(narrow(wide - leading.to(tl.float32), tl.bfloat16), x, dot(leading, x, total))
    else:
        total = dot(weights, x, total)
    return total


@triton.jit
def _add_bf16_step(total, weights, form: tl.constexpr, table: tl.constexpr, outputs, steps, step, x, live):
    """The tensor cores need each weight rounded to bf16."""
    highs, lows = load_nibbles(weights, form, outputs, steps, step)
    scales = load_scales(weights, form, outputs, steps, step, 0)
    offsets = load_offsets(weights, form, outputs, steps, step)
    # With one scale in bf16 and nothing else, two weights at a time go through a single instruction.
    is_plain: tl.constexpr = form[0] == NIBBLES and form[3] == 0 and form[6] == 0 and form[7] == 0
    for group in tl.static_range(STEP_GROUPS):
        if table is not None or (is_plain and weights[2].dtype.element_ty == tl.bfloat16):
            values = scaled_bf16(highs, narrow(scales[group], tl.bfloat16)[:, None], group, table)
        else:
            wide = to_values(load_bytes(weights, form, outputs, steps, step, group, highs, lows), form)
            wide *= scales[group][:, None]
            if form[7] > 0:
                wide -= offsets[group][:, None]
            values = narrow(wide, tl.bfloat16)
        total = dot(values, tl.trans(tl.load(x + group * GROUP, live[:, None], 0.0)), total)
    return total


@triton.jit
def _add_int8_step(total, weights, form: tl.constexpr, outputs, steps, step, x, x_scales, live):
    highs, lows = load_nibbles(weights, form, outputs, steps, step)
    offsets = load_offsets(weights, form, outputs, steps, step)
    row_scales = by_group(x_scales)
    halves: tl.constexpr = 2 if form[5] == GROUP // 2 or form[6] == GROUP // 2 else 1
    excess: tl.constexpr = 1 << (8 - form[1])  # of a byte over its code
    for half in tl.static_range(halves):
        scales = load_scales(weights, form, outputs, steps, step, half)
        is_counted = live[:, None]
        if halves == 2:
            is_counted &= (tl.arange(0, GROUP) // (GROUP // 2) == half)[None, :]
        for group in tl.static_range(STEP_GROUPS):
            codes = load_bytes(weights, form, outputs, steps, step, group, highs, lows)
            group_x = tl.load(x + group * GROUP, is_counted, 0)
            exact = tl.dot(codes, tl.trans(group_x), out_dtype=tl.int32).to(tl.float32)
            if form[3] != 0 or form[7] > 0:
                x_sums = tl.sum(group_x.to(tl.int32), 1).to(tl.float32)
                exact += (x_sums * (form[3] * excess))[None, :]
                if form[7] > 0:
                    total = tl.fma(-offsets[group][:, None], (x_sums * row_scales[group])[None, :], total)
            own_scales = scales[group] * (form[4] / excess)
            total = tl.fma(exact, own_scales[:, None] * row_scales[group][None, :], total)
    return total


@triton.jit
def _gather_parts(part, partial_sums, arrivals, live):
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
        for index in tl.static_range(_MAX_PARTS):
            total += tl.load(partial_sums + index * size, live[None, :] & (index < sharers), 0.0, cache_modifier=".cg")
    return total, is_last


@triton.jit
def _write(targets, values, live, first_column, column_count, accumulate):
    columns = first_column + tl.arange(0, values.shape[1])
    out = targets[:, None] + columns[None, :]
    inside = live[:, None] & (columns < column_count)[None, :]
    tl.store(out, tl.load(out, inside & (accumulate != 0), 0.0) + values, inside)
