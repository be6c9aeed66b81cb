"""One sequence's share of a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specdec.models.batch import Segment, StateUpdate
from specdec.protocol.trees import DraftTree
from specdec.runtime.page_table import PageTable
from specdec.runtime.sequences import SequenceState


@dataclass
class BatchEntry:
    """A sequence's next `num_tokens` uncomputed tokens, then a tree's nodes.

    The nodes before `first_new_node` were run earlier, and their keys follow the committed ones.
    """

    sequence: SequenceState
    table: PageTable
    num_tokens: int
    tree: DraftTree = field(default_factory=DraftTree)
    first_new_node: int = 0
    favoured: Sequence[int | None] = ()  # after each path, by conditional verification
    barred: np.ndarray | None = None  # [paths, vocabulary], by a grammar
    scored_rows: Sequence[int] = ()
    first_row: int = 0  # in the pass, once it has run
    state: StateUpdate = field(default_factory=StateUpdate)

    def __post_init__(self) -> None:
        self.start = self.table.length
        stop = self.start + self.num_tokens
        node_paths = [self.tree.path(node) for node in range(self.first_new_node, len(self.tree))]
        reaches_end = self.num_tokens > 0 and stop == len(self.sequence.token_ids)
        # Of the rows that need logits, which are the entry's last.
        self.paths: list[list[int]] = [[], *node_paths] if reaches_end else node_paths
        self.token_ids = self.sequence.token_ids[self.start : stop] + self.tree.token_ids[self.first_new_node :]
        self.positions = [*range(self.start, stop), *(stop - 1 + len(path) for path in node_paths)]
        self.num_keys = stop + len(self.tree)

    @property
    def num_attended_keys(self) -> int:
        return self.num_keys if self.table.visible is None else self.num_keys - self.sequence.num_pruned_tokens

    @property
    def has_media(self) -> bool:
        is_in_prompt = self.num_tokens > 0 and self.start < self.sequence.num_prompt_tokens
        return is_in_prompt and bool(self.sequence.prompt.encoder_inputs)

    def segment(self) -> Segment:
        prompt = self.sequence.prompt
        axes = None if prompt.axes is None else prompt.axes_at(np.array(self.positions))
        slots = self.table.attended_slots(self.num_keys)
        window_slots = self.table.window.slots[: self.num_keys] if self.table.window.pages else None
        images = [range(rows.start, rows.stop) for _, rows in self.encoder_inputs()]
        return Segment(
            slots,
            self.positions,
            self.tree.parents,
            axes,
            self.scored_rows,
            window_slots,
            self.state,
            images,
            self.sequence.id,
            prompt.is_long,
        )

    def encoder_inputs(self) -> list[tuple[int, slice]]:
        stop = self.start + self.num_tokens
        return list(self.sequence.prompt.inputs_among(self.start, stop)) if self.has_media else []
