"""Fuses, quantises and packs a checkpoint's matrices for a back end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeGuard

from torch import Tensor
from torch.nn.functional import pad

from specdec.checkpoints.formats.bitsandbytes import quantize_nf4
from specdec.checkpoints.tensors import Part
from specdec.kernels.coded import Coded, combine_rows
from specdec.kernels.formats import BF16, FP16, INT8, SPLIT_INT8, WeightFormat, format_of
from specdec.kernels.fusion import ROW_MULTIPLE, block_height, fused_rows, fused_shape
from specdec.kernels.interface import Kernels, Matrix
from specdec.kernels.quantization import rotate
from specdec.precision import GROUP_SIZE, Precision

Stack = Sequence[Sequence[Part]]  # the parts of several matrices that have one shape, as `Experts` holds them


class Storage(NamedTuple):
    """Departures from the formats that a precision gives."""

    keeps_fp16: bool = False  # in place of rounding it to bf16
    splits_bytes: bool = False  # so that a self-drafter can read the high nibbles alone

    def adapt(self, weight_format: WeightFormat, parts: Sequence[Part]) -> WeightFormat:
        is_fp16 = all(isinstance(part, Tensor) and part.dtype == FP16.dtype for part in parts)
        if weight_format == BF16 and self.keeps_fp16 and is_fp16:
            return FP16
        return SPLIT_INT8 if weight_format == INT8 and self.splits_bytes else weight_format


_USUAL = Storage()


def dense(part: Part) -> Tensor:
    return part if isinstance(part, Tensor) else part.dense()


def are_alike(parts: Sequence[Part]) -> TypeGuard[Sequence[Coded]]:
    """Whether they are all quantised, in such a way that they can lie in one matrix."""
    first = parts[0]
    return isinstance(first, Coded) and all(isinstance(part, Coded) and part.is_like(first) for part in parts)


def can_fuse(parts: Sequence[Part]) -> bool:
    return are_alike(parts) or all(isinstance(part, Tensor) for part in parts)


def pack_matrix(
    kernels: Kernels, parts: Sequence[Part], precision: Precision, *, gated: bool = False, storage: Storage = _USUAL
) -> Matrix:
    """One matrix from `parts`: stacked, or with `gated` row by row in turn."""
    return pack_stack(kernels, [parts], precision, gated=gated, storage=storage)


def pack_stack(
    kernels: Kernels, stack: Stack, precision: Precision, *, gated: bool, storage: Storage = _USUAL
) -> Matrix:
    """Parts that are quantised alike keep their numbers, and take from `precision` only their activations' bits."""
    if precision is Precision.NF4:
        stack = [[quantize_nf4(part) if isinstance(part, Tensor) else part for part in parts] for parts in stack]
    all_parts = [part for parts in stack for part in parts]
    outputs, inputs = fused_shape(stack[0])
    outputs = len(stack) * stride_in_stack(outputs, len(stack))
    if precision is not Precision.FP32 and are_alike(all_parts):
        first = all_parts[0]
        weight_format = storage.adapt(first.format, all_parts)
        _, order = first.map_rows(lambda rows: rows[:0]).in_groups()
        blocks = (block.in_groups()[0] for block in _blocks(stack, gated=gated) if isinstance(block, Coded))
        matrix = kernels.pack(blocks, outputs, inputs if order is None else len(order), weight_format)
        # Integers are multiplied fastest in 8 bits, so only a precision that asks for it by name gives them 16.
        has_wide_activations = precision is Precision.W4A16 or weight_format.codebook
        order = order if order is None else order.to(kernels.device)
        return replace(matrix, inputs=inputs, order=order, wanted_activation_bits=16 if has_wide_activations else 8)

    precision = Precision.BF16 if precision is Precision.NF4 else precision
    weight_format = storage.adapt(format_of(precision), all_parts)
    tensors = [[dense(part) for part in parts] for parts in stack]
    is_rotated = precision.is_rotated and inputs % GROUP_SIZE == 0
    if len(stack) == 1 and not is_rotated:
        matrix = kernels.pack_fused(tensors[0], weight_format, gated=gated)
    else:
        rows = map(dense, _blocks(tensors, gated=gated))
        matrix = kernels.pack(map(rotate, rows) if is_rotated else rows, outputs, inputs, weight_format)
    return replace(matrix, is_rotated=is_rotated, wanted_activation_bits=precision.activation_bits)


def stride_in_stack(outputs: int, count: int) -> int:
    """The outputs that each of `count` matrices takes, with its padding."""
    return outputs if count == 1 else math.ceil(outputs / ROW_MULTIPLE) * ROW_MULTIPLE


def _blocks(stack: Stack, *, gated: bool) -> Iterator[Part]:
    """The fused rows a few at a time, so that no copy of the whole is made. The parts are dense, or all alike."""
    outputs, inputs = fused_shape(stack[0])
    height = block_height(inputs)

    def block_from(start: int, tensors: list[Tensor]) -> Tensor:
        block = fused_rows(tensors, start, start + height, gated=gated)
        padding = stride_in_stack(len(block), len(stack)) - len(block)
        return pad(block, (0, 0, 0, padding)) if padding else block

    for parts in stack:
        for start in range(0, outputs, height):
            if are_alike(parts):
                yield combine_rows(parts, partial(block_from, start))
            else:
                yield block_from(start, list(map(dense, parts)))
