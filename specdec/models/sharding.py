"""How a decoder's weights are divided among the ranks of a tensor-parallel gang."""

from dataclasses import dataclass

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
    heads, kv_heads, head_dim = architecture.num_heads, architecture.num_kv_heads, architecture.head_dim
    refusal = f"tensor_parallel {size} does not suit this model"
    if size > heads or (size > kv_heads and size % kv_heads):
        raise ConfigError(
            f"{refusal}: it must be at most its {kv_heads} KV heads, or a multiple of them up to its {heads} heads"
        )
    if (narrowest := min(architecture.mlp_size, architecture.vocab_size)) <= (size - 1) * GROUP_SIZE:
        raise ConfigError(f"{refusal}: {narrowest} channels do not give each rank a group of {GROUP_SIZE}")

    # Where ranks outnumber KV heads, several hold the same one and share out its query heads.
    sharing, copies = heads // kv_heads * head_dim, max(1, size // kv_heads)
    attention = []
    for keys in _cut(kv_heads * head_dim, size // copies, head_dim):
        first = keys.start // head_dim * sharing
        for part in _cut(width(keys) // head_dim * sharing, copies, head_dim):
            attention.append((slice(first + part.start, first + part.stop), keys))
    if is_quantized and any(queries.start % GROUP_SIZE for queries, _ in attention):
        raise ConfigError(f"{refusal}: its heads of {head_dim} channels would cut a quantisation group of {GROUP_SIZE}")
    others = (_cut(total, size, GROUP_SIZE) for total in (architecture.mlp_size, architecture.vocab_size))
    return [Shard(queries, keys, mlp, words) for (queries, keys), mlp, words in zip(attention, *others, strict=True)]


def _cut(total: int, parts: int, unit: int) -> list[slice]:
    units = -(-total // unit)
    borders = [min(total, units * part // parts * unit) for part in range(parts + 1)]
    return list(map(slice, borders, borders[1:]))
