"""The fixed buffers that a decoder's passes run on, so that a back end can capture them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.architectures.rope import Rope
from specdec.architectures.specs import AttentionSpec
from specdec.kernels.interface import AttentionBatch, Kernels, StateBatch
from specdec.models.batch import Segment, View, flat_size, flatten, flatten_states, view_batch
from specdec.models.kv_cache import KVCache
from specdec.models.slot_lists import SlotLists


class Workspace:
    """A buffer is made when a pass first asks for it."""

    def __init__(
        self, architecture: Architecture, kernels: Kernels, cache: KVCache, rows: int, sequences: int, length: int
    ) -> None:
        """For up to so many rows, of so many sequences of this length."""
        self.architecture = architecture
        self.kernels = kernels
        self.cache = cache
        self.segments: Sequence[Segment] = ()  # of the pass that is running
        self.attention_sums: list[Tensor] = []  # by key, for each of those that have scored rows
        self._max_rows = rows
        self._context_length = length
        self._max_sequences = sequences
        self._batch_size = flat_size(rows, sequences * (length + rows))
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._batches: dict[View, Tensor] = {}
        self._slot_lists: dict[View, SlotLists] = {}  # what lies at the end of each of those
        self._states = self._integers(len(StateBatch._fields) * rows) if architecture.is_recurrent else None
        ropes = {spec.rope for spec in architecture.blocks(AttentionSpec) if spec.rope}
        self._short_length = architecture.short_length
        # The entries past the context are for one pass's M-RoPE positions, and then for LongRoPE's long sequences.
        self.rotations: dict[Rope, Tensor] = {
            rope: torch.from_numpy(rope.table(length + rows, self._short_length)).to(kernels.device) for rope in ropes
        }

    def buffer(self, name: str, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            shape = self._max_rows, width
            self._buffers[name, width] = torch.zeros(shape, dtype=torch.float32, device=self.kernels.device)
        return self._buffers[name, width]

    def batch(self, view: View, rows: int) -> AttentionBatch:
        if view not in self._batches:
            self._batches[view] = self._integers(self._batch_size)
            self._slot_lists[view] = self.new_slot_lists()
        return view_batch(self._batches[view], rows)

    def new_slot_lists(self) -> SlotLists:
        return SlotLists(self._max_sequences, self._context_length + self._max_rows)

    def state_batch(self, rows: int) -> StateBatch:
        assert self._states is not None
        return StateBatch(*self._states[: len(StateBatch._fields) * rows].split(rows))

    def load(self, segments: Sequence[Segment], rows: int) -> None:
        """Puts a pass's segments into the batches that have been asked for."""
        self.segments = self._resolve_positions(segments)
        for view in self._batches:
            try:
                self._load_batch(view, rows)
            except BaseException:
                self._slot_lists[view].forget()  # the changes may never have arrived
                raise
        if self._states is not None:
            self._fill(self._states, flatten_states(segments, rows))
        scored = [segment for segment in segments if segment.scored_rows]
        self.attention_sums = [torch.zeros(len(segment.slots), device=self.kernels.device) for segment in scored]

    def _load_batch(self, view: View, rows: int) -> None:
        """The sequences' slots stay in the buffer, so the one upload does not grow with their context."""
        buffer = self._batches[view]
        lists = self._slot_lists[view]
        segments = self.segments
        spare_slot = self.cache.spare_slot(view.window is not None)
        changes = lists.update([each.owner for each in segments], [each.slots_in(view) for each in segments])
        entries = [change.entry for change in changes if change.entry is not None]
        if len(entries) < len(segments):
            self._fill(buffer, flatten(segments, rows, spare_slot, view))
            return

        list_starts = [flat_size(self._max_rows, entry * lists.capacity) for entry in entries]
        head = flatten(segments, rows, spare_slot, view, list_starts)
        places = []
        for list_start, change in zip(list_starts, changes, strict=True):
            first = list_start + change.start
            places.append(np.arange(first, first + len(change.slots)))
        message = np.concatenate([head, *places, *(change.slots for change in changes)], dtype=np.int32)
        num_changed = (len(message) - len(head)) // 2
        new_head, new_places, new_slots = self.kernels.upload(message).split([len(head), num_changed, num_changed])
        buffer[: len(head)] = new_head
        buffer[new_places] = new_slots

    def _integers(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.int32, device=self.kernels.device)

    def _fill(self, buffer: Tensor, values: np.ndarray) -> None:
        buffer[: len(values)] = self.kernels.upload(values)

    def _resolve_positions(self, segments: Sequence[Segment]) -> list[Segment]:
        """Turns M-RoPE's and LongRoPE's positions into rows of the rotation tables."""
        resolved = []
        next_spare_row = self._context_length
        for segment in segments:
            axes = segment.axes
            if segment.is_long:
                offset = self._context_length + self._max_rows
                positions = [each + offset if each < self._short_length else each for each in segment.positions]
                resolved.append(replace(segment, positions=positions))
            elif axes is None:
                resolved.append(segment)
            elif (axes == axes[0]).all() and axes.max() < self._context_length:
                # Text: its three axes agree, so the tables have its rows already.
                resolved.append(replace(segment, positions=axes[0].tolist()))
            else:
                start = next_spare_row
                next_spare_row += axes.shape[1]
                for rope, table in self.rotations.items():
                    table[start:next_spare_row] = self.kernels.upload(rope.rows(axes))
                resolved.append(replace(segment, positions=range(start, next_spare_row)))
        return resolved
