"""What a verifier has found out about one sequence. The router hands it on to ingress."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]
VERIFIER = "verifier"  # the source of a token that nobody had drafted


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class LogprobTable(NamedTuple):
    """The logprobs of many positions, as arrays."""

    chosen: np.ndarray  # [positions]
    top_token_ids: np.ndarray  # [positions, count]
    top: np.ndarray

    def row(self, index: int) -> Logprobs:
        top = zip(self.top_token_ids[index].tolist(), self.top[index].tolist(), strict=True)
        return Logprobs(self.chosen[index].item(), list(top))


@dataclass
class Output:
    """A sequence's new tokens from one time slice. A round gives the drafts that were accepted, then one more."""

    token_ids: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # of each token
    num_drafted: list[int] = field(default_factory=list)  # in each round
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class PrefillResult:
    logprobs: LogprobTable | None = None  # of the prompt's tokens after the first
    scores: np.ndarray | None = None  # the mean attention to each prompt position, from `scored_from` on
