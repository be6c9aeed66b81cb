"""AASD: drafts what followed the same words earlier, and beside it what the model would rather have said there."""

from bisect import bisect_right
from functools import partial

from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.draft import Candidate
from specdec.worker.proposers.interface import Proposer
from specdec.worker.proposers.ngrams import Match

_RIVALS = 3  # distinct continuations of one node
_SIBLINGS = 2

# Where the calibration starts from: by the match's length, and by how it stands among its rivals.
_LENGTHS = (1, 2, 3, 4, 6, 9)
_PRIORS = (0.2, 0.4, 0.55, 0.65, 0.75, 0.88)
_STANDINGS = {"only": 1, "best": 0.9, "other": 0.3}
_OUTRANKED = 0.7  # what is left of a prior if the model would rather have said something else
_SIBLING_PRIORS = (0.2, 0.2 / 3)


class RetrievalProposer(Proposer):
    def look_up(self, sequence: SequenceState, path: list[int]) -> list[Candidate]:
        best: dict[int, Match] = {}
        for match in self.resources.ngrams.matches(sequence, path):
            best.setdefault(sequence.token_ids[match.position], match)

        estimate = partial(self.resources.calibration.estimate, sequence.id)
        style = (sequence.sampling.temperature == 0, sequence.sampling.conditional is not None)
        candidates: dict[int, Candidate] = {}
        for place, (token_id, match) in enumerate(list(best.items())[:_RIVALS]):
            grade = bisect_right(_LENGTHS, match.length) - 1
            standing = "other" if place else "best" if len(best) > 1 else "only"
            preferred = self._preferred(sequence, match.position)
            num_preferred = None if preferred is None else len(preferred)
            prior = _PRIORS[grade] * _STANDINGS[standing] * (_OUTRANKED if preferred else 1)
            found = estimate(prior, "retrieval", (style, "length", grade), standing, ("outranked", num_preferred))
            candidates[token_id] = Candidate(token_id, "retrieval", found.chance, (found,))

            for order, sibling in enumerate((preferred or [])[:_SIBLINGS]):
                if sibling not in best and sibling not in candidates:
                    prior = _SIBLING_PRIORS[order] / (1 + place)
                    found = estimate(prior, "alignment", (style, "sibling", grade), ("order", order, place > 0))
                    candidates[sibling] = Candidate(sibling, "alignment", found.chance, (found,))
        return list(candidates.values())

    def _preferred(self, sequence: SequenceState, position: int) -> list[int] | None:
        """The tokens that the model put above the one at `position`, if that is known."""
        if not (self.resources.predictions and sequence.drafting.aligns):
            return None
        predicted = self.resources.predictions(sequence, position)
        actual = sequence.token_ids[position]
        if actual in predicted:
            return predicted[: predicted.index(actual)]
        return predicted or None
