"""OpenAI's Responses API, without its stored state."""

import itertools
import time
import uuid
from typing import Any

from specdec.api.exchange import (
    STATELESS,
    Block,
    BlockExchange,
    Json,
    error_response,
    meaningful_fields,
    objects,
    rename,
)
from specdec.api.reply import Reply, Usage, statistics_fields
from specdec.api.request import ChatRequest
from specdec.api.toolbox import Toolbox, is_hosted
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.validation import quote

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
        fields = meaningful_fields(body)
        is_streamed = fields.pop("stream", False)
        match body.get("prompt_cache_options"):
            case {"prewarm": True}:
                raise InvalidRequestError("prompt_cache_options.prewarm: ask for one token, which fills the cache too")
        self._toolbox = _toolbox(fields)
        super().__init__(ChatRequest.parse(_to_chat(fields, self._toolbox)), is_streamed)
        self._id = uuid.uuid4().hex
        self._created = int(time.time())
        self._echoed = {key: default if body.get(key) is None else body[key] for key, default in _ECHOED_FIELDS.items()}
        self._numbers = itertools.count()

    def error_event(self, error: SpecdecError) -> str:
        body = error_response(error)[1]
        return self._event({"type": "error", "message": str(error), "code": error.code, "param": None} | body)

    def ping(self, model: str) -> str:
        """An event, since Codex takes no comment for a sign of life."""
        output = [self._item(index, block) for index, block in enumerate(self._so_far())]
        response = self._envelope(Reply(model, "", "", [], [])) | {"output": output}
        kind = "in_progress" if self._has_begun else "created"
        self._has_begun = True
        return self._event({"type": f"response.{kind}", "response": response})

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
        text = self._custom_text(delta)
        return self._progress(index, delta, "delta") | {"delta": delta.text if text is None else text}

    def _closing(self, index: int, block: Block) -> list[Json]:
        done = self._progress(index, block, "done")
        item = {"type": "response.output_item.done", "output_index": index, "item": self._item(index, block)}
        if block.call:
            return [done | self._call(block), item]
        part = {"type": "response.content_part.done", **self._place(index, block), "part": _part(block)}
        return [done | {"text": block.text}, part, item]

    def _ending(self, last_chunk: Reply, blocks: list[Block]) -> list[Json]:
        body = self._body(last_chunk, blocks)
        return [{"type": f"response.{body['status']}", "response": body}]

    def _progress(self, index: int, block: Block, stage: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        kind = _PART_TYPES[block.kind] if self._custom_text(block) is None else "custom_tool_call_input"
        return {"type": f"response.{kind}.{stage}", **self._place(index, block), **logprobs}

    def _custom_text(self, block: Block) -> str | None:
        return self._toolbox.called(block.call).text if block.call else None

    def _call(self, block: Block) -> Json:
        """A block that has only been opened has no text yet."""
        assert block.call
        name, namespace, text = self._toolbox.called(block.call)
        given = {"arguments": block.text} if text is None else {"input": block.text and text}
        return {"name": name, **given} | ({"namespace": namespace} if namespace else {})

    def _place(self, index: int, block: Block) -> Json:
        place = {"item_id": self._item_id(index, block), "output_index": index}
        return place if block.call else place | {"content_index": 0}

    def _item_id(self, index: int, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{index}"

    def _item(self, index: int, block: Block) -> Json:
        item = {"id": self._item_id(index, block), "status": "completed"}
        if block.call:
            call = self._call(block)
            kind = "custom_tool_call" if "input" in call else "function_call"
            return item | {"type": kind, "call_id": block.call.id, **call}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part = {"type": _PART_TYPES[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part


def _toolbox(fields: Json) -> Toolbox:
    items = objects(fields["input"], "input") if isinstance(fields.get("input"), list) else ()
    bringers = [each for each in items if each[1].get("type") in ("additional_tools", "tool_search_output")]
    later = [tool for place, item in bringers for tool in objects(item.get("tools"), f"{place}.tools")]
    return Toolbox(objects(fields.get("tools", []), "tools"), later)


def _to_chat(fields: Json, toolbox: Toolbox) -> Json:
    if "prompt" in fields:
        raise InvalidRequestError("prompt: this server stores no prompts; send its text as `instructions`")
    if "message.output_text.logprobs" in str(fields.pop("include", "")):
        raise InvalidRequestError("include: logprobs come for all of a reply's tokens, with logprobs: true")
    for name in "stream_options", "image":  # the latter permits compressing images
        fields.pop(name, None)
    rename(fields, {"max_output_tokens": "max_tokens"})

    system = [{"role": "system", "content": fields.pop("instructions")}] if "instructions" in fields else []
    fields["messages"] = system + _messages(fields.pop("input", None), toolbox)
    fields["tools"] = [{"type": "function", "function": function} for function in toolbox.functions]
    if isinstance(fields.get("tool_choice"), dict):
        fields["tool_choice"] = _tool_choice(fields["tool_choice"], toolbox)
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


def _tool_choice(choice: Json, toolbox: Toolbox) -> Json:
    match choice.get("type"):
        case "function" | "custom":
            return {"type": "function", "function": {"name": toolbox.name_of(choice)}}
        case "allowed_tools":
            names = [
                name for _, tool in objects(choice.get("tools"), "tool_choice.tools") for name in toolbox.names_in(tool)
            ]
            allowed = {"mode": choice.get("mode"), "tools": [{"function": {"name": name}} for name in names]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    raise InvalidRequestError(f"tool_choice: no tool of the type {quote(choice.get('type'))} is offered to the model")


def _messages(items: Any, toolbox: Toolbox) -> list[Json]:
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
                message = assistant(unless_it_has="content")
                message["reasoning_content"] = "\n".join(filter(None, [message.get("reasoning_content"), text]))
            case "function_call" | "custom_tool_call" as kind:
                arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
                function = {"name": toolbox.name_of(item), "arguments": arguments}
                assistant()["tool_calls"].append({"id": item.get("call_id"), "function": function})
            case "function_call_output" | "custom_tool_call_output":
                content = _parts(item.get("output"), f"{place}.output")
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
            case "current_time_reminder":
                messages.append({"role": "system", "content": f"The time is {item.get('current_time')}."})
            case "item_reference":
                raise InvalidRequestError(f"{place}: {STATELESS}")
            case "configuration_update":
                raise InvalidRequestError(f"{place}: send these settings as the request's own fields")
            case other if other not in ("additional_tools", "reasoning_deadline") and not is_hosted(item):
                raise InvalidRequestError(f"{place}: only OpenAI's models can read items of the type {quote(other)}")
    return messages


def _parts(content: Any, field: str) -> list[Any]:
    if isinstance(content, str):
        return [content]
    parts = []
    for place, part in objects(content, field):
        if part.get("file_id") or part.get("type") in ("input_file", "input_video_reference"):
            raise InvalidRequestError(f"{place}: this server stores no files; send a text, or an image as a data URL")
        parts.append(part | {"type": "image_url"} if part.get("type") == "input_image" else part)
    return parts
