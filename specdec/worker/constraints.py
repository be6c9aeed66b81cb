"""Carries drafts from the device to their sequences' grammars, and back with the tokens that each node allows."""

import time

import numpy as np
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.kernels.waiting import Download
from specdec.protocol.outputs import SOURCES
from specdec.runtime.grammar import Grammars
from specdec.runtime.matchers import Constraint
from specdec.runtime.runner import Chunks
from specdec.runtime.sequences import Sequence
from specdec.runtime.table import SequenceTable
from specdec.runtime.trees import DraftTree

_PATIENCE = 0.25  # of a pass: how long the other sequences wait for a grammar
_IDLE_SECONDS = 0.03  # that a round with nothing else to run waits


class Constraints:
    def __init__(self, table: SequenceTable, grammars: Grammars) -> None:
        self._table = table
        self._grammars = grammars
        self._unasked: dict[int, tuple[Download | None, int]] = {}  # by row: its draft, and the most nodes of that
        self._masks: dict[int, Tensor] = {}
        self._errors: list[tuple[int, SpecdecError]] = []

    def free_of(self, decoding: np.ndarray, chunks: Chunks, unread: np.ndarray) -> np.ndarray:
        """By row, which may have a new draft. A grammar needs all tokens so far, and takes one at a time."""
        is_free = ~self._table.has_grammar
        for row in self._with_grammars(decoding, chunks):
            is_idle = not unread[row] and row not in self._unasked
            is_free[row] = is_idle and self._grammars.takes_a_draft(self._table.by_row[row])
        return is_free

    def apply(
        self, decoding: np.ndarray, chunks: Chunks, is_free: np.ndarray, grants: np.ndarray, pass_seconds: float
    ) -> float:
        """Puts the address of its masks into the grant of each that has an answer. Returns the seconds that it took."""
        table, max_nodes = self._table, grants["max_nodes"]
        rows = self._with_grammars(decoding, chunks)
        if not rows:
            return 0
        started = time.perf_counter()
        for row in rows:
            if is_free[row]:
                self._unasked[row] = (
                    table.drafts.download(row, row + 1) if max_nodes[row] else None,
                    int(max_nodes[row]),
                )
        is_alone = len(rows) == len(decoding) + len(chunks)
        arrived = [row for row, (draft, _) in self._unasked.items() if is_alone or not draft or draft.has_arrived()]
        self._grammars.ask(map(self._question, arrived))
        self._grammars.wait(_IDLE_SECONDS if is_alone else 0, min(_IDLE_SECONDS, _PATIENCE * pass_seconds))

        for row in rows:
            sequence = table.by_row[row]
            answer = self._grammars.answer(sequence)
            if isinstance(answer, SpecdecError):
                self._errors.append((row, answer))
            elif answer:
                grants["masks"][row] = self._upload(sequence, answer)
        return time.perf_counter() - started

    def use_up(self, rows: np.ndarray) -> None:
        """These sequences have chosen their tokens."""
        for row in rows[self._table.has_grammar[rows]].tolist():
            self._grammars.use_up(self._table.by_row[row])

    def take_errors(self) -> list[tuple[int, SpecdecError]]:
        errors, self._errors = self._errors, []
        return errors

    def release(self, sequence: Sequence) -> None:
        self._unasked.pop(sequence.row, None)
        self._masks.pop(sequence.row, None)
        self._grammars.release(sequence)

    def _with_grammars(self, decoding: np.ndarray, chunks: Chunks) -> list[int]:
        has_grammar = self._table.has_grammar
        return decoding[has_grammar[decoding]].tolist() + [row for row in chunks if has_grammar[row]]

    def _question(self, row: int) -> tuple[Sequence, DraftTree, int, int]:
        table = self._table
        sequence = table.by_row[row]
        download, max_nodes = self._unasked.pop(row)
        tree = DraftTree()
        if download and (draft := table.drafts.unpack(download)[0])["root_length"] == sequence.length:
            token_ids, parents, probabilities, sources = (
                draft[name][: draft["size"]].tolist() for name in ("tokens", "parents", "probabilities", "sources")
            )
            tree = DraftTree(token_ids, [node - 1 for node in parents], probabilities, [SOURCES[at] for at in sources])
        return sequence, tree, max_nodes, min(max_nodes, int(table.max_lengths[row]) - sequence.length - 1)

    def _upload(self, sequence: Sequence, constraint: Constraint) -> int:
        table, tree = self._table, constraint.tree
        draft = table.drafts.blank(root_length=sequence.length, size=len(tree), is_from_model="drafter" in tree.sources)
        columns = tree.token_ids, np.add(tree.parents, 1), tree.probabilities, list(map(SOURCES.index, tree.sources))
        for name, values in zip(("tokens", "parents", "probabilities", "sources"), columns, strict=True):
            draft[name][0, : len(tree)] = values
        table.drafts.write(sequence.row, draft)
        num_bytes = (table.vocab_size + 31) // 32 * 4
        masks = bytearray().join(mask[:num_bytes] for mask in constraint.bitmasks)
        self._masks[sequence.row] = table.kernels.upload(np.frombuffer(masks, np.int32))
        return self._masks[sequence.row].data_ptr()
