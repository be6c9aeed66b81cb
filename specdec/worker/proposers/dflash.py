"""DFlash: one pass guesses a whole block of positions. The likeliest paths through those guesses are the tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from specdec.protocol.prices import Prices
from specdec.protocol.steps import DraftPlan
from specdec.protocol.trees import ROOT
from specdec.runtime.heads import BlockRunner
from specdec.runtime.runner import Guesses
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.caches import HeadCache
from specdec.worker.proposers.catch_up import catch_up, views_that_fit
from specdec.worker.proposers.draft import Draft
from specdec.worker.proposers.interface import Lookups, Proposer, Resources
from specdec.worker.proposers.watch import FirstGuesses
from specdec.worker.proposers.weighing import Scales


@dataclass(eq=False)
class Block:
    draft: Draft
    view: SequenceState
    first_row: int = 0  # of its guesses in the pass
    expanded: set[int] = field(default_factory=set)


Parents = list[tuple[Block, int]]  # nodes, with those of one block together
Guesser = Callable[[Parents], list[Guesses]]


class DFlashProposer(Proposer):
    kind = "DFlash"

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        assert isinstance(resources.draft_runner, BlockRunner)
        self._runner = resources.draft_runner
        self._cache = HeadCache(self._runner)
        self._first_guesses = FirstGuesses(self._runner)

    @classmethod
    def is_available(cls, resources: Resources) -> bool:
        runner = resources.draft_runner
        return isinstance(runner, BlockRunner) and runner.decoder.spec.kind == cls.kind

    def run_model(self, drafts: Sequence[Draft], plan: DraftPlan, lookups: Lookups) -> None:
        runner = self._runner
        views = views_that_fit(runner, self._cache, drafts)
        ready = catch_up(runner, self._cache, list(views.values()), plan.max_catch_up_rows, max_lag=1)
        tables = {}
        for draft, view in views.items():
            num_slots = len(view.token_ids) - 1 + runner.block_size
            if view.id in ready and (table := self._cache.table(view, num_slots)):
                tables[Block(draft, view)] = table

        waiting = list(tables)
        per_pass = runner.max_rows // runner.block_size
        for start in range(0, len(waiting), per_pass):
            blocks = waiting[start : start + per_pass]
            for index, block in enumerate(blocks):
                block.first_row = index * runner.depth
                block.draft.has_run_model = True
            hidden, logits = runner.run_blocks([(block.view, tables[block]) for block in blocks])
            self._grow(blocks, self._guesser(blocks, hidden, logits), plan.prices, lookups)
            for block in blocks:
                self._cache.keep(block.view, [])

    def release(self, sequence_id: int) -> None:
        self._cache.release(sequence_id)
        self._first_guesses.release(sequence_id)

    def _guesser(self, blocks: list[Block], hidden: Tensor, logits: Tensor) -> Guesser:
        """The guesses depend on the depth alone. Penalties take the tokens on the way for masks."""
        mask = self._runner.decoder.spec.mask_token_id
        paths = [(block.view, [mask] * depth) for block in blocks for depth in range(self._runner.depth)]
        by_row = self._runner.guesses_after(paths, logits)
        return lambda parents: [by_row[block.first_row + block.draft.depth(node)] for block, node in parents]

    def _grow(self, blocks: list[Block], guess: Guesser, prices: Prices, lookups: Lookups) -> None:
        """A level at a time. It costs no further pass, so it goes on while a child could pay for its row."""
        parents = [(block, ROOT) for block in blocks]
        while parents:
            for (block, node), guesses in zip(parents, guess(parents), strict=True):
                draft = block.draft
                if node == ROOT:
                    self._first_guesses.add(draft, guesses)
                scales = Scales(self.resources.calibration, block.view, ("depth", draft.depth(node)))
                looked_up = lookups.candidates(draft, node) if draft.mixes_lookups else []
                draft.add_children(node, scales.weigh(guesses, looked_up))
                block.expanded.add(node)
            parents = [(block, node) for block in blocks for node in self._worth_expanding(block, prices)]
        for block in blocks:
            if block.draft.mixes_lookups:  # a copied phrase may go on past the block
                lookups.extend(block.draft, prices.cheapest_row)

    def _worth_expanding(self, block: Block, prices: Prices) -> list[int]:
        draft = block.draft
        leaves = [node for node in draft.leaves(block.expanded) if draft.depth(node) < self._runner.depth]
        return [node for node in leaves if draft.is_too_small or draft.tree.probability(node) >= prices.cheapest_row]
