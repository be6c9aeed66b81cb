"""MLWQ's second step, as far as one width for a whole matrix allows it.

The paper gives salient input channels more bits. Here they are rounded first, and the channels after them make up for
their errors, as in GPTQ: so they end up the most exact all the same.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specdec.kernels.formats import BF16
from specdec.kernels.interface import Kernels
from specdec.quantize.grids import Grid

_DAMPING = 0.1  # of each channel's own mean square: a few thousand tokens overstate how channels go together
_LOUDEST_TOKEN = 4  # times the median's length
_CHANNELS_AT_ONCE = 64
_BAND_CHANNELS = 1024


class Hessian:
    """The sum of `x.T @ x` over the rows that enter a product."""

    def __init__(self, inputs: int, kernels: Kernels) -> None:
        self._sums = torch.zeros(inputs, inputs, device=kernels.device)
        self._kernels = kernels

    def add(self, rows: Tensor) -> None:
        """It is symmetric, so only the bands below the diagonal are summed."""
        channels = limit_outliers(rows).T.contiguous()
        for start in range(0, len(channels), _BAND_CHANNELS):
            band = slice(start, start + _BAND_CHANNELS)
            # On our own kernels, bf16 factors are summed in fp32.
            matrix = self._kernels.pack_fused([channels[band]], BF16, gated=False)
            self._kernels.linear(channels[start:], matrix, self._sums[start:, band], accumulate=True)

    def total(self) -> Tensor:
        return self._sums.tril().add_(self._sums.tril(-1).T)


def limit_outliers(rows: Tensor) -> Tensor:
    """A text's first token can be a thousand times as loud as the others, and would be all that counts."""
    lengths = rows.norm(dim=1, keepdim=True)
    return rows * (_LOUDEST_TOKEN * lengths.median() / lengths).nan_to_num(1).clamp(max=1)


class Ordering(NamedTuple):
    order: Tensor  # the input channels, the most salient last
    factor: Tensor  # the Cholesky factor of the Hessian, in that order

    @property
    def importance(self) -> Tensor:
        """By channel, what its error costs once the others have made up for it as far as they can."""
        return self.factor.diagonal().square()[self.order.argsort()]


def order_by_salience(weight: Tensor, hessian: Tensor) -> Ordering:
    squares = hessian.diagonal()
    order = (squares * weight.square().mean(0)).argsort(stable=True)
    ordered = hessian[order][:, order]
    floor = 1e-6 * squares.mean() + torch.finfo(torch.float32).tiny ** 0.5  # for channels that never fired
    ordered.diagonal().mul_(1 + _DAMPING).add_(floor)
    return Ordering(order, torch.linalg.cholesky(ordered))


def round_in_turn(weight: Tensor, grid: Grid, ordering: Ordering) -> Tensor:
    """The codes. Each channel aims at its own weights, plus its share of the errors made so far."""
    order, factor = ordering
    shares = (factor / factor.diagonal()).T
    weights = weight.T[order].contiguous()  # a channel is a row from here on
    scales, zero_points = grid.scales.T.contiguous(), grid.zero_points.T.contiguous()
    groups = (order // (len(order) // len(scales))).tolist()
    errors = torch.empty_like(weights)
    codes = torch.empty_like(weights, dtype=torch.int8)
    for stop in range(len(order), 0, -_CHANNELS_AT_ONCE):
        start = max(0, stop - _CHANNELS_AT_ONCE)
        aims = weights[start:stop] + shares[start:stop, stop:] @ errors[stop:]
        for channel in reversed(range(start, stop)):
            done = slice(channel + 1, stop)
            own = Grid(grid.bits, scales[groups[channel]], zero_points[groups[channel]])
            own_codes = own.codes(aims[channel - start] + shares[channel, done] @ errors[done])
            codes[channel] = own_codes
            errors[channel] = weights[channel] - own.values(own_codes)
    return codes[order.argsort()].T.contiguous()
