"""Drafts the names and the keys of tool calls, whether or not a grammar enforces them."""

from collections import Counter

from specdec.protocol.requests import Outline
from specdec.runtime.sequences import SequenceState
from specdec.worker.proposers.draft import Candidate
from specdec.worker.proposers.interface import Proposer

_LONGEST_CALL = 512  # tokens, after which a call is taken to be over
_RECOGNISED_AFTER = 3  # tokens of its beginning
_MAX_CANDIDATES = 4
_IN_HEAD_PRIOR = 0.95
_AFTER_VALUE_PRIOR = 0.8


class OutlineProposer(Proposer):
    def look_up(self, sequence: SequenceState, path: list[int]) -> list[Candidate]:
        outlines = sequence.drafting.outlines
        if not outlines:
            return []
        start = max(sequence.num_prompt_tokens, len(sequence.token_ids) - _LONGEST_CALL)
        call, fitting = _current_call(sequence.token_ids[start:] + path, outlines)
        if not fitting:
            return []
        # The heads that the call has followed so far share the chance. After them come values.
        heads = [outline[0] for outline in fitting if outline[0][: len(call)] == call and len(outline[0]) > len(call)]
        shares = Counter(head[len(call)] for head in heads) or Counter(_after_a_value(call, fitting[0]))
        prior = _IN_HEAD_PRIOR if heads else _AFTER_VALUE_PRIOR
        candidates = []
        for token_id, count in shares.most_common(_MAX_CANDIDATES):
            features = ("outline", ("outline", bool(heads), len(shares) > 1))
            estimate = self.resources.calibration.estimate(sequence.id, prior * count / shares.total(), *features)
            candidates.append(Candidate(token_id, "grammar", estimate.chance, (estimate,)))
        return candidates


def _current_call(reply: list[int], outlines: list[Outline]) -> tuple[list[int], list[Outline]]:
    """The reply from the beginning of its latest call, and the outlines that it follows furthest."""
    opening = outlines[0][0][0]
    for start in reversed([place for place, token_id in enumerate(reply) if token_id == opening]):
        call = reply[start:]
        lengths = [_shared_length(call, outline[0]) for outline in outlines]
        longest = max(lengths)
        if longest >= min(_RECOGNISED_AFTER, len(call)):
            return call, [outline for outline, length in zip(outlines, lengths, strict=True) if length == longest]
    return [], []


def _after_a_value(call: list[int], outline: Outline) -> list[int]:
    """The next token of the first part that the call has begun, and has not had yet."""
    for part in outline[1:]:
        starts = [place for place, token_id in enumerate(call) if token_id == part[0]]
        rests = [call[start : start + len(part)] for start in starts]
        if part in rests:
            continue
        for rest in rests:
            if rest == part[: len(rest)]:
                return [part[len(rest)]]
    return []


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), min(len(first), len(second)))
