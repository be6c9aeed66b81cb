# mypy: allow-untyped-defs
"""Arithmetic that gives the same bits in every launch, and that Triton's interpreter gets right."""

import numpy as np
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
def _dot_on_gpu(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")


def _dot_in_order(a, b, total):
    """The interpreter's own would multiply bf16's bit patterns, and sum in an order that follows the shape.

    This adds in fp32, a channel at a time, so that a term that moves to another place shows as it may on a GPU.
    """
    left, right = (operand.to(tl.float32).handle.data for operand in (a, b))
    terms = np.concatenate([total.handle.data[None], left.T[:, :, None] * right[:, None, :]])
    result = tl.full(total.shape, 0, tl.float32)
    result.handle.data = np.ascontiguousarray(terms).sum(0)
    return result


dot = _dot_in_order if INTERPRETED else _dot_on_gpu  # `total + a @ b` for bf16 or fp32


@triton.jit
def inverse_rms(sum_of_squares, size, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(sum_of_squares / size + eps))
