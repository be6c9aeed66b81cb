"""The forward pass of Llama, Mistral, Qwen2 and Qwen3: five fused kernel calls a layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specdec.kernels.interface import AttentionBatch, Kernels
from specdec.models.architecture import Architecture
from specdec.models.batch import Segment, flat_size, flatten, view_batch
from specdec.models.kv_cache import KVCache
from specdec.models.scores import attention_received
from specdec.models.weights import Linear, Weights

# A larger pass takes so long that its calls cost nothing beside it.
_MAX_CAPTURED_ROWS = 256

Stage = Callable[[], None]
Embeddings = Sequence[tuple[int, Tensor]]  # runs of rows that stand for no token, each by its first row


class Decoder:
    """Runs on fixed buffers, so that the back end can capture a pass once for each row count."""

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
        self.context_length = context_length
        self.attention_sums: list[Tensor] = []  # by key, for each segment of the last pass that had scored rows
        self._passes: dict[int, list[Stage]] = {}

        rows = kernels.padded_rows(max_rows)
        layer = weights.layers[0]
        integers = partial(torch.empty, dtype=torch.int32, device=kernels.device)
        floats = partial(torch.zeros, rows, dtype=torch.float32, device=kernels.device)
        # The entries past the context are for one pass's M-RoPE positions.
        self._rotation = torch.from_numpy(architecture.rotation_table(context_length + rows)).to(kernels.device)
        self._token_ids = integers(rows).zero_()
        self._batch = integers(flat_size(rows, max_sequences * (context_length + max_rows)))
        self._hidden = floats(architecture.hidden_size)
        self._qkv = floats(layer.qkv.weight.outputs)
        self._attended = floats(layer.attention_out.weight.inputs)
        self._activated = floats(layer.down.weight.inputs)

    def forward(self, token_ids: Tensor, segments: Sequence[Segment], embeddings: Embeddings = ()) -> Tensor:
        """Caches the rows' keys and values, and returns hidden states that last until the next call."""
        count = len(token_ids)
        rows = self.kernels.padded_rows(count)
        segments = self._resolve_positions(segments)
        batch = self.kernels.upload(flatten(segments, rows, self.cache.spare_slot))
        self._batch[: len(batch)] = batch
        self._token_ids[:count] = token_ids
        if rows not in self._passes:
            self._passes[rows] = self._compile(self._stages(rows), rows)

        self._embed(self._token_ids[:rows], self._hidden[:rows], embeddings)
        if any(segment.scored_rows for segment in segments):
            self._run_and_score(segments, rows)
        else:
            for stage in self._passes[rows]:
                stage()
                self._reduce(rows)
        return self._hidden[:count]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(len(hidden), self.weights.head.outputs)
        self.kernels.linear(hidden, self.weights.head, logits, norm=self.weights.final_norm)
        return logits

    def move_slots(self, moves: Sequence[tuple[int, int]]) -> None:
        self.cache.move(moves)

    def _embed(self, token_ids: Tensor, hidden: Tensor, embeddings: Embeddings) -> None:
        self.kernels.embed(token_ids, self.weights.embedding, hidden)
        for row, values in embeddings:
            hidden[row : row + len(values)] = values

    def _stages(self, rows: int) -> list[Stage]:
        """Each layer's attention, then its MLP."""
        batch = view_batch(self._batch, rows)
        stages: list[Stage] = []
        for index in range(len(self.weights.layers)):
            stages.append(partial(self._attend, batch, index))
            stages.append(partial(self._feed_forward, rows, index))
        return stages

    def _attend(self, batch: AttentionBatch, index: int) -> None:
        layer = self.weights.layers[index]
        rows = len(batch.positions)
        qkv = self._qkv[:rows]
        attended = self._attended[:rows]
        norms = {"query_norm": layer.query_norm, "key_norm": layer.key_norm}
        self.kernels.linear(self._hidden[:rows], layer.qkv.weight, qkv, bias=layer.qkv.bias, norm=layer.attention_norm)
        self.kernels.attention(qkv, self.cache.layers[index], batch, self._rotation, attended, **norms)
        self._add_to_hidden(attended, layer.attention_out)

    def _feed_forward(self, rows: int, index: int) -> None:
        layer = self.weights.layers[index]
        hidden = self._hidden[:rows]
        activated = self._activated[:rows]
        gate_up = layer.gate_up
        self.kernels.linear(hidden, gate_up.weight, activated, bias=gate_up.bias, norm=layer.mlp_norm, gated=True)
        self._add_to_hidden(activated, layer.down)

    def _add_to_hidden(self, x: Tensor, linear: Linear) -> None:
        self.kernels.linear(x, linear.weight, self._hidden[: len(x)], bias=linear.bias, accumulate=True)

    def _reduce(self, rows: int) -> None:
        """After each stage, a sharded decoder adds up its ranks' partial sums here."""

    def _compile(self, stages: list[Stage], rows: int) -> list[Stage]:
        def run_all() -> None:
            for stage in stages:
                stage()

        return [self.kernels.capture(run_all) if rows <= _MAX_CAPTURED_ROWS else run_all]

    def _resolve_positions(self, segments: Sequence[Segment]) -> list[Segment]:
        """Turns M-RoPE's positions into rows of the rotation table."""
        resolved = []
        next_spare_row = self.context_length
        for segment in segments:
            axes = segment.axes
            if axes is None:
                resolved.append(segment)
            elif (axes == axes[0]).all() and axes.max() < self.context_length:
                # Text: its three axes agree, so the table has its rows already.
                resolved.append(replace(segment, positions=axes[0].tolist()))
            else:
                start = next_spare_row
                next_spare_row += axes.shape[1]
                self._rotation[start:next_spare_row] = self.kernels.upload(self.architecture.rotation_rows(axes))
                resolved.append(replace(segment, positions=range(start, next_spare_row)))
        return resolved

    def _run_and_score(self, segments: Sequence[Segment], rows: int) -> None:
        """Runs uncaptured, since each layer's queries must be read before the next layer overwrites them."""
        scored = []  # each segment with the view in which its queries will appear
        first_row = 0
        query_width = self._attended.shape[1]
        for segment in segments:
            end_row = first_row + len(segment.positions)
            if segment.scored_rows:
                scored.append((segment, self._qkv[first_row:end_row, :query_width]))
            first_row = end_row
        self.attention_sums = [self._hidden.new_zeros(len(segment.slots)) for segment, _ in scored]

        batch = view_batch(self._batch, rows)
        for index, layer in enumerate(self.weights.layers):
            self._attend(batch, index)
            self._reduce(rows)
            keys = self.cache.layers[index, 0]
            for (segment, queries), total in zip(scored, self.attention_sums, strict=True):
                total += attention_received(queries, keys, segment, self._rotation, layer.query_norm)
            self._feed_forward(rows, index)
            self._reduce(rows)
