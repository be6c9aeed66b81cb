# mypy: allow-untyped-defs
"""A mixture of experts, with no step on the host. A *pair* is one row's choice of one expert: `row * top_k + choice`.

Each expert that is held here lists its pairs, and multiplies them as the rows of one product. A graph's grid cannot
follow the routing, so every expert has programs for all rows, and those with nothing to do leave at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.activation import Weighting
from specdec.kernels.cuda import tiling
from specdec.kernels.cuda.activations import Input
from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.elementwise import own_columns, sigmoid
from specdec.kernels.cuda.linear import Epilogue, finish, product_constants
from specdec.kernels.cuda.numerics import aligned
from specdec.kernels.cuda.packing import count_steps, weight_tensors
from specdec.kernels.cuda.parts import sum_whole
from specdec.kernels.interface import Experts, Matrix, Norm

_BLOCK = 1024
_LOWEST = tl.constexpr(-3e38)
_SOFTMAX_OF_ALL = tl.constexpr(int(Weighting.SOFTMAX_OF_ALL))
_SIGMOID = tl.constexpr(int(Weighting.SIGMOID))


def run_experts(
    x: Tensor, router_logits: Tensor, experts: Experts, out: Tensor, norm: Norm | None, scale: float, accumulate: bool
) -> None:
    rows, hidden = x.shape
    num_pairs = rows * experts.top_k
    options = launch_options(x.device)
    chosen = x.new_empty(num_pairs, dtype=torch.int32)
    weights = x.new_empty(num_pairs)
    _route[(rows,)](
        aligned(router_logits),
        experts.scales,
        chosen,
        weights,
        count=experts.count,
        top_k=experts.top_k,
        weighting=int(experts.weighting),
        block=triton.next_power_of_2(experts.count),
        **options,
    )
    pair_lists = chosen.new_empty(experts.num_held, rows)
    list_lengths = chosen.new_empty(experts.num_held)
    _list_pairs[(experts.num_held,)](
        chosen, pair_lists, list_lengths, rows, num_pairs, experts.leaves[0], block=_BLOCK, **options
    )

    def multiply(inputs: Tensor, weight: Matrix, norm: Norm | None, epilogue: Epilogue, width: int) -> Tensor:
        result = x.new_empty(num_pairs, width)
        outputs = 2 * width if epilogue.gated else width
        tile = tiling.default_tile(weight, triton.cdiv(num_pairs, experts.count))
        _expert_product[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), experts.num_held](
            *Input(inputs, weight, norm).prepare(),
            weight_tensors(weight),
            result if epilogue.bias is None else epilogue.bias,
            result,
            pair_lists,
            list_lengths,
            rows,
            num_pairs // len(inputs),
            outputs,
            weight.outputs // experts.num_held,
            count_steps(weight),
            *epilogue.arguments(),
            **product_constants(weight, tile),
        )
        return result

    gating = Epilogue(experts.gate_up_bias, gated=True, activation=experts.activation)
    activated = multiply(x, experts.gate_up, norm, gating, experts.down.inputs)
    results = multiply(activated, experts.down, None, Epilogue(experts.down_bias), hidden)
    _add_up[rows, triton.cdiv(hidden, _BLOCK)](
        results,
        chosen,
        weights,
        out,
        hidden,
        float(scale),
        experts.leaves,
        experts.top_k,
        accumulate,
        _BLOCK,
        **options,
    )


@triton.jit
def _route(
    router_logits,
    scales,
    chosen,
    weights,
    count: tl.constexpr,
    top_k: tl.constexpr,
    weighting: tl.constexpr,
    block: tl.constexpr,
):
    await_inputs()
    row, experts = tl.program_id(0), tl.arange(0, block)
    logits = tl.load(router_logits + row * count + experts, experts < count, 0.0)
    logits = tl.where(logits > _LOWEST, logits, _LOWEST)  # a padding row may hold NaN, and still needs distinct experts
    logits = tl.where(experts < count, logits, -float("inf"))

    places = tl.full((block,), top_k, tl.int32)  # of each expert among the choices
    for choice in range(top_k):
        best = tl.argmax(tl.where(places == top_k, logits, -float("inf")), 0, tie_break_left=True)
        places = tl.where(experts == best, choice, places)
    is_chosen = places < top_k

    masses = tl.exp(logits - tl.max(logits))
    if weighting == _SIGMOID:
        shares = sigmoid(logits)
    elif weighting == _SOFTMAX_OF_ALL:
        shares = masses / tl.sum(masses)
    else:
        shares = masses / tl.sum(tl.where(is_chosen, masses, 0.0))
    if scales is not None:
        shares *= tl.load(scales + experts, is_chosen, 0.0)
    tl.store(chosen + row * top_k + places, experts, is_chosen)
    tl.store(weights + row * top_k + places, shares, is_chosen)


@triton.jit(do_not_specialize=["row_count", "pair_count", "first_held"])
def _list_pairs(chosen, pair_lists, list_lengths, row_count, pair_count, first_held, block: tl.constexpr):
    await_inputs()
    expert = tl.program_id(0)
    length = 0
    for start in range(0, pair_count, block):
        pairs = start + tl.arange(0, block)
        is_ours = tl.load(chosen + pairs, pairs < pair_count, -1) == first_held + expert
        places = length + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(pair_lists + expert * row_count + places, pairs, is_ours)
        length += tl.sum(is_ours.to(tl.int32))
    tl.store(list_lengths + expert, length)


@triton.jit(
    do_not_specialize=["row_count", "pairs_per_row", "output_count", "stride", "steps", "biased", "gated", "accumulate"]
)
def _expert_product(
    rounded,
    x_scales,
    weights,
    bias,
    out,
    pair_lists,
    list_lengths,
    row_count,
    pairs_per_row,
    output_count,
    stride,
    steps,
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
    await_inputs()
    expert = tl.program_id(2)
    length = tl.load(list_lengths + expert)
    if tl.program_id(0) * tile_rows < length:
        places = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
        live = places < length
        pairs = tl.load(pair_lists + expert * row_count + places, live, 0)
        first = tl.program_id(1) * tile_outputs
        # Past the expert's end, a tile repeats its last output, so that no load of weights needs a mask.
        outputs = expert * stride + tl.minimum(first + tl.arange(0, tile_outputs), output_count - 1)
        x = rounded, x_scales, pairs // pairs_per_row, live
        total = sum_whole(x, weights, outputs, steps, form, table, stages)
        own_bias = bias + expert * stride
        targets = out + pairs.to(tl.int64) * tl.where(gated != 0, output_count // 2, output_count)
        finish(total, own_bias, targets, live, first, output_count, (biased, gated, accumulate, scale, activation))


@triton.jit
def _add_up(
    results,
    chosen,
    weights,
    out,
    width,
    scale,
    leaves: tl.constexpr,
    top_k: tl.constexpr,
    accumulate: tl.constexpr,
    block: tl.constexpr,
):
    await_inputs()
    row, columns = own_columns(block)
    inside = columns < width
    terms = ()
    for choice in tl.static_range(top_k):
        pair = row * top_k + choice
        expert = tl.load(chosen + pair)
        is_held = (leaves[0] <= expert) & (expert < leaves[len(leaves) - 1])
        term = tl.load(weights + pair) * tl.load(results + pair * width + columns, inside & is_held, 0.0)
        terms += ((expert, term),)  # type: ignore[assignment]
    total = _sum_leaves(terms, leaves, 0, len(leaves) - 1)
    total *= scale
    if accumulate:
        total += tl.load(out + row * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, total, inside)


@triton.jit
def _sum_leaves(terms, leaves: tl.constexpr, first: tl.constexpr, count: tl.constexpr):
    """See kernels/leaves.py."""
    if count > 1:
        total = _sum_leaves(terms, leaves, first, count // 2) + _sum_leaves(
            terms, leaves, first + count // 2, count // 2
        )
    else:
        total = tl.full(terms[0][1].shape, 0, tl.float32)
        for choice in tl.static_range(len(terms)):
            expert, term = terms[choice]
            total += tl.where((leaves[first] <= expert) & (expert < leaves[first + 1]), term, 0.0)
    return total
