"""One step of a verifier while it runs: what is left of the router's grant, and the result so far."""

import time
from collections.abc import Mapping
from dataclasses import replace

from specdec.errors import SpecdecError
from specdec.protocol.outputs import VERIFIER, Output
from specdec.protocol.pages import PAGE_SIZE, pages_for
from specdec.protocol.steps import DraftPlan, Step, StepResult
from specdec.runtime.sequences import SequenceState
from specdec.worker.verification import Acceptance


class TimeSlice:
    def __init__(self, step: Step, sequences: Mapping[int, SequenceState], context_length: int) -> None:
        self.step = step
        self.result = StepResult()
        self.scheduled = {sequence_id: sequences[sequence_id] for sequence_id in step.rows}  # until they end
        self._context_length = context_length
        self._deadline = time.perf_counter() + step.seconds
        self._spare_pages = step.spare_pages

    @property
    def is_over(self) -> bool:
        has_lost_a_sequence = len(self.scheduled) < len(self.step.rows)
        is_used_up = self._spare_pages < 0 or time.perf_counter() >= self._deadline
        return not self.scheduled or has_lost_a_sequence or is_used_up

    def fit(self, plan: DraftPlan | None) -> DraftPlan | None:
        """Cuts the drafts down to the rows and pages that are spare. A draft never preempts."""
        if not plan:
            return None
        spare_rows = self.step.spare_rows
        spare_pages = max(0, self._spare_pages)
        granted = []
        for index, request in enumerate(plan.requests):
            length = len(self.scheduled[request.sequence_id].token_ids)
            room = (pages_for(length) + spare_pages) * PAGE_SIZE - length
            num_unserved = len(plan.requests) - index
            fair_share = (spare_rows + num_unserved - 1) // num_unserved
            nodes = min(request.max_nodes, room, fair_share)
            if nodes == request.max_nodes:
                granted.append(request)
            elif nodes:
                granted.append(replace(request, max_nodes=nodes, min_nodes=min(request.min_nodes, nodes)))
            spare_rows -= nodes
            spare_pages -= pages_for(length + nodes) - pages_for(length)
        return DraftPlan(granted, plan.prices, plan.max_catch_up_rows) if granted else None

    def add(self, acceptance: Acceptance) -> None:
        """Takes a sequence's new tokens, up to the one that ends it."""
        sequence = acceptance.entry.sequence
        tree = acceptance.entry.tree
        length = len(sequence.token_ids)
        self._spare_pages -= pages_for(length) - pages_for(length - len(acceptance.token_ids))

        output = self.result.outputs.get(sequence.id)
        if not output:
            output = self.result.outputs[sequence.id] = Output()
        output.num_drafted.append(len(tree))
        statistics = self.result.statistics
        for source, path in zip(tree.sources, acceptance.entry.paths[1:], strict=True):
            statistics.drafted[source, len(path)] += 1

        sources = [tree.sources[node] for node in acceptance.nodes] + [VERIFIER]
        for index, token_id in enumerate(acceptance.token_ids):
            output.token_ids.append(token_id)
            statistics.num_tokens += 1
            output.sources.append(sources[index])
            output.logprobs += acceptance.logprobs[index : index + 1]
            if sources[index] != VERIFIER:
                statistics.accepted[sources[index], index + 1] += 1
            if token_id in sequence.sampling.stop_token_ids:
                output.finish_reason = "stop"
                break
        if not output.finish_reason and length >= min(sequence.max_length, self._context_length):
            output.finish_reason = "length"
        if output.finish_reason:
            del self.scheduled[sequence.id]

    def fail(self, sequence: SequenceState, error: SpecdecError) -> None:
        self.result.errors[sequence.id] = error
        del self.scheduled[sequence.id]
