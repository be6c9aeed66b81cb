"""What a verifier has found out about one sequence. The router hands it on to ingress."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import sub
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]
VERIFIER = "verifier"  # the source of a token that nobody had drafted
SOURCES = (VERIFIER, "drafter", "retrieval", "alignment", "history", "grammar")
MAX_NODES = 32  # of a draft. Both are as in kernels/round/table.h.


class Logprobs(NamedTuple):
    chosen: float
    rank: int
    top: list[tuple[int, float]]


class LogprobTable(NamedTuple):
    """The logprobs of many positions, as arrays."""

    chosen: np.ndarray  # [positions]
    ranks: np.ndarray  # 0 where a position has not been scored
    top_token_ids: np.ndarray  # [positions, count]
    top: np.ndarray

    def row(self, index: int) -> Logprobs:
        top = zip(self.top_token_ids[index].tolist(), self.top[index].tolist(), strict=True)
        return Logprobs(self.chosen[index].item(), self.ranks[index].item(), list(top))


@dataclass
class Output:
    """A sequence's new tokens from one time slice. A round gives the drafts that were accepted, then one more."""

    token_ids: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # of each token
    num_drafted: list[int] = field(default_factory=list)  # in each round
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass
class Outputs:
    """The outputs of a time slice, by column. The router hands them on as they are."""

    ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])  # where each one's tokens begin, and the last one's end
    token_ids: list[int] = field(default_factory=list)
    sources: bytes = b""
    num_drafted: bytes = b""  # in each token's round
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # these two are by id
    finish_reasons: dict[int, FinishReason] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def counts(self) -> Iterator[int]:
        return map(sub, self.offsets[1:], self.offsets)

    def __getitem__(self, place: int) -> Output:
        sequence_id = self.ids[place]
        start, stop = self.offsets[place : place + 2]
        sources = [SOURCES[source] for source in self.sources[start:stop]]
        num_drafted = [self.num_drafted[at] for at in range(start, stop) if at == start or not self.sources[at - 1]]
        logprobs = self.logprobs.get(sequence_id, [])
        return Output(self.token_ids[start:stop], sources, num_drafted, logprobs, self.finish_reasons.get(sequence_id))


@dataclass(frozen=True)
class PrefillResult:
    """It comes with a sequence's first token on each verifier."""

    num_cached_tokens: int
    logprobs: LogprobTable | None = None  # of the prompt's tokens after the first
    scores: np.ndarray | None = None  # the mean attention to each prompt position, from `scored_from` on
