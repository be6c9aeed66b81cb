# mypy: allow-untyped-defs
"""The small operators between products."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.activation import Activation
from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.numerics import inverse_rms
from specdec.kernels.interface import Norm

_BLOCK = 1024


def rescale(x: Tensor, out: Tensor, norm: Norm | None, scale: float, accumulate: bool) -> None:
    rows, width = x.shape
    block = triton.next_power_of_2(width) if norm else _BLOCK
    _rescale[rows, triton.cdiv(width, block)](
        x,
        out,
        *(norm or (None, 0.0)),
        width,
        float(scale),
        accumulate=accumulate,
        block=block,
        **launch_options(x.device),
    )


def gate(gates: Tensor, values: Tensor, activation: Activation | None) -> None:
    rows, width = gates.shape
    constants = activation and tuple(map(float, activation))
    _gate[rows, triton.cdiv(width, _BLOCK)](
        gates, values, width, values.stride(0), constants, block=_BLOCK, **launch_options(gates.device)
    )


def soft_cap(x: Tensor, cap: float) -> None:
    rows, width = x.shape
    _soft_cap[rows, triton.cdiv(width, _BLOCK)](x, width, float(cap), block=_BLOCK, **launch_options(x.device))


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 88.0)))


@triton.jit
def activate(x, activation):
    slope, cubic, limit, _ = activation
    x = tl.minimum(x, limit)
    return x / (1 + tl.exp(tl.minimum(-x * (slope + cubic * x * x), 88.0)))


@triton.jit
def own_columns(block: tl.constexpr):
    """In a grid of rows by blocks of columns: the program's row, and its columns."""
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)


@triton.jit(do_not_specialize=["x", "out"])
def _rescale(x, out, gain, eps, width, scale, accumulate: tl.constexpr, block: tl.constexpr):
    await_inputs()
    row, columns = own_columns(block)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0)
    if gain is not None:
        values = values * inverse_rms(tl.sum(values * values), width, eps) * tl.load(gain + columns, inside, 0.0)
    values *= scale
    if accumulate:
        values += tl.load(out + row * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, values, inside)


@triton.jit
def _gate(gates, values, width, value_stride, activation, block: tl.constexpr):
    await_inputs()
    row, columns = own_columns(block)
    inside = columns < width
    x = tl.load(gates + row * width + columns, inside, 0.0)
    factors = sigmoid(x) if activation is None else activate(x, activation)
    tl.store(
        gates + row * width + columns, factors * tl.load(values + row * value_stride + columns, inside, 0.0), inside
    )


@triton.jit
def _soft_cap(x, width, cap, block: tl.constexpr):
    await_inputs()
    row, columns = own_columns(block)
    cells = x + row * width + columns
    tanh = 2 * sigmoid(tl.load(cells, columns < width, 0.0) * (2 / cap)) - 1
    tl.store(cells, cap * tanh, columns < width)
