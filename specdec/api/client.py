"""gRPC clients, with the methods of `specdec.Engine`."""

import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, Self

import grpc

from specdec.api import inference_pb2 as pb
from specdec.api.access import API_KEY_VARIABLE
from specdec.api.inference_pb2_grpc import InferenceStub
from specdec.api.protobuf import STATUS_CODES, decode_reply, encode_request
from specdec.api.reply import Reply
from specdec.api.request import Messages, make_request
from specdec.errors import QueueFullError, RequestTooLargeError, SpecdecError, UnavailableError

_REFUSED = "Connection refused"  # in the midst of gRPC's long account
DEFAULT_ADDRESS = "127.0.0.1:9000"
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]


class _Connection:
    def __init__(self, channel: Any, address: str, api_key: str | None, timeout: float | None) -> None:
        self._channel = channel
        self._address = address
        self._stub = InferenceStub(channel)
        api_key = (api_key or os.environ.get(API_KEY_VARIABLE, "")).strip()
        self._options = {"metadata": (("authorization", f"Bearer {api_key}"),) if api_key else (), "timeout": timeout}

    def _call(self, method: Any, messages: Messages, fields: dict[str, Any]) -> Any:
        return method(encode_request(make_request(messages, fields)), **self._options)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            kind = next((kind for kind, code in STATUS_CODES.items() if code == error.code()), SpecdecError)
            if kind is QueueFullError and re.search("the request has at least|larger than max", error.details()):
                kind = RequestTooLargeError  # gRPC has one code for both
            message = error.details()
            if kind is UnavailableError:
                cause = "nothing listens there; `specdec serve` starts one" if _REFUSED in message else message
                message = f"the server at {self._address} is unavailable: {cause}"
            raise kind(message) from None


class Client(_Connection):
    """`api_key` defaults to the SPECDEC_API_KEY variable. `timeout` is each call's deadline, in seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, timeout: float | None = None):
        super().__init__(grpc.insecure_channel(address, _CHANNEL_OPTIONS), address, api_key, timeout)

    def generate(self, messages: Messages = None, **fields: Any) -> Reply:
        """A string is one user message. `fields` are those of the HTTP API."""
        with self._translated_errors():
            return decode_reply(self._call(self._stub.Generate, messages, fields))

    def stream(self, messages: Messages = None, **fields: Any) -> Iterator[Reply]:
        """Like `generate`, in chunks. Closing the iterator cancels the request."""
        call = self._call(self._stub.GenerateStream, messages, fields)
        try:
            with self._translated_errors():
                yield from map(decode_reply, call)
        finally:
            call.cancel()

    def list_models(self) -> list[str]:
        with self._translated_errors():
            return [model.id for model in self._stub.ListModels(pb.ListModelsRequest(), **self._options).models]

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, timeout: float | None = None):
        super().__init__(grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS), address, api_key, timeout)

    async def generate(self, messages: Messages = None, **fields: Any) -> Reply:
        with self._translated_errors():
            return decode_reply(await self._call(self._stub.Generate, messages, fields))

    async def stream(self, messages: Messages = None, **fields: Any) -> AsyncIterator[Reply]:
        call = self._call(self._stub.GenerateStream, messages, fields)
        try:
            with self._translated_errors():
                async for chunk in call:
                    yield decode_reply(chunk)
        finally:
            call.cancel()

    async def list_models(self) -> list[str]:
        with self._translated_errors():
            reply = await self._stub.ListModels(pb.ListModelsRequest(), **self._options)
        return [model.id for model in reply.models]

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
