"""The one request type behind every protocol, the clients and the in-process engine."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specdec.api.formats import ResponseFormat, StructuredOutputs
from specdec.api.media import MediaPart
from specdec.api.messages import Message
from specdec.api.tools import AllowedTools, NamedTool, Tool, ToolChoice
from specdec.api.values import JsonObject, Text
from specdec.config import DraftShape, DraftTokens, Speculation, VideoSettings, check_template_variables
from specdec.validation import Schema

TokenId = Annotated[int, Field(ge=0, strict=True)]
TokenIds = Annotated[list[TokenId], Field(max_length=1 << 21, fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Conversation = Annotated[list[Message], Field(min_length=1, max_length=16_384, fail_fast=True)]

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MAX_BIASES = 1024
_CHAT_FIELDS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")


class Request(Schema):
    """One of `messages`, `prompt` and `prompt_token_ids`; the last two skip the chat template.

    To be scored, `prompt_token_ids` may go on from `messages`, which bring the media that ids cannot hold.
    """

    model: str | None = None
    messages: Conversation | None = None
    prompt: Text | None = None
    prompt_token_ids: TokenIds | None = None
    video: VideoSettings = VideoSettings()
    add_special_tokens: bool | None = None  # by default to a prompt, and not to a chat

    tools: list[Tool] = Field([], max_length=1024, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Annotated[JsonObject, AfterValidator(check_template_variables)] = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued

    n: int = Field(1, ge=1, le=2**31 - 1)
    max_tokens: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    min_tokens: int = Field(0, ge=0, le=2**31 - 1)
    stop: list[Annotated[Text, Field(min_length=1, max_length=256)]] = Field([], max_length=32, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True

    # Where these five are left out, the model's own generation defaults come before those here.
    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field({})

    echo: bool = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    prompt_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    return_token_ids: bool = False
    token_origins: bool = False

    speculation: Speculation | None = None
    draft_tokens: DraftTokens | None = None
    draft_shape: DraftShape | None = None
    alignment_sampling: bool | None = None
    draft_from_history: bool | None = None
    verification: Literal["exact", "conditional"] = "exact"
    prompt_cache_key: Text = ""

    @property
    def media(self) -> list[MediaPart]:
        return [part for message in self.messages or () for part in message.media]

    @property
    def prompt_top_logprobs(self) -> int | None:
        """How many of the best tokens each place of the prompt lists. None if the prompt is not scored."""
        if self.prompt_logprobs is None and self.echo and self.logprobs:
            return self.top_logprobs
        return self.prompt_logprobs

    @property
    def has_earlier_calls(self) -> bool:
        return any(message.tool_calls for message in self.messages or ())

    @property
    def callable_tools(self) -> list[Tool]:
        """Those that `tool_choice` leaves."""
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else self.tools
        names = self._chosen_names
        return [tool for tool in self.tools if tool.function.name in names]

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        return (choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice) not in ("auto", "none")

    @property
    def _chosen_names(self) -> set[str]:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return {each.function.name for each in choice.allowed_tools.tools}
        return {choice.function.name} if isinstance(choice, NamedTool) else set()

    @property
    def may_call_twice(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)

    @property
    def has_format(self) -> bool:
        return self.response_format.type != "text" or self.structured_outputs is not None

    @property
    def has_grammar(self) -> bool:
        tools = self.callable_tools
        is_narrowed = 0 < len(tools) < len(self.tools)
        return self.has_format or self.must_call or is_narrowed or any(tool.function.strict for tool in tools)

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
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list) else stops

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _empty_is_auto(cls, choice: Any) -> Any:
        return "auto" if choice == [] else choice

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _counted_first(cls, bias: Any) -> Any:
        """Pydantic would check every entry, and describe every bad one, before it counts them."""
        if isinstance(bias, dict) and len(bias) > _MAX_BIASES:
            raise ValueError(f"it should have at most {_MAX_BIASES} items, not {len(bias)}")
        return bias

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.messages and self.prompt_token_ids and self.prompt is None:
            if self.max_tokens != 0:
                raise ValueError("give exactly one of messages and prompt_token_ids, or both with max_tokens: 0")
        elif [self.messages, self.prompt, self.prompt_token_ids].count(None) != 2:
            raise ValueError("give exactly one of messages, prompt and prompt_token_ids")
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise ValueError("max_tokens: it should be at least 1, or 0 with echo or prompt_logprobs")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.echo and self.messages:
            raise ValueError("echo needs a prompt, not messages; prompt_logprobs scores either")
        if self.response_format.type != "text" and self.structured_outputs:
            raise ValueError("give response_format or structured_outputs, not both")
        if self.has_grammar and (self.min_tokens or self.ignore_eos):
            raise ValueError(
                "a constrained reply ends where its value does, so it takes neither min_tokens nor ignore_eos"
            )
        if self.verification == "conditional" and self.speculation in ("off", "drafter"):
            raise ValueError(f"conditional verification needs retrieval, but speculation is {self.speculation!r}")
        return self

    @model_validator(mode="after")
    def _consistent_chat(self) -> Self:
        for name in _CHAT_FIELDS:
            if getattr(self, name) and not self.messages:
                raise ValueError(f"{name} needs messages, not a prompt")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        for name, count in Counter(tool.function.name for tool in self.tools).items():
            if count > 1:
                raise ValueError(f"tools: the name {name!r} is used twice")
        if len(self.callable_tools) < max(len(self._chosen_names), self.must_call):
            raise ValueError("tool_choice: it asks for a tool that is not among `tools`")
        return self


class ChatRequest(Request):
    messages: Conversation


Messages = str | list[dict[str, Any]] | None


def with_defaults(request: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The request wins, field by field and setting by setting. As everywhere, a null is a field left out."""
    merged = dict(request)
    if request.get("max_completion_tokens") is not None:  # the newer name of `max_tokens`
        defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
    for name, default in defaults.items():
        value = request.get(name)
        if value is None:
            merged[name] = default
        elif name in ("video", "chat_template_kwargs") and isinstance(value, dict) and isinstance(default, dict):
            merged[name] = default | {key: own for key, own in value.items() if own is not None}
    return merged


def make_request(messages: Messages, fields: dict[str, Any]) -> Request:
    """The request that a Python caller means: a plain string is one user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return Request.parse({"messages": messages, **fields})
