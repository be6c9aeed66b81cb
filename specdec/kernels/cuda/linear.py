# mypy: allow-untyped-defs
"""The matrix product: its launch, and what becomes of its sums."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from specdec.kernels.activation import SILU, Activation
from specdec.kernels.cuda import parts
from specdec.kernels.cuda.activations import UNSPECIALIZED, Input, prepare_together
from specdec.kernels.cuda.decoding import prefetch_codes
from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.elementwise import activate
from specdec.kernels.cuda.nibbles import lookup_table
from specdec.kernels.cuda.packing import count_steps, format_constants, load_width, step_channels, weight_tensors
from specdec.kernels.cuda.parts import as_cuts, border, gather_parts, sum_parts, sum_whole
from specdec.kernels.cuda.tiling import Tile, choose_tile
from specdec.kernels.interface import Matrix, Norm

COUNTERS = 2 + parts.RESIDENT_PROGRAMS  # for `prepare_together`, and then for each tile whose parts are spread
_ROWS_AT_ONCE = tl.constexpr(64)  # of an epilogue, whose addresses would not fit in the registers beside a larger tile


class Epilogue(NamedTuple):
    """What becomes of a product's sums."""

    bias: Tensor | None
    gated: bool = False
    activation: Activation = SILU
    scale: float = 1
    accumulate: bool = False
    addend: Tensor | None = None

    def arguments(self) -> tuple[object, ...]:
        """As `finish` takes them."""
        switches = int(self.bias is not None), int(self.gated), int(self.accumulate)
        return *switches, float(self.scale), tuple(map(float, self.activation))


def linear(
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    counters: Tensor,
    norm: Norm | None,
    epilogue: Epilogue,
    tile: Tile | None = None,
) -> None:
    """`counters` is `COUNTERS` int32 zeros, and is left so."""
    rows = len(x)
    tile = tile or choose_tile(weight, rows)
    row_tiles, output_tiles = triton.cdiv(rows, tile.rows), triton.cdiv(weight.outputs, tile.outputs)
    borders = parts.part_borders(weight)
    sharers = parts.count_sharers(len(borders) - 1, row_tiles * output_tiles, tile.rows)
    own_parts = (len(borders) - 1) // sharers
    programs = row_tiles * output_tiles * sharers
    partial_sums = x.new_empty(programs if sharers > 1 else 1, tile.rows, tile.outputs)
    waiting_sums = x.new_empty(2 * programs if own_parts > 2 else 1, tile.rows, tile.outputs)
    own_input = Input(x, weight, norm)
    if not tile.prepares_input:
        own_input.prepare()
    tensors = own_input.rounded, *weight_tensors(weight)
    rounded, *weights = _with_descriptors(tensors, tile, weight) if tile.uses_tma else tensors
    _product[row_tiles, output_tiles, sharers](
        rounded,
        own_input.scales,
        *own_input.arguments,
        tuple(weights),
        epilogue.addend,
        out if epilogue.bias is None else epilogue.bias,
        out,
        out.stride(0),
        partial_sums,
        waiting_sums,
        counters,
        weight.outputs,
        count_steps(weight),
        None if tile.holds_one_part else as_cuts(borders),
        own_parts,
        *epilogue.arguments(),
        rounding=own_input.rounding if tile.prepares_input else None,
        **product_constants(weight, tile),
    )


def _with_descriptors(tensors: tuple[Any, ...], tile: Tile, weight: Matrix) -> tuple[object, ...]:
    """For the input and the codes. Factors and low bits are few, and keep their pointers."""
    rounded, codes, *others = tensors
    width = load_width(weight)
    input_width = step_channels(weight.format) if rounded.dtype == torch.bfloat16 else width
    return (
        TensorDescriptor.from_tensor(rounded, [tile.rows, input_width]),
        TensorDescriptor.from_tensor(codes.flatten(0, 2), [tile.outputs, width]),
        *others,
    )


