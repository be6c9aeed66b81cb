"""Takes ggml's blocks apart into codes and factors. Each function gets uint8 [rows, blocks, bytes of a block]."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from specdec.kernels.coded import Coded, Factor, signed, unpack_bits
from specdec.kernels.formats import INT4, INT5, INT6, INT8, UINT4, UINT5, Layout, WeightFormat

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4 = WeightFormat("iq4", Layout.NIBBLES, 4, codebook=IQ4_NL.kvalues)


class BlockType(NamedTuple):
    block_bytes: int
    decode: Callable[[Tensor], Coded]


def _q8_0(blocks: Tensor) -> Coded:
    scales, codes = blocks.split([2, 32], -1)
    return Coded(INT8, codes.flatten(1).view(torch.int8), {"scale": _fp16(scales, 32)})


def _plain_blocks(blocks: Tensor, bits: int, *, has_minimum: bool) -> Coded:
    """Q4_0, Q4_1, Q5_0 and Q5_1: 32 channels each."""
    scales, minimums, fifth_bits, nibbles = blocks.split([2, 2 * has_minimum, 4 * (bits - 4), 16], -1)
    codes = _bit_planes(nibbles, 4, run=16)
    if bits == 5:
        codes |= unpack_bits(fifth_bits, 1).flatten(1) << 4
    factors = {"scale": _fp16(scales, 32)}
    if not has_minimum:
        return Coded(INT4 if bits == 4 else INT5, signed(codes, bits), factors)
    factors["offset"] = Factor(-_fp16(minimums, 32).values, 32)
    return Coded(UINT4 if bits == 4 else UINT5, signed(codes, bits), factors)


def _k_blocks(blocks: Tensor, bits: int) -> Coded:
    """Q4_K and Q5_K: 256 channels each, and for every 32 of them a scale and a minimum of six bits."""
    scales, offsets, sixes, fifth_bits, nibbles = blocks.split([2, 2, 12, 32 * (bits - 4), 128], -1)
    codes = _bit_planes(nibbles, 4, run=32)
    if bits == 5:
        codes |= _bit_planes(fifth_bits, 1, run=32) << 4
    # The first four of each lie whole in a byte. The others have a nibble, and the spare bits of those bytes.
    first_scales, first_offsets, later = sixes.chunk(3, -1)
    subscales = torch.cat([first_scales & 63, later & 15 | first_scales >> 6 << 4], -1)
    suboffsets = torch.cat([first_offsets & 63, later >> 4 | first_offsets >> 6 << 4], -1)
    factors = {
        "scale": _fp16(scales, 256),
        "subscale": _int8(subscales, 32),
        "offset": _fp16(offsets, 256),
        "suboffset": _int8(suboffsets, 32),
    }
    return Coded(UINT4 if bits == 4 else UINT5, signed(codes, bits), factors)


def _q6_k(blocks: Tensor) -> Coded:
    nibbles, high_pairs, subscales, scales = blocks.split([128, 64, 16, 2], -1)
    codes = _bit_planes(nibbles, 4, run=64) | _bit_planes(high_pairs, 2, run=32) << 4
    return Coded(INT6, signed(codes, 6), {"scale": _fp16(scales, 256), "subscale": _int8(subscales, 16)})


def _iq4_nl(blocks: Tensor) -> Coded:
    scales, nibbles = blocks.split([2, 16], -1)
    return Coded(_IQ4, signed(_bit_planes(nibbles, 4, run=16), 4), {"scale": _fp16(scales, 32)})


def _iq4_xs(blocks: Tensor) -> Coded:
    """256 channels, and for every 32 of them a signed scale of six bits."""
    scales, high_pairs, low_nibbles, nibbles = blocks.split([2, 2, 4, 128], -1)
    subscales = signed(unpack_bits(low_nibbles, 4) | unpack_bits(high_pairs, 2) << 4, 6)
    factors = {"scale": _fp16(scales, 256), "subscale": _int8(subscales, 32)}
    return Coded(_IQ4, signed(_bit_planes(nibbles, 4, run=16), 4), factors)


def _bit_planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """A run of bytes holds as many channels in its lowest bits, the next as many in the bits above, and so on."""
    runs = packed.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(1)


def _fp16(pairs: Tensor, span: int) -> Factor:
    return Factor(pairs.flatten(1).contiguous().view(torch.float16), span)


def _int8(values: Tensor, span: int) -> Factor:
    return Factor(values.flatten(1).view(torch.int8), span)


# Where a row is no multiple of 256, the K-quants' mixes fall back on Q5_0, Q5_1 and Q8_0.
BLOCK_TYPES = {
    "Q4_0": BlockType(18, partial(_plain_blocks, bits=4, has_minimum=False)),
    "Q4_1": BlockType(20, partial(_plain_blocks, bits=4, has_minimum=True)),
    "Q5_0": BlockType(22, partial(_plain_blocks, bits=5, has_minimum=False)),
    "Q5_1": BlockType(24, partial(_plain_blocks, bits=5, has_minimum=True)),
    "Q8_0": BlockType(34, _q8_0),
    "Q4_K": BlockType(144, partial(_k_blocks, bits=4)),
    "Q5_K": BlockType(176, partial(_k_blocks, bits=5)),
    "Q6_K": BlockType(210, _q6_k),
    "IQ4_NL": BlockType(18, _iq4_nl),
    "IQ4_XS": BlockType(136, _iq4_xs),
}
