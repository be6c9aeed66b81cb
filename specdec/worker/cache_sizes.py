"""Divides a device's memory among the caches of the models that share it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specdec.models.cache_layout import CacheLayout, CacheSizes

_STATES_SHARE = 0.5  # of the budget may go to what recurrent layers need for each sequence, however short it is


@dataclass(frozen=True)
class CacheDemand:
    """One model's."""

    layout: CacheLayout
    max_rows: int
    context_length: int
    padded: Callable[[int, int], int]
    other_bytes_per_slot: int = 0  # a head's features

    def num_bytes(self, tokens: int, num_sequences: int) -> int:
        sizes = self.sizes(tokens, num_sequences)
        return self.layout.num_bytes(sizes, self.padded) + sizes.slots * self.other_bytes_per_slot

    def sizes(self, tokens: int, num_sequences: int) -> CacheSizes:
        return self.layout.sizes(min(tokens, num_sequences * self.context_length), num_sequences, self.max_rows)


def affordable_sequences(demands: Sequence[CacheDemand], budget: int, max_sequences: int) -> int:
    def states_bytes(count: int) -> int:
        total = 0
        for demand in demands:
            if demand.layout.states:
                sizes = demand.sizes(count * demand.context_length, count)
                total += demand.layout.num_bytes(sizes._replace(slots=0), demand.padded)
        return total

    return max(1, bisect_right(range(1, max_sequences + 1), _STATES_SHARE * budget, key=states_bytes))


def affordable_tokens(demands: Sequence[CacheDemand], budget: int, num_sequences: int) -> int:
    def cache_bytes(tokens: int) -> int:
        return sum(demand.num_bytes(tokens, num_sequences) for demand in demands)

    most = num_sequences * max(demand.context_length for demand in demands)
    return bisect_right(range(1, most + 1), budget, key=cache_bytes)
