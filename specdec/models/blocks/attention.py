"""Attention, full or over a sliding window."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specdec.architectures.specs import AttentionSpec
from specdec.checkpoints.reader import Channels, Linear, Projection, Reader
from specdec.kernels.interface import Heads, Norm
from specdec.models.program import Program, Target
from specdec.models.scores import attention_received
from specdec.models.workspace import View, Workspace
from specdec.parallel.sharding import scaled, width


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    cache_layer: int
    qkv: Linear
    heads: Heads
    gate: Linear | None
    out: Linear

    @classmethod
    def load(cls, spec: AttentionSpec, reader: Reader) -> "Attention":
        size = spec.head_dim
        own_heads, _ = reader.shard.heads(spec)
        has_keys = spec.kv_layer is None
        if not has_keys:
            reader.skip("self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm", "self_attn.v_norm")
        sinks = reader.tensor("self_attn.sinks", spec.num_heads)[own_heads] if spec.has_sinks else None
        heads = Heads(
            size,
            spec.scale,
            query_norm=reader.norm("self_attn.q_norm", size) if spec.has_qk_norm else None,
            key_norm=reader.norm("self_attn.k_norm", size) if spec.has_qk_norm and has_keys else None,
            value_norm=reader.norm_with(torch.ones(size)) if spec.has_value_norm else None,
            sinks=None if sinks is None else reader.vector(sinks),
        )
        return cls(
            spec,
            cache_layer=reader.layer if spec.kv_layer is None else spec.kv_layer,
            qkv=reader.linear(_projections(spec, reader), Channels(spec.input_size or reader.hidden.total)),
            heads=heads,
            gate=reader.linear(_halves_of_queries(spec, own_heads, 1), reader.hidden) if spec.has_gate else None,
            out=reader.output_linear("self_attn.o_proj", lambda shard: scaled(shard.heads(spec)[0], size)),
        )

    def record(self, program: Program, norm: Norm | None, target: Target) -> None:
        spec = self.spec
        workspace = program.workspace
        cache = workspace.cache.layers[self.cache_layer]
        batch = workspace.batch(View(spec.window, spec.sees_whole_images), program.rows)
        rotation = workspace.rotations[spec.rope] if spec.rope else None

        x = program.buffer("joined", spec.input_size) if spec.input_size else program.hidden
        qkv = program.buffer("qkv", self.qkv.outputs)
        program.multiply(x, self.qkv, qkv, norm=norm)
        attended = program.buffer("attended", self.out.inputs)
        program.call(program.kernels.attention, qkv, cache, batch, rotation, attended, self.heads)
        if spec.window is None:  # through a window, a question sees little of a clip
            queries = qkv[:, : attended.shape[1]]
            program.call_when_scoring(partial(self._score, workspace, queries, cache[0], rotation))
        if self.gate:
            gates = program.project(self.gate, norm, "gates")
            program.call(program.kernels.gate, gates, attended, None)
            attended = gates
        program.finish_shared(attended, self.out, target)

    def _score(self, workspace: Workspace, queries: Tensor, keys: Tensor, rotation: Tensor | None) -> None:
        for (rows, slots), sums in zip(workspace.scorings, workspace.attention_sums, strict=True):
            angles = None if rotation is None else rotation[workspace.positions[rows]]
            sums += attention_received(queries[rows], keys, workspace.slot_lists.pools[0][slots], angles, self.heads)


def _projections(spec: AttentionSpec, reader: Reader) -> list[Projection]:
    """This rank's queries, keys and values."""
    own_heads, own_kv_heads = reader.shard.heads(spec)
    queries = Channels(spec.num_heads * spec.head_dim, scaled(own_heads, spec.head_dim))
    keys = Channels(spec.num_kv_heads * spec.head_dim, scaled(own_kv_heads, spec.head_dim))
    if spec.is_fused:
        total = queries.total + 2 * keys.total
        starts = queries.total + keys.own.start, queries.total + keys.total + keys.own.start
        ranges = [queries.own, *(slice(start, start + width(keys.own)) for start in starts)]
        return [("self_attn.qkv_proj", Channels(total, own)) for own in ranges]

    projections = _halves_of_queries(spec, own_heads, 0) if spec.has_gate else [("self_attn.q_proj", queries)]
    if spec.kv_layer is None:
        projections.append(("self_attn.k_proj", keys))
        projections.append(("self_attn.k_proj" if spec.values_are_keys else "self_attn.v_proj", keys))
    return projections


def _halves_of_queries(spec: AttentionSpec, heads: slice, half: int) -> list[Projection]:
    """These heads' queries (0) or gates (1)."""
    total = 2 * spec.num_heads * spec.head_dim
    starts = [(2 * head + half) * spec.head_dim for head in range(heads.start, heads.stop)]
    return [("self_attn.q_proj", Channels(total, slice(start, start + spec.head_dim))) for start in starts]
