"""Drafts with a cheaper model, growing each tree where its confidence says a row will pay.

Looked-up tokens go into the same tree. The model runs them as further rows of its passes, so one pass
can vouch for a whole copied phrase.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from specdec.protocol.prices import Prices
from specdec.protocol.steps import DraftPlan
from specdec.protocol.trees import ROOT
from specdec.runtime.batch import BatchEntry
from specdec.runtime.page_table import PageTable
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.caches import BorrowedCache, DraftCache, OwnCache
from specdec.worker.proposers.calibration import Estimate
from specdec.worker.proposers.catch_up import catch_up
from specdec.worker.proposers.draft import Candidate, Draft
from specdec.worker.proposers.interface import Lookups, Proposer, Resources

_FIRST_CHOICE_PRIOR = 0.7
_LATER_CHOICE_PRIORS = (0.1, 0.05, 0.02)
_CONFIDENCES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
# A pass is worth more than its average child: it also shows which children are sure, and only those get a row.
_OPTIMISM = 0.5
_UNCONFIRMED = 0.1  # what is left of a looked-up token's chance when it is not among the model's best


@dataclass(eq=False)
class _ModelDraft:
    """A draft, and where the model stands in it."""

    draft: Draft
    view: SequenceState
    table: PageTable
    first_choice: Estimate  # of the model's best token, before its confidence is known
    expanded: list[int] = field(default_factory=list)  # the nodes that the model has run, in the order of their slots

    @property
    def lag(self) -> int:
        return len(self.view.token_ids) - self.table.length

    @property
    def uses_lookups(self) -> bool:
        return self.draft.request.uses_lookups and not self.draft.request.is_chain

    def leaves(self) -> list[int]:
        """The nodes that the model may still run, parents first."""
        draft = self.draft
        leaves = [node for node in draft.likeliest() if node not in self.expanded and draft.may_grow(node)]
        num_free_slots = draft.request.max_nodes - 1 - len(self.expanded)
        return leaves[:num_free_slots]


class DraftModelProposer(Proposer):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        assert resources.draft_runner
        self._runner = resources.draft_runner
        self._cache: DraftCache = BorrowedCache(self._runner) if resources.shares_cache else OwnCache(self._runner)
        self._latest: dict[int, _ModelDraft] = {}

    @classmethod
    def is_available(cls, resources: Resources) -> bool:
        return resources.draft_runner is not None

    def run_model(self, drafts: Sequence[Draft], plan: DraftPlan, lookups: Lookups) -> None:
        states = self._begin(drafts, plan.max_catch_up_rows)
        while True:
            for state in states:
                if state.uses_lookups:
                    lookups.extend(state.draft, plan.prices.cheapest_row)
            scheduled = self._schedule_pass(states, plan.prices)
            if not scheduled:
                return
            self._run_pass(scheduled, lookups)

    def release(self, sequence_id: int) -> None:
        self._latest.pop(sequence_id, None)
        self._cache.release(sequence_id)

    def _begin(self, drafts: Sequence[Draft], max_catch_up_rows: int) -> list[_ModelDraft]:
        """Leaves out a sequence that is past the model's window, does not fit its cache, or is still being read."""
        views = {}
        for draft in drafts:
            view = self._cache.view(draft.sequence)
            self._keep_right_nodes(view)
            self._cache.lag(view)  # claims its cached pages, before anyone's fresh ones can evict them
            if len(view.token_ids) <= self._runner.context_length and self._cache.has_room_for(view):
                views[draft] = view
            else:
                self._cache.release(view.id)
        if not views:
            return []

        ready = catch_up(self._runner, self._cache, list(views.values()), max_catch_up_rows)
        states = []
        for draft, view in views.items():
            length = len(view.token_ids)
            table = self._cache.table(view, length + draft.request.max_nodes - 1) if view.id in ready else None
            if table:
                draft.max_depth = min(draft.max_depth, self._runner.context_length + 1 - length)
                draft.has_run_model = True
                first_choice = self.resources.calibration.estimate(view.id, _FIRST_CHOICE_PRIOR, "first choice")
                self._latest[view.id] = _ModelDraft(draft, view, table, first_choice)
                states.append(self._latest[view.id])
        return states

    def _keep_right_nodes(self, view: SequenceState) -> None:
        state = self._latest.pop(view.id, None)
        if not state:
            return
        num_new_tokens = len(state.draft.sequence.token_ids) - state.draft.root_length
        if not num_new_tokens:  # the draft was never verified, and its root has to run again
            state.table.length -= 1
            return
        # The newest token always runs again, for its logits.
        right = state.draft.right_nodes()[: num_new_tokens - 1]
        self._cache.keep(view, [state.expanded.index(node) for node in right if node in state.expanded])

    def _schedule_pass(self, states: list[_ModelDraft], prices: Prices) -> dict[_ModelDraft, list[int]]:
        """For each draft, the nodes to run next. Nothing once another pass would not pay."""
        leaves = [(state, node) for state in states for node in state.leaves()]
        hit_rates = {state: state.first_choice.chance**_OPTIMISM for state in states}
        present = [probability for state in states for probability in state.draft.tree.probabilities]
        hoped_for = [hit_rates[state] * state.draft.uncovered(node) for state, node in leaves]
        likeliest = sorted(present + hoped_for, reverse=True)
        deal = prices.best_deal(likeliest)

        # A looked-up node is worth a row for the verdict on its children, even if it can hope for no more.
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

        scheduled: dict[_ModelDraft, list[int]] = {state: [] for state in states if state.lag}
        for state, node in chosen[: self._runner.max_rows - lag]:
            scheduled.setdefault(state, []).append(node)
        return scheduled

    def _run_pass(self, scheduled: dict[_ModelDraft, list[int]], lookups: Lookups) -> None:
        batch = []
        parents = []
        for state, nodes in scheduled.items():
            first_new_node = len(state.expanded)
            state.expanded += nodes
            parents += [(state, node) for node in ([ROOT, *nodes] if state.lag else nodes)]
            tree = state.draft.tree.subtree(state.expanded)
            batch.append(BatchEntry(state.view, state.table, state.lag, tree, first_new_node))
        for (state, parent), guesses in zip(parents, self._runner.guess(batch), strict=True):
            looked_up = lookups.candidates(state.draft, parent) if state.uses_lookups else []
            state.draft.add_children(parent, self._weigh(state, guesses, looked_up))

    def _weigh(
        self, state: _ModelDraft, guesses: list[tuple[int, float]], looked_up: list[Candidate]
    ) -> list[Candidate]:
        """The model's tokens and the looked-up ones, each judged in the light of the other source."""
        is_on_device = bool(guesses) and guesses[0][0] < 0
        estimate = partial(self.resources.calibration.estimate, state.view.id)
        if is_on_device:  # so a token is known only by its place
            later = [estimate(prior, ("later choice", prior)) for prior in _LATER_CHOICE_PRIORS]
            by_place = zip(guesses, [state.first_choice, *later], strict=False)
            return [Candidate(token_id, "drafter", ours.chance, (ours,)) for (token_id, _), ours in by_place]

        is_greedy = state.view.sampling.temperature == 0
        unconfirmed = {candidate.token_id: candidate for candidate in looked_up}
        candidates = []
        for place, (token_id, confidence) in enumerate(guesses):
            is_first = place == 0
            twin = unconfirmed.pop(token_id, None)
            # A model that has read the text copies from it well enough, so agreement starts out as no evidence.
            agreement = ("agreed", is_first, _quartile(twin) if twin else None)
            sureness = (is_greedy, is_first, bisect(_CONFIDENCES, confidence))
            ours = estimate(confidence, ("drafter", is_first), sureness, agreement)
            estimates = [ours]
            if is_first:
                estimates.append(state.first_choice)
            if twin:
                estimates += twin.estimates
            candidates.append(Candidate(token_id, twin.source if twin else "drafter", ours.chance, tuple(estimates)))
        for other in unconfirmed.values():
            ours = estimate(_UNCONFIRMED * other.chance, "unconfirmed", ("unconfirmed", _quartile(other)))
            candidates.append(Candidate(other.token_id, other.source, ours.chance, (ours, *other.estimates)))
        return candidates


def _quartile(candidate: Candidate) -> int:
    return int(4 * candidate.chance)
