"""The integer formats, which all back ends share: groups of 32 channels, each with one scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from specdec.precision import GROUP_SIZE

CODEBOOK_UNIT = 2047  # a codebook holds multiples of its inverse: the most that int32 sums have room for

_HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(GROUP_SIZE)] for i in range(GROUP_SIZE)])


class Coded(NamedTuple):
    """Quantised rows."""

    codes: Tensor  # int8 [rows, groups, GROUP_SIZE]; of 4 bits, from -8 to 7
    scales: Tensor  # [rows, groups]; bf16 for weights, fp32 for activations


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


def quantize_weights(weight: Tensor | Coded, bits: int) -> Coded:
    """No group depends on another, so a shard cut at group borders holds the same numbers as the whole.

    cpu/csrc/pack.h gives the same bits.
    """
    if isinstance(weight, Coded):
        return weight
    groups = split_groups(weight).to(torch.float32, copy=True)
    lowest = groups.amin(-1)
    highest = groups.amax(-1)
    peaks = torch.where(highest > -lowest, highest, lowest)
    # Four bits have a code to spare, -8, so the peak takes that whatever its sign.
    smallest, largest = (-8, 7) if bits == 4 else (-127, 127)
    scales = (peaks / smallest).bfloat16()
    groups /= torch.where(scales == 0, 1, scales).float()[..., None]
    return Coded(groups.round_().clamp_(smallest, largest).to(torch.int8), scales)


def quantize_activations(x: Tensor, bits: int = 8) -> Coded:
    groups = split_groups(x)
    scales = groups.abs().amax(-1) / (2 ** (bits - 1) - 1)
    divisors = torch.where(scales == 0, 1, scales)
    codes = (groups / divisors[..., None]).round()
    return Coded(codes.to(torch.int8), scales)


def dequantize(codes: Tensor, scales: Tensor, channels: int, codebook: tuple[float, ...] | None = None) -> Tensor:
    values = torch.tensor(codebook, device=codes.device)[codes.int() + 8] if codebook else codes.float()
    return (values * scales.float()[..., None]).flatten(1)[:, :channels]
