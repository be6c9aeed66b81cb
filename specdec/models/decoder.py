"""The forward pass of every family."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.kernels.interface import Kernels, Matrix
from specdec.models.aux_states import AuxStates
from specdec.models.batch import Segment
from specdec.models.kv_cache import KVCache, Move
from specdec.models.layer import AddUp
from specdec.models.program import Program, Target
from specdec.models.weights import Weights
from specdec.models.workspace import Workspace

# A larger pass takes so long that its calls cost nothing beside it.
_MAX_CAPTURED_ROWS = 256

Embeddings = Sequence[tuple[int, Tensor]]  # runs of rows that stand for no token, each by its first row


class Decoder:
    """A pass has up to `max_rows`, and beyond them the rest of an image that must not be cut."""

    aux_states: AuxStates | None = None  # for a draft head. It has to be there before the first pass.
    _add_up: AddUp = None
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
    ) -> None:
        self.architecture = architecture
        self.weights = weights
        self.kernels = kernels
        self.cache = cache
        self.max_rows = max_rows
        self.max_sequences = max_sequences
        self.context_length = context_length
        rows = kernels.padded_rows(max_rows + architecture.max_image_tokens)
        self._workspace = Workspace(architecture, kernels, cache, rows, max_sequences, context_length)
        self._token_ids = torch.zeros(rows, dtype=torch.int32, device=kernels.device)
        self._programs: dict[int, Program] = {}

    @property
    def attention_sums(self) -> list[Tensor]:
        """By key, for each segment of the last pass that had scored rows."""
        return self._workspace.attention_sums

    def forward(self, token_ids: Tensor, segments: Sequence[Segment], embeddings: Embeddings = ()) -> Tensor:
        """Caches the rows' keys and values, and returns hidden states that last until the next call."""
        count = len(token_ids)
        rows = self.kernels.padded_rows(count)
        is_new = rows not in self._programs
        program = self._record(rows) if is_new else self._programs[rows]
        self._workspace.load(segments, rows)
        if is_new:
            program.compile(captures=rows <= _MAX_CAPTURED_ROWS, with_collectives=self._captures_collectives)
            self._programs[rows] = program

        self._token_ids[:count] = token_ids
        self._embed(program, embeddings)
        if self.attention_sums:
            program.run_and_score()
        else:
            program.run()
        if self.aux_states:
            self.aux_states.store(program, segments)
        return program.hidden[:count]

    def logits(self, hidden: Tensor) -> Tensor:
        weights = self.weights
        logits = hidden.new_empty(len(hidden), weights.head.outputs)
        self.kernels.linear(hidden, weights.head, logits, norm=weights.final_norm, scale=self.architecture.logit_scale)
        if self.architecture.logit_cap:
            self.kernels.soft_cap(logits, self.architecture.logit_cap)
        return logits

    def move_slots(self, moves: Sequence[Move], window_moves: Sequence[Move] = ()) -> None:
        self.cache.move(moves, window_moves)
        if self.aux_states:
            self.aux_states.move(moves)

    def _record(self, rows: int) -> Program:
        program = Program(self._workspace, rows)
        deepstack = self._deepstack(program)
        if self.weights.layer_inputs:
            self.weights.layer_inputs.record(program)
        for index, layer in enumerate(self.weights.layers):
            if self.aux_states:
                self.aux_states.record(program, index)
            layer.record(program, self._add_up)
            if index < len(deepstack):
                program.rescale(deepstack[index], Target(program.hidden, accumulate=True))
        if self.aux_states:
            self.aux_states.record(program, len(self.weights.layers))
        return program

    def _deepstack(self, program: Program) -> list[Tensor]:
        """What is added after each of the first layers: a further embedding for a visual row, and else zeros."""
        indices = range(self.architecture.num_deepstack_layers)
        return [program.buffer(f"deepstack {index}", self.architecture.hidden_size) for index in indices]

    def _embed(self, program: Program, embeddings: Embeddings) -> None:
        hidden = program.hidden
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
        self.kernels.embed(self._token_ids[: program.rows], table, out)
