"""A reply, or one chunk of a streamed reply."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from specdec.protocol.fingerprint import fingerprint

_COUNTS = ("verifier_passes", "drafted_tokens", "accepted_tokens", "reasoning_tokens")
_MANY_ENTRIES = 200
_IDS_PER_ENTRY = 50  # that take as long to write


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model itself: before penalties, temperature and filters."""

    token_id: int
    token: str  # the text that it adds: a character in several tokens belongs to the last of them
    logprob: float | None  # None for a prompt's first token, and for those of its media
    top_logprobs: list["TokenLogprob"] = field(default_factory=list)
    bytes: list[int] = field(default_factory=list)  # its own, which may be part of a character
    text_offset: int = field(default=0, compare=False)  # in characters of the choice's text
    rank: int | None = None  # among all tokens; the best has 1


@dataclass(frozen=True)
class TokenOrigin:
    """Who thought of a token first, and the text that it let out."""

    source: str  # verifier, drafter, retrieval, alignment, history or grammar
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object
    index: int = 0  # among its choice's calls

    def for_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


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
    skipped_timestamps: list[float] = field(default_factory=list)  # of the frames that `skip_static` dropped


@dataclass
class Statistics:
    seed: int
    verifier_passes: int = 0  # those that produced tokens
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    cached_tokens: int = 0
    video: VideoStatistics | None = None
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    """Of a stream's chunks, only each choice's first tells of the prompt, and only its last has `finish_reason`,
    `usage` and `specdec`.
    """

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
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # a chunk has whole calls
    stop_string: str | None = None  # that ended it
    prompt_token_ids: list[int] = field(default_factory=list)  # with `return_token_ids`

    @property
    def message(self) -> dict[str, Any]:
        """To append to `messages` for the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.for_openai() for call in self.tool_calls]
        return message


def statistics_fields(statistics: Statistics) -> dict[str, Any]:
    return {key: value for key, value in asdict(statistics).items() if value is not None}


def is_large(reply: Reply) -> bool:
    """Whether writing it out would hold up an event loop."""
    choices = reply.choices or [reply]
    num_entries = sum(len(c.logprobs) + len(c.prompt_logprobs) + len(c.token_origins) for c in choices)
    num_ids = sum(len(c.prompt_token_ids) for c in choices)
    return num_entries + num_ids // _IDS_PER_ENTRY > _MANY_ENTRIES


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
        prompt_token_ids=chunks[0].prompt_token_ids,
        reasoning_content="".join(chunk.reasoning_content for chunk in chunks),
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
    )


def total(choices: Sequence[Reply], n: int) -> Reply:
    """The first of these finished choices, with the counts of all. Each run of `n` has one prompt."""
    if len(choices) == 1:
        return choices[0]
    in_order = sorted(choices, key=lambda choice: choice.index)
    usages = [choice.usage for choice in in_order if choice.usage]
    statistics = [choice.specdec for choice in in_order if choice.specdec]
    prompt_tokens = sum(usage.prompt_tokens for usage in usages[::n])
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    counts: dict[str, Any] = {name: sum(getattr(each, name) for each in statistics) for name in _COUNTS}
    counts["cached_tokens"] = sum(each.cached_tokens for each in statistics[::n])
    fingerprints = [choice.system_fingerprint for choice in in_order]
    return replace(
        choices[0],
        system_fingerprint=fingerprints[0] if len(set(fingerprints)) == 1 else fingerprint(*fingerprints),
        usage=Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens),
        specdec=replace(statistics[0], **counts),
        choices=list(choices),
    )
