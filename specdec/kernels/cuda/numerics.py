# mypy: allow-untyped-defs
"""Arithmetic that gives the same bits in every launch, and that Triton's interpreter gets right."""

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Which products the compiler would fuse into sums depends on the code around them, and so on the tile.
EXACT = {"enable_fp_fusion": False}


def aligned(tensor: Tensor) -> Tensor:
    """Triton compiles anew for a misaligned pointer, and that kernel may sum in another order."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """fp32 as `dtype`, to the nearest even. The interpreter's own cast truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a, b, total):
    """`total + a @ b` for bf16 or fp32."""
    if INTERPRETED:
        # It would multiply bf16's bit patterns, and NumPy's order of summing, which shows in fp32, follows the shape.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        result = tl.dot(a, b, total.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        result = tl.dot(a, b, total, input_precision="ieee")
    return result


@triton.jit
def inverse_rms(sum_of_squares, size, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(sum_of_squares / size + eps))
