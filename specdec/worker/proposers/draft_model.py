"""Drafts with a cheaper model, growing each tree where its confidence says a row will pay.

Retrieved tokens go into the same tree. The model runs them as further rows of its passes, so one pass
can vouch for a whole copied phrase.
"""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from specdec.protocol.steps import DraftRequest, SequenceState
from specdec.protocol.trees import ROOT, DraftTree, Prices
from specdec.runtime.pages import PageTable
from specdec.runtime.runner import Feed, ModelRunner
from specdec.worker.proposers.caches import DraftCache
from specdec.worker.proposers.calibration import Estimate
from specdec.worker.proposers.growth import Growth, Guess
from specdec.worker.proposers.interface import Proposer
from specdec.worker.proposers.retrieval import RetrievalProposer

_CHILDREN = 4
_CATCH_UP_PASSES = 8  # in one round, so that a long prompt does not stall the other streams
_FIRST_CHOICE_PRIOR = 0.7
_CONFIDENCES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
# A pass is worth more than its average child: it also shows which children are sure, and only those get a row.
_OPTIMISM = 0.5
_SNUBBED = 0.1  # what is left of a retrieved token's chance when the model does not rank it


@dataclass(eq=False)
class _Draft:
    growth: Growth
    view: SequenceState
    table: PageTable

    @property
    def lag(self) -> int:
        return len(self.view.token_ids) - self.table.length

    def rows_to_encode(self) -> int:
        """The unseen rows up to the end of the next piece among them; 0 if there is none."""
        view, start = self.view, self.table.length
        if view.origins is None or start >= view.num_prompt_tokens:
            return 0
        for index in view.pieces_within(view.origins[start], view.origins[-1] + 1):
            position, piece = view.pieces[index]
            first, stop = np.searchsorted(view.origins, [position, position + piece.num_tokens])
            if first < stop:
                return int(stop) - start
        return 0

    def leaves(self) -> list[int]:
        """The nodes that the model may still run, parents first."""
        growth = self.growth
        leaves = [node for node in growth.likeliest() if node not in growth.expanded and growth.may_grow(node)]
        return leaves[: growth.request.max_nodes - 1 - len(growth.expanded)]


