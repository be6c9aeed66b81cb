# mypy: allow-untyped-defs
"""Normalises, rotates and rounds a product's input, once for all the product's programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.numerics import EXACT, aligned, inverse_rms, narrow
from specdec.kernels.cuda.packing import GROUP, count_steps, step_channels
from specdec.kernels.interface import Matrix, Norm
from specdec.precision import GROUP_SIZE

_BLOCK = 1024
_WHOLE = tl.constexpr(1.5 * 2**23)  # a sum with it keeps no fraction
_GROUP_BITS = tl.constexpr(GROUP_SIZE.bit_length() - 1)
_ORTHONORMAL = tl.constexpr(GROUP_SIZE**-0.5)


def operand_type(weight: Matrix) -> torch.dtype:
    """What the product multiplies. A codebook's entries are no integers, so they meet every activation as bf16."""
    if weight.activation_bits <= 8 and not weight.format.codebook:
        return torch.int8
    return torch.float32 if weight.activation_bits == 32 else torch.bfloat16


def prepare(x: Tensor, weight: Matrix, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
    """`x`, padded with zeros to whole steps, and the [rows, groups] scales that int8 needs."""
    padded = count_steps(weight) * step_channels(weight.format)
    rounded = x.new_empty(len(x), padded, dtype=operand_type(weight))
    scales = x.new_empty(len(x), padded // GROUP_SIZE) if rounded.dtype == torch.int8 else None
    block = triton.next_power_of_2(padded) if norm else _BLOCK
    _prepare[len(x), triton.cdiv(padded, block)](
        aligned(x),
        weight.order,
        *(norm or (None, 0.0)),
        rounded,
        scales,
        weight.inputs,
        weight.stored_channels,
        padded,
        bits=weight.activation_bits,
        is_rotated=weight.is_rotated,
        block=block,
        num_warps=16 if block > _BLOCK else 8,
        **EXACT,
    )
    return rounded, scales


@triton.jit
def _prepare(
    x,
    order,
    gain,
    eps,
    rounded,
    scales,
    inputs,
    stored,
    padded,
    bits: tl.constexpr,
    is_rotated: tl.constexpr,
    block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * (block // GROUP) + tl.arange(0, block // GROUP)
    channels = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    sources = channels
    if order is not None:
        sources = tl.load(order + channels, channels < stored, -1)
        sources = tl.where(sources < 0, inputs, sources)
    values = tl.load(x + row * inputs + sources, sources < inputs, 0.0)
    if gain is not None:
        gains = tl.load(gain + sources, sources < inputs, 0.0)
        values = values * inverse_rms(tl.sum(tl.sum(values * values, 1), 0), inputs, eps) * gains
    if is_rotated:
        for bit in tl.static_range(_GROUP_BITS):
            values = _butterfly(values, 1 << bit)
        values *= _ORTHONORMAL
    if bits <= 8:
        scale = tl.div_rn(tl.max(tl.abs(values), 1), (1 << bits - 1) - 1.0)
        values = tl.div_rn(values, tl.where(scale == 0, 1.0, scale)[:, None]) + _WHOLE - _WHOLE
        if scales is None:
            values *= scale[:, None]
        else:
            tl.store(scales + row * (padded // GROUP) + groups, scale, groups < padded // GROUP)
    tl.store(rounded + row * padded + channels, narrow(values, rounded.dtype.element_ty), channels < padded)


@triton.jit
def _butterfly(values, distance: tl.constexpr):
    """One round of the Hadamard transform: channels `distance` apart become their sum and their difference."""
    pairs = tl.reshape(values, (values.shape[0], GROUP // (2 * distance), 2, distance))
    is_first = (tl.arange(0, 2) == 0)[None, None, :, None]
    sums, differences = tl.sum(pairs, 2, True), tl.sum(tl.where(is_first, pairs, -pairs), 2, True)
    return tl.reshape(tl.where(is_first, sums, differences), values.shape)
