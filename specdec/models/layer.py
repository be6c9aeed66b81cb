"""A layer: its blocks, and the norms and sums that join them to the hidden state."""

from dataclasses import dataclass
from typing import Any

from specdec.architectures.specs import BranchSpec, LayerSpec, ResidualSpec
from specdec.checkpoints.reader import Reader
from specdec.kernels.interface import Norm
from specdec.models.blocks.attention import Attention
from specdec.models.blocks.delta_net import DeltaNet
from specdec.models.blocks.experts import Mixture
from specdec.models.blocks.layer_input import LayerInput
from specdec.models.blocks.mlp import Mlp
from specdec.models.program import Block, Program, Target

_BLOCKS: dict[str, Any] = {
    "attention": Attention,
    "delta_net": DeltaNet,
    "mlp": Mlp,
    "experts": Mixture,
    "layer_input": LayerInput,
}


@dataclass(frozen=True)
class Branch:
    norm: Norm | None
    block: Block
    post_norm: Norm | None

    @classmethod
    def load(cls, spec: BranchSpec, reader: Reader) -> "Branch":
        norm = _load_norm(spec.norm, reader)
        block = _BLOCKS[spec.block.kind].load(spec.block, reader)
        return cls(norm, block, _load_norm(spec.post_norm, reader))

    def record(self, program: Program, target: Target) -> None:
        result = Target(program.buffer("branch", program.hidden.shape[1])) if self.post_norm else target
        self.block.record(program, self.norm, result)
        if self.post_norm:
            program.rescale(result.out, target, self.post_norm)


@dataclass(frozen=True)
class Residual:
    branches: list[Branch]
    post_norm: Norm | None

    @classmethod
    def load(cls, spec: ResidualSpec, reader: Reader) -> "Residual":
        return cls([Branch.load(branch, reader) for branch in spec.branches], _load_norm(spec.post_norm, reader))

    def record(self, program: Program) -> None:
        hidden = Target(program.hidden, program.workspace.architecture.residual_scale, accumulate=True)
        if len(self.branches) == 1 and not self.post_norm:
            self.branches[0].record(program, hidden)
            return
        total = program.buffer("residual", program.hidden.shape[1])
        for index, branch in enumerate(self.branches):
            branch.record(program, Target(total, accumulate=index > 0))
        program.rescale(total, hidden, self.post_norm)


@dataclass(frozen=True)
class Layer:
    residuals: list[Residual]
    scalar: float

    @classmethod
    def load(cls, spec: LayerSpec, reader: Reader) -> "Layer":
        residuals = [Residual.load(residual, reader) for residual in spec.residuals]
        return cls(residuals, float(reader.tensor(spec.scalar, 1)) if spec.scalar else 1)

    def record(self, program: Program) -> None:
        for residual in self.residuals:
            residual.record(program)
        if self.scalar != 1:
            program.rescale(program.hidden, Target(program.hidden, self.scalar))


def _load_norm(module: str | None, reader: Reader) -> Norm | None:
    return reader.norm(module, reader.hidden.total) if module else None
