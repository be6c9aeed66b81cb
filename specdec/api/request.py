"""The one request type behind both protocols, the clients and the in-process engine."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specdec.config import DraftTokens, Speculation
from specdec.validation import Schema


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
    return text


Text = Annotated[str, AfterValidator(_encodable)]
TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class TextPart(Schema):
    type: Literal["text"]
    text: Text


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]
    name: Text | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _string_is_one_part(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        fields = {"role": role, "content": "".join(part.text for part in self.content)}
        return fields | {"name": self.name} if self.name else fields


class Request(Schema):
    """Exactly one of `messages`, `prompt` and `prompt_token_ids`; the last two skip the chat template."""

    model: str | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    prompt: Text | None = None
    prompt_token_ids: list[TokenId] | None = None

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: int = Field(0, ge=0)
    stop: list[Annotated[Text, Field(min_length=1, max_length=256)]] = Field([], max_length=32)
    stop_token_ids: list[TokenId] = Field([], max_length=1024)
    ignore_eos: bool = False

    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, gt=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    speculation: Speculation | None = None
    draft_tokens: DraftTokens | None = None
    alignment_sampling: bool | None = None
    verification: Literal["exact", "conditional"] = "exact"
    token_origins: bool = False
    prompt_cache_key: Text = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _string_is_one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [self.messages, self.prompt, self.prompt_token_ids].count(None) != 2:
            raise ValueError("give exactly one of messages, prompt and prompt_token_ids")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.verification == "conditional" and self.speculation in ("off", "drafter"):
            raise ValueError(f"conditional verification needs retrieval, but speculation is {self.speculation!r}")
        return self


Messages = str | list[dict[str, Any]] | None


def make_request(messages: Messages, fields: dict[str, Any]) -> Request:
    """The request that a Python caller means: a plain string is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return Request.parse({"messages": messages, **fields})
