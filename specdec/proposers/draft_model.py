"""Drafts with a smaller model, growing each tree where its confidence says a row will pay."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from specdec.engine.messages import DraftRequest, SequenceState
from specdec.engine.pages import PageTable
from specdec.engine.runner import Feed, ModelRunner
from specdec.proposers.calibration import Calibration
from specdec.proposers.tree import ROOT, DraftTree, Prices

_CHILDREN = 4
_CATCH_UP_PASSES = 8  # in one round, so that a long prompt does not stall the other streams
_FIRST_CHOICE = "first choice"
_FIRST_CHOICE_PRIOR = 0.7


@dataclass
class _Growth:
    """One sequence's tree. Kept until the next round, which shows what became of it."""

    request: DraftRequest
    sequence: SequenceState
    table: PageTable
    stem: int  # the sequence's length when the tree was planted
    max_depth: int
    tree: DraftTree = field(default_factory=DraftTree)
    kinds: list[list[Hashable]] = field(default_factory=list)  # of each node, for the calibration
    expanded: list[int] = field(default_factory=list)  # nodes that were run, in the order of their slots

    def leaves(self) -> list[int]:
        """The nodes that may still get children."""
        likeliest = self.tree.likeliest_first()[: self.request.max_nodes]
        leaves = [
            node for node in likeliest if node not in self.expanded and len(self.tree.path(node)) < self.max_depth
        ]
        return leaves[: self.request.max_nodes - 1 - len(self.expanded)]


