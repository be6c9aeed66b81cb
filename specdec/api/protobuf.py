"""Requests, replies and errors in their gRPC form."""

import json
from typing import Any

import grpc
from google.protobuf.message import Message
from pydantic import TypeAdapter

from specdec import errors
from specdec.api import inference_pb2 as pb
from specdec.api.messages import MediaPart
from specdec.api.reply import Reply
from specdec.api.request import Request

STATUS_CODES: dict[type[errors.SpecdecError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.RequestTooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_REPLY = TypeAdapter(Reply)


def encode_request(request: Request) -> pb.GenerateRequest:
    fields = request.model_dump(exclude_unset=True, exclude={"messages"}, by_alias=True)
    if schema := fields.get("response_format", {}).get("json_schema"):
        schema["schema"] = json.dumps(schema.get("schema", {}))
    fields["messages"] = [
        {
            "role": message.role,
            "name": message.name,
            "parts": [{p.type: p.data if isinstance(p, MediaPart) else p.text} for p in message.content],
        }
        for message in request.messages or ()
    ]
    try:
        return pb.GenerateRequest(**fields)
    except ValueError as error:
        raise errors.InvalidRequestError(f"a number does not fit its gRPC field: {error}") from None


def decode_request(request: pb.GenerateRequest) -> Request:
    fields = _as_dict(request, with_defaults=False)
    for message in fields.get("messages", ()):
        # A part's one key is its type.
        message["content"] = [{"type": next(iter(part), None), **part} for part in message.pop("parts", ())]
    return Request.parse(fields)


def encode_reply(reply: Reply) -> pb.GenerateReply:
    return pb.GenerateReply(**_REPLY.dump_python(reply))


def decode_reply(reply: pb.GenerateReply) -> Reply:
    return _REPLY.validate_python(_as_dict(reply, with_defaults=True))


def _as_dict(message: Message, *, with_defaults: bool) -> dict[str, Any]:
    """Unlike protobuf's own, it leaves bytes and numbers as they are. An unset optional field is None."""

    def convert(value: Any) -> Any:
        return _as_dict(value, with_defaults=with_defaults) if isinstance(value, Message) else value

    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields if with_defaults else (field for field, _ in message.ListFields()):
        value = getattr(message, field.name)
        if not field.is_repeated:
            fields[field.name] = None if field.has_presence and not message.HasField(field.name) else convert(value)
        else:
            fields[field.name] = dict(value) if hasattr(value, "items") else list(map(convert, value))
    return fields
