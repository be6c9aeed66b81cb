"""How a decoder's weights are divided among the ranks of a tensor-parallel gang."""

import math
from dataclasses import dataclass
from itertools import pairwise

from specdec.errors import ConfigError
from specdec.models.architecture import Architecture
from specdec.precision import GROUP_SIZE


@dataclass(frozen=True)
class Shard:
    """One rank's channels. Cuts through a matrix's inputs lie at group borders, so no number changes."""

    queries: slice
    keys: slice  # and values
    mlp: slice
    vocabulary: slice


def width(channels: slice) -> int:
    return channels.stop - channels.start


def split(architecture: Architecture, size: int, *, is_quantized: bool = False) -> list[Shard]:
    """Shards may differ in size by a head or a group, so nobody has to pad a checkpoint."""
    heads = architecture.num_heads
    kv_heads = architecture.num_kv_heads
    refusal = f"tensor_parallel {size} does not suit this model"
    if size > heads or (size > kv_heads and size % kv_heads):
        raise ConfigError(
            f"{refusal}: it must be at most its {kv_heads} KV heads, or a multiple of them up to its {heads} heads"
        )
    narrowest = min(architecture.mlp_size, architecture.vocab_size)
    if narrowest <= (size - 1) * GROUP_SIZE:
        raise ConfigError(f"{refusal}: {narrowest} channels do not give each rank a group of {GROUP_SIZE}")

    queries, keys = _cut_attention(architecture, size)
    if is_quantized and any(channels.start % GROUP_SIZE for channels in queries):
        raise ConfigError(
            f"{refusal}: its heads of {architecture.head_dim} channels would cut a quantisation group of {GROUP_SIZE}"
        )
    mlp = _cut(architecture.mlp_size, size, GROUP_SIZE)
    vocabulary = _cut(architecture.vocab_size, size, GROUP_SIZE)
    return [Shard(*channels) for channels in zip(queries, keys, mlp, vocabulary, strict=True)]


def _cut_attention(architecture: Architecture, size: int) -> tuple[list[slice], list[slice]]:
    """Each rank's query channels, and each rank's key channels."""
    head_dim = architecture.head_dim
    queries_per_key = architecture.num_heads // architecture.num_kv_heads
    # Where ranks outnumber KV heads, several hold the same one and share out its query heads.
    ranks_per_kv_head = max(1, size // architecture.num_kv_heads)
    queries = []
    keys = []
    for key_channels in _cut(architecture.num_kv_heads * head_dim, size // ranks_per_kv_head, head_dim):
        first_query = key_channels.start * queries_per_key
        for part in _cut(width(key_channels) * queries_per_key, ranks_per_kv_head, head_dim):
            queries.append(slice(first_query + part.start, first_query + part.stop))
            keys.append(key_channels)
    return queries, keys


def _cut(total: int, parts: int, unit: int) -> list[slice]:
    """Nearly equal parts, whose borders are multiples of `unit`."""
    num_units = math.ceil(total / unit)
    borders = [min(total, num_units * part // parts * unit) for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(borders)]
