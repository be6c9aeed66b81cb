# mypy: allow-untyped-defs
"""The matrix product. A tile is [outputs, rows]: its sums run over channels in order, whatever its size."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.activation import SILU, Activation
from specdec.kernels.cuda import tiling
from specdec.kernels.cuda.activations import prepare
from specdec.kernels.cuda.elementwise import activate
from specdec.kernels.cuda.nibbles import lookup_table, scaled_bf16, sixteenfold_int8
from specdec.kernels.cuda.numerics import EXACT, dot
from specdec.kernels.cuda.packing import GROUP, PANEL, STEP_GROUPS, count_steps, row_starts, slice_width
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
        weight.tensors[0],
        weight.tensors[-1],
        out if epilogue.bias is None else epilogue.bias,
        out,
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
        "bits": weight.precision.weight_bits,
        "table": lookup_table(weight.codebook),
        "width": slice_width(weight.precision),
        "tile_outputs": tile.outputs,
        "tile_rows": tile.rows,
        "stages": tile.stages,
        "num_warps": tile.warps,
        **EXACT,
    }


# Shapes and switches are run-time values, so all the matrices of a model share one binary for each tile.
@triton.jit(do_not_specialize=["row_count", "output_count", "steps", "part_steps", "biased", "gated", "accumulate"])
def _product(
    x,
    x_scales,
    codes,
    scales,
    bias,
    out,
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
    bits: tl.constexpr,
    table: tl.constexpr,
    width: tl.constexpr,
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
        total += sum_steps(
            x, x_scales, codes, scales, rows, live, outputs, steps, start, stop, bits, table, width, stages
        )

    is_last = sharers == 1
    if sharers > 1:
        total, is_last = _gather_parts(total, partial_sums, arrivals, live)
    if is_last:
        finish(total, bias, out, rows, live, first_output, output_count, biased, gated, accumulate, scale, activation)


@triton.jit
def sum_steps(
    x,
    x_scales,
    codes,
    scales,
    rows,
    live,
    outputs,
    steps,
    start,
    stop,
    bits: tl.constexpr,
    table: tl.constexpr,
    width: tl.constexpr,
    stages: tl.constexpr,
):
    """The tile of these outputs and rows, summed over the steps from `start` to `stop`."""
    step_slices: tl.constexpr = STEP_GROUPS if bits == 8 else 1
    step_channels: tl.constexpr = STEP_GROUPS * GROUP if bits <= 8 else width
    columns, groups = tl.arange(0, width)[None, :], tl.arange(0, STEP_GROUPS)[None, :]
    x += rows.to(tl.int64)[:, None] * steps * step_channels + columns
    codes += row_starts(outputs, steps * step_slices, width)[:, None] + columns
    scales += row_starts(outputs, steps, STEP_GROUPS)[:, None] + groups
    if x_scales is not None:
        x_scales += rows[:, None] * steps * STEP_GROUPS + groups

    part = tl.full((outputs.shape[0], rows.shape[0]), 0, tl.float32)
    for step in tl.range(start, stop, num_stages=stages):
        step_x, step_codes = x + step * step_channels, codes + step * (step_slices * PANEL * width)
        if bits > 8:
            part = dot(tl.load(step_codes), tl.trans(tl.load(step_x, live[:, None], 0.0)), part)
        else:
            step_scales = tl.load(scales + step * (PANEL * STEP_GROUPS))
            if x_scales is None:
                part = _add_bf16_step(part, step_codes, step_scales, step_x, live, table)
            else:
                step_x_scales = tl.load(x_scales + step * STEP_GROUPS, live[:, None], 0.0)
                part = _add_int8_step(part, step_codes, step_scales, step_x, step_x_scales, live, bits)
    return part


@triton.jit
def finish(total, bias, out, rows, live, first_output, output_count, biased, gated, accumulate, scale, activation):
    """Applies an `Epilogue` to a tile, and writes it."""
    outputs = first_output + tl.arange(0, total.shape[0])
    total += tl.load(bias + outputs, (outputs < output_count) & (biased != 0), 0.0)[:, None]
    if gated:
        _, _, limit, up_offset = activation
        gate, up = tl.split(tl.reshape(tl.trans(total), (total.shape[1], total.shape[0] // 2, 2)))
        values = activate(gate, activation) * (tl.minimum(tl.maximum(up, -limit), limit) + up_offset)
        _write(out, values * scale, rows, live, first_output // 2, output_count // 2, accumulate)
    else:
        _write(out, tl.trans(total) * scale, rows, live, first_output, output_count, accumulate)


@triton.jit
def _by_group(scales):
    """The four columns of a step's scales."""
    even, odd = tl.split(tl.reshape(scales, (scales.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _add_bf16_step(total, codes, scales, x, live, table: tl.constexpr):
    words, group_scales = tl.load(codes), _by_group(scales)
    for group in tl.static_range(STEP_GROUPS):
        weights = scaled_bf16(words, group_scales[group][:, None], group, table)
        total = dot(weights, tl.trans(tl.load(x + group * GROUP, live[:, None], 0.0)), total)
    return total


@triton.jit
def _add_int8_step(total, codes, scales, x, x_scales, live, bits: tl.constexpr):
    scales = scales.to(tl.float32)
    if bits == 4:
        words = tl.load(codes)
        scales *= 1 / 16
    weight_scales, row_scales = _by_group(scales), _by_group(x_scales)
    for group in tl.static_range(STEP_GROUPS):
        weights = sixteenfold_int8(words, group) if bits == 4 else tl.load(codes + group * PANEL * GROUP)
        exact = tl.dot(weights, tl.trans(tl.load(x + group * GROUP, live[:, None], 0)), out_dtype=tl.int32)
        total = tl.fma(exact.to(tl.float32), weight_scales[group][:, None] * row_scales[group][None, :], total)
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
def _write(out, values, rows, live, first_column, column_count, accumulate):
    columns = first_column + tl.arange(0, values.shape[1])
    out += rows.to(tl.int64)[:, None] * column_count + columns[None, :]
    inside = live[:, None] & (columns < column_count)[None, :]
    tl.store(out, tl.load(out, inside & (accumulate != 0), 0.0) + values, inside)
