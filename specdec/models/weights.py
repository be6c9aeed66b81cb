"""A whole decoder's weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import LayerInputSpec
from specdec.checkpoints.matrices import Storage, dense
from specdec.checkpoints.reader import Channels, Linear, Piece, Reader
from specdec.checkpoints.tensors import TensorSource
from specdec.errors import ConfigError
from specdec.kernels.interface import Experts, Kernels, Matrix, Norm
from specdec.models.blocks.layer_input import LayerInputs
from specdec.models.layer import Layer
from specdec.parallel.sharding import WHOLE, Shard, count_leaves
from specdec.precision import Precision
from specdec.progress import LoggedProgress


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layer_inputs: LayerInputs | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix
    departures: frozenset[str] = field(default=frozenset(), kw_only=True)  # see `Reader`

    def matrices(self) -> Iterator[tuple[Matrix, float]]:
        """Those that a pass multiplies by, each with the share of it that one row uses."""
        for product in self._products():
            if isinstance(product, Experts):
                yield from ((matrix, product.top_k / product.count) for matrix in (product.gate_up, product.down))
            else:
                yield from ((matrix, 1) for matrix in product.weights)
        yield self.head, 1

    def pieces(self) -> Iterator[Piece]:
        """All that an adapter can change."""
        linears = (product for product in self._products() if isinstance(product, Linear))
        return (piece for linear in linears for pieces in linear.pieces for piece in pieces)

    def tune(self, kernels: Kernels) -> None:
        kernels.tune(matrix for matrix, share in self.matrices() if share == 1)  # experts have another kernel

    def bytes_read(self, rows: int = 1) -> float:
        """By a pass. More rows touch more experts; this takes their choices to be independent."""
        total = 0.0
        for matrix, share in self.matrices():
            touched_share = 1 - (1 - share) ** rows
            total += touched_share * sum(tensor.nbytes for tensor in matrix.tensors)
        return total

    @property
    def num_products(self) -> float:
        """The multiplications that a pass takes for each row."""
        return sum(share * matrix.outputs * matrix.inputs for matrix, share in self.matrices())

    def for_drafting(self, precision: Precision) -> "Weights":
        """QSpec: the very same tensors, read in 4 bits where they allow it, and with these activations."""

        def relabel(value: Any) -> Any:
            if isinstance(value, Matrix):
                return value.for_drafting(precision.activation_bits)
            if isinstance(value, list):
                return list(map(relabel, value))
            if is_dataclass(value) and not isinstance(value, type):
                return replace(value, **{name: relabel(part) for name, part in vars(value).items()})
            return value

        # A lookup reads one row, so it may as well read all of its bits.
        return replace(relabel(self), embedding=self.embedding)

    def _products(self) -> Iterator[Linear | Experts]:
        return _products_in([self.layer_inputs, self.layers])


def load_weights(
    source: TensorSource,
    architecture: Architecture,
    kernels: Kernels,
    precision: Precision,
    shard: Shard = WHOLE,
    fixed: dict[str, Matrix] | None = None,
    *,
    splits_bytes: bool = False,
) -> Weights:
    """Two loads of one shard share the matrices that no precision changes, if they are given the same `fixed`."""
    unread = {name for name in source.names() if not name.endswith("rotary_emb.inv_freq")}
    storage = Storage(keeps_fp16=architecture.quantization is not None, splits_bytes=splits_bytes)
    fixed = {} if fixed is None else fixed
    reader = Reader(source, architecture, kernels, precision, storage, shard, unread, fixed, count_leaves(architecture))
    specs = LoggedProgress(architecture.layers, desc="loading", unit="layers")
    layers = [Layer.load(spec, reader.for_layer(index)) for index, spec in enumerate(specs)]
    input_specs = architecture.blocks(LayerInputSpec)
    layer_inputs = LayerInputs.load(input_specs[0], reader) if input_specs else None
    final_norm = reader.norm("model.norm", architecture.hidden_size)
    embedding, head = _load_vocabulary(reader)
    reader.check_all_read()
    _check_biases(source, architecture)
    weights = Weights(embedding, layer_inputs, layers, final_norm, head, departures=frozenset(reader.departures))
    weights.tune(kernels)
    return weights


def _load_vocabulary(reader: Reader) -> tuple[Matrix, Matrix]:
    """The embedding and the output layer, which are one matrix if they are tied or equal."""
    architecture = reader.architecture
    tokens = Channels(architecture.vocab_size, reader.shard.channels(architecture.vocab_size))
    table = reader.own_part("model.embed_tokens.weight", tokens, reader.hidden)
    embedding = replace(reader.pack_table(table), whole_outputs=tokens.total)
    if architecture.ties_embeddings and not reader.has("lm_head.weight"):
        return embedding, embedding
    head = reader.own_part("lm_head.weight", tokens, reader.hidden)
    if isinstance(head, Tensor) and isinstance(table, Tensor) and torch.equal(head, table):
        return embedding, embedding
    return embedding, replace(reader.pack_table(head), whole_outputs=tokens.total)


def _check_biases(source: TensorSource, architecture: Architecture) -> None:
    """Blocks take any that they find, where transformers would drop those that the config does not provide for."""
    if architecture.biased_modules is None:
        return
    for name in sorted(name for name in source.names() if name.endswith(".bias")):
        is_provided_for = name.split(".")[-2] in architecture.biased_modules
        if not is_provided_for and dense(source.read(name, *source.shape(name))).any():  # quantisers add zeros
            raise ConfigError(f"{source.name} holds {name}, but by its config that module has no bias")


def _products_in(value: Any) -> Iterator[Linear | Experts]:
    if isinstance(value, Linear | Experts):
        yield value
    elif isinstance(value, list):
        for part in value:
            yield from _products_in(part)
    elif is_dataclass(value):
        yield from _products_in(list(vars(value).values()))
