# mypy: allow-untyped-defs
"""Attention over slot lists and trees.

A row's keys are cut into chunks, and those into blocks, by their number alone. Each chunk's softmax is summed from
nothing, a block at a time, and the chunks are merged in order. A prompt's program does all of that in its registers.
When decoding, chunks run side by side, and a last kernel merges them. A block or a chunk that a row does not see
changes none of its bits. So a tree's node, a decoded token and a prompt's token go through the very same steps.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.attention_tasks import CHUNK, Bounds, count_chunks, keys_of
from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.numerics import INTERPRETED, dot, narrow
from specdec.kernels.cuda.rotation import (
    SCALE_BYTES,
    UNSPECIALIZED,
    head_of_cache,
    rotate_and_cache,
    scale_of,
    sequence_of,
)
from specdec.kernels.interface import AttentionBatch, Heads

_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a difference of two is never NaN
_NO_KEY = tl.constexpr(1 << 30)
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_LOG2_E = tl.constexpr(math.log2(math.e))
_WIDEST_FAST_HEAD = 128  # a wider one has to do with fewer lanes and stages, to fit a multiprocessor
_BLOCK_CHANNELS = {torch.bfloat16: 8192, torch.float32: 2048}  # as many as leave the sums their registers
_FEW_ROWS = 256  # with more, tiles are higher, and so read the keys less often
_BUSY_LANES = 32  # a sequence that has this many for each program keeps the GPU busy unspread
_POOL_CHANNELS = 1 << 16  # for each program
_MERGED_CHANNELS = 512


def attend(
    qkv: Tensor,
    cache: Tensor,
    batch: AttentionBatch,
    rotation: Tensor | None,
    out: Tensor,
    options: Heads,
    programs: int,
    may_be_high: bool,
) -> None:
    """`programs` is how many the GPU runs at once. Neither it nor a high tile changes a result."""
    _, kv_heads, slot_count, stride = cache.shape
    width = stride - SCALE_BYTES.value if cache.dtype == torch.int8 else stride
    rows, heads = len(out), out.shape[1] // options.size
    lanes, warps, stages = _choose_tile(cache.dtype, width, may_be_high and rows > _FEW_ROWS)
    lanes = max(lanes, triton.next_power_of_2(heads // kv_heads))

    pool_parts = programs * _POOL_CHANNELS // (heads * width)
    bounds = Bounds(lanes // (heads // kv_heads), programs * _BUSY_LANES // heads, pool_parts)
    # Each query waits where its result will go.
    queries = out.view(rows, heads, options.size).view(torch.float32 if cache.itemsize == 4 else torch.bfloat16)
    tasks = rotate_and_cache(qkv, cache, batch, rotation, queries, options, bounds, width)
    pool = *out.new_empty(2, programs * _POOL_CHANNELS // width), out.new_empty(programs * _POOL_CHANNELS)
    common = out, pool, options.sinks, batch.trunk_lengths, batch.first_keys, batch.branch_offsets, heads
    constants = {"head_dim": options.size, "width": width, **launch_options(out.device)}
    _attend[(programs,)](
        *common,
        *tasks,
        queries,
        batch.row_offsets,
        batch.slots,
        cache,
        rows,
        slot_count,
        kv_heads,
        _LOG2_E.value * options.scale,
        stride=stride,
        query_stride=queries.shape[2],
        lanes=lanes,
        block=min(max(_BLOCK_CHANNELS[queries.dtype] // width, 16), 64),
        num_warps=warps,
        num_stages=stages,
        **constants,
    )
    head_block = max(1, _MERGED_CHANNELS // width)
    _merge_parts[rows, triton.cdiv(heads, head_block)](*common, tasks.first_parts, head_block=head_block, **constants)


def _choose_tile(dtype: torch.dtype, width: int, is_high: bool) -> tuple[int, int, int]:
    """Lanes, warps and stages, which decide no bit. All the tiles of one cache multiply with the same instruction."""
    if dtype == torch.float32:
        return 16, 4, 3
    if (excess := width // _WIDEST_FAST_HEAD) > 1:
        return max(64 // excess, 16), 4, 2
    # Before Hopper, operands pass through each warp's registers, and each would convert int8 for itself.
    has_wgmma = tl.target_info.cuda_capability_geq(9)
    if is_high and (has_wgmma or dtype == torch.bfloat16):
        return 128, 8, 5
    return 64 if has_wgmma else 32, 4, 5


# The *sums* of a softmax in base 2 are, for each lane, the highest score, the weights' mass and the values' total.
@triton.jit
def _no_sums(lanes: tl.constexpr, width: tl.constexpr):
    peak, mass = tl.full((lanes,), _NO_PEAK, tl.float32), tl.full((lanes,), 0, tl.float32)
    return peak, mass, tl.full((lanes, width), 0, tl.float32)


@triton.jit
def _first_sums(sinks, own_heads, live, width: tl.constexpr):
    peak, mass, total = _no_sums(own_heads.shape[0], width)
    if sinks is not None:
        peak, mass = tl.load(sinks + own_heads, live, 0.0) * _LOG2_E, mass + 1
    return peak, mass, total


@triton.jit
def _decay(peak, new_peak):
    return tl.where(new_peak == peak, 1.0, tl.exp2(peak - new_peak))


@triton.jit
def _merge(sums, part):
    peak = tl.maximum(sums[0], part[0])
    decay, weight = _decay(sums[0], peak), _decay(part[0], peak)
    return peak, sums[1] * decay + part[1] * weight, tl.fma(part[2], weight[:, None], sums[2] * decay[:, None])


@triton.jit
def _mean(sums):
    return sums[2] * tl.div_rn(1.0, tl.where(sums[1] > 0, sums[1], 1.0))[:, None]


@triton.jit
def _sum_weights(weights):
    """As integers, in units of 2^-23, since the order of a sum over threads follows the tile."""
    units = (weights + 1).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _vectors(start, places, stride: tl.constexpr, head_dim: tl.constexpr, width: tl.constexpr):
    """Pointers to a head's channels at each place, and their mask. A negative place is none."""
    places, columns = places[:, None], tl.arange(0, width)[None, :]
    return start + (places.to(tl.int64) * stride + columns), (places >= 0) & (columns < head_dim)


