"""Turns the sequences of one pass into the flat integers that attention reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from specdec.kernels.interface import AttentionBatch

MAX_TREE_SIZE = 64


@dataclass(frozen=True)
class Segment:
    """One sequence's rows in a pass, one for each of `positions`.

    `slots` lists every key that the rows may see, and ends with their own. Its last `len(parents)`
    entries form a tree: `parents[i]` is an earlier node, or -1 for the slot just before the tree.
    """

    slots: np.ndarray
    positions: Sequence[int]
    parents: Sequence[int] = ()
    axes: np.ndarray | None = None  # M-RoPE's [3, rows], in place of `positions`
    scored_rows: Sequence[int] = ()  # whose attention is to be measured; not in a tree


def flatten(segments: Sequence[Segment], rows: int, spare_slot: int) -> np.ndarray:
    """The batch, padded to `rows`, as one array that `view_batch` takes apart."""
    positions: list[int] = []
    write_slots: list[int] = []
    trunk_lengths: list[int] = []
    branch_slots: list[int] = []
    branch_offsets = [0]
    row_offsets = [0]
    slot_offsets = [0]
    for segment in segments:
        count = len(segment.positions)
        positions += segment.positions
        write_slots += segment.slots[-count:].tolist()
        for trunk_length, branch in _visible_keys(segment):
            trunk_lengths.append(trunk_length)
            branch_slots += branch
            branch_offsets.append(len(branch_slots))
        row_offsets.append(len(positions))
        slot_offsets.append(slot_offsets[-1] + len(segment.slots))

    padding = rows - len(positions)
    header = positions + [0] * padding
    header += write_slots + [spare_slot] * padding
    header += trunk_lengths + [0] * padding
    # The segments' slots follow the branches' in one array.
    slot_offsets = [len(branch_slots) + offset for offset in slot_offsets]
    for offsets in branch_offsets, row_offsets, slot_offsets:
        header += offsets + offsets[-1:] * (rows + 1 - len(offsets))
    return np.concatenate([header + branch_slots, *(segment.slots for segment in segments)], dtype=np.int32)


def view_batch(buffer: Tensor, rows: int) -> AttentionBatch:
    header_sizes = [rows] * 3 + [rows + 1] * 3  # three values for each row, then three lists of offsets
    num_slots = len(buffer) - sum(header_sizes)
    return AttentionBatch(*buffer.split([*header_sizes, num_slots]))


def flat_size(max_rows: int, max_slots: int) -> int:
    """The longest array that `flatten` can return."""
    per_row = 6 + MAX_TREE_SIZE  # its six entries in the header, and its branch
    return per_row * (max_rows + 1) + max_slots


def _visible_keys(segment: Segment) -> list[tuple[int, list[int]]]:
    """What each row sees: a trunk, which is so many leading slots, and a branch, which lists its other ancestors."""
    num_rows = len(segment.positions)
    first_row = len(segment.slots) - num_rows
    tree_start = len(segment.slots) - len(segment.parents)
    before_tree: list[tuple[int, list[int]]] = [(index + 1, []) for index in range(first_row, tree_start)]
    nodes: list[tuple[int, list[int]]] = []
    for index, parent in enumerate(segment.parents, tree_start):
        trunk_length, branch = nodes[parent] if parent >= 0 else (tree_start, [])
        if trunk_length == index:  # the node directly follows its parent's trunk, and so extends it
            nodes.append((trunk_length + 1, []))
        else:
            nodes.append((trunk_length, [*branch, int(segment.slots[index])]))
    return (before_tree + nodes)[-num_rows:]
