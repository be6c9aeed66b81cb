"""Plain PyTorch, a row at a time: slow, row-invariant, and the definition of the other back ends."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, softplus

from specdec.kernels.activation import SILU, Activation, Weighting
from specdec.kernels.cache_rows import decode_keys, decode_values, encode
from specdec.kernels.coded import Coded, Factor, combine_rows
from specdec.kernels.formats import SPLIT_INT8, WeightFormat
from specdec.kernels.interface import AttentionBatch, DeltaRule, Draw, Experts, Heads, Kernels, Matrix, Norm, StateBatch
from specdec.kernels.leaves import add_in_pairs
from specdec.kernels.low_rank import Adaptation, from_panels
from specdec.kernels.noise import gumbel_noise
from specdec.kernels.quantization import quantize_weights, rotate, round_activations, round_to_fp8
from specdec.kernels.round.structs import STRUCTS


class ReferenceKernels(Kernels):
    device = torch.device("cpu")
    name = "reference"
    build = torch.__version__

    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, weight_format: WeightFormat) -> Matrix:
        if not weight_format.is_scaled:
            weight = torch.cat(cast(list[Tensor], list(blocks)))
            return Matrix(weight_format, outputs, inputs, (weight.to(weight_format.dtype),))
        coded = combine_rows([quantize_weights(block, weight_format) for block in blocks], torch.cat)
        codes = (coded.codes >> 4, coded.codes & 15) if weight_format == SPLIT_INT8 else (coded.codes,)
        return Matrix(weight_format, outputs, inputs, codes, coded.factors)

    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        out.copy_(_dense(table)[token_ids])

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        addend: Tensor | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        activation: Activation = SILU,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None:
        dense = _dense(weight)
        for index, (row, target) in enumerate(zip(x, out, strict=True)):
            y = _product(_normalize(row, norm), weight, dense, None if addend is None else addend[index])
            y = y if bias is None else y + bias
            _write(target, scale * (_gated(y, activation) if gated else y), accumulate)

    def shrink(self, x: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        table, slots, projections, leaves = adaptation
        for row, slot, target in zip(x, slots.tolist(), out, strict=True):
            for place, entry in enumerate(projections[:, 0].tolist()):
                if change := table.changes[slot][entry]:
                    down = from_panels(change.down).float()
                    for leaf, (start, stop) in enumerate(pairwise(leaves.tolist())):
                        target[leaf, place, : len(down)] = (down[:, start:stop] * row[start:stop]).sum(1)

    def expand(self, reduced: Tensor, adaptation: Adaptation, out: Tensor) -> None:
        out.zero_()
        table, slots, projections, _ = adaptation
        for leaves, slot, target in zip(reduced, slots.tolist(), out, strict=True):
            for row, (entry, first, step, count) in zip(add_in_pairs(list(leaves)), projections.tolist(), strict=True):
                if change := table.changes[slot][entry]:
                    up = from_panels(change.up).T[:count].float().contiguous()
                    target[first::step][:count] = (up * row[: up.shape[1]]).sum(1) * change.scale

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Experts,
        out: Tensor,
        *,
        norm: Norm | None = None,
        scale: float = 1,
        accumulate: bool = False,
    ) -> None:
        def product(row: Tensor, weight: Matrix, bias: Tensor | None, expert: int, width: int) -> Tensor:
            first = (expert - experts.leaves[0]) * (weight.outputs // experts.num_held)
            own = slice(first, first + width)
            return _product(row, weight, _dense(weight, own), None if bias is None else bias[own])

        def sum_leaf(row: Tensor, logits: Tensor, start: int, stop: int) -> Tensor:
            total = torch.zeros_like(row)
            for expert, weight in zip(*_route(logits, experts), strict=True):
                if start <= expert < stop:
                    pairs = product(row, experts.gate_up, experts.gate_up_bias, int(expert), 2 * experts.down.inputs)
                    activated = _gated(pairs, experts.activation)
                    total += weight * product(activated, experts.down, experts.down_bias, int(expert), len(row))
            return total

        for row, logits, target in zip(x, router_logits, out, strict=True):
            sums = [sum_leaf(_normalize(row, norm), logits, *leaf) for leaf in pairwise(experts.leaves)]
            _write(target, scale * add_in_pairs(sums), accumulate)

    def rescale(
        self, x: Tensor, out: Tensor, *, norm: Norm | None = None, scale: float = 1, accumulate: bool = False
    ) -> None:
        for row, target in zip(x, out, strict=True):
            _write(target, scale * _normalize(row, norm), accumulate)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation | None) -> None:
        for row, value in zip(gates, values, strict=True):
            row.copy_((_activate(row, activation) if activation else row.sigmoid()) * value)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        for row in x:
            row.copy_(cap * torch.tanh(row / cap))

    def attention(
        self, qkv: Tensor, cache: Tensor, batch: AttentionBatch, rotation: Tensor | None, out: Tensor, heads: Heads
    ) -> None:
        kv_heads = cache.shape[1]
        query_width = out.shape[1]
        rows = range(int(batch.row_offsets[-1]))
        angles = [None if rotation is None else rotation[batch.positions[row]] for row in rows]
        for row in rows if qkv.shape[1] > query_width else ():
            key, value = qkv[row, query_width:].view(2, kv_heads, heads.size)
            key = _apply_rope(_normalize(key, heads.key_norm), angles[row])
            value = _normalize(value, heads.value_norm)
            cache[:, :, int(batch.write_slots[row])] = encode(torch.stack([key, value]), cache)

        for row in rows:
            query = qkv[row, :query_width].view(-1, heads.size)
            query = _apply_rope(_normalize(query, heads.query_norm), angles[row]).view(kv_heads, -1, 1, heads.size)
            if rotation is not None and rotation.shape[1] % 2:
                query = query * rotation[batch.positions[row], -1]
            keys, values = cache[:, :, None, _slots_of(batch, row)[batch.first_keys[row] :]]
            keys, values = decode_keys(keys, heads.size), decode_values(values, heads.size)
            scores = (query * keys).sum(-1) * heads.scale
            if heads.sinks is None:
                weights = scores.softmax(-1)
            else:
                weights = torch.cat([scores, heads.sinks.view(kv_heads, -1, 1)], -1).softmax(-1)[..., :-1]
            out[row] = (weights[..., None] * values).sum(-2).flatten()

    def delta_rule(
        self,
        x: Tensor,
        cache: Tensor,
        states: Tensor,
        batch: AttentionBatch,
        state_batch: StateBatch,
        rule: DeltaRule,
        out: Tensor,
    ) -> None:
        inputs, steps = cache[:, 0]
        state_after: dict[int, Tensor] = {}  # by a token's slot
        for row in range(int(batch.row_offsets[-1])):
            source, start, target, store_length = (int(column[_sequence_of(batch, row)]) for column in state_batch)
            slots = _slots_of(batch, row).tolist()
            inputs[slots[-1]] = x[row]
            steps[slots[-1]] = _prepare_step(inputs[slots[-len(rule.convolution) :]], rule)

            state = states[source] if start else torch.zeros_like(states[0])
            for length, slot in enumerate(slots[start:], start + 1):
                if slot not in state_after:
                    state_after[slot], out[row] = _step(state, steps[slot], rule)
                state = state_after[slot]
                if length == store_length and target >= 0:
                    states[target] = state

    def unmasked_attention(self, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)

    def top_tokens(self, logits: Tensor, draws: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        settings = map(Draw._make, draws.numpy().view(STRUCTS["Draw"]).ravel().tolist())
        scores = torch.stack([_scores(row, draw) for row, draw in zip(logits, settings, strict=True)])
        scores, tokens = scores.sort(descending=True, stable=True)
        return tokens[:, :count].int(), scores[:, :count]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return torch.stack([row.double().logsumexp(0).float() for row in logits])


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain


def _write(target: Tensor, values: Tensor, accumulate: bool) -> None:
    target.copy_(target + values if accumulate else values)


def _product(row: Tensor, weight: Matrix, dense: Tensor, bias: Tensor | None) -> Tensor:
    leaves = [slice(*leaf) for leaf in pairwise(weight.leaves)] or [slice(None)]
    y = add_in_pairs([(dense[:, leaf] * _encode(row[leaf], weight)).sum(1) for leaf in leaves])
    return y if bias is None else y + bias


def _activate(x: Tensor, activation: Activation) -> Tensor:
    x = x.clamp(max=activation.limit)
    return x * torch.sigmoid(x * (activation.slope + activation.cubic * x * x))


def _gated(pairs: Tensor, activation: Activation) -> Tensor:
    ups = pairs[1::2].clamp(-activation.limit, activation.limit) + activation.up_offset
    return _activate(pairs[0::2], activation) * ups


def _route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """The chosen experts, and their weights."""
    chosen = logits.sort(descending=True, stable=True).indices[: experts.top_k]
    if experts.weighting is Weighting.SOFTMAX_OF_CHOSEN:
        weights = logits[chosen].softmax(0)
    elif experts.weighting is Weighting.SOFTMAX_OF_ALL:
        weights = logits.softmax(0)[chosen]
    else:
        weights = logits[chosen].sigmoid()
    return chosen, weights if experts.scales is None else weights * experts.scales[chosen]


def _prepare_step(recent: Tensor, rule: DeltaRule) -> Tensor:
    """What the recurrence takes of the last of these tokens."""
    channels = rule.convolution.shape[1]
    mixed = _activate((recent[:, :channels] * rule.convolution[-len(recent) :]).sum(0), SILU)
    key_channels = rule.key_heads * rule.key_size
    queries, keys = mixed[: 2 * key_channels].view(2, rule.key_heads, rule.key_size)
    queries = queries * (queries.square().sum(1, keepdim=True) + 1e-6).rsqrt() / math.sqrt(rule.key_size)
    keys = keys * (keys.square().sum(1, keepdim=True) + 1e-6).rsqrt()
    strengths, decays = recent[-1, channels:].chunk(2)
    decays = torch.exp(-rule.decay_rates * softplus(decays + rule.decay_biases))
    return torch.cat([queries.flatten(), keys.flatten(), mixed[2 * key_channels :], strengths.sigmoid(), decays])


def _step(state: Tensor, token: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """The next state, [value heads, key size, value size], and the token's output."""
    heads = rule.value_heads
    key_channels = rule.key_heads * rule.key_size
    query, key, value, strength, decay = token.split(
        [key_channels, key_channels, heads * rule.value_size, heads, heads]
    )
    query = query.view(rule.key_heads, -1, 1).repeat_interleave(heads // rule.key_heads, 0)
    key = key.view(rule.key_heads, -1, 1).repeat_interleave(heads // rule.key_heads, 0)
    state = state * decay[:, None, None]
    correction = (value.view(heads, -1) - (state * key).sum(1)) * strength[:, None]
    state = state + key * correction[:, None]
    return state, (state * query).sum(1).flatten()


def _dense(matrix: Matrix, rows: slice = slice(None)) -> Tensor:
    codes = matrix.codes[0][rows]
    if not matrix.format.is_scaled:
        return codes.float()
    if matrix.format == SPLIT_INT8:
        codes = codes << 4 | matrix.codes[1][rows]
    factors = {name: Factor(values[rows], span) for name, (values, span) in matrix.factors.items()}
    return Coded(matrix.format, codes, factors).dense()


def _encode(row: Tensor, weight: Matrix) -> Tensor:
    """The activations as the product sees them."""
    if weight.order is not None:
        row = torch.where(weight.order < 0, 0, row[weight.order])
    if weight.is_rotated:
        row = rotate(row)
    if weight.format.has_fp8_activations:
        return round_to_fp8(row)
    if weight.activation_bits <= 8:
        return round_activations(row[None], weight.activation_bits)[0]
    return row.bfloat16().float() if weight.activation_bits == 16 else row


def _apply_rope(x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return x
    angles = angles[: len(angles) // 2 * 2]
    first, second = x[:, : len(angles)].chunk(2, -1)
    cos, sin = angles.chunk(2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[:, len(angles) :]], -1)


def _sequence_of(batch: AttentionBatch, row: int) -> int:
    return int(torch.count_nonzero(batch.row_offsets <= row)) - 1


def _slots_of(batch: AttentionBatch, row: int) -> Tensor:
    """Its trunk and its branch."""
    start = batch.slot_offsets[_sequence_of(batch, row)]
    trunk = batch.slots[start : start + batch.trunk_lengths[row]]
    return torch.cat([trunk, batch.slots[batch.branch_offsets[row] : batch.branch_offsets[row + 1]]])


def _scores(logits: Tensor, draw: Draw) -> Tensor:
    if draw.temperature == 0:
        return logits
    scaled = (logits - logits.max()) / draw.temperature
    if 0 < draw.top_k < len(scaled):
        scaled[scaled < scaled.topk(draw.top_k).values[-1]] = -math.inf
    if draw.top_p < 1:
        falling = scaled.sort(descending=True).values
        cumulative = falling.double().softmax(0).cumsum(0)
        last_kept = int(torch.count_nonzero(cumulative[:-1] < draw.top_p))
        scaled[scaled < falling[last_kept]] = -math.inf
    if draw.min_p > 0:
        scaled[scaled < math.log(draw.min_p)] = -math.inf
    return scaled + torch.from_numpy(gumbel_noise(draw.noise_key, len(scaled)))
