"""The gated MLP."""

from dataclasses import dataclass

from specdec.architectures.specs import MlpSpec
from specdec.checkpoints.reader import Channels, Linear, Reader
from specdec.kernels.activation import Activation
from specdec.kernels.interface import Norm
from specdec.models.program import Program, Target


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    activation: Activation
    down: Linear

    @classmethod
    def load(cls, spec: MlpSpec, reader: Reader) -> "Mlp":
        size = spec.inner_size
        inner = Channels(size, reader.shard.channels(size))
        if spec.is_fused:
            halves = inner.own, slice(size + inner.own.start, size + inner.own.stop)
            projections = [("mlp.gate_up_proj", Channels(2 * size, own)) for own in halves]
        else:
            projections = [("mlp.gate_proj", inner), ("mlp.up_proj", inner)]
        gate_up = reader.linear(projections, reader.hidden, gated=True)
        return cls(gate_up, spec.activation, reader.output_linear("mlp.down_proj", lambda shard: shard.channels(size)))

    def record(self, program: Program, norm: Norm | None, target: Target) -> None:
        activated = program.buffer("activated", self.down.inputs)
        if len(self.gate_up.weights) == 1:
            program.multiply(program.hidden, self.gate_up, activated, norm=norm, gated=True, activation=self.activation)
        else:
            gate, up = self.gate_up.apart()
            program.multiply(program.hidden, gate, activated, norm=norm)
            program.call(program.kernels.gate, activated, program.project(up, norm, "gates"), self.activation)
        program.finish_shared(activated, self.down, target)
