"""What each layer keeps of a sequence, and how much memory that takes. It needs no torch.

There are three pools. Full attention keeps every token in a *slot*. Sliding and recurrent layers keep only recent
tokens, in *window slots*. A recurrent layer also keeps *states*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import AttentionSpec, DeltaNetSpec
from specdec.parallel.sharding import Shard, width
from specdec.precision import CachePrecision, Precision
from specdec.protocol.pages import PAGE_SIZE, pages_for

MAX_TREE_SIZE = 64
STATES_PER_SEQUENCE = 2  # a pass reads one and writes the other
SPARE_STATES = 4  # for the prefix cache, even while every sequence runs


class SlotShape(NamedTuple):
    """A slot of one layer holds two of [heads, size]."""

    is_windowed: bool
    heads: int
    size: int
    element_bytes: int


class StateShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int


class CacheSizes(NamedTuple):
    slots: int
    window_slots: int
    states: int


def _least_width(size: int, element_bytes: int) -> int:
    return size + 4 if element_bytes == 1 else size  # int8 has an fp32 scale


@dataclass(frozen=True)
class CacheLayout:
    """Of one rank. The shapes are by layer."""

    slots: dict[int, SlotShape]
    states: dict[int, StateShape]
    window: int | None

    @classmethod
    def of(
        cls, architecture: Architecture, shard: Shard, precision: Precision, cache_precision: CachePrecision = "bf16"
    ) -> "CacheLayout":
        slots = {}
        states = {}
        element_bytes = 1 if cache_precision == "int8" else 4 if precision is Precision.FP32 else 2
        for index, layer in enumerate(architecture.layers):
            for spec in layer.blocks:
                if isinstance(spec, AttentionSpec) and spec.kv_layer is None:
                    _, kv_heads = shard.heads(spec)
                    slots[index] = SlotShape(spec.window is not None, width(kv_heads), spec.head_dim, element_bytes)
                elif isinstance(spec, DeltaNetSpec):
                    key_heads, value_heads = map(width, shard.recurrent_heads(spec))
                    row_size = 2 * key_heads * spec.key_size + value_heads * (spec.value_size + 2)
                    slots[index] = SlotShape(True, 1, row_size, 4)
                    states[index] = StateShape(value_heads, spec.key_size, spec.value_size)
        return cls(slots, states, architecture.window)

    def sizes(self, tokens: int, num_sequences: int, max_rows: int) -> CacheSizes:
        """The pools in which this many sequences, of `tokens` together, never run out of anything."""
        num_pages = pages_for(tokens)
        num_window_pages = 0
        num_spare = SPARE_STATES if self.states else 0
        if self.window:
            # A state lags by up to a page and a draft. Both ends of a window may lie within a page, and the next is
            # reserved a round ahead.
            lag = PAGE_SIZE + MAX_TREE_SIZE if self.states else 0
            pages_each = pages_for(self.window + lag) + 3
            num_window_pages = min(num_pages, num_sequences * pages_each + pages_for(max_rows) + num_spare)
        num_states = STATES_PER_SEQUENCE * num_sequences + num_spare if self.states else 0
        return CacheSizes(num_pages * PAGE_SIZE, num_window_pages * PAGE_SIZE, num_states)

    def num_bytes(self, sizes: CacheSizes, padded: Callable[[int, int], int] = _least_width) -> int:
        """`padded` is the back end's `cache_width`."""
        total = 0
        for shape in self.slots.values():
            count = sizes.window_slots if shape.is_windowed else sizes.slots
            total += count * 2 * shape.heads * padded(shape.size, shape.element_bytes) * shape.element_bytes
        for state in self.states.values():
            total += sizes.states * state.heads * state.key_size * padded(state.value_size, 4) * 4
        return total
