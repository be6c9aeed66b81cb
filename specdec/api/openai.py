"""OpenAI's chat and text completions."""

import json
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any, ClassVar

from pydantic import Field

from specdec import errors
from specdec.api.exchange import Exchange, Json, event, meaningful_fields, objects
from specdec.api.reply import Reply, TokenLogprob, ToolCall, Usage, statistics_fields, total
from specdec.api.request import ChatRequest, Request
from specdec.api.token_fields import TokenFields, spelled_logprobs
from specdec.api.toolbox import Toolbox, is_hosted
from specdec.validation import Schema

_DEFAULT_COMPLETION_TOKENS = 16
_DONE = "data: [DONE]\n\n"


class _StreamOptions(Schema):
    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class _Delivery(Schema):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _TextFields(Schema):
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None


class _Completion(Exchange):
    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # of a whole reply, and of a chunk

    def __init__(self, body: Json, max_choices: int) -> None:
        fields = meaningful_fields(body)
        self._delivery = _Delivery.parse({name: fields.pop(name, None) for name in _Delivery.model_fields})
        self.is_streamed = self._delivery.stream
        self._requests = self._read(fields, max_choices)
        self._n = self._requests[0].n
        self._num_choices = len(self._requests) * self._n
        self._tokens = TokenFields(self._requests[0])
        self._echoes = self._requests[0].echo
        self._identity = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._started: set[int] = set()  # choices
        self._finished: list[Reply] = []

    def whole(self, reply: Reply) -> Iterator[str]:
        """The JSON text, a choice at a time, so that a large reply never holds up others while it is sent."""
        opening = self._envelope(self.kinds[0], reply) | _totals(reply) | self._beside_choices(reply)
        yield json.dumps(opening).removesuffix("}") + ', "choices": ['
        for place, choice in enumerate(reply.choices or [reply]):
            separator = ", " if place else ""
            yield separator + json.dumps(self._choice(choice))
        yield "]}"

    def events(self, chunk: Reply, usage_so_far: Usage) -> str:
        options = self._delivery.stream_options
        envelope = self._envelope(self.kinds[1], chunk)
        body = envelope | {"choices": [self._choice(chunk)]} | self._beside_choices(chunk)
        if options.continuous_usage_stats:
            body["usage"] = asdict(usage_so_far)
        if chunk.finish_reason:
            self._finished.append(chunk)
        if len(self._finished) < self._num_choices:
            return event(body)
        totals = _totals(total(self._finished, self._n))
        if options.include_usage:
            return event(body) + event(envelope | {"choices": []} | totals) + _DONE
        return event(body | {"specdec": totals["specdec"]}) + _DONE

    @abstractmethod
    def _read(self, fields: Json, max_choices: int) -> list[Request]: ...

    @abstractmethod
    def _content(self, choice: Reply) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Reply) -> Json: ...

    def _beside_choices(self, reply: Reply) -> Json:
        return {}

    def _envelope(self, kind: str, reply: Reply) -> Json:
        return {**self._identity, "object": kind, "model": reply.model, "system_fingerprint": reply.system_fingerprint}

    def _choice(self, choice: Reply) -> Json:
        entry = {
            "index": choice.index,
            **self._content(choice),
            "logprobs": self._logprobs(choice) if self._tokens.has_logprobs else None,
            **self._tokens.ids(choice),
            "finish_reason": choice.finish_reason,
        }
        if choice.token_origins:
            entry["token_origins"] = list(map(asdict, choice.token_origins))
        self._started.add(choice.index)
        return entry


