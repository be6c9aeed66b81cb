# mypy: allow-untyped-defs
"""Cuts attention into tasks, on the device, since a graph's launches cannot follow the batch. It decides no bit.

A *tile* is neighbouring rows of one sequence, and usually one task, which goes through all their keys.
A long sequence with few rows would leave the GPU idle that way. So it is *spread*: each chunk of keys is a task, and
leaves a *part* for each row in a pool of fixed size. Once the pool is full, no further row is spread.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(512)
_ROWS_AT_ONCE = tl.constexpr(512)


class Tasks(NamedTuple):
    task_offsets: Tensor  # [rows + 1]. A tile's tasks belong to its first row.
    first_parts: Tensor  # [rows]: each row's place in the pool, or -1 if it is not spread
    list_starts: Tensor  # [rows]: where the sequence's slots begin
    tickets: Tensor  # counts the tasks that programs have taken

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> "Tasks":
        return cls(*torch.empty(len(cls._fields), rows + 1, dtype=torch.int32, device=device))


class Bounds(NamedTuple):
    tile_rows: int
    spread_rows: int  # the most that a sequence may have, and still be spread
    pool_parts: int


@triton.jit
def keys_of(rows, live, trunk_lengths, first_keys, branch_offsets):
    """Which keys these rows see: the first, the trunk's end, and the branch's end."""
    trunk_ends = tl.load(trunk_lengths + rows, live, 0)
    branch_lengths = tl.load(branch_offsets + rows + 1, live, 0) - tl.load(branch_offsets + rows, live, 0)
    return tl.load(first_keys + rows, live, 0), trunk_ends, trunk_ends + branch_lengths


@triton.jit
def count_chunks(first, end):
    return (end + CHUNK - 1) // CHUNK - first // CHUNK


@triton.jit
def list_tasks(tasks, bounds, trunk_lengths, first_keys, branch_offsets, row_offsets, slot_offsets, row_count):
    """One program fills `tasks`."""
    task_offsets, first_parts, list_starts, tickets = tasks
    tile_rows, spread_rows, pool_parts = bounds
    tl.store(tickets, 0)
    tl.store(task_offsets, 0)
    task_count, part_count = 0, 0
    for start in range(0, row_count, _ROWS_AT_ONCE):
        rows = start + tl.arange(0, _ROWS_AT_ONCE)
        live = rows < tl.load(row_offsets + row_count)
        sequences = _bisect(rows, row_offsets, row_count)
        first_rows, end_rows = tl.load(row_offsets + sequences), tl.load(row_offsets + sequences + 1)
        is_long = tl.load(trunk_lengths + end_rows - 1, live, 0) > CHUNK
        firsts, _, ends = keys_of(rows, live, trunk_lengths, first_keys, branch_offsets)

        wanted = tl.where(is_long & (end_rows - first_rows <= spread_rows), count_chunks(firsts, ends), 0)
        part_ends = part_count + tl.cumsum(wanted, 0)
        is_spread = (wanted > 0) & (part_ends <= pool_parts)
        overflows = (part_ends > pool_parts) & (part_ends - wanted <= pool_parts)
        begins_tile = live & (((rows - first_rows) % tile_rows == 0) | overflows)
        own_tasks = tl.where(begins_tile, tl.where(is_spread, wanted, 1), 0)

        tl.store(task_offsets + rows + 1, task_count + tl.cumsum(own_tasks, 0), rows < row_count)
        tl.store(first_parts + rows, tl.where(is_spread, part_ends - wanted, -1), rows < row_count)
        tl.store(list_starts + rows, tl.load(slot_offsets + sequences), rows < row_count)
        task_count += tl.sum(own_tasks)
        part_count += tl.sum(wanted)


@triton.jit
def _bisect(rows, row_offsets, row_count):
    """The last sequence that starts at or before each row."""
    sequences, candidates = tl.full(rows.shape, 0, tl.int32), row_count
    while candidates > 1:
        half = candidates // 2
        sequences += tl.where(tl.load(row_offsets + sequences + half) <= rows, half, 0)
        candidates -= half
    return sequences
