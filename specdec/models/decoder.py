"""The forward pass of every family."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.kernels.interface import LANES, Kernels, Matrix
from specdec.models.adapters import Adapters
from specdec.models.aux_states import AuxStates
from specdec.models.kv_cache import KVCache, move_rows
from specdec.models.program import AddUp, Program, Target
from specdec.models.weights import Weights
from specdec.models.workspace import Scoring, SlotLists, Workspace

Embeddings = Sequence[tuple[int, Tensor]]  # runs of rows that stand for no token, each by its first row


class Decoder:
    """A pass has up to `max_rows`, and beyond them the rest of an image that must not be cut."""

    aux_states: AuxStates | None = None  # for a draft head. It has to be there before the first pass.
    is_sharded = False
    _add_up: AddUp | None = None
    _captures_collectives = False

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        kernels: Kernels,
        cache: KVCache,
        *,
        max_rows: int,
        max_sequences: int,
        context_length: int,
        slot_lists: SlotLists | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.architecture = architecture
        self.weights = weights
        self.adapters = adapters
        self.kernels = kernels
        self.cache = cache
        self.max_rows = max_rows
        self.max_sequences = max_sequences
        self.context_length = context_length
        rows = kernels.padded_rows(max_rows + architecture.max_image_tokens)
        self.workspace = Workspace(architecture, kernels, cache, rows, max_sequences, context_length, slot_lists)
        self._programs: dict[tuple[int, bool], Program] = {}

    def forward(
        self, rows: int, embeddings: Embeddings = (), scorings: Sequence[Scoring] = (), is_adapted: bool = False
    ) -> Tensor:
        """Runs the rows that lie in the workspace, and caches their keys. The result lasts until the next pass.

        `is_adapted` says that some have an adapter. Other passes spend nothing on adapters.
        """
        program = self.program(rows, is_adapted)
        workspace = self.workspace
        self._embed(program, embeddings)
        if scorings:
            workspace.scorings = scorings
            sizes = [each.slots.stop - each.slots.start for each in scorings]
            workspace.attention_sums = [torch.zeros(size, device=self.kernels.device) for size in sizes]
            program.run_and_score()
        else:
            program.run()
        if self.aux_states:
            self.aux_states.store(program)
        return program.hidden

    def program(self, rows: int, is_adapted: bool = False) -> Program:
        """It is written down when it is first asked for. On a GPU that runs it."""
        if (rows, is_adapted) not in self._programs:
            program = Program(self.workspace, rows, self._add_up, self.adapters if is_adapted else None)
            self._record(program)
            program.compile(captures=True, with_collectives=self._captures_collectives)
            self._programs[rows, is_adapted] = program
        return self._programs[rows, is_adapted]

    def logits(self, hidden: Tensor) -> Tensor:
        weights = self.weights
        logits = hidden.new_empty(len(hidden), weights.head.outputs)
        self.kernels.linear(hidden, weights.head, logits, norm=weights.final_norm, scale=self.architecture.logit_scale)
        if self.architecture.logit_cap:
            self.kernels.soft_cap(logits, self.architecture.logit_cap)
        return logits

    def write_slots(self, pool: int, places: np.ndarray, slots: np.ndarray) -> None:
        """Changes the sequences' lists. A place counts from the first list's start."""
        lists = self.workspace.slot_lists
        changes = self.kernels.upload(np.concatenate([places + lists.first_list, slots], dtype=np.int32))
        self.kernels.launch("write_slots", 1, lists.pools[pool].data_ptr(), changes.data_ptr(), len(slots), lanes=LANES)

    def write_rotations(self, first_row: int, axes: np.ndarray) -> None:
        """Puts M-RoPE's positions, [3, rows], into spare rows of the rotation tables."""
        for rope, table in self.workspace.rotations.items():
            table[first_row : first_row + axes.shape[1]] = self.kernels.upload(rope.rows(axes))

    def move_slots(self, moves: Tensor) -> None:
        """`moves` is as in kernels/round/table.h."""
        self.cache.move(moves)
        if self.aux_states:
            move_rows(self.kernels, moves, self.aux_states.features)

    def forget_programs(self) -> None:
        self._programs.clear()

    def _record(self, program: Program) -> None:
        deepstack = self._deepstack(program)
        if self.weights.layer_inputs:
            self.weights.layer_inputs.record(program)
        for index, layer in enumerate(self.weights.layers):
            if self.aux_states:
                self.aux_states.record(program, index)
            layer.record(program)
            if index < len(deepstack):
                program.rescale(deepstack[index], Target(program.hidden, accumulate=True))
        if self.aux_states:
            self.aux_states.record(program, len(self.weights.layers))

    def _deepstack(self, program: Program) -> list[Tensor]:
        """What is added after each of the first layers: a further embedding for a visual row, and else zeros."""
        indices = range(self.architecture.num_deepstack_layers)
        return [program.buffer(f"deepstack {index}", self.architecture.hidden_size) for index in indices]

    def _embed(self, program: Program, embeddings: Embeddings) -> None:
        hidden = program.hidden
        for row, values in embeddings if self.architecture.media_token_id is not None else ():
            self.workspace.token_ids[row : row + len(values)].fill_(self.architecture.media_token_id or 0)
        self._look_up(program, self.weights.embedding, hidden)
        if self.architecture.embedding_scale != 1:
            self.kernels.rescale(hidden, hidden, scale=self.architecture.embedding_scale)
        if layer_inputs := self.weights.layer_inputs:
            self._look_up(program, layer_inputs.table, layer_inputs.looked_up(program))
        buffers = [hidden, *(buffer.zero_() for buffer in self._deepstack(program))]
        for row, values in embeddings:
            for buffer, part in zip(buffers, values.split(hidden.shape[1], 1), strict=True):
                buffer[row : row + len(values)] = part

    def _look_up(self, program: Program, table: Matrix, out: Tensor) -> None:
        self.kernels.embed(self.workspace.token_ids[: program.rows], table, out)
