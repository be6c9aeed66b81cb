"""A model and its cache, joined to the table of sequences: the steps of one pass, for a verifier or a drafter."""

import socket
from collections import deque
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.interface import LANES
from specdec.kernels.round.structs import MAX_NODES
from specdec.kernels.waiting import Stopwatch
from specdec.models.decoder import Decoder, Embeddings
from specdec.models.kv_cache import move_rows
from specdec.models.workspace import Scoring
from specdec.protocol.costs import Timing
from specdec.protocol.pages import PAGE_SIZE
from specdec.runtime.pages import ROW_STRIDE, PageAllocator
from specdec.runtime.records import Records
from specdec.runtime.sequences import Sequence
from specdec.runtime.table import SequenceTable

if TYPE_CHECKING:
    from specdec.runtime.vision import Vision

_OFFSETS = np.arange(PAGE_SIZE)
_NOT_IN_THE_TABLES = 1 << 30  # as a shift, for positions whose three axes differ

Chunks = dict[int, int]  # by row, the tokens that a sequence reads in a pass. These come first in it, in this order.


class Rows(IntEnum):
    """As in kernels/round/layout.h."""

    USUAL = 0
    CONTEXT = 1
    BLOCK = 2


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        pages: PageAllocator,
        table: SequenceTable,
        vision: "Vision | None" = None,
        **settings: object,
    ) -> None:
        """`settings` are further fields of its `Model` in kernels/round/table.h."""
        self.decoder = decoder
        self.pages = pages
        self.table = table
        self.vision = vision
        self.kernels = kernels = decoder.kernels
        self.max_rows = decoder.max_rows
        self.context_length = decoder.context_length
        self._graphs: dict[tuple[object, ...], Callable[[], None] | None] = {}
        self._timings: deque[tuple[Stopwatch, int, int, int]] = deque()
        self._has_met_axes = False
        self._adapter_slots = np.zeros(table.size, np.int64)
        self._is_adapted = False  # whether any sequence of the batch has an adapter
        self._rope_shifts = np.zeros(table.size, np.int64)  # of the tokens after each prompt
        self._first_shifted = np.zeros(table.size, np.int64)  # the position from which that holds
        self.num_hidden = np.zeros(table.size, np.int64)  # the slots that pruning hides from a self-drafter

        workspace = decoder.workspace
        lists = workspace.slot_lists
        self._cursors = Records(kernels, "Cursor", table.size)
        self._moves = workspace.inputs.new_zeros(1 + 4 * MAX_NODES * table.size)
        self._draws = kernels.greedy(workspace.max_rows)
        names = "feature_rows", "hidden_rows", "feedback_rows", "last_tokens", "places", "nodes"
        self._columns = dict(zip(names, workspace.inputs.new_zeros(len(names), workspace.max_rows), strict=True))
        input_names = "token_ids", "positions", "adapter_slots", "row_offsets", "branch_offsets"
        inputs = {name: getattr(workspace, name) for name in input_names}
        tensors = self._columns | inputs | {"moves": self._moves, "draws": self._draws}
        model = Records(kernels, "Model")
        record = model.blank(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            table=table.record,
            cursors=self._cursors.address,
            vocab_size=decoder.architecture.vocab_size,
            context_length=self.context_length,
            short_length=decoder.architecture.short_length,
            first_list=lists.first_list,
            list_size=lists.list_size,
            states=[column.data_ptr() for column in workspace.states],
            **settings,
        )
        for pool, slots in enumerate([lists.pools[0], lists.pools[-1]]):
            columns = slots, workspace.write_slots[pool], workspace.slot_offsets[pool]
            record["pools"][0, pool] = *(each.data_ptr() for each in columns), decoder.cache.spare_slot(bool(pool))
        for index, columns_of_view in enumerate(zip(workspace.trunk_lengths, workspace.first_keys, strict=True)):
            window, sees_whole_images = workspace.views[index % len(workspace.views)]
            record["views"][0, index] = window or 0, sees_whole_images, *(each.data_ptr() for each in columns_of_view)
        model.write(0, record)
        self._model = model
        self.address = model.address

    @property
    def hardware(self) -> str:
        device = self.kernels.device
        return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()

    # Sequences.

    def open(self, sequence: Sequence) -> None:
        self.pages.open(sequence)
        self._write_cursor(sequence, sequence.prompt.origins)

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.row)
        self.num_hidden[sequence.row] = 0
        if self.vision:
            self.vision.release(sequence.id)

    def hide(self, sequence: Sequence, visible: np.ndarray) -> None:
        """Gives a sequence a second list of slots, with only these of its prompt's."""
        row, pages = sequence.row, self.pages.tables[sequence.row].pages
        start = (self.table.size + row) * self.decoder.workspace.slot_lists.list_size
        slots = np.array(pages)[visible // PAGE_SIZE] * PAGE_SIZE + visible % PAGE_SIZE
        self.decoder.write_slots(0, start + np.arange(len(visible)), slots)
        self.num_hidden[row] = len(sequence.prompt) - len(visible)
        self.pages.note(0, row, pages, len(sequence.prompt) // PAGE_SIZE)
        self.send_pages()

    def claim_cached(self, rows: Collection[int]) -> None:
        """Gives these sequences what the prefix cache holds of them."""
        # All claim their full pages before anyone takes a fresh one, which may evict them.
        for row in rows:
            self.pages.claim_cached_pages(row)
        if moves := [slot for row in rows for move in self.pages.claim_end_of_prompt(row) for slot in (*move, 0, 0)]:
            self._moves[: 1 + len(moves)] = self.kernels.upload(np.array([len(moves) // 4, *moves], np.int32))
            move_rows(self.kernels, self._moves, self.table.predictions)
            self.move_slots()

    def send_pages(self) -> None:
        """Tells the device of the pages that sequences have taken."""
        list_size = self.decoder.workspace.slot_lists.list_size
        for pool, changes in enumerate(self.pages.changes):
            if not changes:
                continue
            rows, indices = divmod(np.fromiter(changes, np.int64), ROW_STRIDE)
            pages = np.fromiter(changes.values(), np.int64)
            firsts = np.array([rows * list_size + indices * PAGE_SIZE, pages * PAGE_SIZE])
            places, slots = (firsts[:, :, None] + _OFFSETS).reshape(2, -1)
            if not pool and self.num_hidden[rows].any():
                rows, positions = divmod(places, list_size)
                again = (self.num_hidden[rows] > 0) & (positions >= self.table.prompt_lengths[rows])
                second_places = places + self.table.size * list_size - self.num_hidden[rows]
                places, slots = np.append(places, second_places[again]), np.append(slots, slots[again])
            self.decoder.write_slots(pool, places, slots)
            changes.clear()

    # The steps of a pass.

    def grant(self, rows: np.ndarray, num_tokens: np.ndarray, **fields: object) -> None:
        """Makes these the batch. Each must have its pages, and reads at least so many tokens in the next pass."""
        pages = self.pages
        starts = pages.lengths[rows]
        self.send_pages()
        self._is_adapted = bool(self.decoder.adapters and self._adapter_slots[rows].any())
        if pages.states and "states" not in fields:
            fields["states"] = pages.states.advance(rows, starts + num_tokens, lambda row: pages.tables[row].sequence)
        capacities = pages.capacities[rows]
        shifts = self._shifts_for(rows, starts, num_tokens, capacities) if self._has_met_axes else 0
        fields = {"start": starts, "num_tokens": num_tokens, "capacity": capacities, "rope_shift": shifts} | fields
        self.table.grant(rows, **fields)

    def lay_out(self, rows: int, logit_rows: int = 0, kind: Rows = Rows.USUAL) -> None:
        """Fills the decoder's inputs with what the batch has offered, as far as it fits."""
        self.kernels.launch("assign_rows", 1, self.address, rows, logit_rows)
        self.kernels.launch("lay_out", rows, self.address, kind)

    def forward(self, rows: int, chunks: Chunks | None = None) -> Tensor:
        embeddings: list[tuple[int, Tensor]] = []
        scorings = []
        first_row = 0
        for row, count in (chunks or {}).items():
            sequence = self.pages.tables[row].sequence
            start = int(self.pages.lengths[row])
            if self.vision and sequence.prompt.encoder_inputs and start < len(sequence.prompt):
                runs = self.vision.embeddings(sequence, start, start + count)
                embeddings += [(first_row + offset, values) for offset, values in runs]
            if scored := num_scored_rows(sequence, start, count):
                first_slot = self.decoder.workspace.slot_lists.start(row)
                own_rows = slice(first_row + count - scored, first_row + count)
                scorings.append(Scoring(own_rows, slice(first_slot, first_slot + start + count)))
            first_row += count
        return self.decoder.forward(rows, embeddings or self._inputs_beside_tokens(rows), scorings, self._is_adapted)

    def after_paths(self, hidden: Tensor, logit_rows: int) -> Tensor:
        """The states of the roots and the nodes."""
        self.kernels.launch("lay_out_logits", logit_rows, self.address)
        return hidden.index_select(0, self._columns["hidden_rows"][:logit_rows])

    def adjust(self, logits: Tensor) -> None:
        """Applies each row's settings, in place."""
        for operator in "add_biases", "penalise", "bar_tokens":
            self.kernels.launch(operator, len(logits), self.address, logits.data_ptr(), logits.shape[1], lanes=LANES)

    def best_tokens(self, logits: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        return self.kernels.top_tokens(logits, self._draws[: len(logits)], min(count, logits.shape[1]))

    def move_slots(self) -> None:
        """Makes the moves that the operators have listed."""
        self.decoder.move_slots(self._moves)
        self.forget_moves()

    def forget_moves(self) -> None:
        self._moves[:1].zero_()

    def has_media(self, chunks: Chunks) -> bool:
        prompts = {row: self.pages.tables[row].sequence.prompt for row in chunks}
        return any(each.encoder_inputs and self.pages.lengths[row] < len(each) for row, each in prompts.items())

    def finish_chunks(self, chunks: Chunks) -> None:
        """Once their pass has been launched, whatever comes after it on the device may use their pages."""
        for row, count in chunks.items():
            self.pages.lengths[row] += count
            self.pages.publish(row)

    def replay(self, stage: Callable[..., None], *shape: int) -> None:
        """Runs a stage that needs nothing of the host. It becomes a graph for each shape."""
        key = stage.__name__, self._is_adapted, *shape
        if graph := self._graphs.get(key):
            graph()
        elif self.decoder.is_sharded:  # the other ranks have to be told of each pass
            stage(*shape)
        else:
            self._graphs[key] = self.kernels.graph(partial(stage, *shape))

    def forget_programs(self) -> None:
        """For weights that have moved. Each is recorded again when it is next needed."""
        self._graphs.clear()
        self.decoder.forget_programs()

    def pass_sizes(self) -> Iterator[int]:
        """All that there can be, and once more as adapted passes if it has adapters.

        The largest comes first, so that the others' graphs fit in its memory.
        """
        sizes = set(map(self.kernels.padded_rows, range(1, self.decoder.workspace.max_rows + 1)))
        for size, is_adapted in product(sorted(sizes, reverse=True), {bool(self.decoder.adapters), False}):
            self._is_adapted = is_adapted
            yield size

    def record_timing(self, stopwatch: Stopwatch, rows: int, keys: int, pairs: float) -> None:
        stopwatch.stop()
        self._timings.append((stopwatch, rows, keys, int(pairs)))

    def take_timings(self) -> list[Timing]:
        """Of the passes that the device has finished."""
        timings = []
        while self._timings and self._timings[0][0].has_ended():
            stopwatch, rows, keys, pairs = self._timings.popleft()
            timings.append(Timing(rows, keys, pairs, stopwatch.seconds()))
        return timings

    def _inputs_beside_tokens(self, rows: int) -> Embeddings:
        return ()

    def _write_cursor(self, sequence: Sequence, origins: np.ndarray | None, num_hidden: int = 0) -> None:
        """`origins` has the table's position of each of the prompt's tokens, if those are only some."""
        prompt, row, workspace = sequence.prompt, sequence.row, self.decoder.workspace
        arrays = {} if origins is None else {"origins": origins}
        if prompt.encoder_inputs and any(view.sees_whole_images for view in workspace.views):
            arrays["image_ends"] = np.zeros(len(prompt))
            for _, own in prompt.inputs_among(0, len(prompt)):
                arrays["image_ends"][own] = own.stop
        tensors = {name: self.kernels.upload(values.astype(np.int32)) for name, values in arrays.items()}
        sequence.memory += tensors.values()
        if self.decoder.adapters is not None:
            self._adapter_slots[row] = self.decoder.adapters.slot(prompt.adapter)
        cursor = self._cursors.blank(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            prompt_length=len(prompt),
            list=row + (self.table.size if num_hidden else 0),
            num_hidden=num_hidden,
            adapter=self._adapter_slots[row],
            long_shift=workspace.long_shift if prompt.is_long else 0,
        )
        self._cursors.write(row, cursor)

        self._rope_shifts[row] = self._first_shifted[row] = 0
        if (axes := prompt.axes_at(np.array([len(prompt)]))) is not None:
            self._has_met_axes = True
            self._first_shifted[row] = len(prompt)
            self._rope_shifts[row] = axes[0, 0] - len(prompt) if (axes == axes[0]).all() else _NOT_IN_THE_TABLES

    def _shifts_for(self, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """After a prompt with M-RoPE, the three axes mostly count on together. Other positions get spare rows."""
        shifts = self._rope_shifts[rows]
        is_in_prompt = starts < self._first_shifted[rows]
        spare_row = self.context_length
        for place in np.flatnonzero(is_in_prompt | ((shifts > 0) & (ends + shifts > self.context_length))).tolist():
            stop = starts[place] + counts[place] if is_in_prompt[place] else ends[place]
            axes = self.pages.tables[rows[place]].sequence.prompt.axes_at(np.arange(starts[place], stop))
            assert axes is not None
            self.decoder.write_rotations(spare_row, axes)
            shifts[place] = spare_row - starts[place]
            spare_row += axes.shape[1]
        return shifts


def num_scored_rows(sequence: Sequence, start: int, count: int) -> int:
    """Of a chunk, the last ones whose attention is measured for pruning."""
    if sequence.scored_from is None or sequence.num_output_tokens:
        return 0
    return min(count, max(0, start + count - sequence.scored_from))