class ChatExchange(_Completion):
    id_prefix = "chatcmpl"
    kinds = ("chat.completion", "chat.completion.chunk")

    def _read(self, fields: Json, max_choices: int) -> list[Request]:
        tools = [each for each in objects(fields.get("tools", []), "tools") if not is_hosted(each[1])]
        custom = [(place, tool["custom"] | {"type": "custom"}) for place, tool in tools if _is_custom(tool)]
        self._toolbox = Toolbox(custom)
        functions = iter(self._toolbox.functions)
        fields["tools"] = [{"function": next(functions)} if _is_custom(tool) else tool for _, tool in tools]

        match fields.get("tool_choice"):
            case {"allowed_tools": {"tools": list(allowed)}}:
                allowed[:] = map(_as_function, allowed)
            case dict(choice):
                fields["tool_choice"] = _as_function(choice)
        for message in fields["messages"] if isinstance(fields.get("messages"), list) else ():
            if isinstance(message, dict) and isinstance(message.get("tool_calls"), list):
                message["tool_calls"] = list(map(_as_function, message["tool_calls"]))
        return [ChatRequest.parse(fields)]

    def _call(self, call: ToolCall) -> Json:
        text = self._toolbox.called(call).text
        custom = {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}
        return ({"index": call.index} if self.is_streamed else {}) | (call.for_openai() if text is None else custom)

    def _content(self, choice: Reply) -> Json:
        message = choice.message
        if choice.tool_calls:
            message |= {"content": choice.text or None, "tool_calls": list(map(self._call, choice.tool_calls))}
        if not self.is_streamed:
            return {"message": message}
        if choice.index in self._started:
            del message["role"]
        return {"delta": message}

    def _logprobs(self, choice: Reply) -> Json:
        return {"content": spelled_logprobs(choice)}

    def _beside_choices(self, reply: Reply) -> Json:
        return self._tokens.of_prompt(reply)


class TextExchange(_Completion):
    id_prefix = "cmpl"
    kinds = ("text_completion", "text_completion")

    def _read(self, fields: Json, max_choices: int) -> list[Request]:
        count = _TextFields.parse({"logprobs": fields.pop("logprobs", None)}).logprobs
        prompt = fields.pop("prompt", None)
        if not isinstance(prompt, str | list) or prompt == []:
            raise errors.InvalidRequestError("prompt: expected a string, a list of token ids, or a list of either")
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        if len(prompts) > max_choices:
            raise errors.InvalidRequestError(f"prompt: {len(prompts)} prompts are past the limit of {max_choices}")
        fields.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
        fields["logprobs"] = count is not None
        fields["top_logprobs"] = count
        requests = []
        for each in prompts:
            name = "prompt" if isinstance(each, str) else "prompt_token_ids"
            requests.append(Request.parse(fields | {name: each}))
        return requests

    def _content(self, choice: Reply) -> Json:
        return {"text": choice.text} | self._tokens.of_prompt(choice)

    def _logprobs(self, choice: Reply) -> Json:
        entries = choice.prompt_logprobs + choice.logprobs if self._echoes else choice.logprobs
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _by_spelling(entry) for entry in entries],
            "text_offset": [entry.text_offset for entry in entries],
        }


def _is_custom(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "custom" and isinstance(item.get("custom"), dict)


def _as_function(item: Any) -> Any:
    """A choice or a call of a custom tool, as that of its function."""
    if not _is_custom(item):
        return item
    function = {"name": item["custom"].get("name"), "arguments": {"input": item["custom"].get("input")}}
    return {"id": item.get("id"), "function": function}  # a choice has no id, and a null counts as unset


def _totals(reply: Reply) -> Json:
    assert reply.usage and reply.specdec
    usage = asdict(reply.usage)
    usage["prompt_tokens_details"] = {"cached_tokens": reply.specdec.cached_tokens}
    usage["completion_tokens_details"] = {"reasoning_tokens": reply.specdec.reasoning_tokens}
    return {"usage": usage, "specdec": statistics_fields(reply.specdec)}


def _by_spelling(entry: TokenLogprob) -> Json:
    """The best tokens and the chosen one. Of several with one spelling, the best stands."""
    spellings: Json = {}
    for option in (*entry.top_logprobs, entry):
        spellings.setdefault(option.token, option.logprob)
    return spellings