def product_constants(weight: Matrix, tile: Tile) -> dict[str, object]:
    return {
        "form": format_constants(weight),
        "table": lookup_table(weight.format.codebook),
        "tile_outputs": tile.outputs,
        "tile_rows": tile.rows,
        "stages": tile.stages,
        "num_warps": tile.warps,
        # So that three narrow tiles fit in a multiprocessor. Codes with low bits would spill.
        "maxnreg": 168 if (tile.rows, tile.warps, len(weight.codes)) == (16, 4, 1) else None,
        **launch_options(weight.codes[0].device),
    }


# Shapes and switches are run-time values, so all the matrices of a model share one binary for each tile.
@triton.jit(
    do_not_specialize=[
        *UNSPECIALIZED,
        *("out_stride", "output_count", "steps", "own_parts", "biased", "gated", "accumulate"),
    ]
)
def _product(
    rounded,
    x_scales,
    source,
    row_count,
    row_tasks,
    is_normed,
    weights,
    addend,
    bias,
    out,
    out_stride,
    partial_sums,
    waiting_sums,
    counters,
    output_count,
    steps,
    cuts,
    own_parts,
    biased,
    gated,
    accumulate,
    scale,
    activation,
    rounding: tl.constexpr,
    form: tl.constexpr,
    table: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    stages: tl.constexpr,
):
    first_row, first_output = tl.program_id(0) * tile_rows, tl.program_id(1) * tile_outputs
    first, end = tl.program_id(2) * own_parts, (tl.program_id(2) + 1) * own_parts
    if rounding is not None:  # so the memory is busy while the kernel before ends, and while the input is prepared
        start, stop = 0, steps
        if cuts is not None:
            start, stop = border(cuts, first), border(cuts, end)
        prefetch_codes(weights[0], form, first_output, tile_outputs, steps, start, stop)
    await_inputs()
    if rounding is not None:
        prepare_together(counters, rounded, x_scales, source, row_count, row_tasks, is_normed, rounding)

    rows, outputs = first_row + tl.arange(0, tile_rows), first_output + tl.arange(0, tile_outputs)
    live = rows < row_count
    x = rounded, x_scales, rows, live, first_row, row_count
    own_weights = weights + (first_output,)  # noqa: RUF005
    is_last = tl.num_programs(2) == 1
    if cuts is None:
        total = sum_whole(x, own_weights, outputs, steps, form, table, stages)
    else:
        total = sum_parts(
            x, own_weights, outputs, steps, cuts, first, end, source[7], waiting_sums, form, table, stages
        )
        if not is_last:
            total, is_last = gather_parts(total, partial_sums, counters + 2, live)
    if is_last:
        if addend is not None:
            terms = addend + rows.to(tl.int64)[None, :] * output_count + outputs[:, None]
            total += tl.load(terms, live[None, :] & (outputs < output_count)[:, None], 0.0)
        targets = out + rows.to(tl.int64) * out_stride
        finish(total, bias, targets, live, first_output, output_count, (biased, gated, accumulate, scale, activation))


@triton.jit
def finish(total, bias, targets, live, first_output, output_count, epilogue):
    """Applies an `Epilogue` to a tile, and writes it. `targets` point to its rows in the output."""
    if total.shape[1] > _ROWS_AT_ONCE:
        halves = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, total.shape[1] // 2)), (0, 2, 1)))
        own_targets, own_live = _halve(targets), _halve(live)
        for half in tl.static_range(2):
            finish(halves[half], bias, own_targets[half], own_live[half], first_output, output_count, epilogue)
    else:
        _finish(total, bias, targets, live, first_output, output_count, epilogue)


@triton.jit
def _halve(values):
    return tl.split(tl.trans(tl.reshape(values, (2, values.shape[0] // 2))))


@triton.jit
def _finish(total, bias, targets, live, first_output, output_count, epilogue):
    biased, gated, accumulate, scale, activation = epilogue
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
def _write(targets, values, live, first_column, column_count, accumulate):
    columns = first_column + tl.arange(0, values.shape[1])
    out = targets[:, None] + columns[None, :]
    inside = live[:, None] & (columns < column_count)[None, :]
    tl.store(out, tl.load(out, inside & (accumulate != 0), 0.0) + values, inside)
