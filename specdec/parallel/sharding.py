"""How a decoder's weights are divided among the ranks of a tensor-parallel group."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import AttentionSpec, DeltaNetSpec, MlpSpec
from specdec.errors import ConfigError
from specdec.kernels.leaves import MAX_LEAVES
from specdec.precision import GROUP_SIZE

_WIDE_UNIT = 128  # the channels that a GPU's product takes in at a time


@dataclass(frozen=True)
class Shard:
    """One rank's part of each block. Cuts through a matrix's inputs lie at group borders, so no number changes.

    Shards may differ in size by a head or a group, so nobody has to pad a checkpoint. A shard of a size
    that is a power of two is made of two shards of twice that size.
    """

    rank: int = 0
    size: int = 1

    def channels(self, total: int) -> slice:
        """Of an MLP or of the vocabulary."""
        is_wide = total >= _WIDE_UNIT * max(self.size, MAX_LEAVES)
        return _cut(total, self.rank, self.size, _WIDE_UNIT if is_wide else GROUP_SIZE)

    def experts(self, count: int) -> slice:
        return _cut(count, self.rank, self.size)

    def among(self, num_experts: int) -> "Shard":
        """Where experts are fewer than ranks, each rank holds them all."""
        return self if num_experts >= self.size else WHOLE

    def heads(self, spec: AttentionSpec) -> tuple[slice, slice]:
        """Its query heads, and its KV heads."""
        queries_per_key = spec.num_heads // spec.num_kv_heads
        # Where ranks outnumber KV heads, several hold the same one and share out its query heads.
        ranks_per_kv_head = max(1, self.size // spec.num_kv_heads)
        kv_heads = _cut(spec.num_kv_heads, self.rank // ranks_per_kv_head, self.size // ranks_per_kv_head)
        part = _cut(width(kv_heads) * queries_per_key, self.rank % ranks_per_kv_head, ranks_per_kv_head)
        first = kv_heads.start * queries_per_key
        return slice(first + part.start, first + part.stop), kv_heads

    def recurrent_heads(self, spec: DeltaNetSpec) -> tuple[slice, slice]:
        """Its key heads, and their value heads."""
        key_heads = _cut(spec.key_heads, self.rank, self.size)
        return key_heads, scaled(key_heads, spec.value_heads // spec.key_heads)


WHOLE = Shard()

Share = Callable[[Shard], slice]  # any shard's part of something


def width(channels: slice) -> int:
    return channels.stop - channels.start


def scaled(heads: slice, head_size: int) -> slice:
    """The channels of these heads."""
    return slice(heads.start * head_size, heads.stop * head_size)


def split(architecture: Architecture, size: int, *, is_quantized: bool = False) -> list[Shard]:
    """Refuses a size that some block cannot be cut into."""
    shards = [Shard(rank, size) for rank in range(size)]
    refusal = f"tensor_parallel {size} does not suit this model"

    def check_groups(first_heads: list[int], head_size: int) -> None:
        if is_quantized and any(head * head_size % GROUP_SIZE for head in first_heads):
            raise ConfigError(
                f"{refusal}: its heads of {head_size} channels would cut a quantisation group of {GROUP_SIZE}"
            )

    for attention in architecture.blocks(AttentionSpec):
        heads = attention.num_heads
        kv_heads = attention.num_kv_heads
        if size > heads or (size > kv_heads and size % kv_heads):
            raise ConfigError(
                f"{refusal}: it must be at most its {kv_heads} KV heads, or a multiple of them up to its {heads} heads"
            )
        check_groups([shard.heads(attention)[0].start for shard in shards], attention.head_dim)
    for recurrent in architecture.blocks(DeltaNetSpec):
        if size > recurrent.key_heads:
            raise ConfigError(
                f"{refusal}: it must be at most the {recurrent.key_heads} key heads of its recurrent layers"
            )
        check_groups([shard.recurrent_heads(recurrent)[1].start for shard in shards], recurrent.value_size)

    inner_sizes = [spec.inner_size for spec in architecture.blocks(MlpSpec)]
    narrowest = min([architecture.vocab_size, *inner_sizes])
    if narrowest <= (size - 1) * GROUP_SIZE:
        raise ConfigError(f"{refusal}: {narrowest} channels do not give each rank a group of {GROUP_SIZE}")
    return shards


def count_leaves(architecture: Architecture) -> int:
    """As many as the model can have ranks, out of 1, 2, 4 and 8. See kernels/leaves.py."""
    count = 1
    with suppress(ConfigError):
        while count < MAX_LEAVES:
            count = len(split(architecture, 2 * count))
    return count


def leaves_of(shard: Shard, share: Share, most: int, unit: int = 1) -> tuple[int, ...]:
    """The borders of a shard's leaves, with both ends, or none if it holds no subtree.

    The whole has the most leaves that all start at multiples of `unit`.
    """
    leaves = [share(Shard(leaf, most)) for leaf in range(most)]
    starts = [leaf.start for leaf in leaves]
    while any(start % unit for start in starts):
        starts = starts[::2]
    each, left_over = divmod(len(starts), shard.size)
    borders = [*starts, leaves[-1].stop]
    return () if left_over else tuple(borders[shard.rank * each : (shard.rank + 1) * each + 1])


def _cut(total: int, part: int, num_parts: int, unit: int = 1) -> slice:
    """One of nearly equal parts, whose borders are multiples of `unit`."""
    num_units = math.ceil(total / unit)
    start = num_units * part // num_parts * unit
    stop = num_units * (part + 1) // num_parts * unit
    return slice(min(start, total), min(stop, total))
