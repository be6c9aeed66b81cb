"""Fuses, quantises and packs a checkpoint's matrices for a back end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.fusion import ROW_MULTIPLE, block_height, fused_blocks, fused_shape
from specdec.kernels.interface import Kernels, Matrix
from specdec.kernels.quantization import GROUP_SIZE, rotate
from specdec.models.bitsandbytes import CodebookMatrix, as_coded, quantize_nf4
from specdec.models.checkpoint import Part
from specdec.precision import Precision


def dense(part: Part) -> Tensor:
    return part if isinstance(part, Tensor) else part.dense()


def pack_matrix(kernels: Kernels, parts: Sequence[Part], precision: Precision, *, gated: bool = False) -> Matrix:
    """One matrix from `parts`: stacked, or with `gated` row by row in turn."""
    return pack_stack(kernels, [parts], precision, gated=gated)


def pack_stack(kernels: Kernels, stack: Sequence[Sequence[Part]], precision: Precision, *, gated: bool) -> Matrix:
    """One matrix from the parts of several that have one shape, as `Experts` holds them."""
    if precision is Precision.NF4:
        stack = [[quantize_nf4(part) if isinstance(part, Tensor) else part for part in parts] for parts in stack]
        coded = [[part for part in parts if isinstance(part, CodebookMatrix)] for parts in stack]
        if list(map(len, coded)) == list(map(len, stack)):
            return _pack_codes(kernels, coded, gated=gated)
        precision = Precision.BF16

    tensors = [[dense(part) for part in parts] for parts in stack]
    outputs, inputs = fused_shape(tensors[0])
    is_rotated = precision.is_rotated and inputs % GROUP_SIZE == 0
    if len(stack) == 1 and not is_rotated:
        return kernels.pack_fused(tensors[0], precision, gated=gated)
    blocks = _blocks(tensors, block_height(inputs), gated=gated)
    total_outputs = len(stack) * stride_in_stack(outputs, len(stack))
    matrix = kernels.pack(map(rotate, blocks) if is_rotated else blocks, total_outputs, inputs, precision)
    return replace(matrix, is_rotated=is_rotated)


def stride_in_stack(outputs: int, count: int) -> int:
    """The outputs that each of `count` matrices takes, with its padding."""
    return outputs if count == 1 else math.ceil(outputs / ROW_MULTIPLE) * ROW_MULTIPLE


def _pack_codes(kernels: Kernels, stack: Sequence[Sequence[CodebookMatrix]], *, gated: bool) -> Matrix:
    first = stack[0][0]
    outputs = len(stack) * stride_in_stack(sum(map(len, stack[0])), len(stack))
    inputs = first.shape[1]
    height = block_height(inputs)
    nibbles = _blocks([[part.nibbles for part in parts] for parts in stack], height, gated=gated)
    scales = _blocks([[part.scales for part in parts] for parts in stack], height, gated=gated)
    matrix = kernels.pack(map(as_coded, nibbles, scales), outputs, inputs, Precision.W4A16)
    return replace(matrix, codebook=first.codebook)


def _blocks(stack: Sequence[Sequence[Tensor]], height: int, *, gated: bool) -> Iterator[Tensor]:
    for parts in stack:
        for block in fused_blocks(parts, height, gated=gated):
            padding = stride_in_stack(len(block), len(stack)) - len(block)
            yield pad(block, (0, 0, 0, padding)) if padding else block
