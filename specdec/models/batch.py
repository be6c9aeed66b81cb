"""Turns the sequences of one pass into the flat integers that attention reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.kernels.interface import AttentionBatch
from specdec.models.cache_layout import MAX_TREE_SIZE


class StateUpdate(NamedTuple):
    """One sequence's entries of a `StateBatch`. The defaults start from nothing, and store nothing."""

    source: int = 0
    start_length: int = 0
    target: int = -1
    store_length: int = 0


class View(NamedTuple):
    """Which of its sequence's tokens a row sees in some layers. The defaults give all up to its own."""

    window: int | None = None
    sees_whole_images: bool = False


_CAUSAL = View()
_NO_STATE = StateUpdate()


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
    window_slots: np.ndarray | None = None  # the list for layers with a window, if it is another
    state: StateUpdate = _NO_STATE
    images: Sequence[range] = ()  # the rows of each image or frame
    owner: int | None = None  # the sequence's id, under which its slots are remembered from pass to pass
    is_long: bool = False  # whether its sequence has outgrown LongRoPE's short factors

    def slots_in(self, view: View) -> np.ndarray:
        return self.window_slots if view.window and self.window_slots is not None else self.slots


def flatten(
    segments: Sequence[Segment],
    rows: int,
    spare_slot: int,
    view: View = _CAUSAL,
    list_starts: Sequence[int] | None = None,
) -> np.ndarray:
    """The batch, padded to `rows`, as one array that `view_batch` takes apart.

    With `list_starts` it leaves out the segments' slots, which lie at those places of the buffer that it goes into.
    """
    positions: list[int] = []
    write_slots: list[int] = []
    trunk_lengths: list[int] = []
    first_keys: list[int] = []
    slot_lists = []
    branch_slots: list[int] = []
    branch_offsets = [0]
    row_offsets = [0]
    slot_offsets = [0]
    for segment in segments:
        count = len(segment.positions)
        slots = segment.slots_in(view)
        slot_lists.append(slots)
        positions += segment.positions
        write_slots += slots[-count:].tolist()
        for trunk_length, branch in _visible_keys(slots, count, segment.parents):
            trunk_lengths.append(trunk_length)
            first_keys.append(max(0, trunk_length + len(branch) - view.window) if view.window else 0)
            branch_slots += branch
            branch_offsets.append(len(branch_slots))
        for image in segment.images if view.sees_whole_images else ():
            own = slice(row_offsets[-1] + image.start, row_offsets[-1] + image.stop)
            trunk_lengths[own] = [trunk_lengths[own.stop - 1]] * len(image)
        row_offsets.append(len(positions))
        slot_offsets.append(slot_offsets[-1] + len(slots))

    padding = rows - len(positions)
    header = positions + [0] * padding
    header += write_slots + [spare_slot] * padding
    header += trunk_lengths + [0] * padding
    header += first_keys + [0] * padding
    if list_starts is None:  # the segments' slots follow the branches' in one array
        slot_offsets = [len(branch_slots) + offset for offset in slot_offsets]
    else:
        header_size = sum(_header_sizes(rows))
        slot_offsets = [start - header_size for start in list_starts] + [0]
        slot_lists = []
    for offsets in branch_offsets, row_offsets, slot_offsets:
        header += offsets + offsets[-1:] * (rows + 1 - len(offsets))
    return np.concatenate([header + branch_slots, *slot_lists], dtype=np.int32)


def flatten_states(segments: Sequence[Segment], rows: int) -> np.ndarray:
    """The arrays of a `StateBatch`, one after another."""
    updates = [segment.state for segment in segments] + [_NO_STATE] * (rows - len(segments))
    return np.array(updates, np.int32).T.flatten()


def view_batch(buffer: Tensor, rows: int) -> AttentionBatch:
    header_sizes = _header_sizes(rows)
    num_slots = len(buffer) - sum(header_sizes)
    return AttentionBatch(*buffer.split([*header_sizes, num_slots]))


def flat_size(max_rows: int, max_slots: int) -> int:
    """The longest array that `flatten` can return."""
    per_row = 7 + MAX_TREE_SIZE  # its seven entries in the header, and its branch
    return per_row * (max_rows + 1) + max_slots


def _header_sizes(rows: int) -> list[int]:
    return [rows] * 4 + [rows + 1] * 3  # four values for each row, then three lists of offsets


def _visible_keys(slots: np.ndarray, num_rows: int, parents: Sequence[int]) -> list[tuple[int, list[int]]]:
    """What each row sees: a trunk, which is so many leading slots, and a branch, which lists its other ancestors."""
    first_row = len(slots) - num_rows
    tree_start = len(slots) - len(parents)
    before_tree: list[tuple[int, list[int]]] = [(index + 1, []) for index in range(first_row, tree_start)]
    nodes: list[tuple[int, list[int]]] = []
    for index, parent in enumerate(parents, tree_start):
        trunk_length, branch = nodes[parent] if parent >= 0 else (tree_start, [])
        if trunk_length == index:  # the node directly follows its parent's trunk, and so extends it
            nodes.append((trunk_length + 1, []))
        else:
            nodes.append((trunk_length, [*branch, int(slots[index])]))
    return (before_tree + nodes)[-num_rows:]
