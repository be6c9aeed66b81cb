"""How all back ends keep one key or value in its row of the cache.

A row of floats holds it as it is. A row of int8 starts with its codes, and ends with their fp32 scale, which no other
token or head shares. A key is first multiplied by a Hadamard matrix, which spreads its few large channels over all.
"""

import torch
from torch import Tensor

_LARGEST_CODE = 127
_SCALE_BYTES = 4


def hadamard_size(head_dim: int) -> int:
    """The channels that are mixed with each other: the largest power of two that divides a head."""
    return head_dim & -head_dim


def encode(entries: Tensor, cache: Tensor) -> Tensor:
    """Keys and values, as fp32 [2, ..., head_dim], become rows for this cache."""
    head_dim = entries.shape[-1]
    rows = cache.new_zeros(*entries.shape[:-1], cache.shape[-1])
    if cache.dtype == torch.int8:
        entries = torch.stack([_hadamard(entries[0]), entries[1]])
        scales = entries.abs().amax(-1, keepdim=True) / _LARGEST_CODE
        entries = (entries / torch.where(scales == 0, 1, scales)).round()
        rows[..., -_SCALE_BYTES:] = scales.view(torch.int8)
    rows[..., :head_dim] = entries
    return rows


def decode_values(rows: Tensor, head_dim: int) -> Tensor:
    values = rows[..., :head_dim].float()
    return values * rows[..., -_SCALE_BYTES:].view(torch.float32) if rows.dtype == torch.int8 else values


def decode_keys(rows: Tensor, head_dim: int) -> Tensor:
    """The kernels transform the queries instead, which gives the same scores."""
    keys = decode_values(rows, head_dim)
    return _hadamard(keys) / hadamard_size(head_dim) if rows.dtype == torch.int8 else keys


def _hadamard(heads: Tensor) -> Tensor:
    """Sums and differences alone, so doing it twice multiplies by `hadamard_size`."""
    for bit in range(hadamard_size(heads.shape[-1]).bit_length() - 1):
        first, second = heads.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        heads = torch.stack([first + second, first - second], -2).flatten(-3)
    return heads
