"""A mixture of experts. Every rank routes alike, and holds some of the experts, each of them whole.

With a slice of each, the bits would be the same on any number of ranks only if they exchanged every expert's output.
"""

from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from specdec.architectures.specs import ExpertsSpec
from specdec.checkpoints.formats.mxfp4 import decode_mxfp4
from specdec.checkpoints.matrices import are_alike, dense, pack_matrix, pack_stack
from specdec.checkpoints.reader import Channels, Linear, Reader
from specdec.checkpoints.tensors import Part
from specdec.errors import ConfigError
from specdec.kernels.coded import Coded
from specdec.kernels.interface import Experts, Matrix, Norm
from specdec.models.program import Program, Target
from specdec.precision import GROUP_SIZE, Precision

Stack = list[list[Part]]  # each expert's parts of one matrix


@dataclass(frozen=True)
class Mixture:
    router: Linear
    router_norm: Norm | None
    experts: Experts

    @classmethod
    def load(cls, spec: ExpertsSpec, reader: Reader) -> "Mixture":
        shard = reader.shard.among(spec.count)
        own = shard.experts(spec.count)
        leaves = reader.leaves("the experts", shard, lambda each: each.experts(spec.count), reader.num_leaves)
        if spec.is_mxfp4:
            gate_up, down = _load_mxfp4(spec, reader, own)
        elif reader.has(spec.stacks[0]) and spec.count > 1:
            gate_up, down = _load_stacked(spec, reader, own)
        else:
            gate_up, down = _load_separate(spec, reader, own)

        gate_up_bias = down_bias = None
        if spec.is_interleaved:
            gate_up_bias = _load_bias(reader, spec.stacks[0], gate_up, (spec.count, 2 * spec.inner_size), own)
            down_bias = _load_bias(reader, spec.stacks[1], down, (spec.count, reader.hidden.total), own)
        experts = Experts(
            spec.count,
            leaves or (own.start, own.stop),
            spec.top_k,
            spec.weighting,
            spec.activation,
            gate_up,
            down,
            gate_up_bias,
            down_bias,
            reader.vector(reader.tensor(spec.scales, spec.count)) if spec.scales else None,
        )

        router_norm = None
        if spec.router_gain:
            gain = reader.tensor(spec.router_gain, reader.hidden.total).float()
            router_norm = reader.norm_with(gain * reader.hidden.total**-0.5)
        return cls(_load_router(spec, reader), router_norm, experts)

    def record(self, program: Program, norm: Norm | None, target: Target) -> None:
        logits = program.project(self.router, self.router_norm or norm, "router logits")
        is_shared = self.experts.num_held < self.experts.count
        with program.summed_over_ranks(target) if is_shared else nullcontext(target) as own:
            options = {"norm": norm, "scale": own.scale, "accumulate": own.accumulate}
            program.call(program.kernels.experts, program.hidden, logits, self.experts, own.out, **options)


def _load_router(spec: ExpertsSpec, reader: Reader) -> Linear:
    """It is never quantised: it is tiny, and a small error in it swaps a whole expert."""
    precision = Precision.FP32 if reader.precision is Precision.FP32 else Precision.BF16
    weight = reader.tensor(f"{spec.router}.weight", spec.count, reader.hidden.total)
    bias_name = f"{spec.router}.bias"
    bias = reader.vector(reader.tensor(bias_name, spec.count)) if reader.has(bias_name) else None
    pieces = reader.pieces([(spec.router, Channels(spec.count))], reader.hidden)
    return Linear([pack_matrix(reader.kernels, [weight], precision)], bias, [pieces])


def _load_separate(spec: ExpertsSpec, reader: Reader, own: slice) -> tuple[Matrix, Matrix]:
    inner = Channels(spec.inner_size)
    experts = list(map(spec.each_expert.format, range(spec.count)))
    reader.skip(*(f"{expert}.{name}_proj" for expert in experts for name in ("gate", "up", "down")))  # other ranks'
    gate_up: Stack = []
    down: Stack = []
    for expert in experts[own]:
        gate = reader.matrix(f"{expert}.gate_proj.weight", inner, reader.hidden)
        up = reader.matrix(f"{expert}.up_proj.weight", inner, reader.hidden)
        gate_up.append([gate, up])
        down.append([reader.matrix(f"{expert}.down_proj.weight", reader.hidden, inner)])
    return _pack(reader, gate_up), _pack(reader, down)


def _load_stacked(spec: ExpertsSpec, reader: Reader, own: slice) -> tuple[Matrix, Matrix]:
    hidden, inner = reader.hidden.total, spec.inner_size
    shapes = [(spec.count, 2 * inner, hidden), (spec.count, hidden, inner)]
    transposed_shapes = [(count, inputs, outputs) for count, outputs, inputs in shapes]
    # Some checkpoints hold them by input. One of the two may be square, but never both.
    if list(map(reader.shape, spec.stacks)) == transposed_shapes:
        stacks = [reader.tensor(name, *shape).mT for name, shape in zip(spec.stacks, transposed_shapes, strict=True)]
    else:
        stacks = [reader.tensor(name, *shape) for name, shape in zip(spec.stacks, shapes, strict=True)]

    row_ranges = [slice(None)] if spec.is_interleaved else [slice(inner), slice(inner, None)]
    gate_up = [[reader.cut(matrix, rows, slice(None)) for rows in row_ranges] for matrix in stacks[0][own]]
    down = [[reader.cut(matrix, slice(None), slice(None))] for matrix in stacks[1][own]]
    return _pack(reader, gate_up), _pack(reader, down)


def _load_mxfp4(spec: ExpertsSpec, reader: Reader, own: slice) -> tuple[Matrix, Matrix]:
    """They keep their 4 bits and all their numbers, whatever the precision. Only fp32 widens them."""

    def load(name: str, outputs: int, inputs: int) -> Matrix:
        shape = spec.count, outputs, inputs // GROUP_SIZE
        blocks = reader.tensor(f"{name}_blocks", *shape, GROUP_SIZE // 2)
        exponents = reader.tensor(f"{name}_scales", *shape)
        key = reader.prefix + name
        if key in reader.fixed:
            return reader.fixed[key]
        parts = [decode_mxfp4(*expert) for expert in zip(blocks[own], exponents[own], strict=True)]
        if reader.precision is Precision.FP32:
            return _pack(reader, [[dense(part)] for part in parts])
        reader.fixed[key] = pack_stack(reader.kernels, [[part] for part in parts], Precision.NF4, gated=False)
        return reader.fixed[key]

    hidden, inner = reader.hidden.total, spec.inner_size
    return load(spec.stacks[0], 2 * inner, hidden), load(spec.stacks[1], hidden, inner)


def _load_bias(reader: Reader, stack: str, matrix: Matrix, shape: tuple[int, int], own: slice) -> Tensor:
    bias = reader.tensor(f"{stack}_bias", *shape)[own]
    return reader.vector(pad(bias, (0, matrix.outputs // len(bias) - bias.shape[1])).flatten())


def _pack(reader: Reader, stack: Stack) -> Matrix:
    parts = [part for parts in stack for part in parts]
    if all(isinstance(part, Coded) for part in parts) and not are_alike(parts):
        raise ConfigError(
            f"{reader.source.name}: the experts of layer {reader.layer} differ in their formats or use act-order, "
            "which is not supported"
        )
    return reader.pack(stack, gated=len(stack[0]) == 2)
