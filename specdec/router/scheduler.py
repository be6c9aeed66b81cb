"""Forms a verifier's steps: how many rows each running sequence gets, and for how long. Integers and lists only."""

from collections.abc import Container
from operator import attrgetter

from specdec.protocol.costs import SHARED_STEP_SECONDS
from specdec.protocol.steps import Step, StepResult, VerifierInfo
from specdec.router.queues import SequenceQueues
from specdec.router.sequences import Client, Sequence

SLICE_SECONDS = 0.04
_SLICE_PASSES = 2.5
_MAX_SLICE_STRETCH = 3
_OVERRUN_SHARE = 1 / 8  # of a pass for each token of a reply, that a slice may run on past its stop string
_MIN_DRAFT_ROWS = 16


class Scheduler:
    """Every client that decodes gets a row in every step. Prompts, further choices and drafts share the rest.

    While other clients stream, each of those three has a budget in seconds too, since a row's cost grows with its
    context.
    """

    def __init__(self, info: VerifierInfo) -> None:
        self.queues = SequenceQueues(min(info.max_sequences, info.max_rows), info.num_pages)
        self._max_rows = info.max_rows
        self._costs = info.costs
        self._shortest_goes_first = False

    @property
    def has_work(self) -> bool:
        return bool(self.queues.num_clients or self.queues.released)

    @property
    def _budget_seconds(self) -> float:
        return max(SHARED_STEP_SECONDS, 2 * self._costs.seconds(1))

    def schedule(self, being_drafted: Container[int] = ()) -> Step:
        """A sequence that is `being_drafted` gets no row, since its next draft is not here yet."""
        queues = self.queues
        admitted = queues.assign()
        for admission in admitted:
            queues.running[admission.id].num_computed_tokens = 0
            queues.running[admission.id].is_decoding = False
        step = Step(queues.released, admitted)
        queues.released = []

        running = queues.running.values()
        decoding = [sequence for sequence in running if sequence.is_decoding and sequence.id not in being_drafted]
        prefilling = [sequence for sequence in running if not sequence.is_decoding]
        step.is_shared = queues.num_clients > 1 and len(prefilling) < len(running)
        if step.is_shared and len(running) > queues.num_clients:
            decoding = self._affordable_choices(decoding)
        if len(decoding) + len(prefilling) < len(running):
            step.resting = list(queues.running.keys() - {sequence.id for sequence in decoding + prefilling})
        if prefilling:
            self._add_prefills(step, prefilling, decoding)
        elif len(decoding) == len(running):
            step.seconds = self._slice_seconds(decoding)

        step.spare_rows = self._max_rows - len(decoding) - sum(step.prefills.values())
        if step.is_shared and decoding:
            longest = max(map(attrgetter("length"), decoding))
            affordable = int(self._budget_seconds / self._costs.row_seconds(longest))
            step.spare_rows = min(step.spare_rows, max(affordable, _MIN_DRAFT_ROWS))
        return step

    def commit(self, result: StepResult) -> None:
        self._costs = result.costs or self._costs
        running = self.queues.running
        for sequence_id, num_computed_tokens in result.num_computed_tokens.items():
            if sequence := running.get(sequence_id):
                sequence.num_computed_tokens = num_computed_tokens
                sequence.is_decoding = num_computed_tokens == sequence.length
        for sequence_id in result.prefills.keys() & running.keys():
            self.queues.mark_prefilled(running[sequence_id].group)
        outputs, token_ids = result.outputs, result.outputs.token_ids
        for sequence_id, start, stop in zip(outputs.ids, outputs.offsets, outputs.offsets[1:], strict=False):
            if sequence_id in running:
                sequence = running[sequence_id]
                sequence.output_token_ids += token_ids[start:stop]
                sequence.length += stop - start

    def _slice_seconds(self, decoding: list[Sequence]) -> float:
        """Slow passes mean a CPU, which also has to send each slice's chunk. So there a slice is longer."""
        pass_seconds = self._costs.seconds(1)
        seconds = min(max(SLICE_SECONDS, _SLICE_PASSES * pass_seconds), _MAX_SLICE_STRETCH * SLICE_SECONDS)
        if all(sequence.group.request.has_stop_strings for sequence in decoding):
            num_outputs = max((len(sequence.output_token_ids) for sequence in decoding), default=0)
            return min(seconds, _OVERRUN_SHARE * num_outputs * pass_seconds)
        return seconds

    def _affordable_choices(self, decoding: list[Sequence]) -> list[Sequence]:
        """One for each client, and others within the budget. Those that are behind go first, so all take turns."""
        firsts, others = _first_of_each_client(sorted(decoding, key=lambda sequence: len(sequence.output_token_ids)))
        seconds = self._budget_seconds
        for count, sequence in enumerate(others):
            seconds -= self._costs.sequence_seconds(sequence.length)
            if seconds < 0:
                return firsts + others[:count]
        return decoding

    def _add_prefills(self, step: Step, prefilling: list[Sequence], decoding: list[Sequence]) -> None:
        """The shortest prompt goes first in one step, so that it passes long ones, and the oldest in the next."""
        self._shortest_goes_first = not self._shortest_goes_first
        if self._shortest_goes_first:
            firsts, others = _first_of_each_client(sorted(prefilling, key=lambda sequence: sequence.num_pending_tokens))
            prefilling = firsts + others
        mean_length = sum(map(attrgetter("length"), decoding)) // max(1, len(decoding))
        seconds = max(self._budget_seconds, len(decoding) * self._costs.sequence_seconds(mean_length))
        spare_rows = self._max_rows - len(decoding)
        for sequence in prefilling:
            rows = min(sequence.num_pending_tokens, spare_rows)
            if step.is_shared:
                row_seconds = self._costs.row_seconds(sequence.num_computed_tokens)
                rows = min(rows, max(1, int(seconds / row_seconds)))
                seconds -= self._costs.sequence_seconds(sequence.num_computed_tokens) + (rows - 1) * row_seconds
            step.prefills[sequence.id] = rows
            spare_rows -= rows
            if not spare_rows or seconds <= 0:
                return


def _first_of_each_client(sequences: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
    """And the others, both in the given order."""
    firsts: dict[Client, Sequence] = {}
    others = []
    for sequence in sequences:
        if sequence.group.client in firsts:
            others.append(sequence)
        else:
            firsts[sequence.group.client] = sequence
    return list(firsts.values()), others
