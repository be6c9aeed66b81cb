"""How all back ends round dense weights and activations: in groups of 32 channels, each with one scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.kernels.coded import Coded, Factor
from specdec.kernels.formats import WeightFormat
from specdec.precision import GROUP_SIZE

LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max

_HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(GROUP_SIZE)] for i in range(GROUP_SIZE)])
_CODE_RANGES = {4: (-8, 7), 5: (-16, 15), 8: (-127, 127)}
# Where a group's peak may fall among 4-bit codes. They have one to spare, -8, so it takes that side whatever its sign.
_PEAK_CODES = (-8, -7, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75)


def split_groups(rows: Tensor) -> Tensor:
    """[rows, channels] as [rows, groups, GROUP_SIZE], padded with zeros."""
    missing = -rows.shape[1] % GROUP_SIZE
    if missing:
        rows = pad(rows, (0, missing))
    return rows.reshape(len(rows), -1, GROUP_SIZE)


def rotate(rows: Tensor) -> Tensor:
    """Multiplies each group by the orthonormal Hadamard matrix, which spreads an outlier over it.

    The sums are exact in fp64, so their order does not matter.
    """
    sums = rows.double().reshape(-1, GROUP_SIZE) @ _HADAMARD.to(rows.device, torch.float64)
    return sums.float().mul_(GROUP_SIZE**-0.5).view(rows.shape)


def quantize_weights(weight: Tensor | Coded, weight_format: WeightFormat) -> Coded:
    """To 4, 5 or 8 bits. No group depends on another, so a shard cut at group borders has the numbers of the whole.

    cpu/csrc/pack.h gives the same bits.
    """
    if isinstance(weight, Coded):
        return weight
    groups = split_groups(weight).float()
    lowest = groups.amin(-1)
    highest = groups.amax(-1)
    peaks = torch.where(highest > -lowest, highest, lowest)
    bits = weight_format.bits
    scales = _clip_scales(groups, peaks) if bits == 4 else (peaks / _CODE_RANGES[bits][0]).bfloat16()
    codes = _nearest_codes(groups, scales, bits).to(torch.int8)
    return Coded(weight_format, codes.flatten(1)[:, : weight.shape[1]], {"scale": Factor(scales, GROUP_SIZE)})


def round_activations(x: Tensor, bits: int = 8) -> Tensor:
    """As a product with integers sees them."""
    groups = split_groups(x)
    scales = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    codes = (groups / torch.where(scales == 0, 1, scales)).round()
    return (codes * scales).flatten(1)[:, : x.shape[1]]


def round_to_fp8(x: Tensor) -> Tensor:
    """As FP8 tensor cores see them: a row's peak becomes the largest FP8 number."""
    scales = x.abs().amax(-1, keepdim=True) / LARGEST_FP8
    return (x / torch.where(scales == 0, 1, scales)).to(torch.float8_e4m3fn).float() * scales


def _nearest_codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    divisors = torch.where(scales == 0, 1, scales).float()
    return (groups / divisors[..., None]).round_().clamp_(*_CODE_RANGES[bits])


def _clip_scales(groups: Tensor, peaks: Tensor) -> Tensor:
    """MLWQ's clipping, as far as it needs no data: of a few scales, the first with the least error.

    A weight's own size stands in for its salience. By plain squared error, the model would get worse.
    """
    # A tensor, since a GPU would multiply by a number's inverse.
    candidates = (peaks[..., None] / peaks.new_tensor(_PEAK_CODES)).bfloat16()
    totals = []
    for scales in candidates.unbind(-1):
        errors = _nearest_codes(groups, scales, 4).mul_(scales.float()[..., None]).sub_(groups).mul_(groups).square_()
        while errors.shape[-1] > 1:  # by halves, an order that every back end can follow
            errors = torch.add(*errors.chunk(2, -1))
        totals.append(errors)
    return candidates.gather(-1, torch.cat(totals, -1).argmin(-1, keepdim=True))[..., 0]
