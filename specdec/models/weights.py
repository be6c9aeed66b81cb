"""Fuses, quantises and packs a checkpoint's tensors, one matrix at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.fusion import block_height, fused_blocks, fused_rows, fused_shape
from specdec.kernels.interface import Kernels, Matrix, Norm
from specdec.kernels.quantization import GROUP_SIZE, rotate
from specdec.models.architecture import Architecture
from specdec.models.bitsandbytes import CodebookMatrix, as_coded, quantize_nf4
from specdec.models.checkpoint import Part, TensorSource
from specdec.models.sharding import Shard, split
from specdec.precision import Precision
from specdec.progress import LoggedProgress


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    attention_out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    @property
    def linears(self) -> dict[str, Linear]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Linear)}


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    @property
    def num_bytes(self) -> int:
        """The bytes that a pass reads."""
        return sum(tensor.nbytes for matrix in self._multiplied() for tensor in matrix.tensors)

    @property
    def num_products(self) -> int:
        """The multiplications that a pass takes for each row."""
        return sum(matrix.outputs * matrix.inputs for matrix in self._multiplied())

    def with_activations(self, precision: Precision) -> "Weights":
        """The very same tensors, whose 4-bit matrices take their activations in another width."""

        def relabel(linear: Linear) -> Linear:
            if linear.weight.precision.weight_bits != 4:
                return linear
            return replace(linear, weight=replace(linear.weight, precision=precision))

        layers = []
        for layer in self.layers:
            relabelled: dict[str, Any] = {name: relabel(linear) for name, linear in layer.linears.items()}
            layers.append(replace(layer, **relabelled))
        return replace(self, layers=layers)

    def _multiplied(self) -> list[Matrix]:
        return [self.head, *(linear.weight for layer in self.layers for linear in layer.linears.values())]


def pack_matrix(kernels: Kernels, parts: Sequence[Part], precision: Precision, *, gated: bool = False) -> Matrix:
    """One matrix from `parts`: stacked, or with `gated` row by row in turn."""
    if precision is Precision.NF4:
        parts = [quantize_nf4(part) if isinstance(part, Tensor) else part for part in parts]
        coded = [part for part in parts if isinstance(part, CodebookMatrix)]
        if len(coded) == len(parts):
            return _pack_codes(kernels, coded, gated=gated)
        precision = Precision.BF16

    tensors = [dense(part) for part in parts]
    outputs, inputs = fused_shape(tensors)
    if precision.is_rotated and inputs % GROUP_SIZE == 0:
        blocks = fused_blocks(tensors, block_height(inputs), gated=gated)
        matrix = kernels.pack(map(rotate, blocks), outputs, inputs, precision)
        return replace(matrix, is_rotated=True)
    return kernels.pack_fused(tensors, precision, gated=gated)


def dense(part: Part) -> Tensor:
    return part if isinstance(part, Tensor) else part.dense()


def _pack_codes(kernels: Kernels, parts: Sequence[CodebookMatrix], *, gated: bool) -> Matrix:
    outputs = sum(len(part) for part in parts)
    inputs = parts[0].shape[1]
    height = block_height(inputs)
    nibbles = fused_blocks([part.nibbles for part in parts], height, gated=gated)
    scales = fused_blocks([part.scales for part in parts], height, gated=gated)
    matrix = kernels.pack(map(as_coded, nibbles, scales), outputs, inputs, Precision.W4A16)
    return replace(matrix, codebook=parts[0].codebook)


def load_weights(
    source: TensorSource, architecture: Architecture, kernels: Kernels, precision: Precision, shard: Shard | None = None
) -> Weights:
    """Of one shard, or else of the whole decoder."""
    shard = shard or split(architecture, 1)[0]
    return _Loader(source, architecture, kernels, precision, shard).load()


class _Channels(NamedTuple):
    """One side of a matrix: its size in the checkpoint, and this shard's part of it."""

    total: int
    own: slice


