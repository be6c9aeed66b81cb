"""Warns of a head that is hardly ever right. The replies stay exact, so nothing else would show it."""

import logging

from specdec.runtime.heads import HeadRunner
from specdec.runtime.runner import Guesses
from specdec.worker.proposers.draft import Draft

logger = logging.getLogger("specdec")

_LEAST_ROUNDS = 32  # `auto` gives up on a useless head soon after
_LEAST_SHARE = 0.15  # a head that suits its verifier is right in about half of its first guesses, or more


class FirstGuesses:
    def __init__(self, runner: HeadRunner) -> None:
        self._runner = runner
        self._open: dict[int, tuple[Draft, list[int]]] = {}
        self._num_right = 0
        self._num_rounds = 0
        self._has_warned = False

    def add(self, draft: Draft, guesses: Guesses) -> None:
        self.release(draft.sequence.id)
        if guesses:
            best = [guesses[0][0]]
            self._runner.transfers.watch(best)
            self._open[draft.sequence.id] = draft, best

    def release(self, sequence_id: int) -> None:
        """Scores its last guess, if that has been verified."""
        if sequence_id not in self._open:
            return
        draft, best = self._open.pop(sequence_id)
        followed = draft.sequence.token_ids[draft.root_length : draft.root_length + 1]
        self._num_rounds += len(followed)
        self._num_right += followed == best
        is_poor = self._num_rounds >= _LEAST_ROUNDS and self._num_right < _LEAST_SHARE * self._num_rounds
        if is_poor and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the %s head was right in %d of its %d first guesses, so it was probably trained for another verifier; "
                "replies are still exact, but slower than they could be",
                *(self._runner.decoder.spec.kind, self._num_right, self._num_rounds),
            )
