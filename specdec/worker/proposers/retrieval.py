"""AASD: drafts what followed the same words earlier, and beside it what the model would rather have said there."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from specdec.protocol.steps import DraftRequest, SequenceState
from specdec.protocol.trees import ROOT, DraftTree, Prices
from specdec.worker.proposers.calibration import Calibration
from specdec.worker.proposers.growth import Growth, Guess
from specdec.worker.proposers.interface import Proposer
from specdec.worker.proposers.ngrams import Match, NgramIndex

# The model's best tokens for a position of the sequence, best first; none if they were not kept.
Predictions = Callable[[SequenceState, int], list[int]]

_RIVALS = 3  # distinct continuations of one node
_SIBLINGS = 2
_LEAST_LIKELY = 0.02
# By the match's length: where the calibration starts from.
_LENGTHS = (1, 2, 3, 4, 6, 9)
_PRIORS = (0.2, 0.4, 0.55, 0.65, 0.75, 0.88)
_MIN_CONDITIONAL_MATCH = 2


class RetrievalProposer(Proposer):
    def __init__(self, predictions: Predictions | None = None) -> None:
        self.calibration = Calibration()
        self._predictions = predictions
        self._indexes: dict[int, NgramIndex] = {}
        self._prompt_indexes: dict[int, NgramIndex] = {}
        self._last: dict[int, Growth] = {}

    def propose(
        self, requests: Sequence[DraftRequest], sequences: Mapping[int, SequenceState], prices: Prices
    ) -> dict[int, DraftTree]:
        trees, floor = {}, prices.cheapest_row
        for request in requests:
            if last := self._last.get(request.sequence_id):
                last.teach(self.calibration)
            growth = Growth(request, sequences[request.sequence_id], request.max_depth)
            self.extend(growth, floor)
            self._last[request.sequence_id] = growth
            trees[request.sequence_id] = growth.tree.subtree(growth.likeliest())
        return trees

    def release(self, sequence_id: int) -> None:
        for entries in self._indexes, self._prompt_indexes, self._last:
            entries.pop(sequence_id, None)
        self.calibration.release(sequence_id)

    def extend(self, growth: Growth, floor: float) -> None:
        """Grows the tree, likeliest node first, while a child could reach the probability `floor`."""
        while True:
            is_owed = len(growth.tree) < growth.request.min_nodes
            fresh = (n for n in (ROOT, *growth.likeliest()) if n not in growth.retrieved and growth.may_grow(n))
            node = next(fresh, None)
            if node is None or not (is_owed or growth.tree.probability(node) >= max(floor, _LEAST_LIKELY)):
                return
            growth.offer(node, self.look_up(growth, node))

    def look_up(self, growth: Growth, node: int) -> list[Guess]:
        if node not in growth.retrieved:
            growth.retrieved[node] = self._guesses(growth.sequence, growth.tree.path(node))
        return growth.retrieved[node]

    def prompt_continuation(self, sequence: SequenceState, path: list[int]) -> int | None:
        """The token that conditional verification favours: a function of the text alone, whatever was drafted."""
        if sequence.id not in self._prompt_indexes:
            self._prompt_indexes[sequence.id] = NgramIndex(sequence.token_ids, sequence.num_prompt_tokens)
        for length, position in self._prompt_indexes[sequence.id].matches(path)[:1]:
            token_id = sequence.token_ids[position]
            if length >= _MIN_CONDITIONAL_MATCH and token_id not in sequence.sampling.stop_token_ids:
                return token_id
        return None

    def _guesses(self, sequence: SequenceState, path: list[int]) -> list[Guess]:
        if sequence.id not in self._indexes:
            self._indexes[sequence.id] = NgramIndex(sequence.token_ids)
        best: dict[int, Match] = {}
        for match in self._indexes[sequence.id].matches(path):
            best.setdefault(sequence.token_ids[match.position], match)

        sampling, guesses = sequence.sampling, {}
        estimate = partial(self.calibration.estimate, sequence.id)
        style = (sampling.temperature == 0, sampling.conditional is not None)
        for rank, (token_id, match) in enumerate(list(best.items())[:_RIVALS]):
            grade = bisect_right(_LENGTHS, match.length) - 1
            preferred = self._preferred(sequence, match.position)
            # 0 for the only continuation, 1 for the best of several, 2 for the rest.
            standing = 2 if rank else int(len(best) > 1)
            prior = _PRIORS[grade] * (1, 0.9, 0.3)[standing] * (0.7 if preferred else 1)
            alignment = None if preferred is None else len(preferred)
            found = estimate(prior, "retrieval", (style, "length", grade), ("standing", standing), ("rank", alignment))
            guesses[token_id] = Guess(token_id, "retrieval", found.chance, (found,))
            for place, sibling in enumerate((preferred or [])[:_SIBLINGS]):
                if sibling not in best and sibling not in guesses:
                    prior = 0.2 / (1 + 2 * place) / (1 + rank)
                    found = estimate(prior, "alignment", (style, "sibling", grade), ("place", place, rank > 0))
                    guesses[sibling] = Guess(sibling, "alignment", found.chance, (found,))
        return list(guesses.values())

    def _preferred(self, sequence: SequenceState, position: int) -> list[int] | None:
        """The tokens that the model ranked above the one at `position`, if that is known."""
        ranked = self._predictions(sequence, position) if self._predictions and sequence.aligns else []
        if not ranked:
            return None
        return (
            ranked[: ranked.index(sequence.token_ids[position])] if sequence.token_ids[position] in ranked else ranked
        )
