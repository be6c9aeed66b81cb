"""Plain PyTorch, a row at a time: slow, row-invariant, and the definition of the other back ends."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from specdec.kernels.interface import AttentionBatch, Draw, Kernels, Matrix, Norm
from specdec.kernels.noise import gumbel_noise
from specdec.kernels.quantization import Coded, dequantize, quantize_activations, quantize_weights, rotate
from specdec.precision import Precision


class ReferenceKernels(Kernels):
    device = torch.device("cpu")
    name = "reference"
    build = torch.__version__

    def pack(self, blocks: Iterable[Tensor | Coded], outputs: int, inputs: int, precision: Precision) -> Matrix:
        if precision.is_quantized:
            coded = [quantize_weights(block, precision.weight_bits) for block in blocks]
            codes = torch.cat([block.codes for block in coded])
            scales = torch.cat([block.scales for block in coded])
            return Matrix(precision, outputs, inputs, (codes, scales))
        weight = torch.cat(cast(list[Tensor], list(blocks)))
        return Matrix(precision, outputs, inputs, (weight.bfloat16() if precision is Precision.BF16 else weight,))

    def embed(self, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        out.copy_(_dense(table)[token_ids])

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        out: Tensor,
        *,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        accumulate: bool = False,
    ) -> None:
        dense = _dense(weight)
        for row, target in zip(x, out, strict=True):
            y = (dense * _encode(_normalize(row, norm), weight)).sum(1)
            if bias is not None:
                y += bias
            if gated:
                y = silu(y[0::2]) * y[1::2]
            target.copy_(target + y if accumulate else y)

    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: AttentionBatch,
        rotation: Tensor,
        out: Tensor,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        _, kv_heads, _, head_dim = cache.shape
        for row in range(int(batch.row_offsets[-1])):
            heads = qkv[row].view(-1, head_dim)
            query, key, value = heads.split([len(heads) - 2 * kv_heads, kv_heads, kv_heads])
            angles = rotation[batch.positions[row]]
            query = _apply_rope(_normalize(query, query_norm), angles).view(kv_heads, -1, 1, head_dim)
            key = _apply_rope(_normalize(key, key_norm), angles)
            cache[:, :, int(batch.write_slots[row])] = torch.stack([key, value]).to(cache.dtype)

            keys, values = cache[:, :, None, _visible_slots(batch, row)].float()
            weights = ((query * keys).sum(-1) / math.sqrt(head_dim)).softmax(-1)
            out[row] = (weights[..., None] * values).sum(-2).flatten()

    def top_tokens(self, logits: Tensor, draws: Sequence[Draw], count: int = 1) -> tuple[Tensor, Tensor]:
        scores = torch.stack([_scores(row, draw) for row, draw in zip(logits, draws, strict=True)])
        scores, tokens = scores.sort(descending=True, stable=True)
        return tokens[:, :count].int(), scores[:, :count]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return torch.stack([row.double().logsumexp(0).float() for row in logits])


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain


def _dense(matrix: Matrix) -> Tensor:
    if not matrix.precision.is_quantized:
        return matrix.tensors[0].float()
    codes, scales = matrix.tensors
    return dequantize(codes, scales, matrix.inputs, matrix.codebook)


def _encode(row: Tensor, weight: Matrix) -> Tensor:
    """The activations as the product sees them."""
    if weight.is_rotated:
        row = rotate(row)
    bits = weight.precision.activation_bits
    if bits <= 8:
        return dequantize(*quantize_activations(row[None], bits), len(row))[0]
    return row.bfloat16().float() if bits == 16 else row


def _apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.chunk(2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _visible_slots(batch: AttentionBatch, row: int) -> Tensor:
    sequence = int(torch.count_nonzero(batch.row_offsets <= row)) - 1
    start = batch.slot_offsets[sequence]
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
