"""Gemma 4's per-layer embeddings. Only their table is divided among ranks."""

import math
from dataclasses import dataclass

from torch import Tensor

from specdec.architectures.specs import LayerInputSpec
from specdec.checkpoints.reader import Channels, Linear, Reader
from specdec.kernels.interface import Matrix, Norm
from specdec.models.program import Program, Target


@dataclass(frozen=True)
class LayerInputs:
    """Makes every layer's input at the start of a pass: half from a table, half from the token's embedding."""

    table: Matrix
    projection: Linear
    norm: Norm

    @classmethod
    def load(cls, spec: LayerInputSpec, reader: Reader) -> "LayerInputs":
        vocab_size = reader.architecture.vocab_size
        total = len(reader.architecture.layers) * spec.size
        table = reader.part("model.embed_tokens_per_layer.weight", vocab_size, total)
        return cls(
            reader.pack_table(table[reader.shard.channels(vocab_size), :]),
            reader.linear([("model.per_layer_model_projection", Channels(total))], reader.hidden),
            reader.norm("model.per_layer_projection_norm", spec.size),
        )

    def looked_up(self, program: Program) -> Tensor:
        """Where the decoder puts the tokens' rows of the table."""
        return program.buffer("looked-up layer inputs", self.table.inputs)

    def record(self, program: Program) -> None:
        size = len(self.norm.gain)
        half = math.sqrt(0.5)
        inputs = program.buffer("layer inputs", self.table.inputs)
        by_layer = inputs.view(-1, size)
        program.finish(program.hidden, self.projection, Target(inputs, program.hidden.shape[1] ** -0.5))
        program.rescale(by_layer, Target(by_layer, half), self.norm)
        program.rescale(self.looked_up(program), Target(inputs, half * math.sqrt(size), accumulate=True))


@dataclass(frozen=True)
class LayerInput:
    spec: LayerInputSpec
    layer: int
    gate: Linear
    out: Linear

    @classmethod
    def load(cls, spec: LayerInputSpec, reader: Reader) -> "LayerInput":
        gate = reader.linear([("per_layer_input_gate", Channels(spec.size))], reader.hidden)
        out = reader.linear([("per_layer_projection", reader.hidden)], Channels(spec.size))
        return cls(spec, reader.layer, gate, out)

    def record(self, program: Program, norm: Norm | None, target: Target) -> None:
        num_layers = len(program.workspace.architecture.layers)
        inputs = program.buffer("layer inputs", num_layers * self.spec.size).view(program.rows, num_layers, -1)
        gates = program.project(self.gate, norm, "gates")
        program.call(program.kernels.gate, gates, inputs[:, self.layer], self.spec.activation)
        program.finish(gates, self.out, target)
