# mypy: allow-untyped-defs
"""Attention's first kernel: normalises and rotates, fills the cache, and lists the next kernel's tasks."""

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cache_rows import hadamard_size
from specdec.kernels.cuda.attention_tasks import Bounds, Tasks, list_tasks
from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.numerics import aligned, inverse_rms, narrow
from specdec.kernels.interface import AttentionBatch, Heads

SCALE_BYTES = tl.constexpr(16)  # so that every row of an int8 cache is aligned for the widest loads
# Their values and their alignment change with the row count or the rank's share, and the binary must not.
UNSPECIALIZED = [*AttentionBatch._fields, *Tasks._fields, *Bounds._fields, "slot_count", "heads", "kv_heads"]
_SEARCH_BLOCK = tl.constexpr(512)
_CHANNELS_AT_ONCE = 1024
_WHOLE = tl.constexpr(1.5 * 2**23)  # a sum with it keeps no fraction


def rotate_and_cache(
    qkv: Tensor,
    cache: Tensor,
    batch: AttentionBatch,
    rotation: Tensor | None,
    queries: Tensor,
    options: Heads,
    bounds: Bounds,
    width: int,
) -> Tasks:
    """Writes `queries`, which are [rows, heads, at least a head's size]. `width` is a head's padded size."""
    _, kv_heads, slot_count, stride = cache.shape
    rows, heads, query_stride = queries.shape
    head_block = max(1, _CHANNELS_AT_ONCE // width)
    tasks = Tasks.empty(rows, qkv.device)
    _rotate_and_cache[1 + rows, triton.cdiv(heads, head_block)](
        aligned(qkv),
        queries,
        cache,
        rotation,
        *(options.query_norm or (None, 0.0)),
        *(options.key_norm or (None, 0.0)),
        *(options.value_norm or (None, 0.0)),
        *batch[:-1],
        *tasks,
        *bounds,
        slot_count,
        heads,
        kv_heads,
        head_block=head_block,
        head_dim=options.size,
        rotary_dim=0 if rotation is None else rotation.shape[1],
        hadamard_bits=hadamard_size(options.size).bit_length() - 1 if cache.itemsize == 1 else 0,
        writes_cache=qkv.shape[1] > heads * options.size,
        width=width,
        stride=stride,
        query_stride=query_stride,
        **launch_options(qkv.device),
    )
    return tasks


@triton.jit
def head_of_cache(cache, kv_head, kv_heads, slot_count, stride: tl.constexpr):
    """One head's keys and values. A layer may hold more than 2^31 elements."""
    size = slot_count.to(tl.int64) * stride
    return cache + kv_head * size, cache + (kv_heads + kv_head) * size


@triton.jit
def sequence_of(row, row_offsets, row_count):
    """`row_count` for padding."""
    sequence = 0
    for start in range(1, row_count + 1, _SEARCH_BLOCK):
        candidates = start + tl.arange(0, _SEARCH_BLOCK)
        sequence += tl.sum((tl.load(row_offsets + candidates, candidates <= row_count, row + 1) <= row).to(tl.int32))
    return sequence


@triton.jit
def scale_of(cache_rows, stride: tl.constexpr):
    return (cache_rows + (stride - 4)).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _rotate_and_cache(
    qkv,
    queries,
    cache,
    rotation,
    query_gain,
    query_eps,
    key_gain,
    key_eps,
    value_gain,
    value_eps,
    positions,
    write_slots,
    trunk_lengths,
    first_keys,
    branch_offsets,
    row_offsets,
    slot_offsets,
    task_offsets,
    first_parts,
    list_starts,
    tickets,
    tile_rows,
    spread_rows,
    pool_parts,
    slot_count,
    heads,
    kv_heads,
    head_block: tl.constexpr,
    head_dim: tl.constexpr,
    rotary_dim: tl.constexpr,
    hadamard_bits: tl.constexpr,
    writes_cache: tl.constexpr,
    width: tl.constexpr,
    stride: tl.constexpr,
    query_stride: tl.constexpr,
):
    await_inputs()
    row, row_count = tl.program_id(0).to(tl.int64) - 1, tl.num_programs(0) - 1
    first_head = tl.program_id(1) * head_block
    if row >= 0:
        own, columns = first_head + tl.arange(0, head_block)[:, None], tl.arange(0, width)[None, :]
        position = tl.load(positions + row).to(tl.int64)
        starts = qkv + (row * (heads + 2 * kv_heads if writes_cache else heads) + own) * head_dim
        query = _rotated(starts, own < heads, columns, rotation, position, query_gain, query_eps, head_dim, rotary_dim)
        if rotary_dim % 2:
            query *= tl.load(rotation + position * rotary_dim + rotary_dim - 1)
        query = narrow(_hadamard(query, columns, hadamard_bits) * (1 / (1 << hadamard_bits)), queries.dtype.element_ty)
        tl.store(queries + (row * heads + own) * query_stride + columns, query, (own < heads) & (columns < head_dim))

        if writes_cache and first_head < kv_heads:
            live, key_starts = own < kv_heads, starts + heads * head_dim
            value_starts = key_starts + kv_heads * head_dim
            key = _rotated(key_starts, live, columns, rotation, position, key_gain, key_eps, head_dim, rotary_dim)
            value = _rotated(value_starts, live, columns, None, position, value_gain, value_eps, head_dim, 0)
            keys, values = head_of_cache(cache, own, kv_heads, slot_count, stride)
            offset = tl.load(write_slots + row).to(tl.int64) * stride
            _store(keys + offset, _hadamard(key, columns, hadamard_bits), live, columns, stride)
            _store(values + offset, value, live, columns, stride)
    elif first_head == 0:
        tasks, bounds = (task_offsets, first_parts, list_starts, tickets), (tile_rows, spread_rows, pool_parts)
        list_tasks(tasks, bounds, trunk_lengths, first_keys, branch_offsets, row_offsets, slot_offsets, row_count)


@triton.jit
def _hadamard(heads, columns, bits: tl.constexpr):
    for bit in tl.static_range(bits):
        partners = tl.gather(heads, tl.broadcast_to(columns ^ (1 << bit), heads.shape), 1)
        heads = partners + tl.where(columns & (1 << bit) == 0, heads, -heads)
    return heads


@triton.jit
def _store(cache_rows, heads, live, columns, stride: tl.constexpr):
    if cache_rows.dtype.element_ty == tl.int8:
        scales = tl.div_rn(tl.max(tl.abs(heads), 1, keep_dims=True), 127.0)
        heads = tl.div_rn(heads, tl.where(scales == 0, 1.0, scales)) + _WHOLE - _WHOLE
        tl.store(scale_of(cache_rows, stride), scales, live)
    tl.store(cache_rows + columns, narrow(heads, cache_rows.dtype.element_ty), live)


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
        turns = columns < 2 * half
        partners = tl.where(columns < half, columns + half, columns - half)
        other = tl.load(starts + partners, turns & live, 0.0)
        if gain is not None:
            other = other * inverse * tl.load(gain + partners, turns, 0.0)
        angles = rotation + position * rotary_dim + columns % half
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + half, turns, 0.0)
        own = own * cos + tl.where(columns < half, -other, other) * sin
    return own