class _Loader:
    def __init__(
        self, source: TensorSource, architecture: Architecture, kernels: Kernels, precision: Precision, shard: Shard
    ) -> None:
        self._source = source
        self._architecture = architecture
        self._kernels = kernels
        self._precision = precision
        self._shard = shard
        self._unread = {name for name in source.names() if not name.endswith("rotary_emb.inv_freq")}

    def load(self) -> Weights:
        indices = range(self._architecture.num_layers)
        progress = LoggedProgress(indices, desc=f"loading {self._source.name}", unit="layers")
        layers = [self._layer(f"model.layers.{index}") for index in progress]
        final_norm = self._norm("model.norm", self._architecture.hidden_size)
        embedding, head = self._vocabulary()
        if self._unread:
            raise ConfigError(f"{self._source.name}: the decoder has no use for the tensor {min(self._unread)}")
        return Weights(embedding, layers, final_norm, head)

    def _layer(self, prefix: str) -> Layer:
        shape = self._architecture
        attention = f"{prefix}.self_attn"
        mlp = f"{prefix}.mlp"
        hidden = _Channels(shape.hidden_size, slice(None))
        inner = _Channels(shape.mlp_size, self._shard.mlp)
        queries = _Channels(shape.num_heads * shape.head_dim, self._shard.queries)
        keys = _Channels(shape.num_kv_heads * shape.head_dim, self._shard.keys)
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden.total),
            qkv=self._linear(attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden),
            query_norm=self._norm(f"{attention}.q_norm", shape.head_dim) if shape.has_qk_norm else None,
            key_norm=self._norm(f"{attention}.k_norm", shape.head_dim) if shape.has_qk_norm else None,
            attention_out=self._linear(attention, {"o_proj": hidden}, queries),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden.total),
            gate_up=self._linear(mlp, {"gate_proj": inner, "up_proj": inner}, hidden, gated=True),
            down=self._linear(mlp, {"down_proj": hidden}, inner),
        )

    def _linear(self, prefix: str, outputs: dict[str, _Channels], inputs: _Channels, *, gated: bool = False) -> Linear:
        parts = [self._matrix(f"{prefix}.{name}.weight", rows, inputs) for name, rows in outputs.items()]
        precision = self._precision
        if precision is Precision.NF4 and any(isinstance(part, Tensor) for part in parts):
            precision = Precision.BF16  # what bitsandbytes has left dense stays so
        weight = pack_matrix(self._kernels, parts, precision, gated=gated)
        has_bias = any(f"{prefix}.{name}.bias" in self._unread for name in outputs)
        if not has_bias:
            return Linear(weight, None)
        biases = [self._read(f"{prefix}.{name}.bias", rows.total)[rows.own] for name, rows in outputs.items()]
        return Linear(weight, self._vector(fused_rows(biases, 0, weight.outputs, gated=gated)))

    def _matrix(self, name: str, rows: _Channels, columns: _Channels) -> Part:
        part = self._read_part(name, rows.total, columns.total)[rows.own, :]
        if self._precision is Precision.NF4 and not self._architecture.quantization:
            part = quantize_nf4(dense(part))  # its blocks run along whole rows
        return part[:, columns.own]

    def _vocabulary(self) -> tuple[Matrix, Matrix]:
        """The embedding and the output layer, which are one matrix if they are tied or equal."""
        shape = (self._architecture.vocab_size, self._architecture.hidden_size)
        own = self._shard.vocabulary
        table = self._read("model.embed_tokens.weight", *shape)[own]
        embedding = pack_matrix(self._kernels, [table], self._precision.for_vocabulary)
        if self._architecture.ties_embeddings and "lm_head.weight" not in self._unread:
            return embedding, embedding
        head = self._read("lm_head.weight", *shape)[own]
        if torch.equal(head, table):
            return embedding, embedding
        return embedding, pack_matrix(self._kernels, [head], self._precision.for_vocabulary)

    def _norm(self, prefix: str, size: int) -> Norm:
        return Norm(self._vector(self._read(f"{prefix}.weight", size)), self._architecture.norm_eps)

    def _vector(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._kernels.device, torch.float32, copy=True)

    def _read(self, name: str, *shape: int) -> Tensor:
        return dense(self._read_part(name, *shape))

    def _read_part(self, name: str, *shape: int) -> Part:
        self._unread.discard(name)
        return self._source.read(name, *shape)
