# mypy: allow-untyped-defs
"""How weights lie in memory, and the lookup of their rows.

Codes are [panels, slices, PANEL outputs, slice width], so a program streams whole kilobytes. A slice is
64 channels of bf16, one group of fp32 or int8, or four groups of nibbles: bits `4 * g` and up of the
int16 in column `c` are channel `c` of group `g`. Scales are [panels, steps, PANEL outputs, STEP_GROUPS].
"""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.interface import Matrix
from specdec.kernels.quantization import GROUP_SIZE, Coded, quantize_weights
from specdec.precision import Precision

PANEL = tl.constexpr(32)
GROUP = tl.constexpr(GROUP_SIZE)
STEP_GROUPS = tl.constexpr(4)
WIDEST_TILE = 128  # outputs are padded to it, so no load of weights needs a mask

_CODE_TYPES = {32: torch.float32, 16: torch.bfloat16, 8: torch.int8, 4: torch.int16}
_EMBED_BLOCK = 1024


def slice_width(precision: Precision) -> int:
    return 64 if precision is Precision.BF16 else GROUP_SIZE


def step_channels(precision: Precision) -> int:
    """The channels that a product takes in at a time. Inputs are padded to a multiple."""
    return STEP_GROUPS.value * GROUP_SIZE if precision.is_quantized else slice_width(precision)


def count_steps(matrix: Matrix) -> int:
    return triton.cdiv(matrix.inputs, step_channels(matrix.precision))


def pack(
    blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, precision: Precision, device: torch.device
) -> Matrix:
    panels = triton.cdiv(outputs, WIDEST_TILE) * WIDEST_TILE // PANEL.value
    steps = triton.cdiv(inputs, step_channels(precision))
    slices = steps * STEP_GROUPS.value if precision is Precision.W8A8 else steps
    code_type = _CODE_TYPES[precision.weight_bits]
    tensors = [torch.zeros(panels, slices, PANEL.value, slice_width(precision), dtype=code_type, device=device)]
    if precision.is_quantized:
        tensors.append(torch.zeros(panels, steps, PANEL.value, STEP_GROUPS.value, dtype=torch.bfloat16, device=device))

    start = 0
    for block in blocks:
        for tensor, rows in zip(tensors, _encode(block, precision, device), strict=True):
            _, slices, _, width = tensor.shape
            padded = pad(rows, (0, slices * width - rows.shape[1], 0, -len(rows) % PANEL.value))
            count = len(padded) // PANEL.value
            tensor[start : start + count] = padded.reshape(count, PANEL.value, slices, width).transpose(1, 2)
        start += count
    return Matrix(precision, outputs, inputs, tuple(tensors))


def _encode(block: Tensor | Coded, precision: Precision, device: torch.device) -> tuple[Tensor, ...]:
    """The block's rows of each of a matrix's tensors."""
    if isinstance(block, Coded):
        codes, scales = (tensor.to(device) for tensor in block)
    elif precision.is_quantized:
        codes, scales = quantize_weights(block.to(device), precision.weight_bits)
    else:
        return (block.to(device),)
    if precision.weight_bits == 4:
        codes = pad(codes, (0, 0, 0, -codes.shape[1] % STEP_GROUPS.value))
        first, second, third, fourth = codes.unflatten(1, (-1, STEP_GROUPS.value)).short().unbind(2)
        codes = (first & 15) | (second & 15) << 4 | (third & 15) << 8 | fourth << 12
    return codes.flatten(1), scales


def embed(token_ids: Tensor, table: Matrix, out: Tensor) -> None:
    _embed[len(token_ids), triton.cdiv(table.inputs, _EMBED_BLOCK)](
        token_ids,
        table.tensors[0],
        table.tensors[-1],
        out,
        table.inputs,
        count_steps(table),
        bits=table.precision.weight_bits,
        width=slice_width(table.precision),
        block=_EMBED_BLOCK,
    )


@triton.jit
def row_starts(outputs, slices, width: tl.constexpr):
    """Where these outputs begin in a tensor of [panels, slices, PANEL, width]."""
    return ((outputs // PANEL).to(tl.int64) * slices * PANEL + outputs % PANEL) * width


@triton.jit(do_not_specialize=["token_ids", "steps"])
def _embed(token_ids, codes, scales, out, inputs, steps, bits: tl.constexpr, width: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(token_ids + row)
    channels = tl.program_id(1) * block + tl.arange(0, block)
    inside = channels < inputs
    slices = steps * STEP_GROUPS if bits == 8 else steps
    codes += row_starts(token, slices, width) + channels // width * PANEL * width + channels % width
    values = tl.load(codes, inside).to(tl.float32)
    if bits == 8:
        groups = channels // GROUP
        scales += row_starts(token, steps, STEP_GROUPS) + groups // STEP_GROUPS * PANEL * STEP_GROUPS
        values *= tl.load(scales + groups % STEP_GROUPS, inside).to(tl.float32)
    tl.store(out + row * inputs + channels, values, inside)
