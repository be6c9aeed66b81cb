"""SpecVLM in the router: which positions of a prompt its drafter sees."""

import numpy as np
from cachetools import LRUCache

from specdec.protocol.requests import PlacedInput, Prompt, TokenizedRequest
from specdec.router.token_selection import prune

_REMEMBERED_SCORES = 1 << 22

# Of a frame's tokens under the last question that asked, by the tenant and the frame's digest.
ScoreMemory = LRUCache[tuple[bytes, bytes], np.ndarray]


def new_score_memory() -> ScoreMemory:
    return LRUCache(_REMEMBERED_SCORES, getsizeof=len)


def video_positions(prompt: Prompt) -> np.ndarray:
    runs = [np.arange(frame.start, frame.stop) for frame in _frames(prompt)]
    return np.concatenate([np.empty(0, int), *runs])


class Pruning:
    """Asks the prefill for scores, or prunes at once if they would not matter.

    `auto` keeps a clip's scores from an earlier question. Fresh ones would delay a first token that the cache has
    made quick, and would void the drafter's cached prefix.
    """

    def __init__(self, request: TokenizedRequest, memory: ScoreMemory, *, has_output: bool = False) -> None:
        self.scored_from: int | None = None  # while it waits for scores
        self.visible: np.ndarray | None = None
        self._prompt = request.prompt
        self._keep_ratio = request.drafting.keep_ratio
        self._memory = memory
        frames = _frames(request.prompt)
        if not frames or self._keep_ratio == 1:
            return

        is_guided = request.drafting.is_guided
        is_remembered = all(self._key(frame) in memory for frame in frames)
        can_be_scored = frames[-1].stop < len(request.prompt) and not has_output
        scores = np.zeros(len(request.prompt))
        if is_guided and is_remembered and request.drafting.speculation == "auto":
            for frame in frames:
                scores[frame.start : frame.stop] = memory[self._key(frame)]
        elif is_guided and can_be_scored and self._keep_ratio > 0:
            self.scored_from = frames[-1].stop
            return
        self._prune(scores)

    @property
    def num_pruned_tokens(self) -> int:
        return 0 if self.visible is None else len(self._prompt) - len(self.visible)

    def use_scores(self, scores: np.ndarray) -> np.ndarray:
        """There is one for each position of the prompt. Returns the new `visible`."""
        for frame in _frames(self._prompt):
            self._memory[self._key(frame)] = scores[frame.start : frame.stop].copy()
        self.scored_from = None
        return self._prune(scores)

    def _prune(self, scores: np.ndarray) -> np.ndarray:
        positions = video_positions(self._prompt)
        kept = prune(scores[positions], self._keep_ratio)
        is_visible = np.ones(len(self._prompt), bool)
        is_visible[np.delete(positions, kept.indices)] = False
        is_visible[-1] = True  # later tokens count on from it
        self.visible = np.flatnonzero(is_visible)
        return self.visible

    def _key(self, frame: PlacedInput) -> tuple[bytes, bytes]:
        return self._prompt.tenant, frame.content.digest


def _frames(prompt: Prompt) -> list[PlacedInput]:
    return [placed for placed in prompt.encoder_inputs if placed.content.is_video]
