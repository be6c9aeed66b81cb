"""How much attention each key gets from a few rows. It guides a drafter only, so its bits need not be exact."""

import math

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from specdec.kernels.cache_rows import decode_keys
from specdec.kernels.interface import Heads

_ROWS_AT_ONCE = 32


def attention_received(queries: Tensor, keys: Tensor, slots: Tensor, angles: Tensor | None, heads: Heads) -> Tensor:
    """For each of the slots, its weights after the softmax, summed over heads and rows.

    `queries` are those of the last slots, before the rotation, and `keys` one layer's cache: [heads, slots, width].
    """
    head_dim = heads.size
    keys = decode_keys(keys[:, slots], head_dim)
    key_indices = torch.arange(len(slots), device=slots.device)
    num_earlier_keys = len(slots) - len(queries)
    total = keys.new_zeros(len(slots))
    for rows in key_indices[: len(queries)].split(_ROWS_AT_ONCE):
        query = queries[rows].view(len(rows), len(keys), -1, head_dim)  # [rows, KV heads, group, head_dim]
        if norm := heads.query_norm:
            query = rms_norm(query, (head_dim,), norm.gain, norm.eps)
        if angles is not None:
            query = _rotate(query, angles[rows, None, None])
        scores = torch.einsum("rkgd,ksd->kgrs", query, keys) * heads.scale
        is_future = key_indices > (num_earlier_keys + rows)[:, None]
        scores.masked_fill_(is_future, -math.inf)
        total += scores.softmax(-1).sum((0, 1, 2))
    return total


def _rotate(query: Tensor, angles: Tensor) -> Tensor:
    size = angles.shape[-1] // 2 * 2
    if size < angles.shape[-1]:
        query = query * angles[..., size:]
    first, second = query[..., :size].chunk(2, -1)
    cos, sin = angles[..., :size].chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, query[..., size:]], -1)