@triton.jit
def _between(begins, ends, block: tl.constexpr):
    indices = tl.arange(0, block)[None, :]
    return (indices >= begins[:, None]) & (indices < ends[:, None])


@triton.jit
def _operand(head, offsets, width: tl.constexpr):
    """bf16 holds int8's codes exactly."""
    block = tl.load(head + (offsets[:, None] + tl.arange(0, width)[None, :]))
    if block.dtype == tl.int8:
        block = narrow(block.to(tl.float32) if INTERPRETED else block, tl.bfloat16)
    return block


@triton.jit
def _add_block(sums, part, begins_chunk, query, head, slots, visible, scale, stride: tl.constexpr):
    """`part` is the sums of the current chunk, and `sums` those before it."""
    lanes: tl.constexpr = query.shape[0]
    width: tl.constexpr = query.shape[1]
    if begins_chunk:
        sums, part = _merge(sums, part), _no_sums(lanes, width)
    peak, mass, total = part
    keys, values, offsets = head[0], head[1], slots.to(tl.int64) * stride
    scores = dot(query, tl.trans(_operand(keys, offsets, width)), tl.full(visible.shape, 0, tl.float32))
    if keys.dtype.element_ty == tl.int8:
        scale = scale * tl.load(scale_of(keys + offsets, stride))[None, :]
    scores = tl.where(visible, scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = _decay(peak, new_peak), tl.exp2(scores - new_peak[:, None])
    mass = mass * decay + _sum_weights(weights)
    if values.dtype.element_ty == tl.int8:
        weights *= tl.load(scale_of(values + offsets, stride))[None, :]
    total = dot(narrow(weights, query.dtype), _operand(values, offsets, width), total * decay[:, None])
    return sums, (new_peak, mass, total)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "row_count"])
