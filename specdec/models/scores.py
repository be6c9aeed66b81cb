"""How much attention each key gets from a few rows. It guides a drafter only, so its bits need not be exact."""

import math

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from specdec.kernels.cache_rows import decode_keys
from specdec.kernels.interface import Heads
from specdec.models.batch import Segment

_ROWS_AT_ONCE = 32


def attention_received(
    queries: Tensor, keys: Tensor, segment: Segment, rotation: Tensor | None, heads: Heads
) -> Tensor:
    """For each of the segment's slots, its weights after the softmax, summed over heads and the scored rows.

    `queries` are the segment's, before the rotation, and `keys` one layer's cache: [heads, slots, width].
    """
    device = queries.device
    head_dim = heads.size
    keys = decode_keys(keys[:, torch.as_tensor(segment.slots, device=device)], head_dim)
    positions = torch.as_tensor(segment.positions, device=device)
    key_indices = torch.arange(len(segment.slots), device=device)
    num_earlier_keys = len(segment.slots) - len(queries)
    total = keys.new_zeros(len(segment.slots))
    for rows in torch.as_tensor(segment.scored_rows, device=device).split(_ROWS_AT_ONCE):
        query = queries[rows].view(len(rows), len(keys), -1, head_dim)  # [rows, KV heads, group, head_dim]
        if norm := heads.query_norm:
            query = rms_norm(query, (head_dim,), norm.gain, norm.eps)
        if rotation is not None:
            query = _rotate(query, rotation[positions[rows], None, None])
        scores = torch.einsum("rkgd,ksd->kgrs", query, keys) * heads.scale
        is_future = key_indices > (num_earlier_keys + rows)[:, None]
        scores.masked_fill_(is_future, -math.inf)
        total += scores.softmax(-1).sum((0, 1, 2))
    return total


def _rotate(query: Tensor, angles: Tensor) -> Tensor:
    size = angles.shape[-1]
    first, second = query[..., :size].chunk(2, -1)
    cos, sin = angles.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, query[..., size:]], -1)
