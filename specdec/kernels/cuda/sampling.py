# mypy: allow-untyped-defs
"""Sampling, one program for each row of logits. kernels/noise.py defines the noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.numerics import EXACT, aligned

_DRAW_WORDS = tl.constexpr(6)  # temperature, top-k, top-p, min-p, and the noise key's halves
_INFINITY_BITS = tl.constexpr(0x7F800000)


def top_tokens(logits: Tensor, draws: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    tokens, scores = logits.new_empty(rows, count, dtype=torch.int32), logits.new_empty(rows, count)
    _top_tokens[(rows,)](
        aligned(logits), draws, logits.new_empty(rows, size), tokens, scores, size, count, **_options(size)
    )
    return tokens, scores


def log_sum_exp(logits: Tensor) -> Tensor:
    rows, size = logits.shape
    totals = logits.new_empty(rows)
    _log_sum_exp[(rows,)](aligned(logits), totals, size, **_options(size))
    return totals


def _options(vocab_size: int) -> dict[str, int]:
    return {"block": min(triton.next_power_of_2(vocab_size), 8192), "num_warps": 16, **EXACT}


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(tokens, key_low, key_high):
    bits = _mix(_mix(tokens.to(tl.uint32) ^ key_low) + key_high)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)))


@triton.jit
def _peak(logits, size, block: tl.constexpr):
    peaks = tl.full((block,), -float("inf"), tl.float32)
    for start in range(0, size, block):
        tokens = start + tl.arange(0, block)
        peaks = tl.maximum(peaks, tl.load(logits + tokens, tokens < size, -float("inf")))
    return tl.max(peaks)


@triton.jit
def _survey(gaps, size, limit, by_mass: tl.constexpr, block: tl.constexpr):
    """The number or mass of the gaps up to `limit`, the widest of them, and the narrowest of the others.

    Limits are bit patterns, which sort as the non-negative floats do.
    """
    totals = tl.full((block,), 0, tl.float32)
    below, above = tl.full((block,), 0, tl.int32), tl.full((block,), _INFINITY_BITS, tl.int32)
    for start in range(0, size, block):
        tokens = start + tl.arange(0, block)
        gap = tl.load(gaps + tokens, tokens < size, float("inf"))
        bits = gap.to(tl.int32, bitcast=True)
        within = bits <= limit
        totals += tl.where(within, tl.exp(-gap) if by_mass else 1.0, 0.0)
        below = tl.where(within, tl.maximum(below, bits), below)
        above = tl.where(within, above, tl.minimum(above, bits))
    return tl.sum(totals), tl.max(below), tl.min(above)


@triton.jit
def _limit_reaching(gaps, size, high, target, by_mass: tl.constexpr, block: tl.constexpr):
    """The smallest limit, up to `high`, whose total reaches `target`: a bisection that skips empty stretches."""
    low = tl.full((), 0, tl.int32)
    while low < high:
        total, below, above = _survey(gaps, size, low + (high - low) // 2, by_mass, block)
        low = tl.where(total >= target, low, above)
        high = tl.where(total >= target, below, high)
    return high


@triton.jit
def _write_scores(logits, draw, scratch, size, temperature, block: tl.constexpr):
    # A token's gap is how far its tempered logit lies below the best one. Each filter bounds it.
    peak = _peak(logits, size, block)
    for start in range(0, size, block):
        tokens = start + tl.arange(0, block)
        gap = tl.div_rn(peak - tl.load(logits + tokens, tokens < size, 0.0), temperature)
        tl.store(scratch + tokens, tl.abs(gap), tokens < size)
    tl.debug_barrier()

    top_k, top_p = tl.load(draw + 1), tl.load(draw + 2).to(tl.float32, bitcast=True)
    limit = tl.full((), _INFINITY_BITS, tl.int32)
    if (top_k > 0) & (top_k < size):
        limit = _limit_reaching(scratch, size, limit, top_k.to(tl.float32), False, block)
    if top_p < 1:
        mass, widest, _ = _survey(scratch, size, limit, True, block)
        limit = _limit_reaching(scratch, size, widest, top_p * mass, True, block)
    widest_gap, min_p = limit.to(tl.float32, bitcast=True), tl.load(draw + 3).to(tl.float32, bitcast=True)
    if min_p > 0:
        widest_gap = tl.minimum(widest_gap, -tl.log(min_p))

    key_low, key_high = tl.load(draw + 4).to(tl.uint32, bitcast=True), tl.load(draw + 5).to(tl.uint32, bitcast=True)
    for start in range(0, size, block):
        tokens = start + tl.arange(0, block)
        gap = tl.load(scratch + tokens, tokens < size, 0.0)
        score = tl.where(gap <= widest_gap, _gumbel_noise(tokens, key_low, key_high) - gap, -float("inf"))
        # In a small block several threads hold each gap, and all must have read it.
        tl.debug_barrier()
        tl.store(scratch + tokens, score, tokens < size)
    tl.debug_barrier()


@triton.jit
def _next_best(scores, size, last_token, last_score, block: tl.constexpr):
    best, best_tokens = tl.full((block,), -float("inf"), tl.float32), tl.full((block,), size, tl.int32)
    for start in range(0, size, block):
        tokens = start + tl.arange(0, block)
        score = tl.load(scores + tokens, tokens < size, 0.0)
        remains = (tokens < size) & ((score < last_score) | ((score == last_score) & (tokens > last_token)))
        better = remains & ((score > best) | (best_tokens == size))
        best, best_tokens = tl.where(better, score, best), tl.where(better, tokens, best_tokens)
    top = tl.max(best)
    # Even a row of NaN must give a token that `embed` can look up.
    return tl.minimum(tl.min(tl.where(best == top, best_tokens, size)), size - 1), top


@triton.jit(do_not_specialize=["count"])
def _top_tokens(logits, draws, scratch, tokens, scores, size, count, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    source, draw = logits + row * size, draws + row * _DRAW_WORDS
    temperature = tl.load(draw).to(tl.float32, bitcast=True)
    if temperature != 0:
        _write_scores(source, draw, scratch + row * size, size, temperature, block)
        source = scratch + row * size

    token, score = tl.full((), -1, tl.int32), tl.full((), float("inf"), tl.float32)
    for place in range(count):
        token, score = _next_best(source, size, token, score, block)
        tl.store(tokens + row * count + place, token)
        tl.store(scores + row * count + place, score)


@triton.jit
def _log_sum_exp(logits, totals, size, block: tl.constexpr):
    logits += tl.program_id(0).to(tl.int64) * size
    peak, masses = _peak(logits, size, block), tl.full((block,), 0, tl.float32)
    for start in range(0, size, block):
        tokens = start + tl.arange(0, block)
        masses += tl.exp(tl.load(logits + tokens, tokens < size, -float("inf")) - peak)
    tl.store(totals + tl.program_id(0), peak + tl.log(tl.sum(masses)))