def _attend(
    out,
    pool,
    sinks,
    trunk_lengths,
    first_keys,
    branch_offsets,
    heads,
    task_offsets,
    first_parts,
    list_starts,
    tickets,
    queries,
    row_offsets,
    slots,
    cache,
    row_count,
    slot_count,
    kv_heads,
    scale,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    stride: tl.constexpr,
    query_stride: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
):
    await_inputs()
    lane = tl.arange(0, lanes)  # a lane is one head of one row
    group = heads // kv_heads
    task_count, real_rows = tl.load(task_offsets + row_count), tl.load(row_offsets + row_count)
    ticket, skipped = tl.atomic_add(tickets, 1, sem="relaxed"), 0
    while ticket < task_count * kv_heads:
        task, kv_head = task_count - 1 - ticket // kv_heads, ticket % kv_heads  # a prompt's last rows take the longest
        first_row = sequence_of(task, task_offsets, row_count)  # which owns tasks as a sequence owns rows
        first_task, end_task = tl.load(task_offsets + first_row), tl.load(task_offsets + first_row + 1)
        rows, own_heads = first_row + lane // group, kv_head * group + lane % group
        live = tl.load(task_offsets + rows + 1, rows < real_rows, -1) == end_task
        tile_rows = tl.sum(live.to(tl.int32)) // group
        firsts, trunk_ends, ends = keys_of(rows, live, trunk_lengths, first_keys, branch_offsets)
        earliest, latest = tl.min(tl.where(live, firsts, _NO_KEY)), tl.max(ends)
        fork = tl.min(tl.where(ends > trunk_ends, trunk_ends, _NO_KEY)) // block * block

        places = tl.where(live, rows * heads + own_heads, -1)
        query = tl.load(*_vectors(queries, places, query_stride, head_dim, width), 0.0)
        head = head_of_cache(cache, kv_head, kv_heads, slot_count, stride)
        list_start = tl.load(list_starts + first_row)

        is_spread = tl.load(first_parts + first_row) >= 0
        chunk = earliest // CHUNK + task - first_task + skipped
        low = tl.maximum(chunk * CHUNK, earliest // block * block)
        high = tl.where(is_spread, tl.minimum((chunk + 1) * CHUNK, latest), latest)
        if is_spread:
            parts = tl.load(first_parts + rows, live, 0) + chunk - firsts // CHUNK
            places = tl.where((firsts // CHUNK <= chunk) & (chunk * CHUNK < ends), parts * heads + own_heads, -1)

        sums, part = _first_sums(sinks, own_heads, live, width), _no_sums(lanes, width)
        # A slot that no row sees may hold NaN, which even a weight of 0 would spread. The nearest is read instead.
        for start in range(low, tl.minimum(high, fork), block):
            indices = start + tl.arange(0, block)
            own_slots = tl.load(slots + list_start + tl.minimum(tl.maximum(indices, earliest), latest - 1))
            visible = _between(firsts - start, ends - start, block)
            begins_chunk = start == start // CHUNK * CHUNK
            sums, part = _add_block(sums, part, begins_chunk, query, head, own_slots, visible, scale, stride)
        # From the block in which a tree forks, the rows take turns, each with its own keys.
        low = tl.maximum(low, fork)
        for turn in range(tl.maximum(high - low + block - 1, 0) // block * tile_rows):
            start, row = low + turn // tile_rows * block, first_row + turn % tile_rows
            first, trunk_end, end = keys_of(row, True, trunk_lengths, first_keys, branch_offsets)
            nearest = tl.minimum(tl.maximum(start + tl.arange(0, block), first), end - 1)
            branch_start = tl.load(branch_offsets + row) - trunk_end
            own_slots = tl.load(slots + nearest + tl.where(nearest < trunk_end, list_start, branch_start))
            visible = _between(firsts - start, tl.where(rows == row, ends - start, 0), block)
            begins_chunk = (start % CHUNK == 0) & (row == first_row)
            sums, part = _add_block(sums, part, begins_chunk, query, head, own_slots, visible, scale, stride)

        if is_spread:
            tl.store(pool[0] + places, part[0], places >= 0)
            tl.store(pool[1] + places, part[1], places >= 0)
            target, result = pool[2], part[2]
        else:
            target, result = out, _mean(_merge(sums, part))
        cells, inside = _vectors(target, places, head_dim, head_dim, width)
        tl.store(cells, result, inside)

        # A spread tile has a task for each chunk of its first row. If other rows have more, the tasks go round again.
        if is_spread & ((chunk + end_task - first_task) * CHUNK < latest):
            skipped += end_task - first_task
        else:
            ticket, skipped = tl.atomic_add(tickets, 1, sem="relaxed"), 0


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _merge_parts(
    out,
    pool,
    sinks,
    trunk_lengths,
    first_keys,
    branch_offsets,
    heads,
    first_parts,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
):
    await_inputs()
    row = tl.program_id(0)
    first_part = tl.load(first_parts + row)
    if first_part >= 0:
        own_heads = tl.program_id(1) * head_block + tl.arange(0, head_block)
        live = own_heads < heads
        first, _, end = keys_of(row, True, trunk_lengths, first_keys, branch_offsets)
        sums = _first_sums(sinks, own_heads, live, width)
        for index in tl.range(first_part, first_part + count_chunks(first, end), num_stages=6):
            places = tl.where(live, index * heads + own_heads, -1)
            total = tl.load(*_vectors(pool[2], places, head_dim, head_dim, width), 0.0)
            sums = _merge(sums, (tl.load(pool[0] + places, live, 0.0), tl.load(pool[1] + places, live, 0.0), total))
        cells, inside = _vectors(out, tl.where(live, row * heads + own_heads, -1), head_dim, head_dim, width)
        tl.store(cells, _mean(sums), inside)
