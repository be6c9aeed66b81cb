"""Decides which sequences run in a round, and how many rows each gets. Integers and lists only."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, replace

from specdec.config import DraftShape, Speculation
from specdec.protocol.steps import PAGE_SIZE, DraftRequest, SequenceState, Step, StepResult, pages_for

_ROWS_PER_PIECE = 128  # a step's share of the vision tower, which takes longer than all its rows


@dataclass(eq=False)
class Sequence(SequenceState):
    max_length: int  # of the prompt and output together; it must fit the cache alone
    speculation: Speculation = "off"
    draft_tokens: int | None = None
    draft_shape: DraftShape = "chain"
    keep_ratio: float = 1
    num_computed_tokens: int = 0  # by the verifier
    num_cached_tokens: int | None = None  # of the prompt, when it was first admitted
    num_drafter_tokens: int = 0  # that the drafter has been shown
    drafter_products: int = 0  # that the drafter's vision tower has yet to do
    fingerprint: str | None = None  # of the verifier that gave its first token; no other kind may give the rest

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1 and self.num_computed_tokens > 0 and self.num_output_tokens > 0

    @property
    def num_pruned_tokens(self) -> int:
        return 0 if self.visible is None else self.num_prompt_tokens - len(self.visible)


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

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running.values(), *self.waiting]

    def has_room_for(self, sequence: Sequence) -> bool:
        if len(self.running) + len(self.waiting) >= self._max_sequences:
            return False
        return sum(pages_for(len(other.token_ids)) for other in (sequence, *self.waiting)) <= self._free_pages()

    def add(self, sequence: Sequence) -> None:
        sequence.num_computed_tokens = 0
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a finished or cancelled sequence, even in the middle of a round."""
        if self.running.pop(sequence.id, None):
            self._released.append(sequence.id)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, resting: Container[int] = ()) -> Step:
        """A row for each decoding sequence that is not resting, and the rest for prompts, oldest first."""
        free_pages = self._free_pages()
        while free_pages < 0:
            free_pages += self._preempt_newest()
        step, self._released = Step(released=self._released), []

        step.rows = {key: 1 for key, sequence in self.running.items() if sequence.is_decoding and key not in resting}
        spare_rows, spare_pieces = self._max_rows - len(step.rows), max(1, self._max_rows // _ROWS_PER_PIECE)
        prefilling = deque(sequence for sequence in self.running.values() if not sequence.is_decoding)
        while spare_rows and (prefilling or self._can_admit(free_pages)):
            sequence = (prefilling or self.waiting)[0]
            rows, pieces = _chunk(sequence, spare_rows, spare_pieces)
            if not rows:
                break
            if (prefilling or self.waiting).popleft().id not in self.running:
                self.running[sequence.id] = sequence
                step.admitted.append(sequence.copy())
                free_pages -= pages_for(len(sequence.token_ids))
            step.rows[sequence.id], spare_rows, spare_pieces = rows, spare_rows - rows, spare_pieces - pieces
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
                    sequence.num_computed_tokens = cached
                    if sequence.num_cached_tokens is None:
                        sequence.num_cached_tokens = cached
                        # The drafter has most likely seen the same text.
                        sequence.num_drafter_tokens = 0 if sequence.pieces else cached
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


def _chunk(sequence: Sequence, max_rows: int, max_pieces: int) -> tuple[int, int]:
    """The rows of a prompt's next chunk, and the pieces that begin in it."""
    start, rows = sequence.num_computed_tokens, min(max_rows, sequence.num_pending_tokens)
    firsts = [first for i in sequence.pieces_within(start, start + rows) if (first := sequence.pieces[i][0]) >= start]
    return (firsts[max_pieces] - start, max_pieces) if len(firsts) > max_pieces else (rows, len(firsts))
