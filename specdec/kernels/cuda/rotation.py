# mypy: allow-untyped-defs
"""Attention's first kernel: normalises and rotates, fills the cache, and finds each row's sequence."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.numerics import EXACT, aligned, inverse_rms, narrow
from specdec.kernels.interface import AttentionBatch, Heads

_SEARCH_BLOCK = tl.constexpr(512)


class Queries(NamedTuple):
    """One entry for each row."""

    vectors: Tensor  # [rows, heads, cache width], in the cache's type
    key_counts: Tensor  # trunk and branch together; 0 for padding
    list_starts: Tensor  # where the sequence's slots begin
    places: Tensor  # among the sequence's rows


def rotate_and_cache(
    qkv: Tensor, cache: Tensor, batch: AttentionBatch, rotation: Tensor | None, options: Heads, heads: int
) -> Queries:
    _, kv_heads, slot_count, width = cache.shape
    rows = len(qkv)
    queries = Queries(cache.new_empty(rows, heads, width), *qkv.new_empty(3, rows, dtype=torch.int32))
    _rotate_and_cache[rows, kv_heads](
        aligned(qkv),
        cache,
        rotation,
        *(options.query_norm or (None, 0.0)),
        *(options.key_norm or (None, 0.0)),
        *(options.value_norm or (None, 0.0)),
        *queries,
        batch.positions,
        batch.write_slots,
        batch.trunk_lengths,
        batch.branch_offsets,
        batch.row_offsets,
        batch.slot_offsets,
        slot_count,
        group=heads // kv_heads,
        group_block=triton.next_power_of_2(heads // kv_heads),
        head_dim=options.size,
        rotary_dim=0 if rotation is None else rotation.shape[1],
        writes_cache=qkv.shape[1] > heads * options.size,
        width=width,
        **EXACT,
    )
    return queries


@triton.jit
def head_of_cache(cache, kv_head, kv_heads, slot_count, width: tl.constexpr):
    """One head's keys and values. A layer may hold more than 2^31 elements."""
    size = slot_count.to(tl.int64) * width
    return cache + kv_head * size, cache + (kv_heads + kv_head) * size


@triton.jit
def sequence_of(row, row_offsets, row_count):
    """`row_count` for padding."""
    sequence = 0
    for start in range(1, row_count + 1, _SEARCH_BLOCK):
        candidates = start + tl.arange(0, _SEARCH_BLOCK)
        sequence += tl.sum((tl.load(row_offsets + candidates, candidates <= row_count, row_count) <= row).to(tl.int32))
    return sequence


# The integer arrays are slices whose alignment changes with the row count.
@triton.jit(do_not_specialize=[*Queries._fields[1:], *AttentionBatch._fields, "slot_count"])
def _rotate_and_cache(
    qkv,
    cache,
    rotation,
    query_gain,
    query_eps,
    key_gain,
    key_eps,
    value_gain,
    value_eps,
    vectors,
    key_counts,
    list_starts,
    places,
    positions,
    write_slots,
    trunk_lengths,
    branch_offsets,
    row_offsets,
    slot_offsets,
    slot_count,
    group: tl.constexpr,
    group_block: tl.constexpr,
    head_dim: tl.constexpr,
    rotary_dim: tl.constexpr,
    writes_cache: tl.constexpr,
    width: tl.constexpr,
):
    row, row_count = tl.program_id(0), tl.num_programs(0)
    kv_head, kv_heads = tl.program_id(1), tl.num_programs(1)
    members, columns = tl.arange(0, group_block)[:, None], tl.arange(0, width)[None, :]
    position = tl.load(positions + row).to(tl.int64)
    qkv += row.to(tl.int64) * kv_heads * (group + 2 if writes_cache else group) * head_dim
    dtype: tl.constexpr = cache.dtype.element_ty

    heads = kv_head * group + members
    starts = qkv + heads * head_dim
    query = _rotated(starts, members < group, columns, rotation, position, query_gain, query_eps, head_dim, rotary_dim)
    tl.store(vectors + (row * kv_heads * group + heads) * width + columns, narrow(query, dtype), members < group)

    if writes_cache:
        key_start = qkv + (kv_heads * group + kv_head) * head_dim
        value_start = key_start + kv_heads * head_dim
        key = _rotated(key_start, True, columns, rotation, position, key_gain, key_eps, head_dim, rotary_dim)
        value = _rotated(value_start, True, columns, None, position, value_gain, value_eps, head_dim, 0)
        keys, values = head_of_cache(cache, kv_head, kv_heads, slot_count, width)
        slot = tl.load(write_slots + row).to(tl.int64)
        tl.store(keys + slot * width + columns, narrow(key, dtype))
        tl.store(values + slot * width + columns, narrow(value, dtype))

    if kv_head == 0:
        sequence = sequence_of(row, row_offsets, row_count)
        branch_length = tl.load(branch_offsets + row + 1) - tl.load(branch_offsets + row)
        tl.store(key_counts + row, tl.where(sequence < row_count, tl.load(trunk_lengths + row) + branch_length, 0))
        tl.store(list_starts + row, tl.load(slot_offsets + sequence))
        tl.store(places + row, row - tl.load(row_offsets + sequence))


@triton.jit
def _rotated(starts, live, columns, rotation, position, gain, eps, head_dim: tl.constexpr, rotary_dim: tl.constexpr):
    """Heads as [heads, width], zero past `head_dim`."""
    inside = columns < head_dim
    own = tl.load(starts + columns, inside & live, 0.0)
    if gain is not None:
        inverse = inverse_rms(tl.sum(own * own, 1), head_dim, eps)[:, None]
        own = own * inverse * tl.load(gain + columns, inside, 0.0)
    if rotation is not None:
        half: tl.constexpr = rotary_dim // 2
        turns = columns < rotary_dim
        partners = tl.where(columns < half, columns + half, columns - half)
        other = tl.load(starts + partners, turns & live, 0.0)
        if gain is not None:
            other = other * inverse * tl.load(gain + partners, turns, 0.0)
        angles = rotation + position * rotary_dim + columns % half
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + half, turns, 0.0)
        own = own * cos + tl.where(columns < half, -other, other) * sin
    return own
