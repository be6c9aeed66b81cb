"""Gated DeltaNet: a recurrent layer in place of attention."""

from dataclasses import dataclass

import torch

from specdec.architectures.specs import DeltaNetSpec
from specdec.checkpoints.reader import Channels, Linear, Reader
from specdec.kernels.activation import SILU
from specdec.kernels.interface import DeltaRule, Norm
from specdec.models.program import Program, Target
from specdec.models.workspace import View
from specdec.parallel.sharding import scaled, width


@dataclass(frozen=True)
class DeltaNet:
    layer: int
    inputs: Linear
    rule: DeltaRule
    head_norm: Norm
    gate: Linear
    out: Linear

    @classmethod
    def load(cls, spec: DeltaNetSpec, reader: Reader) -> "DeltaNet":
        key_heads, value_heads = reader.shard.recurrent_heads(spec)
        keys = Channels(spec.key_heads * spec.key_size, scaled(key_heads, spec.key_size))
        values = Channels(spec.value_heads * spec.value_size, scaled(value_heads, spec.value_size))
        heads = Channels(spec.value_heads, value_heads)
        total = 2 * keys.total + values.total
        parts = [(0, keys.own), (keys.total, keys.own), (2 * keys.total, values.own)]
        ranges = [slice(offset + own.start, offset + own.stop) for offset, own in parts]

        projections = [("linear_attn.in_proj_qkv", Channels(total, own)) for own in ranges]
        projections += [("linear_attn.in_proj_b", heads), ("linear_attn.in_proj_a", heads)]
        convolution = reader.tensor("linear_attn.conv1d.weight", total, 1, spec.taps)[:, 0]
        log_rates = reader.tensor("linear_attn.A_log", heads.total)
        rule = DeltaRule(
            width(key_heads),
            spec.key_size,
            width(value_heads),
            spec.value_size,
            convolution=reader.vector(torch.cat([convolution[own] for own in ranges]).T),
            decay_rates=reader.vector(log_rates.double().exp()[heads.own]),
            decay_biases=reader.vector(reader.tensor("linear_attn.dt_bias", heads.total)[heads.own]),
        )
        return cls(
            reader.layer,
            inputs=reader.linear(projections, reader.hidden),
            rule=rule,
            head_norm=reader.norm_with(reader.tensor("linear_attn.norm.weight", spec.value_size)),  # has no offset
            gate=reader.linear([("linear_attn.in_proj_z", values)], reader.hidden),
            out=reader.output_linear(
                "linear_attn.out_proj", lambda shard: scaled(shard.recurrent_heads(spec)[1], spec.value_size)
            ),
        )

    def record(self, program: Program, norm: Norm | None, target: Target) -> None:
        workspace = program.workspace
        storage = workspace.cache.layers[self.layer], workspace.cache.states[self.layer]
        batch = workspace.batch(View(window=len(self.rule.convolution)), program.rows)
        state_batch = workspace.state_batch(program.rows)

        inputs = program.project(self.inputs, norm, "qkv")
        gates = program.project(self.gate, norm, "gates")
        recalled = program.buffer("attended", self.out.inputs)
        program.call(program.kernels.delta_rule, inputs, *storage, batch, state_batch, self.rule, recalled)
        by_head = recalled.view(-1, self.rule.value_size)
        program.rescale(by_head, Target(by_head), self.head_norm)
        program.call(program.kernels.gate, gates, recalled, SILU)
        program.finish_shared(gates, self.out, target)
