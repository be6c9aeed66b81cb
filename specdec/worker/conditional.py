"""AASD's conditional verification: which token of the prompt a row favours."""

from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.ngrams import NgramIndexes

_MIN_MATCH = 2


def favoured_token(ngrams: NgramIndexes, sequence: SequenceState, path: list[int]) -> int | None:
    """What follows the longest match in the prompt: a function of the text alone, whatever was drafted."""
    matches = ngrams.matches(sequence, path, in_prompt_only=True)
    if not matches or matches[0].length < _MIN_MATCH:
        return None
    token_id = sequence.token_ids[matches[0].position]
    return None if token_id in sequence.sampling.stop_token_ids else token_id
