"""The heads' passes. Their layers are any decoder's; what differs is how the rows come in."""

from typing import Any

import torch
from torch import Tensor

from specdec.models.blocks.attention import Attention
from specdec.models.decoder import Decoder, Embeddings
from specdec.models.heads.weights import HeadWeights
from specdec.models.program import Program
from specdec.models.workspace import View


class HeadDecoder(Decoder):
    """It is all that DFlash's and DSpark's blocks need."""

    weights: HeadWeights

    def __init__(self, *arguments: Any, **sizes: Any) -> None:
        super().__init__(*arguments, **sizes)
        assert self.architecture.head
        self.spec = self.architecture.head

    def logits(self, hidden: Tensor) -> Tensor:
        return self.for_the_verifier(self.own_logits(hidden))

    def own_logits(self, hidden: Tensor) -> Tensor:
        weights = self.weights
        logits = hidden.new_empty(len(hidden), weights.head.outputs)
        norm = weights.final_norm if self.spec.norms_logits else None
        self.kernels.linear(hidden, weights.head, logits, norm=norm, scale=self.architecture.logit_scale)
        if self.architecture.logit_cap:
            self.kernels.soft_cap(logits, self.architecture.logit_cap)
        return logits

    def for_the_verifier(self, logits: Tensor) -> Tensor:
        """In its vocabulary, so that a head sees the same noise, biases and penalties."""
        if self.weights.token_ids is None:
            return logits
        spread = logits.new_full((len(logits), self.architecture.vocab_size), -torch.inf)
        return spread.index_copy_(1, self.weights.token_ids, logits)

    def normalized(self, hidden: Tensor) -> Tensor:
        out = torch.empty_like(hidden)
        self.kernels.rescale(hidden, out, norm=self.weights.final_norm)
        return out


class FeedbackDecoder(HeadDecoder):
    """EAGLE-3 and MTP. A row is a token, beside the state of the token before it, which comes as its embedding."""

    def feedback(self, hidden: Tensor) -> Tensor:
        """The states for these rows' children."""
        return self.normalized(hidden) if self.spec.norms_feedback else hidden

    def _embed(self, program: Program, embeddings: Embeddings) -> None:
        weights = self.weights
        hidden = program.hidden
        size = hidden.shape[1]
        embedded = program.buffer("embedded", size)
        self._look_up(program, weights.embedding, embedded)
        self.kernels.rescale(embedded, embedded, norm=weights.embedding_norm)
        hidden.zero_()
        for row, states in embeddings:
            hidden[row : row + len(states)] = states
        normalized = hidden if self.spec.norms_residual else program.buffer("normalized", size)
        self.kernels.rescale(hidden, normalized, norm=weights.state_norm)
        joined = torch.cat([embedded, normalized], 1, out=program.buffer("joined", 2 * size))
        if weights.joining:
            self.kernels.linear(joined, weights.joining.weights[0], hidden)


class ContextWriter(HeadDecoder):
    """A block head's other pass. Features, which come as embeddings, become keys and values in every layer."""

    def _record(self, program: Program) -> None:
        assert self.weights.context
        for layer, keys_and_values in zip(self.weights.layers, self.weights.context, strict=True):
            block = layer.residuals[0].branches[0].block
            assert isinstance(block, Attention) and block.spec.rope
            # Only attention writes the cache. So it gets the fewest queries, all zero, and its result goes unread.
            width = keys_and_values.outputs // 2
            qkv = program.buffer("context", 3 * width)
            program.multiply(program.hidden, keys_and_values, qkv[:, width:], norm=self.weights.state_norm)
            batch = self.workspace.batch(View(block.spec.window, block.spec.sees_whole_images), program.rows)
            rotation = self.workspace.rotations[block.spec.rope]
            cache = self.cache.layers[block.cache_layer]
            unread = program.buffer("unread", width)
            program.call(self.kernels.attention, qkv, cache, batch, rotation, unread, block.heads)
