"""A reply, or one chunk of a streamed reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model itself: before penalties, temperature and filters."""

    token_id: int
    token: str
    logprob: float
    top_logprobs: list["TokenLogprob"] = field(default_factory=list)


@dataclass(frozen=True)
class TokenOrigin:
    """Who thought of a token first, and the text that it let out."""

    source: str  # verifier, drafter, retrieval or alignment
    text: str


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class Statistics:
    seed: int
    verifier_passes: int = 0  # those that produced tokens
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    """Of a stream's chunks, only the last has `finish_reason`, `usage` and `specdec`."""

    model: str
    system_fingerprint: str
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: str | None = None
    usage: Usage | None = None
    specdec: Statistics | None = None
    token_origins: list[TokenOrigin] = field(default_factory=list)


def join(chunks: Sequence[Reply]) -> Reply:
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        token_origins=[origin for chunk in chunks for origin in chunk.token_origins],
    )
