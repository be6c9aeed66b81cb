# mypy: allow-untyped-defs
"""Gated DeltaNet over chains and trees.

One program walks a sequence's trunk, and one more for each row on a branch walks to that row. They all run the same
loop from the stored state, which they keep in registers. So a token has the same bits whichever of them takes it.
"""

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.cuda.dependent_launch import await_inputs, launch_options
from specdec.kernels.cuda.elementwise import own_columns, sigmoid
from specdec.kernels.cuda.rotation import sequence_of
from specdec.kernels.interface import AttentionBatch, DeltaRule, StateBatch

_BLOCK = 1024
_STATE_COLUMNS = 32
# Slices, whose alignment changes with the row count.
_INTEGERS = [*AttentionBatch._fields, *StateBatch._fields]


def run_delta_rule(
    x: Tensor,
    cache: Tensor,
    states: Tensor,
    batch: AttentionBatch,
    state_batch: StateBatch,
    rule: DeltaRule,
    out: Tensor,
) -> None:
    rows, width = x.shape
    inputs, steps = cache[:, 0]
    shape = {
        "key_heads": rule.key_heads,
        "key_size": rule.key_size,
        "value_heads": rule.value_heads,
        "value_size": rule.value_size,
        "cache_width": inputs.shape[1],
        **launch_options(x.device),
    }
    lists = batch.trunk_lengths, batch.branch_offsets, batch.row_offsets, batch.slot_offsets, batch.slots
    _cache_inputs[rows, triton.cdiv(width, _BLOCK)](
        x, inputs, batch.write_slots, width, inputs.shape[1], block=_BLOCK, **launch_options(x.device)
    )
    _prepare_steps[rows, 2 * rule.key_heads + rule.value_heads](
        inputs,
        steps,
        rule.convolution,
        rule.decay_rates,
        rule.decay_biases,
        *lists,
        taps=len(rule.convolution),
        query_length=rule.key_size**-0.5,
        block=triton.next_power_of_2(max(rule.key_size, rule.value_size)),
        **shape,
    )
    _walk[rows, rule.value_heads, triton.cdiv(rule.value_size, _STATE_COLUMNS)](
        steps,
        states,
        out,
        *lists,
        *state_batch,
        state_width=states.shape[3],
        key_block=triton.next_power_of_2(rule.key_size),
        value_block=_STATE_COLUMNS,
        **shape,
    )


@triton.jit(do_not_specialize=_INTEGERS)
def _cache_inputs(x, inputs, write_slots, width, cache_width, block: tl.constexpr):
    await_inputs()
    row, columns = own_columns(block)
    slot = tl.load(write_slots + row).to(tl.int64)
    tl.store(
        inputs + slot * cache_width + columns, tl.load(x + row * width + columns, columns < width), columns < width
    )


@triton.jit
def _slot_of(at, slots, trunk_start, trunk_length, branch_start):
    return tl.load(slots + tl.where(at < trunk_length, trunk_start + at, branch_start + at - trunk_length)).to(tl.int64)


@triton.jit(do_not_specialize=_INTEGERS)
def _prepare_steps(
    inputs,
    steps,
    convolution,
    decay_rates,
    decay_biases,
    trunk_lengths,
    branch_offsets,
    row_offsets,
    slot_offsets,
    slots,
    taps: tl.constexpr,
    query_length: tl.constexpr,
    block: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_heads: tl.constexpr,
    value_size: tl.constexpr,
    cache_width: tl.constexpr,
):
    """The convolution and the nonlinearities for one head of the queries, the keys or the values."""
    await_inputs()
    row, row_count, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    sequence = sequence_of(row, row_offsets, row_count)
    if sequence < row_count:
        trunk_start, trunk_length = tl.load(slot_offsets + sequence), tl.load(trunk_lengths + row)
        branch_start = tl.load(branch_offsets + row)
        key_count = trunk_length + tl.load(branch_offsets + row + 1) - branch_start
        channel_count: tl.constexpr = 2 * key_heads * key_size + value_heads * value_size
        value_head = head - 2 * key_heads
        is_value = value_head >= 0
        first = tl.where(is_value, 2 * key_heads * key_size + value_head * value_size, head * key_size)
        channels = first + tl.arange(0, block)
        inside = tl.arange(0, block) < tl.where(is_value, value_size, key_size)

        mixed = tl.full((block,), 0, tl.float32)
        for tap in tl.static_range(taps):
            at = key_count - taps + tap
            slot = _slot_of(tl.maximum(at, 0), slots, trunk_start, trunk_length, branch_start)
            earlier = tl.load(inputs + slot * cache_width + channels, inside & (at >= 0), 0.0)
            mixed += earlier * tl.load(convolution + tap * channel_count + channels, inside, 0.0)
        mixed *= sigmoid(mixed)
        own = _slot_of(key_count - 1, slots, trunk_start, trunk_length, branch_start) * cache_width
        if is_value:
            strength = own + channel_count + value_head
            decay = strength + value_heads
            argument = tl.load(inputs + decay) + tl.load(decay_biases + value_head)
            softplus = tl.maximum(argument, 0.0) + tl.log(1 + tl.exp(-tl.abs(argument)))
            tl.store(steps + strength, sigmoid(tl.load(inputs + strength)))
            tl.store(steps + decay, tl.exp(-tl.load(decay_rates + value_head) * softplus))
        else:
            mixed *= tl.where(head < key_heads, query_length, 1.0) / tl.sqrt_rn(tl.sum(mixed * mixed) + 1e-6)
        tl.store(steps + own + channels, mixed, inside)


