"""Drafts with a cheaper model, growing each tree where its confidence says a row will pay.

Looked-up tokens go into the same tree. The model runs them as further rows of its passes, so one pass
can vouch for a whole copied phrase.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from specdec.protocol.prices import Prices
from specdec.protocol.steps import DraftPlan
from specdec.protocol.trees import ROOT
from specdec.runtime.batch import BatchEntry
from specdec.runtime.page_table import PageTable
from specdec.runtime.runner import Guesses
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.caches import BorrowedCache, DraftCache, OwnCache
from specdec.worker.proposers.catch_up import catch_up, views_that_fit
from specdec.worker.proposers.draft import Draft
from specdec.worker.proposers.interface import Lookups, Proposer, Resources
from specdec.worker.proposers.weighing import Scales

# A pass is worth more than its average child: it also shows which children are sure, and only those get a row.
_OPTIMISM = 0.5


@dataclass(eq=False)
class ModelDraft:
    """A draft, and where the model stands in it."""

    draft: Draft
    view: SequenceState
    table: PageTable
    scales: Scales
    expanded: list[int] = field(default_factory=list)  # the nodes that the model has run, in the order of their slots

    @property
    def lag(self) -> int:
        return len(self.view.token_ids) - self.table.length


class DraftModelProposer(Proposer):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        assert resources.draft_runner
        self._runner = resources.draft_runner
        self._cache: DraftCache = BorrowedCache(self._runner) if resources.shares_cache else OwnCache(self._runner)
        self._latest: dict[int, ModelDraft] = {}

    @classmethod
    def is_available(cls, resources: Resources) -> bool:
        return resources.draft_runner is not None and not resources.draft_runner.decoder.architecture.head

    def run_model(self, drafts: Sequence[Draft], plan: DraftPlan, lookups: Lookups) -> None:
        states = self._begin(drafts, plan.max_catch_up_rows)
        while True:
            for state in states:
                if state.draft.mixes_lookups:
                    lookups.extend(state.draft, plan.prices.cheapest_row)
            scheduled = self._schedule_pass(states, plan.prices)
            if not scheduled:
                return
            self._run_pass(scheduled, lookups)

    def release(self, sequence_id: int) -> None:
        self._latest.pop(sequence_id, None)
        self._cache.release(sequence_id)

    def _begin(self, drafts: Sequence[Draft], max_catch_up_rows: int) -> list[ModelDraft]:
        """Leaves out a sequence that does not fit, or is still being read."""
        for draft in drafts:
            self._keep_right_nodes(draft.sequence)
        views = views_that_fit(self._runner, self._cache, drafts)
        ready = catch_up(self._runner, self._cache, list(views.values()), max_catch_up_rows)
        states = []
        for draft, view in views.items():
            length = len(view.token_ids)
            table = self._cache.table(view, length + draft.request.max_nodes - 1) if view.id in ready else None
            if table:
                draft.max_depth = min(draft.max_depth, self._runner.context_length + 1 - length)
                draft.has_run_model = True
                self._latest[view.id] = ModelDraft(draft, view, table, Scales(self.resources.calibration, view))
                states.append(self._latest[view.id])
        return states

    def _keep_right_nodes(self, sequence: SequenceState) -> None:
        state = self._latest.pop(sequence.id, None)
        if not state:
            return
        num_new_tokens = len(state.draft.sequence.token_ids) - state.draft.root_length
        if not num_new_tokens:  # the draft was never verified, and its root has to run again
            state.table.length -= 1
            return
        # The newest token always runs again, for its logits.
        right = state.draft.right_nodes()[: num_new_tokens - 1]
        view = self._cache.view(sequence)
        self._cache.keep(view, [state.expanded.index(node) for node in right if node in state.expanded])

    def _leaves(self, state: ModelDraft) -> list[int]:
        """The nodes that the model may still run, parents first."""
        draft = state.draft
        leaves = draft.leaves(state.expanded)
        num_free_slots = draft.request.max_nodes - 1 - len(state.expanded)
        return [node for node in leaves if self._may_run(state, node)][:num_free_slots]

    def _may_run(self, state: ModelDraft, node: int) -> bool:
        return True

    def _on_first_guesses(self, state: ModelDraft, guesses: Guesses) -> None:
        pass

    def _schedule_pass(self, states: list[ModelDraft], prices: Prices) -> dict[ModelDraft, list[int]]:
        """For each draft, the nodes to run next. Nothing once another pass would not pay."""
        leaves = [(state, node) for state in states for node in self._leaves(state)]
        hit_rates = {state: state.scales.first_choice.chance**_OPTIMISM for state in states}
        present = [probability for state in states for probability in state.draft.tree.probabilities]
        hoped_for = [hit_rates[state] * state.draft.uncovered(node) for state, node in leaves]
        likeliest = sorted(present + hoped_for, reverse=True)
        deal = prices.best_deal(likeliest)

        # A looked-up node is worth a row for the scores of its children, even if it can hope for no more.
        least_verified = likeliest[deal.num_nodes - 1] if deal.num_nodes else math.inf
        threshold = max(least_verified, prices.drafter_row)
        chosen = [
            (state, node)
            for state, node in leaves
            if state.draft.is_too_small or hit_rates[state] * state.draft.tree.probabilities[node] >= threshold
        ]
        lag = sum(state.lag for state in states)
        if chosen and not lag:
            is_due_anyway = any(state.draft.is_too_small for state in states)
            price = len(chosen) * prices.drafter_row + (0 if is_due_anyway else prices.drafter_pass)
            if deal.gain - prices.best_deal(present).gain <= price:
                chosen = [(state, node) for state, node in chosen if state.draft.is_too_small]

        scheduled: dict[ModelDraft, list[int]] = {state: [] for state in states if state.lag}
        for state, node in chosen[: self._runner.max_rows - lag]:
            scheduled.setdefault(state, []).append(node)
        return scheduled

    def _run_pass(self, scheduled: dict[ModelDraft, list[int]], lookups: Lookups) -> None:
        batch = []
        parents = []
        for state, nodes in scheduled.items():
            first_new_node = len(state.expanded)
            state.expanded += nodes
            parents += [(state, node) for node in ([ROOT, *nodes] if state.lag else nodes)]
            tree = state.draft.tree.subtree(state.expanded)
            batch.append(BatchEntry(state.view, state.table, state.lag, tree, first_new_node))
        for (state, parent), guesses in zip(parents, self._runner.guess(batch), strict=True):
            looked_up = lookups.candidates(state.draft, parent) if state.draft.mixes_lookups else []
            if parent == ROOT:
                self._on_first_guesses(state, guesses)
            if state.draft.request.is_chain:
                guesses = guesses[:1]
            state.draft.add_children(parent, state.scales.weigh(guesses, looked_up))
