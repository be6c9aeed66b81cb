"""A pass outside any round, for checks and measurements: the host says which slots each row sees.

It also defines what `lay_out` in kernels/round/layout.h writes on the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.kernels.interface import AttentionBatch
from specdec.models.decoder import Decoder
from specdec.models.workspace import View, Workspace

_CAUSAL = View()


class StateUpdate(NamedTuple):
    """One sequence's entries of a `StateBatch`. The defaults start from nothing, and store nothing."""

    source: int = 0
    start_length: int = 0
    target: int = -1
    store_length: int = 0


class Segment(NamedTuple):
    """One sequence's rows in a pass, one for each of `positions`.

    `slots` lists every key that the rows may see, and ends with their own. Its last `len(parents)`
    entries form a tree: `parents[i]` is an earlier node, or -1 for the slot just before the tree.
    """

    slots: np.ndarray
    positions: Sequence[int]
    parents: Sequence[int] = ()
    state: StateUpdate = StateUpdate()
    images: Sequence[range] = ()  # the rows of each image or frame


def run_segments(decoder: Decoder, token_ids: Sequence[int], segments: Sequence[Segment]) -> Tensor:
    """The rows' hidden states."""
    return decoder.forward(load_pass(decoder, token_ids, segments))[: len(token_ids)]


def load_pass(decoder: Decoder, token_ids: Sequence[int], segments: Sequence[Segment]) -> int:
    """Returns its rows, with the padding. It overwrites the lists of slots, so no sequence may be running."""
    rows = decoder.kernels.padded_rows(len(token_ids))
    load_segments(decoder.workspace, segments, rows)
    decoder.workspace.token_ids[: len(token_ids)] = decoder.kernels.upload(np.array(token_ids, np.int32))
    for pool in range(len(decoder.workspace.slot_lists.pools)):
        slots = np.concatenate([segment.slots for segment in segments])
        decoder.write_slots(pool, np.arange(len(slots)), slots)  # on the other ranks too
    return rows


def load_segments(workspace: Workspace, segments: Sequence[Segment], rows: int) -> None:
    upload = workspace.kernels.upload
    first_list = workspace.slot_lists.first_list
    for view in workspace.views:
        flat = flatten(segments, rows, workspace.cache.spare_slot(view.window is not None), view, first_list)
        for target, values in zip(workspace.batch(view, rows), view_batch(upload(flat), rows), strict=True):
            target[: len(values)] = values
    workspace.states[:, :rows] = upload(flatten_states(segments, rows)).view(-1, rows)


def flatten(
    segments: Sequence[Segment], rows: int, spare_slot: int, view: View = _CAUSAL, first_list: int = 0
) -> np.ndarray:
    """The batch, padded to `rows`, as one array that `view_batch` takes apart."""
    positions: list[int] = []
    write_slots: list[int] = []
    trunk_lengths: list[int] = []
    first_keys: list[int] = []
    branch_slots: list[int] = []
    branch_offsets = [0]
    row_offsets = [0]
    for segment in segments:
        count = len(segment.positions)
        positions += segment.positions
        write_slots += segment.slots[-count:].tolist()
        for trunk_length, branch in _visible_keys(segment.slots, count, segment.parents):
            trunk_lengths.append(trunk_length)
            first_keys.append(max(0, trunk_length + len(branch) - view.window) if view.window else 0)
            branch_slots += branch
            branch_offsets.append(len(branch_slots))
        for image in segment.images if view.sees_whole_images else ():
            own = slice(row_offsets[-1] + image.start, row_offsets[-1] + image.stop)
            trunk_lengths[own] = [trunk_lengths[own.stop - 1]] * len(image)
        row_offsets.append(len(positions))
    branch_slots += [0] * (first_list - len(branch_slots))
    slot_offsets = np.cumsum([len(branch_slots), *(len(segment.slots) for segment in segments)]).tolist()

    header = []
    for values, padding in (positions, 0), (write_slots, spare_slot), (trunk_lengths, 0), (first_keys, 0):
        header += values + [padding] * (rows - len(values))
    for offsets in branch_offsets, row_offsets, slot_offsets:
        header += offsets + offsets[-1:] * (rows + 1 - len(offsets))
    return np.concatenate([header + branch_slots, *(segment.slots for segment in segments)], dtype=np.int32)


def flatten_states(segments: Sequence[Segment], rows: int) -> np.ndarray:
    """The arrays of a `StateBatch`, one after another."""
    updates = [segment.state for segment in segments] + [StateUpdate()] * (rows - len(segments))
    return np.array(updates, np.int32).T.flatten()


def view_batch(buffer: Tensor, rows: int) -> AttentionBatch:
    header_sizes = [rows] * 4 + [rows + 1] * 3
    return AttentionBatch(*buffer.split([*header_sizes, len(buffer) - sum(header_sizes)]))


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
