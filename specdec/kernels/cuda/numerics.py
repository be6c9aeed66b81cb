# mypy: allow-untyped-defs
"""Arithmetic that gives the same bits in every launch, and that Triton's interpreter gets right."""

import numpy as np
import torch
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
    elif dtype == tl.float8e4nv:
        result = _to_fp8(x)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def _to_fp8_on_gpu(x):
    return x.to(tl.float8e4nv)


def _to_fp8_with_torch(x):
    result = tl.full(x.shape, 0, tl.uint8).to(tl.float8e4nv, bitcast=True)
    result.handle.data = torch.tensor(x.handle.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return result


def _widened(x):
    """The interpreter's own cast gets FP8's subnormal numbers wrong."""
    if x.dtype == tl.float8e4nv:
        return torch.tensor(x.handle.data).view(torch.float8_e4m3fn).float().numpy()
    return x.to(tl.float32).handle.data


@triton.jit
def _dot_on_gpu(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")


def _dot_in_order(a, b, total):
    """The interpreter's own would multiply bf16's bit patterns, and sum in an order that follows the shape.

    This adds in fp32, a channel at a time, so that a term that moves to another place shows as it may on a GPU.
    """
    left, right = _widened(a), _widened(b)
    terms = np.concatenate([total.handle.data[None], left.T[:, :, None] * right[:, None, :]])
    result = tl.full(total.shape, 0, tl.float32)
    result.handle.data = np.ascontiguousarray(terms).sum(0)
    return result


dot = _dot_in_order if INTERPRETED else _dot_on_gpu  # `total + a @ b` for FP8, bf16 or fp32
_to_fp8 = _to_fp8_with_torch if INTERPRETED else _to_fp8_on_gpu


@triton.jit
def inverse_rms(sum_of_squares, size, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(sum_of_squares / size + eps))
