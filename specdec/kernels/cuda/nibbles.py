# mypy: allow-untyped-defs
"""Unpacks 4-bit codes a whole register at a time. The interpreter has no assembly, so it gets plain twins."""

from functools import cache

import torch
import triton
import triton.language as tl

from specdec.kernels.cuda.numerics import INTERPRETED, narrow


@cache
def lookup_table(codebook: tuple[float, ...] | None) -> tuple[int, ...] | None:
    """A codebook as the bits of bf16, in the order of the nibbles."""
    if codebook is None:
        return None
    return tuple(torch.tensor(codebook).bfloat16().roll(8).view(torch.uint16).tolist())


@triton.jit
def scaled_bf16(words, scales, group: tl.constexpr, table: tl.constexpr):
    """One group's weights: codes, or their entries in a `lookup_table`, times scales, rounded to bf16."""
    if INTERPRETED:
        codes = _codes(words, group)
        values = codes.to(tl.float32)
        if table is not None:
            nibbles, bits = codes & 15, codes
            for nibble in tl.static_range(16):
                bits = tl.where(nibbles == nibble, table[nibble], bits)
            values = (bits << 16).to(tl.float32, bitcast=True)
        result = narrow(values * scales.to(tl.float32), tl.bfloat16)
    else:
        result = tl.inline_asm_elementwise(bf16_ptx(group, table), "=r,r,r", [words, scales], tl.bfloat16, True, 2)
    return result


@triton.jit
def sixteenfold_int8(words, group: tl.constexpr):
    """One group's codes times 16, which needs no extension of their signs."""
    if INTERPRETED:
        result = (_codes(words, group) << 4).to(tl.int8)
    else:
        result = tl.inline_asm_elementwise(int8_ptx(group), "=r,r,r", [words], tl.int8, True, 4)
    return result


@triton.jit
def _codes(words, group: tl.constexpr):
    return (words.to(tl.int32) << (28 - 4 * group)) >> 28


@triton.constexpr_function
def int8_ptx(group):
    """Four words in $1 and $2. Gathers the bytes that hold the group, and keeps its nibble as their upper half."""
    return f"""{{
        .reg .b32 quad;
        prmt.b32 quad, $1, $2, {(0x6420, 0x7531)[group // 2]};
        shl.b32 quad, quad, {(4, 0)[group % 2]};
        and.b32 $0, quad, 0xf0f0f0f0;
    }}"""


@triton.constexpr_function
def bf16_ptx(group, table):
    """Two words in $1, their scales in $2. sm_80 has no bf16 arithmetic but fma, hence `pair * scale - 0`."""
    return f"""{{
        .reg .b32 pair, zero;
        {_convert_pair(group) if table is None else _look_up_pair(group, table)}
        mov.b32 zero, 0x80008000;
        fma.rn.bf16x2 $0, pair, $2, zero;
    }}"""


@triton.constexpr_function
def _convert_pair(group):
    """0x4300 is bf16's 128, whose last place is worth 1. So (nibble ^ 8) | 0x4300 is the code plus 136."""
    return f"""
        .reg .b32 one, offset;
        mov.b32 one, 0x3f803f80;
        mov.b32 offset, 0xc308c308;
        shr.u32 pair, $1, {4 * group};
        lop3.b32 pair, pair, 0x000f000f, 0x43084308, 0x6a;
        fma.rn.bf16x2 pair, pair, one, offset;
    """


@triton.constexpr_function
def _look_up_pair(group, table):
    """`prmt` indexes eight bytes by four nibbles at once. The groups share most of this, and ptxas keeps one copy."""
    lines = [
        ".reg .b32 index, half, lower, upper, low, high, first, second;",
        "and.b32 index, $1, 0x77777777;",
        "shr.u32 half, $1, 1;",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0x6a;",
    ]
    for word in ("first", "second"):
        for byte, shift in (("low", 0), ("high", 8)):
            quads = [sum((table[4 * i + j] >> shift & 255) << 8 * j for j in range(4)) for i in range(4)]
            lines += [
                f"prmt.b32 lower, {quads[0]}, {quads[1]}, index;",
                f"prmt.b32 upper, {quads[2]}, {quads[3]}, index;",
                f"prmt.b32 {byte}, lower, upper, half;",
            ]
        lines.append(f"prmt.b32 {word}, low, high, {(0x5140, 0x7362)[group // 2]};")
        lines += ["shr.u32 index, index, 16;", "shr.u32 half, half, 16;"]
    return "\n".join([*lines, f"prmt.b32 pair, first, second, {(0x5410, 0x7632)[group % 2]};"])
