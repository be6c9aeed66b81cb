"""Requests, replies and errors in their gRPC form."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from pydantic import TypeAdapter

from specdec import errors
from specdec.api import inference_pb2 as pb
from specdec.api.media import MediaPart, Source
from specdec.api.messages import Message as ChatMessage
from specdec.api.messages import TextPart
from specdec.api.reply import Reply, TokenLogprob
from specdec.api.request import Request
from specdec.jsonl import parse_object

STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.RequestTooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_REPLY = TypeAdapter(Reply)
_PART_TYPES = ("text", "image", "video", "image_url", "video_url")
_MAX_PARTS = 100_000
_MAX_REPEATS = 1 << 21


def encode_request(request: Request) -> pb.GenerateRequest:
    fields = request.model_dump(exclude_unset=True, exclude={"messages"}, by_alias=True)
    if schema := fields.get("response_format", {}).get("json_schema"):
        schema["schema"] = json.dumps(schema.get("schema", {}))
    if outputs := fields.get("structured_outputs"):
        outputs.pop("disable_any_whitespace", None)
        _to_json_text(outputs, "json")
    for tool in fields.get("tools", ()):
        _to_json_text(tool["function"], "parameters")
    _to_json_text(fields, "tool_choice")
    _to_json_text(fields, "chat_template_kwargs")
    fields["messages"] = list(map(_encode_message, request.messages or ()))
    try:
        return pb.GenerateRequest(**fields)
    except ValueError as error:
        raise errors.InvalidRequestError(f"a number does not fit its gRPC field: {error}") from None


def decode_request(data: bytes) -> Request:
    try:
        request = pb.GenerateRequest.FromString(data)
    except DecodeError:
        raise errors.InvalidRequestError("the message is no GenerateRequest, or has far too many fields") from None
    num_parts = (len(message.parts) + len(message.tool_calls) for message in request.messages)
    if len(request.messages) > _MAX_PARTS or sum(num_parts) > _MAX_PARTS:
        raise errors.InvalidRequestError(f"messages: they have more than {_MAX_PARTS} parts")
    if len(request.tools) > _MAX_PARTS:
        raise errors.InvalidRequestError(f"tools: there are more than {_MAX_PARTS}")
    for field, value in request.ListFields():
        if field.is_repeated and len(value) > _MAX_REPEATS:
            raise errors.InvalidRequestError(f"{field.name}: it has more than {_MAX_REPEATS} items")
    fields = _as_dict(request, with_defaults=False)
    for message in fields.get("messages", ()):
        message["content"] = list(map(_decode_part, message.pop("parts", ())))
    if request.tool_choice.startswith("{"):
        fields["tool_choice"] = parse_object(request.tool_choice.encode())
    return Request.parse(fields)


def encode_reply(reply: Reply) -> pb.GenerateReply:
    """An entry at a time, so that a thread that writes a large reply lets others run."""
    encoded = pb.GenerateReply(
        model=reply.model,
        system_fingerprint=reply.system_fingerprint,
        text=reply.text,
        token_ids=reply.token_ids,
        finish_reason=reply.finish_reason,
        usage=asdict(reply.usage) if reply.usage else None,
        specdec=asdict(reply.specdec) if reply.specdec else None,
        index=reply.index,
        reasoning_content=reply.reasoning_content,
        tool_calls=map(asdict, reply.tool_calls),
        stop_string=reply.stop_string,
        prompt_token_ids=reply.prompt_token_ids,
    )
    _add_logprobs(encoded.logprobs, reply.logprobs)
    _add_logprobs(encoded.prompt_logprobs, reply.prompt_logprobs)
    for origin in reply.token_origins:
        encoded.token_origins.add(source=origin.source, text=origin.text)
    for choice in reply.choices:
        encoded.choices.append(encode_reply(choice))
    return encoded


def decode_reply(reply: pb.GenerateReply) -> Reply:
    return _REPLY.validate_python(_as_dict(reply, with_defaults=True))


def _to_json_text(fields: dict[str, Any], key: str) -> None:
    if isinstance(fields.get(key), dict):
        fields[key] = json.dumps(fields[key])


def _encode_message(message: ChatMessage) -> dict[str, Any]:
    fields = message.model_dump(exclude={"content", "tool_calls"})
    fields["parts"] = list(map(_encode_part, message.content))
    fields["tool_calls"] = [
        {"id": call.id, "name": call.function.name, "arguments": json.dumps(call.function.arguments)}
        for call in message.tool_calls
    ]
    return fields


def _encode_part(part: TextPart | MediaPart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return {"text": part.text}
    settings = part.given() | part.model_dump(include={"detail"}, exclude_defaults=True)
    if isinstance(part.data, list):
        return {"frames": {"images": [_encode_source("image", frame) for frame in part.data]}, **settings}
    return _encode_source(part.type, part.data) | settings


def _encode_source(kind: str, source: Source) -> dict[str, Any]:
    return {kind if isinstance(source, bytes) else f"{kind}_url": source}


def _decode_part(part: dict[str, Any]) -> dict[str, Any]:
    if "frames" in part:
        part["video"] = [frame.get("image", frame.get("image_url")) for frame in part.pop("frames").get("images", ())]
    return {"type": next((key for key in part if key in _PART_TYPES), None), **part}


def _add_logprobs(encoded: Any, entries: list[TokenLogprob]) -> None:
    for entry in entries:
        added = encoded.add(
            token_id=entry.token_id,
            token=entry.token,
            logprob=entry.logprob,
            bytes=entry.bytes,
            text_offset=entry.text_offset,
            rank=entry.rank,
        )
        if entry.top_logprobs:
            _add_logprobs(added.top_logprobs, entry.top_logprobs)


def _as_dict(message: Message, *, with_defaults: bool) -> dict[str, Any]:
    """Unlike protobuf's own, it leaves bytes and numbers as they are. An unset optional field is None."""
    present = [field for field, _ in message.ListFields()]
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields if with_defaults else present:
        value = getattr(message, field.name)
        if field.has_presence and field not in present:
            value = None
        elif isinstance(value, Message):
            value = _as_dict(value, with_defaults=with_defaults)
        elif isinstance(value, Mapping):
            value = dict(value)
        elif field.is_repeated and field.message_type:
            value = [_as_dict(item, with_defaults=with_defaults) for item in value]
        elif field.is_repeated:
            value = list(value)
        fields[field.name] = value
    return fields