class DraftModelProposer(Proposer):
    def __init__(self, runner: ModelRunner, cache: DraftCache, retrieval: RetrievalProposer) -> None:
        self.runner = runner
        self._cache = cache
        self._retrieval = retrieval
        self._calibration = retrieval.calibration
        self._last: dict[int, Growth] = {}
        self.encoding: frozenset[int] = frozenset()  # of the last round's sequences, those with pieces left

    def propose(
        self, requests: Sequence[DraftRequest], sequences: Mapping[int, SequenceState], prices: Prices
    ) -> dict[int, DraftTree]:
        planted = [self._plant(request, sequences[request.sequence_id]) for request in requests]
        drafts = self._catch_up(self._encode([draft for draft in planted if draft]))
        while passengers := self._plan_pass(drafts, prices):
            self._run_pass(passengers)

        trees = {}
        for growth in (draft.growth for draft in drafts):
            self._last[growth.sequence.id], trees[growth.sequence.id] = growth, growth.tree.subtree(growth.likeliest())
            self.runner.transfers.watch(growth.tree.token_ids, trees[growth.sequence.id].token_ids)
        return trees

    def release(self, sequence_id: int) -> None:
        self._last.pop(sequence_id, None)
        self._cache.release(sequence_id)
        self._retrieval.release(sequence_id)

    def _plant(self, request: DraftRequest, sequence: SequenceState) -> _Draft | None:
        """None if the sequence is past the drafter's window, or its cache is full."""
        view = self._cache.view(sequence)
        if last := self._last.pop(sequence.id, None):
            # The newest token is always run again, for its logits.
            right = last.teach(self._calibration)[: len(sequence.token_ids) - last.stem - 1]
            self._cache.keep(view, [last.expanded.index(node) for node in right if node in last.expanded])
        length = len(view.token_ids)
        max_depth = min(request.max_depth, self.runner.context_length + 1 - length)
        if max_depth < 1 or not (table := self._cache.table(view, length + request.max_nodes - 1)):
            self._cache.release(sequence.id)
            return None
        return _Draft(Growth(request, sequence, max_depth), view, table)

    def _encode(self, drafts: list[_Draft]) -> list[_Draft]:
        """Runs one piece of one draft through the vision tower. Returns the drafts that have none left."""
        for draft in drafts:
            if rows := draft.rows_to_encode():
                self.runner.guess([Feed(draft.view, draft.table, min(rows, self.runner.max_rows))], 1)
                break
        self.encoding = frozenset(draft.view.id for draft in drafts if draft.rows_to_encode())
        return [draft for draft in drafts if draft.view.id not in self.encoding]

    def _catch_up(self, drafts: list[_Draft]) -> list[_Draft]:
        """Runs unseen tokens until the rest fit one pass. Returns the drafts that got so far."""
        drafts, max_rows = sorted(drafts, key=lambda draft: draft.lag), self.runner.max_rows
        for _ in range(_CATCH_UP_PASSES):
            rows, feeds = max_rows, []
            for draft in drafts:
                if count := min(rows, draft.lag - 1):
                    feeds.append(Feed(draft.view, draft.table, count))
                    rows -= count
            if sum(draft.lag for draft in drafts) <= max_rows:
                return drafts
            if feeds:
                self.runner.guess(feeds, 1)
        return [draft for draft in drafts if draft.lag == 1]

    def _plan_pass(self, drafts: list[_Draft], prices: Prices) -> list[tuple[_Draft, list[int]]]:
        """For each draft, the nodes to run next. Nothing once another pass would not pay."""
        for growth in (draft.growth for draft in drafts):
            if growth.request.retrieves and not growth.request.is_chain:
                self._retrieval.extend(growth, prices.cheapest_row)
        acceptance = {draft: self._first_choice(draft.growth).chance ** _OPTIMISM for draft in drafts}
        owed = [draft for draft in drafts if len(draft.growth.tree) < draft.growth.request.min_nodes]
        leaves = [(draft, node) for draft in drafts for node in draft.leaves()]
        have = [probability for draft in drafts for probability in draft.growth.tree.probabilities]
        hopes = [acceptance[draft] * _uncovered(draft.growth.tree, node) for draft, node in leaves]
        count, gain = prices.best_deal(have + hopes)

        # A retrieved node is worth a row for the verdict on its children, even if it can hope for no more.
        bar = max(sorted(have + hopes, reverse=True)[count - 1] if count else math.inf, prices.drafter_row)
        chosen = [
            (d, node) for d, node in leaves if d in owed or acceptance[d] * d.growth.tree.probabilities[node] >= bar
        ]
        lag = sum(draft.lag for draft in drafts)
        cost = (0 if lag or owed else prices.drafter_pass) + len(chosen) * prices.drafter_row
        if not lag and gain - prices.best_deal(have)[1] <= cost:
            chosen = [(draft, node) for draft, node in chosen if draft in owed]
        chosen = chosen[: self.runner.max_rows - lag]
        passengers = [(draft, [node for owner, node in chosen if owner is draft]) for draft in drafts]
        return [(draft, nodes) for draft, nodes in passengers if nodes or draft.lag]

    def _run_pass(self, passengers: list[tuple[_Draft, list[int]]]) -> None:
        feeds, parents = [], []
        for draft, nodes in passengers:
            growth, first_new_node = draft.growth, len(draft.growth.expanded)
            growth.expanded += nodes
            parents += [(growth, node) for node in ([ROOT, *nodes] if draft.lag else nodes)]
            feeds.append(Feed(draft.view, draft.table, draft.lag, growth.tree.subtree(growth.expanded), first_new_node))
        for (growth, parent), ranked in zip(parents, self.runner.guess(feeds, _CHILDREN), strict=True):
            retrieves = growth.request.retrieves and not growth.request.is_chain
            growth.offer(
                parent, self._weigh(growth, ranked, self._retrieval.look_up(growth, parent) if retrieves else [])
            )

    def _weigh(self, growth: Growth, ranked: list[tuple[int, float]], retrieved: list[Guess]) -> list[Guess]:
        """The model's tokens and the retrieved ones, each judged in the light of the other source."""
        estimate, any_first = partial(self._calibration.estimate, growth.sequence.id), self._first_choice(growth)
        if ranked and ranked[0][0] < 0:  # still on the device, so there is nothing to compare
            return [Guess(ranked[0][0], "drafter", any_first.chance, (any_first,))]
        is_greedy, unranked = growth.sequence.sampling.temperature == 0, {guess.token_id: guess for guess in retrieved}
        guesses = []
        for rank, (token_id, confidence) in enumerate(ranked):
            # A model that has read the text copies from it well enough, so agreement starts out as no evidence.
            found, is_first = unranked.pop(token_id, None), rank == 0
            features = ("drafter", is_first), (is_greedy, is_first, bisect(_CONFIDENCES, confidence))
            ours = estimate(confidence, *features, ("agreed", is_first, found and int(4 * found.chance)))
            taught = (ours, *[any_first] * is_first, *(found.estimates if found else ()))
            guesses.append(Guess(token_id, found.source if found else "drafter", ours.chance, taught))
        for found in unranked.values():
            ours = estimate(_SNUBBED * found.chance, "snubbed", ("snubbed", int(4 * found.chance)))
            guesses.append(Guess(found.token_id, found.source, ours.chance, (ours, *found.estimates)))
        return guesses

    def _first_choice(self, growth: Growth) -> Estimate:
        """Of the model's best token, before its confidence is known."""
        return self._calibration.estimate(growth.sequence.id, _FIRST_CHOICE_PRIOR, "first choice")


def _uncovered(tree: DraftTree, node: int) -> float:
    """The probability that decoding gets to this node and finds no child."""
    return max(0, tree.probabilities[node] - sum(tree.probabilities[child] for child in tree.children(node)))
