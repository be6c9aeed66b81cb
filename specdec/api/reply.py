"""A reply, or one chunk of a streamed reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

_COUNTS = ("verifier_passes", "drafted_tokens", "accepted_tokens")


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model itself: before penalties, temperature and filters."""

    token_id: int
    token: str
    logprob: float | None  # None for a prompt's first token
    top_logprobs: list["TokenLogprob"] = field(default_factory=list)


@dataclass(frozen=True)
class TokenOrigin:
    """Who thought of a token first, and the text that it let out."""

    source: str  # verifier, drafter, retrieval, alignment or grammar
    text: str


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class VideoStatistics:
    """The times and the size are those of the first clip; the tokens are those of all."""

    timestamps: list[float]
    width: int
    height: int
    tokens: int
    kept_tokens: int


@dataclass
class Statistics:
    seed: int
    verifier_passes: int = 0  # those that produced tokens
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    cached_tokens: int = 0
    video: VideoStatistics | None = None


@dataclass(frozen=True)
class Reply:
    """Of a stream's chunks, only each choice's last has `finish_reason`, `usage` and `specdec`."""

    model: str
    system_fingerprint: str
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: str | None = None
    usage: Usage | None = None
    specdec: Statistics | None = None
    token_origins: list[TokenOrigin] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    index: int = 0  # of the choice
    choices: list["Reply"] = field(default_factory=list)  # of an unstreamed reply that has several


def join(chunks: Sequence[Reply]) -> Reply:
    """The chunks of one choice as one."""
    if len(chunks) == 1:
        return chunks[0]
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        token_origins=[origin for chunk in chunks for origin in chunk.token_origins],
        prompt_logprobs=chunks[0].prompt_logprobs,
    )


def join_by_choice(chunks: Iterable[Reply]) -> list[Reply]:
    by_index: dict[int, list[Reply]] = {}
    for chunk in chunks:
        by_index.setdefault(chunk.index, []).append(chunk)
    return [join(by_index[index]) for index in sorted(by_index)]


def total(choices: Sequence[Reply], n: int) -> Reply:
    """The first of these finished choices, with the counts of all. Each run of `n` has one prompt."""
    if len(choices) == 1:
        return choices[0]
    ends = [(c.usage, c.specdec) for c in sorted(choices, key=lambda choice: choice.index) if c.usage and c.specdec]
    prompt_tokens = sum(usage.prompt_tokens for usage, _ in ends[::n])
    completion_tokens = sum(usage.completion_tokens for usage, _ in ends)
    counts: dict[str, Any] = {name: sum(getattr(statistics, name) for _, statistics in ends) for name in _COUNTS}
    return replace(
        choices[0],
        usage=Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens),
        specdec=replace(ends[0][1], cached_tokens=sum(s.cached_tokens for _, s in ends[::n]), **counts),
        choices=list(choices),
    )
