"""Requests, replies and errors in their gRPC form."""

from dataclasses import asdict

import grpc
from google.protobuf.json_format import MessageToDict

from specdec import errors
from specdec.api import inference_pb2 as pb
from specdec.api.reply import Reply, Statistics, TokenLogprob, TokenOrigin, Usage
from specdec.api.request import Request

STATUS_CODES: dict[type[errors.SpecdecError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.RequestTooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}


def encode_request(request: Request) -> pb.GenerateRequest:
    fields = request.model_dump(exclude_unset=True, exclude={"messages"})
    messages = [
        pb.Message(role=message.role, name=message.name, parts=[pb.Part(text=part.text) for part in message.content])
        for message in request.messages or ()
    ]
    return pb.GenerateRequest(messages=messages, **fields)


def decode_request(request: pb.GenerateRequest) -> Request:
    fields = MessageToDict(request, preserving_proto_field_name=True)
    for message in fields.get("messages", ()):
        # A part's one key is its type.
        message["content"] = [{"type": next(iter(part), None), **part} for part in message.pop("parts", ())]
    return Request.parse(fields)


def encode_reply(reply: Reply) -> pb.GenerateReply:
    return pb.GenerateReply(**asdict(reply))


def decode_reply(reply: pb.GenerateReply) -> Reply:
    usage, statistics = reply.usage, reply.specdec
    return Reply(
        model=reply.model,
        system_fingerprint=reply.system_fingerprint,
        text=reply.text,
        token_ids=list(reply.token_ids),
        logprobs=[_decode_logprob(entry) for entry in reply.logprobs],
        token_origins=[TokenOrigin(origin.source, origin.text) for origin in reply.token_origins],
        finish_reason=reply.finish_reason or None,
        usage=Usage(usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) if reply.finish_reason else None,
        specdec=Statistics(**{name: getattr(statistics, name) for name in Statistics.__dataclass_fields__})
        if reply.finish_reason
        else None,
    )


def _decode_logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    return TokenLogprob(
        entry.token_id, entry.token, entry.logprob, [_decode_logprob(top) for top in entry.top_logprobs]
    )
