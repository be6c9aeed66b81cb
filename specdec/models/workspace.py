"""The fixed buffers that a decoder's passes run on, so that a back end can capture them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.architectures.rope import Rope
from specdec.architectures.specs import AttentionSpec, DeltaNetSpec
from specdec.kernels.interface import AttentionBatch, Kernels, StateBatch
from specdec.kernels.round.structs import MAX_NODES, MAX_RUN, MAX_VIEWS
from specdec.models.kv_cache import KVCache
from specdec.protocol.pages import PAGE_SIZE, pages_for

SPARE_ROTATIONS = 192  # for each sequence whose M-RoPE positions are not in the tables: all that a round may touch


class View(NamedTuple):
    """Which of its sequence's tokens a row sees in some layers. The defaults give all up to its own."""

    window: int | None = None
    sees_whole_images: bool = False


class Scoring(NamedTuple):
    """The last rows of a prompt's chunk, whose attention is to be measured."""

    rows: slice
    slots: slice  # of the lists: every key up to the last row's


class SlotLists:
    """For either pool of the cache: room for a pass's branches, and then each sequence's slots by position."""

    def __init__(self, cache: KVCache, device: torch.device, rows: int, num_lists: int, length: int) -> None:
        self.first_list = rows * MAX_NODES
        self.list_size = pages_for(length + MAX_RUN) * PAGE_SIZE
        size = self.first_list + num_lists * self.list_size
        num_pools = 2 if cache.layout.window else 1
        self.pools = [torch.empty(size, dtype=torch.int32, device=device) for _ in range(num_pools)]

    def start(self, row: int) -> int:
        return self.first_list + row * self.list_size


class Workspace:
    """A buffer of activations is made when a pass first asks for it."""

    def __init__(
        self,
        architecture: Architecture,
        kernels: Kernels,
        cache: KVCache,
        rows: int,
        sequences: int,
        length: int,
        slot_lists: SlotLists | None = None,
    ) -> None:
        """For up to so many rows, of so many sequences of this length. A self-drafter has its verifier's lists."""
        self.architecture = architecture
        self.kernels = kernels
        self.cache = cache
        self.max_rows = rows
        self.scorings: Sequence[Scoring] = ()  # of the pass that is running
        self.attention_sums: list[Tensor] = []  # by key, for each of those
        self._buffers: dict[tuple[str, int], Tensor] = {}

        attentions = architecture.blocks(AttentionSpec)
        views = [View(spec.window, spec.sees_whole_images) for spec in attentions]
        views += [View(spec.taps) for spec in architecture.blocks(DeltaNetSpec)]
        self.views = list(dict.fromkeys([View(), *views]))
        assert len(self.views) <= MAX_VIEWS
        # A video model has a second list for each sequence, without what pruning hides from its self-drafter.
        num_lists = sequences * (2 if architecture.vision_family else 1)
        self.slot_lists = slot_lists or SlotLists(cache, kernels.device, rows, num_lists, length)

        # One tensor, so that other ranks get it in one message.
        self.inputs = torch.zeros(13 + 2 * MAX_VIEWS, rows + 1, dtype=torch.int32, device=kernels.device)
        scalars, self.states, self.write_slots, self.slot_offsets, self.trunk_lengths, self.first_keys = (
            self.inputs.split([5, 4, 2, 2, MAX_VIEWS, MAX_VIEWS])
        )
        self.token_ids, self.positions, self.adapter_slots, self.row_offsets, self.branch_offsets = scalars

        # The entries past the context are for one round's M-RoPE positions, and then for LongRoPE's long sequences.
        ropes = {spec.rope for spec in attentions if spec.rope}
        self.long_shift = length + rows + (sequences * SPARE_ROTATIONS if any(rope.axes for rope in ropes) else 0)
        self.rotations: dict[Rope, Tensor] = {
            rope: torch.from_numpy(rope.table(self.long_shift, architecture.short_length)).to(kernels.device)
            for rope in ropes
        }

    def buffer(self, name: str, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            shape = self.max_rows, width
            self._buffers[name, width] = torch.zeros(shape, dtype=torch.float32, device=self.kernels.device)
        return self._buffers[name, width]

    def batch(self, view: View, rows: int) -> AttentionBatch:
        index = self.views.index(view)
        pool = int(view.window is not None)
        by_row = self.positions, self.write_slots[pool], self.trunk_lengths[index], self.first_keys[index]
        offsets = self.branch_offsets, self.row_offsets, self.slot_offsets[pool]
        columns = [*(column[:rows] for column in by_row), *(column[: rows + 1] for column in offsets)]
        return AttentionBatch._make([*columns, self.slot_lists.pools[pool]])

    def state_batch(self, rows: int) -> StateBatch:
        return StateBatch(*self.states[:, :rows])
