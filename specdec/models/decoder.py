"""The forward pass of Llama, Mistral, Qwen2 and Qwen3: five fused kernel calls a layer."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from specdec.kernels.interface import Kernels
from specdec.models.architecture import Architecture
from specdec.models.batch import Segment, flat_size, flatten, view_batch
from specdec.models.kv_cache import KVCache
from specdec.models.weights import Weights

# A larger pass takes so long that its calls cost nothing beside it.
_MAX_CAPTURED_ROWS = 256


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
        self.max_sequences = max_sequences
        self.context_length = context_length
        self._rotation = architecture.rotation_table(context_length).to(kernels.device)
        self._passes: dict[int, Callable[[], None]] = {}

        rows, first = kernels.padded_rows(max_rows), weights.layers[0]
        integers = partial(torch.empty, dtype=torch.int32, device=kernels.device)
        floats = partial(torch.zeros, rows, dtype=torch.float32, device=kernels.device)
        self._token_ids = integers(rows).zero_()
        self._batch = integers(flat_size(rows, max_sequences * (context_length + max_rows)))
        self._hidden = floats(architecture.hidden_size)
        self._qkv = floats(first.qkv.weight.outputs)
        self._attended = floats(first.attention_out.weight.inputs)
        self._activated = floats(first.down.weight.inputs)

    def with_weights(self, weights: Weights) -> "Decoder":
        """Another decoder on the same KV cache."""
        sizes = {"max_rows": self.max_rows, "max_sequences": self.max_sequences, "context_length": self.context_length}
        return Decoder(self.architecture, weights, self.kernels, self.cache, **sizes)

    def forward(self, token_ids: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Caches the rows' keys and values, and returns hidden states that last until the next call."""
        count = len(token_ids)
        rows = self.kernels.padded_rows(count)
        batch = self.kernels.upload(flatten(segments, rows, self.cache.spare_slot))
        self._batch[: len(batch)] = batch
        self._token_ids[:count] = token_ids
        if rows not in self._passes:
            run = partial(self._run, rows)
            self._passes[rows] = self.kernels.capture(run) if rows <= _MAX_CAPTURED_ROWS else run
        self._passes[rows]()
        return self._hidden[:count]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_empty(len(hidden), self.weights.head.outputs)
        self.kernels.linear(hidden, self.weights.head, logits, norm=self.weights.final_norm)
        return logits

    def _run(self, rows: int) -> None:
        linear, attention, batch = self.kernels.linear, self.kernels.attention, view_batch(self._batch, rows)
        hidden, qkv = self._hidden[:rows], self._qkv[:rows]
        attended, activated = self._attended[:rows], self._activated[:rows]

        self.kernels.embed(self._token_ids[:rows], self.weights.embedding, hidden)
        for layer, cache in zip(self.weights.layers, self.cache.layers, strict=True):
            linear(hidden, layer.qkv.weight, qkv, bias=layer.qkv.bias, norm=layer.attention_norm)
            attention(qkv, cache, batch, self._rotation, attended, query_norm=layer.query_norm, key_norm=layer.key_norm)
            linear(attended, layer.attention_out.weight, hidden, bias=layer.attention_out.bias, accumulate=True)
            linear(hidden, layer.gate_up.weight, activated, bias=layer.gate_up.bias, norm=layer.mlp_norm, gated=True)
            linear(activated, layer.down.weight, hidden, bias=layer.down.bias, accumulate=True)
