"""The one request type behind both protocols, the clients and the in-process engine."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specdec.api.messages import MediaPart, Message, Text
from specdec.config import DraftShape, DraftTokens, Speculation, VideoSettings
from specdec.validation import Schema

TokenId = Annotated[int, Field(ge=0, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Conversation = Annotated[list[Message], Field(min_length=1, max_length=16_384, fail_fast=True)]

MAX_SCHEMA_CHARACTERS = 100_000
_MAX_BIASES = 1024
_MAX_SCHEMA_TEXT = 20 * MAX_SCHEMA_CHARACTERS  # with its indentation


class JsonSchema(Schema):
    body: dict[str, Any] = Field({}, alias="schema")
    name: Text = ""
    description: Text = ""
    strict: bool = True  # it always is

    @field_validator("body", mode="before")
    @classmethod
    def _from_text(cls, body: Any) -> Any:
        """As gRPC sends it."""
        if not isinstance(body, str):
            return body
        if len(body) > _MAX_SCHEMA_TEXT:
            raise ValueError(f"it has {len(body)} characters, past the limit of {MAX_SCHEMA_CHARACTERS}")
        try:
            return json.loads(body)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type 'json_schema', and with no other")
        return self


class Request(Schema):
    """Exactly one of `messages`, `prompt` and `prompt_token_ids`; the last two skip the chat template."""

    model: str | None = None
    messages: Conversation | None = None
    prompt: Text | None = None
    prompt_token_ids: Annotated[list[TokenId], Field(max_length=1 << 21, fail_fast=True)] | None = None
    video: VideoSettings = VideoSettings()

    n: int = Field(1, ge=1, le=2**31 - 1)
    max_tokens: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = None
    min_tokens: int = Field(0, ge=0, le=2**31 - 1)
    stop: list[Annotated[Text, Field(min_length=1, max_length=256)]] = Field([], max_length=32, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")

    # Where these five are left out, the model's own generation defaults come before those here.
    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, gt=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field({})

    echo: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    token_origins: bool = False

    speculation: Speculation | None = None
    draft_tokens: DraftTokens | None = None
    draft_shape: DraftShape | None = None
    alignment_sampling: bool | None = None
    verification: Literal["exact", "conditional"] = "exact"
    prompt_cache_key: Text = ""

    @property
    def media(self) -> list[MediaPart]:
        return [part for message in self.messages or () for part in message.content if isinstance(part, MediaPart)]

    @model_validator(mode="before")
    @classmethod
    def _newer_name_of_max_tokens(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("max_completion_tokens") is not None:
            fields = dict(fields)
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        return fields

    @field_validator("stop", mode="before")
    @classmethod
    def _string_is_one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _counted_first(cls, bias: Any) -> Any:
        """Pydantic would check every entry, and describe every bad one, before it counts them."""
        if isinstance(bias, dict) and len(bias) > _MAX_BIASES:
            raise ValueError(f"it should have at most {_MAX_BIASES} items, not {len(bias)}")
        return bias

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [self.messages, self.prompt, self.prompt_token_ids].count(None) != 2:
            raise ValueError("give exactly one of messages, prompt and prompt_token_ids")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.echo and self.messages:
            raise ValueError("echo needs a prompt, not messages")
        if self.response_format.type != "text" and (self.min_tokens or self.ignore_eos):
            raise ValueError("a JSON reply ends where its value does, so it takes neither min_tokens nor ignore_eos")
        if self.verification == "conditional" and self.speculation in ("off", "drafter"):
            raise ValueError(f"conditional verification needs retrieval, but speculation is {self.speculation!r}")
        return self


Messages = str | list[dict[str, Any]] | None


def make_request(messages: Messages, fields: dict[str, Any]) -> Request:
    """The request that a Python caller means: a plain string is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return Request.parse({"messages": messages, **fields})
