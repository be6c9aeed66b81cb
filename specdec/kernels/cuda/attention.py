# mypy: allow-untyped-defs
"""Attention over slot lists and trees.

A row's keys are cut in two by their number alone. The *tail* is the last 64 to 127, so it holds any branch,
and each row gathers its own. The *body* is the whole blocks before it, which a sequence's rows read together.
The body's chunks are dealt in turn to a fixed number of *parts*, which run side by side, and the tail's kernel
merges them in order. So a tree's node, a decoded token and a prompt's token go through the very same steps.
A window only hides keys, and skips the blocks that no row of a tile sees.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.numerics import EXACT, dot, narrow
from specdec.kernels.cuda.rotation import Queries, head_of_cache
from specdec.kernels.interface import AttentionBatch, Heads

LONGEST_BRANCH = tl.constexpr(64)
_CHUNK = tl.constexpr(256)
_SLAB = tl.constexpr(256)  # the rows of one launch, which bounds the memory that parts take
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a difference of two is never NaN
_LOG2_E = tl.constexpr(math.log2(math.e))
_WIDEST_FAST_HEAD = 128  # a wider one has to do with fewer lanes and stages, to fit a multiprocessor
_PART_PROGRAMS = 128  # for one row of a long sequence
_BLOCK_BYTES = 16384


def attend(queries: Queries, cache: Tensor, batch: AttentionBatch, out: Tensor, options: Heads, programs: int) -> None:
    """`programs` is how many the GPU runs at once. It changes no result."""
    _, kv_heads, slot_count, width = cache.shape
    rows, heads, _ = queries.vectors.shape
    group = heads // kv_heads
    parts = min(max(_PART_PROGRAMS // kv_heads, 8), 64)
    block = min(max(_BLOCK_BYTES // (width * cache.itemsize), 16), LONGEST_BRANCH.value)
    group_block = max(triton.next_power_of_2(group), 16)
    has_tensor_cores = cache.dtype == torch.bfloat16
    excess = max(1, width // _WIDEST_FAST_HEAD)

    slab = min(rows, _SLAB.value)
    part_means, part_log_masses = out.new_empty(slab, heads, parts, width), out.new_empty(slab, heads, parts)
    common = (cache, batch.slots, part_means, part_log_masses, slot_count, kv_heads, parts)
    constants = {"scale": _LOG2_E.value * options.scale, "group": group, "width": width, **EXACT}
    for start in range(0, rows, slab):
        vectors, key_counts, list_starts, places = (tensor[start : start + slab] for tensor in queries)
        _attend_body[(min(programs, len(vectors) * kv_heads * parts),)](
            vectors,
            key_counts,
            list_starts,
            places,
            batch.first_keys[start:],
            len(vectors),
            *common,
            lanes=max(group_block, 64 // excess if has_tensor_cores else 16),
            block=block,
            num_stages=max(2, 5 // excess) if has_tensor_cores else 1,
            **constants,
        )
        _attend_tail[len(vectors), kv_heads](
            vectors,
            key_counts,
            list_starts,
            batch.trunk_lengths[start:],
            batch.first_keys[start:],
            batch.branch_offsets[start:],
            options.sinks,
            out[start:],
            *common,
            head_dim=options.size,
            lanes=group_block,
            block=2 * block if has_tensor_cores and excess <= 2 else block,
            merge_stages=max(1, 6 // excess),
            num_stages=1,
            **constants,
        )


@triton.jit
def _body_length(key_count):
    return tl.maximum(key_count // LONGEST_BRANCH - 1, 0) * LONGEST_BRANCH


@triton.jit
def _add_block(query, keys, values, visible, peak, mass, total, scale):
    """One step of the running softmax, in base 2. It leaves a lane that sees none of the block as it was."""
    scores = dot(query, tl.trans(keys), tl.full((query.shape[0], keys.shape[0]), 0, tl.float32))
    scores = tl.where(visible, scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.where(new_peak == peak, 1.0, tl.exp2(peak - new_peak))
    weights = tl.exp2(scores - new_peak[:, None])
    total = dot(narrow(weights, values.dtype), values, total * decay[:, None])
    return new_peak, mass * decay + tl.sum(weights, 1), total


@triton.jit
def _keys_of_part(length, part, parts):
    """How many of the first `length` keys are dealt to this part."""
    lap = parts * _CHUNK
    return length // lap * _CHUNK + tl.minimum(tl.maximum(length % lap - part * _CHUNK, 0), _CHUNK)


@triton.jit(
    do_not_specialize=[*Queries._fields[1:], *AttentionBatch._fields, "row_count", "slot_count", "kv_heads", "parts"]
)
def _attend_body(
    vectors,
    key_counts,
    list_starts,
    places,
    first_keys,
    row_count,
    cache,
    slots,
    part_means,
    part_log_masses,
    slot_count,
    kv_heads,
    parts,
    scale,
    group: tl.constexpr,
    width: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
):
    # A lane is one head of one row, and a tile is the lanes of neighbouring rows of one sequence.
    # A graph's grid cannot follow the batch, so each program counts the tiles and takes its share.
    tile_rows: tl.constexpr = lanes // group
    slab = tl.arange(0, _SLAB)
    begins_tile = (slab == 0) | (tl.load(places + slab, slab < row_count, 0) % tile_rows == 0)
    slab_lengths = _body_length(tl.load(key_counts + slab, slab < row_count, 0))
    tile_numbers = tl.cumsum(begins_tile.to(tl.int32), 0)
    tiles = tl.max(tl.where(slab_lengths > 0, tile_numbers, 0))
    busy_parts = tl.minimum((tl.max(slab_lengths) + _CHUNK - 1) // _CHUNK, parts)

    lane, columns = tl.arange(0, lanes), tl.arange(0, width)[None, :]
    for task in range(tl.program_id(0), tiles * kv_heads * busy_parts, tl.num_programs(0)):
        tile, kv_head, part = task % tiles, task // tiles % kv_heads, task // (tiles * kv_heads)
        first_row = tl.sum((tile_numbers <= tile).to(tl.int32))
        end_row = tl.sum((tile_numbers <= tile + 1).to(tl.int32))
        rows = first_row + lane // group
        lengths = _body_length(tl.load(key_counts + rows, rows < end_row, 0))
        busy = lengths > part * _CHUNK
        heads = (rows * kv_heads + kv_head) * group + lane % group
        query = tl.load(vectors + heads[:, None] * width + columns, busy[:, None], 0.0)
        keys, values = head_of_cache(cache, kv_head, kv_heads, slot_count, width)
        slot_list = slots + tl.load(list_starts + first_row)

        firsts = tl.load(first_keys + rows, rows < end_row, 1 << 30)
        earliest = tl.min(firsts)
        peak, mass = tl.full((lanes,), _NO_PEAK, tl.float32), tl.full((lanes,), 0, tl.float32)
        total = tl.full((lanes, width), 0, tl.float32)
        skipped = _keys_of_part(earliest // block * block, part, parts)
        for done in range(skipped, _keys_of_part(tl.max(lengths), part, parts), block):
            start = part * _CHUNK + done + done // _CHUNK * (parts - 1) * _CHUNK
            indices = start + tl.arange(0, block)
            # A slot behind the window may hold NaN, so the first key within it is read in its place.
            cells = tl.load(slot_list + tl.maximum(indices, earliest)).to(tl.int64)[:, None] * width + columns
            visible = (start < lengths)[:, None] & (indices[None, :] >= firsts[:, None])
            peak, mass, total = _add_block(
                query, tl.load(keys + cells), tl.load(values + cells), visible, peak, mass, total, scale
            )

        mass = tl.where(mass > 0, mass, 1.0)  # a part that has seen nothing keeps `_NO_PEAK`, and so gets no weight
        tl.store(part_means + (heads * parts + part)[:, None] * width + columns, total / mass[:, None], busy[:, None])
        tl.store(part_log_masses + heads * parts + part, peak + tl.log2(mass), busy)


@triton.jit(do_not_specialize=[*Queries._fields[1:], *AttentionBatch._fields, "out", "slot_count", "kv_heads", "parts"])
def _attend_tail(
    vectors,
    key_counts,
    list_starts,
    trunk_lengths,
    first_keys,
    branch_offsets,
    sinks,
    out,
    cache,
    slots,
    part_means,
    part_log_masses,
    slot_count,
    kv_heads,
    parts,
    scale,
    group: tl.constexpr,
    width: tl.constexpr,
    head_dim: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    merge_stages: tl.constexpr,
):
    row, kv_head = tl.program_id(0), tl.program_id(1)
    key_count, trunk_length = tl.load(key_counts + row), tl.load(trunk_lengths + row)
    trunk_start, branch_start = tl.load(list_starts + row), tl.load(branch_offsets + row)
    body_length = _body_length(key_count)
    lane, columns = tl.arange(0, lanes), tl.arange(0, width)[None, :]
    heads, live = (row * kv_heads + kv_head) * group + lane, lane < group
    query = tl.load(vectors + heads[:, None] * width + columns, live[:, None], 0.0)
    keys, values = head_of_cache(cache, kv_head, kv_heads, slot_count, width)

    peak, mass = tl.full((lanes,), _NO_PEAK, tl.float32), tl.full((lanes,), 0, tl.float32)
    total = tl.full((lanes, width), 0, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + kv_head * group + lane, live, 0.0) * _LOG2_E
        mass += 1
    first_key = tl.load(first_keys + row)
    for start in range(body_length, key_count, block):
        indices = start + tl.arange(0, block)
        visible = (indices >= first_key) & (indices < key_count)
        entries = tl.where(indices < trunk_length, trunk_start + indices, branch_start + indices - trunk_length)
        cells = tl.load(slots + entries, visible, 0).to(tl.int64)[:, None] * width + columns
        # A slot that nothing has written may hold NaN, which even a weight of 0 would spread.
        block_keys = tl.load(keys + cells, visible[:, None], 0.0)
        block_values = tl.load(values + cells, visible[:, None], 0.0)
        peak, mass, total = _add_block(query, block_keys, block_values, visible[None, :], peak, mass, total, scale)

    for part in tl.range(0, tl.minimum((body_length + _CHUNK - 1) // _CHUNK, parts), num_stages=merge_stages):
        log_mass = tl.load(part_log_masses + heads * parts + part, live, 0.0)
        mean = tl.load(part_means + (heads * parts + part)[:, None] * width + columns, live[:, None], 0.0)
        new_peak = tl.maximum(peak, log_mass)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_mass - new_peak)
        peak, mass, total = new_peak, mass * decay + weight, total * decay[:, None] + mean * weight[:, None]

    result = total / tl.where(key_count > 0, mass, 1.0)[:, None]
    tl.store(out + heads[:, None] * head_dim + columns, result, live[:, None] & (columns < head_dim))
