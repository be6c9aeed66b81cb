"""The integer formats, which all back ends share: groups of 32 channels, each with one scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP_SIZE = 32


def split_groups(rows: Tensor) -> Tensor:
    """[rows, channels] as [rows, groups, GROUP_SIZE], padded with zeros."""
    if missing := -rows.shape[1] % GROUP_SIZE:
        rows = pad(rows, (0, missing))
    return rows.reshape(len(rows), -1, GROUP_SIZE)


def quantize_weights(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """int8 codes [outputs, groups, GROUP_SIZE] and bf16 scales [outputs, groups].

    No group depends on another, so a shard cut at group borders holds the same numbers as the whole.
    """
    groups = split_groups(weight).to(torch.float32, copy=True)
    lowest, highest = groups.amin(-1), groups.amax(-1)
    peaks = torch.where(highest > -lowest, highest, lowest)
    # Four bits have a code to spare, -8, so the peak takes that whatever its sign.
    smallest, largest = (-8, 7) if bits == 4 else (-127, 127)
    scales = (peaks / smallest).bfloat16()
    groups /= torch.where(scales == 0, 1, scales).float()[..., None]
    return groups.round_().clamp_(smallest, largest).to(torch.int8), scales


def quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes [rows, groups, GROUP_SIZE] and fp32 scales [rows, groups]."""
    groups = split_groups(x)
    scales = groups.abs().amax(-1) / 127
    return (groups / torch.where(scales == 0, 1, scales)[..., None]).round().to(torch.int8), scales


def dequantize(codes: Tensor, scales: Tensor, channels: int) -> Tensor:
    return (codes.float() * scales.float()[..., None]).flatten(1)[:, :channels]
