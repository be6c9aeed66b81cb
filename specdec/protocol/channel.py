"""Connections between ingress, the router and the workers: pickled messages over TCP.

A hop takes a tenth of an actor call's time, and a process that dies closes its connections at once. Each end shows
a secret, which Ray's own calls hand out, before anything is sent to it or unpickled from it. The listener has to as
well, since anyone may take the port of one that has died.
"""

import asyncio
import hmac
import pickle
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

_SECRET_BYTES = 32
_SECRET_SECONDS = 10
_HEADER = struct.Struct("!QI")  # a pickle's length, and the number of buffers that follow it
_LENGTH = struct.Struct("!Q")
# Larger arrays travel beside the pickle, and in blocks, so that a clip's pixels never hold up an event loop.
_LARGE_BUFFER_BYTES = 1 << 14
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: bytes = field(repr=False)  # with which a caller opens
    answer: bytes = field(repr=False)  # to that, from the listener


class Channel(Protocol):
    """One end of a two-way connection, on an event loop."""

    def send(self, message: Any) -> None:
        """Never waits and never fails. Messages that are sent together arrive together."""

    async def receive(self) -> list[Any]:
        """The next messages. Raises ConnectionError once either end has closed."""

    def close(self) -> None: ...


class LocalChannel:
    """Both ends are on one event loop."""

    _peer: "LocalChannel"

    def __init__(self) -> None:
        self._inbox: list[Any] = []
        self._has_news = asyncio.Event()
        self._is_closed = False

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        first = cls()
        second = cls()
        first._peer = second
        second._peer = first
        return first, second

    def send(self, message: Any) -> None:
        self._peer._inbox.append(message)
        self._peer._has_news.set()

    async def receive(self) -> list[Any]:
        while not self._inbox:
            if self._is_closed:
                raise ConnectionError("the connection closed")
            self._has_news.clear()
            await self._has_news.wait()
        messages = self._inbox
        self._inbox = []
        return messages

    def close(self) -> None:
        for end in self, self._peer:
            end._is_closed = True
            end._has_news.set()


class SocketChannel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _tune(writer.get_extra_info("socket"))
        self._reader = reader
        self._writer = writer
        self._outbox: list[Any] = []
        self._has_mail = asyncio.Event()
        self._sender = asyncio.create_task(self._send_mail())

    @classmethod
    async def connect(cls, address: Address) -> "SocketChannel":
        reader, writer = await asyncio.open_connection(address.host, address.port, limit=_BLOCK_BYTES)
        channel = cls(reader, writer)
        try:
            writer.write(address.secret)
            with suppress(EOFError):
                if hmac.compare_digest(await reader.readexactly(_SECRET_BYTES), address.answer):
                    return channel
            raise ConnectionError("the listener does not share the secret")
        except BaseException:
            channel.close()
            raise

    def send(self, message: Any) -> None:
        if not self._sender.done():
            self._outbox.append(message)
            self._has_mail.set()

    async def receive(self) -> list[Any]:
        try:
            length, num_buffers = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            pickled = await self._reader.readexactly(length)
            buffers = [await self._read_buffer() for _ in range(num_buffers)]
        except (EOFError, OSError) as error:
            raise ConnectionError("the connection closed") from error
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        self._sender.cancel()
        self._writer.transport.abort()

    async def _read_buffer(self) -> bytearray:
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        buffer = bytearray(length)
        for start in range(0, length, _BLOCK_BYTES):
            stop = min(start + _BLOCK_BYTES, length)
            buffer[start:stop] = await self._reader.readexactly(stop - start)
        return buffer

    async def _send_mail(self) -> None:
        try:
            while await self._has_mail.wait():
                self._has_mail.clear()
                await self._send_outbox()
        except (OSError, RuntimeError):  # the latter is uvloop's word for a closed transport
            pass
        finally:
            self._writer.transport.abort()

    async def _send_outbox(self) -> None:
        blocks = _encode(self._outbox)
        self._outbox = []
        for block in blocks:
            self._writer.write(block)
            await self._writer.drain()
            if len(blocks) > 1:
                await asyncio.sleep(0)


class BlockingChannel:
    """The other end of a `SocketChannel`, for a thread that has nothing else to do."""

    def __init__(self, connection: socket.socket) -> None:
        _tune(connection)
        self._connection = connection
        self._file = connection.makefile("rb")

    def send(self, message: Any) -> None:
        for block in _encode([message]):
            self._connection.sendall(block)

    def receive(self) -> list[Any]:
        length, num_buffers = _HEADER.unpack(self._read(_HEADER.size))
        pickled = self._read(length)
        buffers = []
        for _ in range(num_buffers):
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            buffers.append(self._read(length))
        return pickle.loads(pickled, buffers=buffers)

    def is_authentic(self, address: Address) -> bool:
        """Reads the secret with which a peer opens, and answers the right one."""
        self._connection.settimeout(_SECRET_SECONDS)
        with suppress(OSError):
            secret = self._read(_SECRET_BYTES)
            self._connection.settimeout(None)
            if hmac.compare_digest(secret, address.secret):
                self._connection.sendall(address.answer)
                return True
        return False

    def interrupt(self) -> None:
        """From another thread: makes `receive` raise."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._file.close()
        self._connection.close()

    def _read(self, length: int) -> bytes:
        data = self._file.read(length)
        if len(data) < length:
            raise ConnectionError("the connection closed")
        return data


def open_listener(host: str) -> tuple[socket.socket, Address]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    secret, answer = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)
    return listener, Address(host, listener.getsockname()[1], secret, answer)


async def accept_channels(host: str, on_connect: Callable[[Channel], None]) -> tuple[asyncio.Server, Address]:
    listener, address = open_listener(host)

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(EOFError, OSError):
            secret = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), _SECRET_SECONDS)
            if hmac.compare_digest(secret, address.secret):
                writer.write(address.answer)
                on_connect(SocketChannel(reader, writer))
                return
        writer.close()

    return await asyncio.start_server(greet, sock=listener, limit=_BLOCK_BYTES), address


def _encode(messages: list[Any]) -> list[bytes | memoryview]:
    buffers: list[memoryview] = []

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes < _LARGE_BUFFER_BYTES
        if not is_small:
            buffers.append(buffer.raw())
        return is_small

    pickled = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_the_pickle)
    blocks: list[bytes | memoryview] = [_HEADER.pack(len(pickled), len(buffers)) + pickled]
    for buffer in buffers:
        blocks.append(_LENGTH.pack(len(buffer)))
        blocks += [buffer[start : start + _BLOCK_BYTES] for start in range(0, len(buffer), _BLOCK_BYTES)]
    return blocks


def _tune(connection: Any) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A node that loses its power closes nothing. The kernel finds out within 15 seconds of silence.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