class DraftModelProposer:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._calibration = Calibration()
        self._last: dict[int, _Growth] = {}

    def propose(
        self, requests: Sequence[DraftRequest], sequences: Mapping[int, SequenceState], prices: Prices
    ) -> dict[int, DraftTree]:
        planted = [self._plant(request, sequences[request.sequence_id]) for request in requests]
        growths = self._grow_roots([growth for growth in planted if growth])
        while leaves := self._leaves_worth_a_pass(growths, prices):
            self._grow(leaves)

        trees = {}
        for growth, nodes in zip(growths, self._worth_verifying(growths, prices), strict=True):
            self._last[growth.request.sequence_id] = growth
            trees[growth.request.sequence_id] = tree = growth.tree.subtree(nodes)
            self._runner.transfers.watch(growth.tree.token_ids, tree.token_ids)
        return trees

    def release(self, sequence_id: int) -> None:
        self._last.pop(sequence_id, None)
        self._runner.pages.release(sequence_id)

    def _plant(self, request: DraftRequest, sequence: SequenceState) -> _Growth | None:
        """None if the sequence is past the drafter's window, or its cache is full."""
        if last := self._last.pop(request.sequence_id, None):
            self._harvest(last)
        stem, table = len(sequence.token_ids), self._runner.pages.table(request.sequence_id)
        max_depth = min(request.max_depth, self._runner.context_length + 1 - stem)
        if max_depth < 1 or not table.reserve(stem + request.max_nodes - 1):
            self.release(request.sequence_id)
            return None
        return _Growth(request, sequence, table, stem, max_depth)

    def _harvest(self, growth: _Growth) -> None:
        """Learns from the tokens that followed a tree, and keeps the keys of the nodes that were right."""
        tree, following = growth.tree, growth.sequence.token_ids[growth.stem :]
        parent, path = ROOT, []
        for token_id in following:
            for node in range(len(tree)):
                for kind in growth.kinds[node] if tree.parents[node] == parent else ():
                    self._calibration.record(kind, tree.token_ids[node] == token_id)
            child = tree.child(parent, token_id)
            if child is None or child not in growth.expanded:
                break
            parent = child
            path.append(growth.expanded.index(child))
        # The newest token is always run again, for its logits.
        self._runner.keep_paths([(growth.table, path[: len(following) - 1])])

    def _grow_roots(self, growths: list[_Growth]) -> list[_Growth]:
        """Runs the tokens that the drafter has not seen. Returns the growths that reached their end."""
        waiting, rooted = sorted(growths, key=lambda growth: growth.stem - growth.table.length), []
        for _ in range(_CATCH_UP_PASSES):
            rows, feeds = self._runner.max_rows, []
            for growth in waiting:
                if count := min(rows, growth.stem - growth.table.length):
                    feeds.append(Feed(growth.sequence, growth.table, count))
                    rows -= count
            if not feeds:
                break
            done = [(growth, ROOT) for growth, feed in zip(waiting, feeds, strict=False) if feed.reaches_end]
            self._run(feeds, done)
            rooted += waiting[: len(done)]
            waiting = waiting[len(done) :]
        return rooted

    def _leaves_worth_a_pass(self, growths: list[_Growth], prices: Prices) -> list[tuple[_Growth, int]]:
        acceptance = self._calibration.chance(_FIRST_CHOICE, _FIRST_CHOICE_PRIOR)
        leaves = [(growth, node) for growth in growths for node in growth.leaves()]
        owed = [(growth, node) for growth, node in leaves if len(growth.tree) < growth.request.min_nodes]
        optional = [(growth, node) for growth, node in leaves if len(growth.tree) >= growth.request.min_nodes]

        have = [probability for growth in growths for probability in growth.tree.probabilities]
        hopes = [acceptance * growth.tree.probabilities[node] for growth, node in optional]
        count, gain = prices.best_deal(have + hopes)
        bar = sorted(have + hopes, reverse=True)[count - 1] if count else math.inf
        chosen = [leaf for leaf, hope in zip(optional, hopes, strict=True) if hope >= bar]
        cost = (0 if owed else prices.drafter_pass) + len(chosen) * prices.drafter_row
        pays = gain - prices.best_deal(have)[1] > cost
        return (owed + chosen if pays else owed)[: self._runner.max_rows]

    def _grow(self, leaves: list[tuple[_Growth, int]]) -> None:
        by_sequence: dict[int, list[tuple[_Growth, int]]] = {}
        for growth, node in leaves:
            growth.expanded.append(node)
            by_sequence.setdefault(growth.request.sequence_id, []).append((growth, node))
        feeds = []
        for group in by_sequence.values():
            growth = group[0][0]
            tree = growth.tree.subtree(growth.expanded)
            feeds.append(Feed(growth.sequence, growth.table, 0, tree, first_new_node=len(tree) - len(group)))
        self._run(feeds, [leaf for group in by_sequence.values() for leaf in group])

    def _run(self, feeds: list[Feed], parents: list[tuple[_Growth, int]]) -> None:
        """One pass, whose sampled rows give these parents their children."""
        candidates = self._runner.guess(feeds, _CHILDREN)
        acceptance = self._calibration.chance(_FIRST_CHOICE, _FIRST_CHOICE_PRIOR)
        for (growth, parent), guesses in zip(parents, candidates, strict=True):
            is_greedy = growth.sequence.sampling.temperature == 0
            for rank, (token_id, confidence) in enumerate(guesses[:1] if growth.request.is_chain else guesses):
                kind = (is_greedy, rank == 0, int(10 * confidence))
                growth.tree.add(token_id, parent, self._calibration.chance(kind, acceptance * confidence))
                growth.kinds.append([kind, _FIRST_CHOICE] if rank == 0 else [kind])

    @staticmethod
    def _worth_verifying(growths: list[_Growth], prices: Prices) -> list[list[int]]:
        """For each tree, its likeliest nodes: those that pay, and at least those that were asked for."""
        orders = [growth.tree.likeliest_first()[: growth.request.max_nodes] for growth in growths]
        pool = [
            (growths[index].tree.probabilities[node], index) for index, order in enumerate(orders) for node in order
        ]
        count, _ = prices.best_deal([probability for probability, _ in pool])
        owners = [index for _, index in sorted(pool, reverse=True)[:count]]
        return [
            order[: max(owners.count(index), growths[index].request.min_nodes)] for index, order in enumerate(orders)
        ]
