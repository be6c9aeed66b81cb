"""OpenAI's Responses API, without its stored state."""

import itertools
import time
import uuid
from typing import Any

from specdec.api.exchange import Block, BlockExchange, Json, error_response, meaningful_fields, objects, rename
from specdec.api.reply import Reply, Usage, statistics_fields
from specdec.api.request import ChatRequest
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.validation import quote

STATELESS = "this server stores no responses; send the whole conversation as `input`"
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background", "prompt")
_NEUTRAL_VALUES: dict[str, list[Any]] = {"background": [False], "truncation": ["disabled"], "top_logprobs": [0]}
_ECHOED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesExchange(BlockExchange):
    def __init__(self, body: Json, max_choices: int) -> None:
        fields = meaningful_fields(body, _NEUTRAL_VALUES)
        is_streamed = fields.pop("stream", False)
        super().__init__(ChatRequest.parse(_to_chat(fields)), is_streamed)
        self._id = uuid.uuid4().hex
        self._created = int(time.time())
        self._echoed = {key: default if body.get(key) is None else body[key] for key, default in _ECHOED_FIELDS.items()}
        self._numbers = itertools.count()

    def error_event(self, error: SpecdecError) -> str:
        body = error_response(error)[1]
        return self._event({"type": "error", "message": str(error), "code": error.code, "param": None} | body)

    def _event(self, body: Json) -> str:
        return super()._event(body | {"sequence_number": next(self._numbers)})

    def _envelope(self, reply: Reply) -> Json:
        identity = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "model": reply.model}
        state: Json = {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        return identity | state | self._echoed | {"store": False, "system_fingerprint": reply.system_fingerprint}

    def _body(self, reply: Reply, blocks: list[Block]) -> Json:
        assert reply.usage and reply.specdec
        is_cut_off = reply.finish_reason == "length"
        return self._envelope(reply) | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._item(index, block) for index, block in enumerate(blocks)],
            "usage": {
                "input_tokens": reply.usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.specdec.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.specdec.reasoning_tokens},
                "total_tokens": reply.usage.total_tokens,
            },
            "specdec": statistics_fields(reply.specdec),
        }

    def _beginning(self, chunk: Reply, usage: Usage) -> list[Json]:
        return [{"type": f"response.{kind}", "response": self._envelope(chunk)} for kind in ("created", "in_progress")]

    def _opening(self, index: int, block: Block) -> list[Json]:
        empty = block._replace(text="")
        item = self._item(index, empty) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": index}
        if block.call:
            return [added | {"item": item}]
        part = {"type": "response.content_part.added", **self._place(index, block), "part": _part(empty)}
        return [added | {"item": item | {"content": []}}, part]

    def _delta(self, index: int, delta: Block) -> Json:
        return self._progress(index, delta, "delta") | {"delta": delta.text}

    def _closing(self, index: int, block: Block) -> list[Json]:
        done = self._progress(index, block, "done")
        item = {"type": "response.output_item.done", "output_index": index, "item": self._item(index, block)}
        if block.call:
            return [done | {"name": block.call.name, "arguments": block.text}, item]
        part = {"type": "response.content_part.done", **self._place(index, block), "part": _part(block)}
        return [done | {"text": block.text}, part, item]

    def _ending(self, last_chunk: Reply, blocks: list[Block]) -> list[Json]:
        body = self._body(last_chunk, blocks)
        return [{"type": f"response.{body['status']}", "response": body}]

    def _progress(self, index: int, block: Block, stage: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return {"type": f"response.{_PART_TYPES[block.kind]}.{stage}", **self._place(index, block), **logprobs}

    def _place(self, index: int, block: Block) -> Json:
        place = {"item_id": self._item_id(index, block), "output_index": index}
        return place if block.call else place | {"content_index": 0}

    def _item_id(self, index: int, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{index}"

    def _item(self, index: int, block: Block) -> Json:
        item = {"id": self._item_id(index, block), "status": "completed"}
        if block.call:
            return item | {
                "type": "function_call",
                "call_id": block.call.id,
                "name": block.call.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part = {"type": _PART_TYPES[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part


def _to_chat(fields: Json) -> Json:
    for name in _STATEFUL_FIELDS:
        if name in fields:
            raise InvalidRequestError(f"{name}: {STATELESS}")
    included = str(fields.pop("include", ""))
    if "message.output_text.logprobs" in included or fields.keys() & {"top_logprobs", "logprobs"}:
        raise InvalidRequestError("logprobs: ask /v1/chat/completions for them")
    fields.pop("stream_options", None)
    rename(fields, {"max_output_tokens": "max_tokens"})

    system = [{"role": "system", "content": fields.pop("instructions")}] if "instructions" in fields else []
    fields["messages"] = system + _messages(fields.pop("input", None))
    fields["tools"] = [_tool(place, tool) for place, tool in objects(fields.get("tools", []), "tools")]
    if isinstance(fields.get("tool_choice"), dict):
        choice = fields["tool_choice"]
        fields["tool_choice"] = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
    match fields.pop("reasoning", {}):
        case {"effort": effort} if effort:
            fields["reasoning_effort"] = effort
        case other if not isinstance(other, dict):
            raise InvalidRequestError("reasoning: expected an object")
    match fields.pop("text", {}):
        case {"format": {"type": "json_schema", **schema}}:
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        case {"format": form}:
            fields["response_format"] = form
        case other if not isinstance(other, dict):
            raise InvalidRequestError("text: expected an object")
    return fields


def _tool(place: str, tool: Json) -> Json:
    if tool.get("type") != "function":
        raise InvalidRequestError(f"{place}: only function tools are supported, not {quote(tool.get('type'))}")
    return {"type": "function", "function": tool}


def _messages(items: Any) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own, and become one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def assistant(*, unless_it_has: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless_it_has):
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for place, item in objects(items, "input"):
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message" if item.get("role") == "assistant":
                assistant()["content"] += _parts(item.get("content") or [], f"{place}.content")
            case "message":
                messages.append({"role": item.get("role"), "content": _parts(item.get("content"), f"{place}.content")})
            case "reasoning":
                parts = objects(item.get("content") or item.get("summary") or [], f"{place}.content")
                text = "\n".join(str(part.get("text", "")) for _, part in parts)
                assistant(unless_it_has="content")["reasoning_content"] = text
            case "function_call":
                assistant()["tool_calls"].append({"id": item.get("call_id"), "function": item})
            case "function_call_output":
                content = _parts(item.get("output"), f"{place}.output")
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
            case "item_reference":
                raise InvalidRequestError(f"{place}: {STATELESS}")
            case other:
                raise InvalidRequestError(f"{place}: items of the type {quote(other)} are not supported")
    return messages


def _parts(content: Any, field: str) -> list[Any]:
    if isinstance(content, str):
        return [content]
    parts = []
    for place, part in objects(content, field):
        if part.get("file_id") or part.get("type") == "input_file":
            raise InvalidRequestError(f"{place}: this server stores no files; send a text, or an image as a data URL")
        parts.append(part | {"type": "image_url"} if part.get("type") == "input_image" else part)
    return parts
