"""Decides which sequences run in a round, and how many rows each gets. Integers and lists only."""

from collections import deque
from dataclasses import dataclass, replace

from specdec.config import Speculation
from specdec.engine.messages import PAGE_SIZE, DraftRequest, SequenceState, Step, StepResult, pages_for


@dataclass(eq=False)
class Sequence(SequenceState):
    max_length: int  # of the prompt and output together; it must fit the cache alone
    speculation: Speculation = "off"
    draft_tokens: int | None = None
    num_computed_tokens: int = 0  # by the verifier
    num_drafter_tokens: int = 0  # that the drafter has been shown
    num_cached_tokens: int | None = None  # of the prompt, when it was first admitted

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1 and self.num_computed_tokens > 0


class Scheduler:
    """First come, first served. A running sequence counts as holding the pages for all its tokens, shared or not.

    When they outgrow the cache the newest steps back, so the oldest always moves and nobody starves.
    """

    def __init__(self, num_pages: int, max_rows: int, max_sequences: int) -> None:
        self._num_pages = num_pages
        self._max_rows = max_rows
        self._max_sequences = min(max_sequences, max_rows)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # oldest first
        self._released: list[int] = []

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self._released)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a finished or cancelled sequence, even in the middle of a round."""
        if self.running.pop(sequence.id, None):
            self._released.append(sequence.id)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Step:
        """A row for each decoding sequence, and the rest of the budget for prompts, oldest first."""
        free_pages = self._free_pages()
        while free_pages < 0:
            free_pages += self._preempt_newest()
        step, self._released = Step(released=self._released), []

        step.rows = {sequence.id: 1 for sequence in self.running.values() if sequence.is_decoding}
        spare_rows = self._max_rows - len(step.rows)
        prefilling = deque(sequence for sequence in self.running.values() if not sequence.is_decoding)
        while spare_rows:
            if prefilling:
                sequence = prefilling.popleft()
            elif self._can_admit(free_pages):
                sequence = self.waiting.popleft()
                self.running[sequence.id] = sequence
                step.admitted.append(sequence.copy())
                free_pages -= pages_for(len(sequence.token_ids))
            else:
                break
            step.rows[sequence.id] = min(spare_rows, sequence.num_pending_tokens)
            spare_rows -= step.rows[sequence.id]
        return step

    def grant(self, step: Step, wishes: list[DraftRequest]) -> list[DraftRequest]:
        """Cuts drafts down to the rows and pages that the step leaves over. A draft never preempts."""
        spare_rows, free_pages, granted = self._max_rows - sum(step.rows.values()), self._free_pages(), []
        for index, wish in enumerate(wishes):
            length = len(self.running[wish.sequence_id].token_ids)
            room = (pages_for(length) + free_pages) * PAGE_SIZE - length
            fair_share = -(-spare_rows // (len(wishes) - index))
            if nodes := min(wish.max_nodes, room, fair_share):
                granted.append(replace(wish, max_nodes=nodes, min_nodes=min(wish.min_nodes, nodes)))
                spare_rows -= nodes
                free_pages -= pages_for(length + nodes) - pages_for(length)
        return granted

    def commit(self, step: Step, result: StepResult) -> None:
        for sequence_id, rows in step.rows.items():
            if sequence := self.running.get(sequence_id):
                if (cached := result.num_cached_tokens.get(sequence_id)) is not None:
                    # The drafter has most likely seen the same prefix.
                    sequence.num_computed_tokens = sequence.num_drafter_tokens = cached
                    if sequence.num_cached_tokens is None:
                        sequence.num_cached_tokens = cached
                sequence.num_computed_tokens += rows
                if outcome := result.outcomes.get(sequence_id):
                    sequence.token_ids += outcome.token_ids
                    sequence.num_computed_tokens = len(sequence.token_ids) - 1

    def _free_pages(self) -> int:
        return self._num_pages - sum(pages_for(len(sequence.token_ids)) for sequence in self.running.values())

    def _can_admit(self, free_pages: int) -> bool:
        has_seat = bool(self.waiting) and len(self.running) < self._max_sequences
        return has_seat and pages_for(len(self.waiting[0].token_ids)) <= free_pages

    def _preempt_newest(self) -> int:
        """Returns the pages that this frees. The sequence is prefilled again when there is room."""
        _, sequence = self.running.popitem()
        self._released.append(sequence.id)
        sequence.num_computed_tokens = sequence.num_drafter_tokens = 0
        self.waiting.appendleft(sequence)
        return pages_for(len(sequence.token_ids))
