"""Turns a model's guesses into candidates, with chances that the calibration has learnt."""

from bisect import bisect
from collections.abc import Hashable
from functools import partial

from specdec.runtime.runner import Guesses
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.calibration import Calibration, Estimate
from specdec.worker.proposers.draft import Candidate

_FIRST_CHOICE_PRIOR = 0.7
_LATER_CHOICE_PRIORS = (0.1, 0.05, 0.02)
_CONFIDENCES = (0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
_UNCONFIRMED = 0.1  # what is left of a looked-up token's chance when it is not among the model's best


class Scales:
    """For one sequence and round. `context` holds further features, such as a depth at which the model does worse."""

    def __init__(self, calibration: Calibration, sequence: SequenceState, *context: Hashable) -> None:
        self._estimate = partial(calibration.estimate, sequence.id)
        self._is_greedy = sequence.sampling.temperature == 0
        self._context = context
        self._by_place: list[Estimate] = []
        # Of the model's best token, before its confidence is known.
        self.first_choice = self._estimate(_FIRST_CHOICE_PRIOR, "first choice", *context)

    def weigh(self, guesses: Guesses, looked_up: list[Candidate]) -> list[Candidate]:
        """The model's tokens and the looked-up ones, each judged in the light of the other source."""
        if guesses and guesses[0][0] < 0:
            return self._weigh_unseen(guesses)
        unconfirmed = {candidate.token_id: candidate for candidate in looked_up}
        candidates = []
        for place, (token_id, confidence) in enumerate(guesses):
            is_first = place == 0
            twin = unconfirmed.pop(token_id, None)
            # A model that has read the text copies from it well enough, so agreement starts out as no evidence.
            agreement = ("agreed", is_first, _quartile(twin) if twin else None)
            sureness = (self._is_greedy, is_first, bisect(_CONFIDENCES, confidence))
            ours = self._estimate(confidence, ("drafter", is_first), sureness, agreement, *self._context)
            estimates = [ours]
            if is_first:
                estimates.append(self.first_choice)
            if twin:
                estimates += twin.estimates
            candidates.append(Candidate(token_id, twin.source if twin else "drafter", ours.chance, tuple(estimates)))
        for other in unconfirmed.values():
            ours = self._estimate(_UNCONFIRMED * other.chance, "unconfirmed", ("unconfirmed", _quartile(other)))
            candidates.append(Candidate(other.token_id, other.source, ours.chance, (ours, *other.estimates)))
        return candidates

    def _weigh_unseen(self, guesses: Guesses) -> list[Candidate]:
        """A token that is still on the device is known only by its place."""
        if len(self._by_place) < len(guesses):
            priors = _LATER_CHOICE_PRIORS[: len(guesses) - 1]
            self._by_place = [self.first_choice, *(self._estimate(prior, ("later choice", prior)) for prior in priors)]
        by_place = zip(guesses, self._by_place, strict=False)
        return [Candidate(token_id, "drafter", ours.chance, (ours,)) for (token_id, _), ours in by_place]


def _quartile(candidate: Candidate) -> int:
    return int(4 * candidate.chance)
