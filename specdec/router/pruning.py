"""SpecVLM in the router: which positions of a prompt its drafter sees."""

import numpy as np

from specdec.protocol.steps import SequenceState
from specdec.router.scheduler import Sequence
from specdec.router.token_selection import prune


def video_positions(sequence: SequenceState) -> np.ndarray:
    runs = [np.arange(start, start + piece.num_tokens) for start, piece in sequence.pieces if piece.is_video]
    return np.concatenate([np.empty(0, int), *runs])


def plan_pruning(sequence: Sequence, *, guided: bool) -> None:
    """Asks the prefill for scores, or prunes at once if they would not matter.

    `auto` keeps a clip's scores from an earlier question. Fresh ones would delay a first token that the cache has
    made quick, and would void the drafter's cached prefix.
    """
    positions, scores = video_positions(sequence), np.zeros(sequence.num_prompt_tokens)
    if not len(positions) or sequence.keep_ratio == 1:
        return
    remembered = [score for _, piece in sequence.pieces for score in piece.scores]
    if guided and sequence.speculation == "auto" and len(remembered) == len(positions):
        scores[positions] = remembered
    elif guided and sequence.keep_ratio > 0 and positions[-1] + 1 < sequence.num_prompt_tokens:
        sequence.scored_from = int(positions[-1]) + 1
        return
    _prune(sequence, scores)


def prune_by_scores(sequence: Sequence, scores: np.ndarray) -> np.ndarray:
    """`scores` has one for each position of the prompt. Returns the new `sequence.visible`."""
    for start, piece in sequence.pieces:
        if piece.is_video:
            piece.scores[:] = scores[start : start + piece.num_tokens].tolist()
    return _prune(sequence, scores)


def _prune(sequence: Sequence, scores: np.ndarray) -> np.ndarray:
    positions, is_visible = video_positions(sequence), np.ones(sequence.num_prompt_tokens, bool)
    is_visible[np.delete(positions, prune(scores[positions], sequence.keep_ratio).indices)] = False
    is_visible[-1] = True  # later tokens count on from it
    sequence.visible = np.flatnonzero(is_visible)
    return sequence.visible
