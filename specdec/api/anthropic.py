"""Anthropic's Messages API."""

import json
import uuid
from typing import Any

from specdec.api.exchange import Block, BlockExchange, Json, error_response, meaningful_fields, objects, rename
from specdec.api.reply import Reply, Usage, statistics_fields
from specdec.api.request import ChatRequest, Request
from specdec.api.tokenization import TokenCount
from specdec.api.toolbox import is_hosted, unknown_tool
from specdec.errors import InvalidRequestError, SpecdecError
from specdec.validation import quote

_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _refusal(error: SpecdecError) -> tuple[int, Json]:
    status, body = error_response(error)
    # Its clients look for these words before they shorten a conversation.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    kind = _ERROR_TYPES.get(status, body["error"]["type"])
    return status, {"type": "error", "error": {"type": kind, "message": message}}


class MessagesExchange(BlockExchange):
    refusal = staticmethod(_refusal)

    def __init__(self, body: Json, max_choices: int) -> None:
        super().__init__(_read(body), body.get("stream") or False)
        self._id = f"msg_{uuid.uuid4().hex}"

    def error_event(self, error: SpecdecError) -> str:
        return self._event(_refusal(error)[1])

    def ping(self, model: str) -> str:
        return self._event({"type": "ping"})

    def _envelope(self, reply: Reply) -> Json:
        identity = {"id": self._id, "type": "message", "role": "assistant", "model": reply.model}
        return identity | {"system_fingerprint": reply.system_fingerprint}

    def _body(self, reply: Reply, blocks: list[Block]) -> Json:
        return self._envelope(reply) | {"content": list(map(_block, blocks))} | _stop(reply) | _totals(reply)

    def _beginning(self, chunk: Reply, usage: Usage) -> list[Json]:
        message: Json = self._envelope(chunk) | {"content": [], "stop_reason": None, "stop_sequence": None}
        message["usage"] = {"input_tokens": usage.prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": message}]

    def _opening(self, index: int, block: Block) -> list[Json]:
        empty = block._replace(text="{}" if block.call else "")
        return [{"type": "content_block_start", "index": index, "content_block": _block(empty)}]

    def _delta(self, index: int, delta: Block) -> Json:
        kind, key = _DELTAS[delta.kind]
        return {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: delta.text}}

    def _closing(self, index: int, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": index}]

    def _ending(self, last_chunk: Reply, blocks: list[Block]) -> list[Json]:
        return [{"type": "message_delta", "delta": _stop(last_chunk)} | _totals(last_chunk), {"type": "message_stop"}]


class MessagesTokenCount(TokenCount):
    refusal = staticmethod(_refusal)

    def __init__(self, body: Json, max_choices: int) -> None:
        self.request = _read(body)

    def answer(self, token_ids: list[int], context_length: int, spellings: list[str] | None) -> Json:
        return {"input_tokens": len(token_ids)}


def _block(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": json.loads(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _stop(reply: Reply) -> Json:
    if reply.stop_string and reply.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": _STOP_REASONS[str(reply.finish_reason)], "stop_sequence": None}


def _totals(reply: Reply) -> Json:
    assert reply.usage and reply.specdec
    usage = {
        "input_tokens": reply.usage.prompt_tokens - reply.specdec.cached_tokens,
        "cache_read_input_tokens": reply.specdec.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage.completion_tokens,
    }
    return {"usage": usage, "specdec": statistics_fields(reply.specdec)}


def _read(body: Json) -> Request:
    fields = meaningful_fields(body)
    fields.pop("stream", None)
    rename(fields, {"stop_sequences": "stop"})

    tools = list(objects(fields.get("tools", []), "tools"))
    # Only a client's own search can load a deferred tool here.
    may_defer = not any(str(tool.get("type")).startswith("tool_search") for _, tool in tools)
    fields["tools"] = [_tool(place, tool, may_defer=may_defer) for place, tool in tools if not is_hosted(tool)]
    functions = {str(tool["function"].get("name")): tool["function"] for tool in fields["tools"]}

    system = fields.pop("system", None)
    messages = [{"role": "system", "content": system}] if system else []
    given = list(objects(fields.get("messages"), "messages"))
    last_user = max((index for index, (_, each) in enumerate(given) if each.get("role") == "user"), default=0)
    for index, (place, message) in enumerate(given):
        if message.get("clear_at") != "next_user_message" or index > last_user:
            messages += _messages(place, message, functions)
    fields["messages"] = messages
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        fields.setdefault("continue_final_message", True)
    fields |= _tool_choice(fields.pop("tool_choice", {"type": "auto"}))

    output = fields.pop("output_config", {})
    if not isinstance(output, dict):
        raise InvalidRequestError("output_config: expected an object")
    match fields.pop("output_format", output.get("format")):
        case {"type": "json_schema", "schema": schema}:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        case other if other is not None:
            raise InvalidRequestError("output_config.format: expected the type json_schema, and a schema")
    effort = output.get("effort")
    for _, message in given:
        match message:
            case {"role": "system", "output_config": {"effort": str(later)}}:
                effort = later
    _read_thinking(fields, effort)
    return ChatRequest.parse(fields)


def _read_thinking(fields: Json, effort: Any) -> None:
    """As in Anthropic's API, a model thinks only when it is asked to."""
    match fields.pop("thinking", {"type": "disabled"}):
        case {"type": "disabled"}:
            fields.setdefault("reasoning_effort", "none")
        case {"type": "enabled" | "adaptive" | "between_tools"}:
            fields.setdefault("reasoning_effort", effort)
            if isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
                fields["chat_template_kwargs"] = {"enable_thinking": True} | variables
        case _:
            raise InvalidRequestError("thinking: expected the type enabled, adaptive, between_tools or disabled")


def _tool(place: str, tool: Json, *, may_defer: bool) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unknown_tool(place, tool)
    if examples := tool.get("input_examples"):
        description = f"{tool.get('description') or ''}\nExamples: {json.dumps(examples, ensure_ascii=False)}"
        tool = tool | {"description": description.strip()}
    is_deferred = may_defer and tool.get("defer_loading")
    return {"function": tool | {"parameters": tool.get("input_schema")}, "is_listed": not is_deferred}


def _tool_choice(choice: Any) -> Json:
    match choice:
        case {"type": "auto" | "none" as mode}:
            ours = mode
        case {"type": "any"}:
            ours = "required"
        case {"type": "tool", "name": name}:
            ours = {"function": {"name": name}}
        case _:
            raise InvalidRequestError("tool_choice: expected the type auto, any or none, or tool with a name")
    return {"tool_choice": ours, "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}


def _messages(field: str, message: Json, functions: dict[str, Json]) -> list[Json]:
    """Each tool result is a message of its own, before the rest of the user's."""
    if isinstance(message.get("content"), str):
        return [{"role": message.get("role"), "content": message["content"]}]
    ours: Json = {"role": message.get("role"), "content": [], "tool_calls": []}
    results = []
    for place, block in objects(message.get("content", []), f"{field}.content"):
        match block.get("type"):
            case "thinking":
                ours["reasoning_content"] = _lines(ours.get("reasoning_content"), block.get("thinking"))
            case kind if kind == "redacted_thinking" or is_hosted(block):
                pass
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                ours["tool_calls"].append({"id": block.get("id"), "function": function})
            case "tool_result":
                results.append(_result(place, block, functions))
            case _:
                ours["content"] += _parts(place, block)
    is_empty = not ours["content"] and (results or ours["role"] == "system")
    return results if is_empty else [*results, ours]


def _result(field: str, block: Json, functions: dict[str, Json]) -> Json:
    if isinstance(block.get("content"), list):
        block = block | {"content": [_with_definition(inner, functions) for inner in block["content"]]}
    parts = _contents(field, block)
    if block.get("is_error") or block.get("status") == "failed":
        parts.insert(0, "Error:")
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": parts}


def _with_definition(block: Any, functions: dict[str, Json]) -> Any:
    match block:
        case {"type": "tool_reference", "tool_name": name}:
            function = functions.get(str(name), {"name": name})
            definition = {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}
            return {
                "type": "text",
                "text": f"This tool can now be called: {json.dumps(definition, ensure_ascii=False)}",
            }
    return block


def _contents(field: str, block: Json) -> list[Any]:
    content = block.get("content") or ""
    if isinstance(content, str):
        return [content]
    blocks = objects(content, f"{field}.content")
    if block.get("type") != "tool_result":  # only that may hold documents
        return [_part(place, inner) for place, inner in blocks]
    return [part for place, inner in blocks for part in _parts(place, inner)]


def _lines(*texts: Any) -> str:
    return "\n".join(str(text) for text in texts if text)


def _parts(place: str, block: Json) -> list[Any]:
    match block:
        case {"type": "document", "source": {"type": "text", "data": text}}:
            heading, parts = _lines(block.get("title"), block.get("context")), [{"type": "text", "text": text}]
        case {"type": "document", "source": {"type": "content"} as source}:
            heading, parts = _lines(block.get("title"), block.get("context")), _contents(f"{place}.source", source)
        case {"type": "search_result"}:
            heading, parts = _lines(block.get("title"), block.get("source")), _contents(place, block)
        case _:
            return [_part(place, block)]
    return [heading, *parts] if heading else parts


def _part(place: str, block: Json) -> Json:
    match block:
        case {"type": "text"}:
            return block
        case {"type": "image" | "video" as kind, "source": {"type": "base64", "data": str(data)}}:
            return {"type": f"{kind}_url", f"{kind}_url": f"data:;base64,{data}"}
        case {"type": "image" | "video" as kind, "source": {"type": "url", "url": url}}:
            return {"type": f"{kind}_url", f"{kind}_url": url}
        case {"type": "image" | "video"}:
            raise InvalidRequestError(
                f"{place}: the source must be of the type base64 or url; this server stores no files"
            )
    raise InvalidRequestError(
        f"{place}: models here read only text, images and video, not this {quote(block.get('type'))}"
    )
