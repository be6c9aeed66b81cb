"""DSpark: DFlash's block, whose guesses each node corrects by its own token, and a learnt chance of acceptance."""

from torch import Tensor

from specdec.runtime.runner import Guesses
from specdec.worker.proposers.dflash import Block, DFlashProposer, Guesser, Parents


class DSparkProposer(DFlashProposer):
    kind = "DSpark"

    def _guesser(self, blocks: list[Block], hidden: Tensor, logits: Tensor) -> Guesser:
        runner = self._runner

        def guess(parents: Parents) -> list[Guesses]:
            paths = [(block.view, block.draft.tree.path(node)) for block, node in parents]
            rows = runner.transfers.upload([block.first_row + block.draft.depth(node) for block, node in parents])
            previous = [(path or view.token_ids)[-1] for view, path in paths]
            corrected = logits.index_select(0, rows)
            chances = runner.correct(corrected, hidden.index_select(0, rows), previous)
            guesses = runner.guesses_after(paths, corrected)
            return guesses if chances is None else list(map(_with_first_chance, guesses, chances.tolist()))

        return guess


def _with_first_chance(guesses: Guesses, chance: float) -> Guesses:
    """The others keep their shares of what is left."""
    if not guesses:
        return guesses
    (best, confidence), *others = guesses
    factor = (1 - chance) / max(1 - confidence, 1e-6)
    return [(best, chance), *((token_id, factor * other) for token_id, other in others)]