@triton.jit(do_not_specialize=_INTEGERS)
def _walk(
    steps,
    states,
    out,
    trunk_lengths,
    branch_offsets,
    row_offsets,
    slot_offsets,
    slots,
    sources,
    start_lengths,
    targets,
    store_lengths,
    state_width: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_heads: tl.constexpr,
    value_size: tl.constexpr,
    cache_width: tl.constexpr,
):
    await_inputs()
    row, row_count, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    sequence = sequence_of(row, row_offsets, row_count)
    is_real = sequence < row_count
    branch_start, branch_end = tl.load(branch_offsets + row), tl.load(branch_offsets + row + 1)
    is_on_trunk = branch_start == branch_end
    has_next = row + 1 < tl.load(row_offsets + sequence + 1, is_real, 0)
    is_next_on_trunk = tl.load(branch_offsets + row + 2, has_next, -1) == branch_end
    # The trunk's rows come first, and the last of them walks for all.
    if is_real & ~(is_on_trunk & is_next_on_trunk):
        trunk_start, trunk_length = tl.load(slot_offsets + sequence), tl.load(trunk_lengths + row)
        key_count = trunk_length + branch_end - branch_start
        first_row = tl.where(is_on_trunk, tl.load(row_offsets + sequence), row)
        start, store_length = tl.load(start_lengths + sequence), tl.load(store_lengths + sequence)
        source, target = tl.load(sources + sequence).to(tl.int64), tl.load(targets + sequence).to(tl.int64)

        channels = tl.arange(0, key_block)
        columns = tl.program_id(2) * value_block + tl.arange(0, value_block)
        is_key, is_value = channels < key_size, columns < value_size
        inside = is_key[:, None] & is_value[None, :]
        state_size: tl.constexpr = value_heads * key_size * state_width
        cells = states + (head * key_size + channels[:, None]) * state_width + columns[None, :]
        state = tl.load(cells + source * state_size, inside & (start > 0), 0.0)

        queries = head // (value_heads // key_heads) * key_size + channels
        values: tl.constexpr = 2 * key_heads * key_size
        strengths: tl.constexpr = values + value_heads * value_size
        for at in range(start, key_count):
            token = steps + _slot_of(at, slots, trunk_start, trunk_length, branch_start) * cache_width
            query = tl.load(token + queries, is_key, 0.0)[:, None]
            key = tl.load(token + key_heads * key_size + queries, is_key, 0.0)[:, None]
            value = tl.load(token + values + head * value_size + columns, is_value, 0.0)
            state *= tl.load(token + strengths + value_heads + head)
            correction = (value - tl.sum(state * key, 0)) * tl.load(token + strengths + head)
            state += key * correction[None, :]

            own_row = row - (key_count - 1 - at)
            own_cells = out + (own_row.to(tl.int64) * value_heads + head) * value_size + columns
            tl.store(own_cells, tl.sum(state * query, 0), is_value & (own_row >= first_row))
            if is_on_trunk & (target >= 0) & (at + 1 == store_length):
                tl.store(cells + target * state_size, state, inside)
