"""Runs in Ray's proxy, and drops connections that take no more of their replies, which frees what waits for them.

Neither uvicorn nor gRPC has a deadline for writes.
"""

import asyncio
import math
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from specdec.api.access import grpc_peer_host

STALL_SECONDS = 30

_LOOKS_PER_STALL = 10
_MAX_STALLED_BYTES = 64 << 20  # on a gRPC connection whose other calls go on
_FRAMING_BYTES = 256  # more than HTTP/2 adds to a message, with its call's headers
_MIN_PROGRESS_BYTES = 512  # more than pings make between two looks
_BYTES_ACKED = struct.Struct("120xQ")  # in Linux's tcp_info


def time_out_writes(connection: socket.socket) -> None:
    """For HTTP, where the kernel sees a client stop reading."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    # Or it would take megabytes at a time, and a slow reader would look like one that has stopped.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 128 << 10)


@dataclass
class _Connection:
    readers: set["Reader"] = field(default_factory=set)
    moved_at: float = 0  # when a write that is under way last made progress
    explained_bytes: int = 0  # what was acknowledged at the last look, and the writes that have ended since

    def is_stalled(self, acked_bytes: int, now: float) -> bool:
        if acked_bytes - self.explained_bytes >= _MIN_PROGRESS_BYTES:
            self.moved_at = now
        self.explained_bytes = acked_bytes
        stalled = [each for each in self.readers if now - max(each.writing_since, self.moved_at) > STALL_SECONDS]
        return len(stalled) == len(self.readers) or sum(each.unread_bytes for each in stalled) > _MAX_STALLED_BYTES


@dataclass(eq=False)
class Reader:
    """The client of one gRPC call."""

    context: Any
    connection: _Connection
    unread_bytes: int = 0
    writing_since: float = math.inf

    def expect(self, message: bytes) -> bytes:
        self.unread_bytes += len(message)
        return message

    async def write(self, message: bytes) -> None:
        self.writing_since = time.monotonic()
        await self.context.write(message)
        self.writing_since = math.inf
        self.unread_bytes -= len(message)
        self.connection.explained_bytes += len(message) + _FRAMING_BYTES


class GrpcStalls:
    """gRPC's clients stop by flow control, which the kernel does not see.

    A server cannot end a call in mid-message but by closing its connection, so it spares one that has other calls.
    """

    def __init__(self) -> None:
        self._connections: dict[tuple[str, int], _Connection] = {}
        self._next_look: asyncio.TimerHandle | None = None

    @contextmanager
    def watch(self, context: Any) -> Iterator[Reader]:
        peer = grpc_peer_host(context.peer()), int(context.peer().rpartition(":")[2])
        connection = self._connections.setdefault(peer, _Connection())
        reader = Reader(context, connection)
        connection.readers.add(reader)
        self._plan_look()
        try:
            yield reader
        finally:
            connection.readers.remove(reader)
            if not connection.readers:
                del self._connections[peer]

    def _plan_look(self) -> None:
        if self._connections and not self._next_look:
            self._next_look = asyncio.get_running_loop().call_later(STALL_SECONDS / _LOOKS_PER_STALL, self._look)

    def _look(self) -> None:
        self._next_look = None
        self._plan_look()
        now = time.monotonic()
        overdue = now - STALL_SECONDS / _LOOKS_PER_STALL
        slow = {
            peer for peer, each in self._connections.items() if any(r.writing_since < overdue for r in each.readers)
        }
        for found in psutil.Process().net_connections("tcp") if slow else ():  # gRPC does not show its sockets
            if (peer := _plain(found.raddr)) not in slow:
                continue
            with suppress(OSError), socket.fromfd(found.fd, found.family, found.type) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                is_stalled = self._connections[peer].is_stalled(_BYTES_ACKED.unpack(info)[0], now)
                if is_stalled and _plain(duplicate.getpeername()) == peer:  # descriptors are reused
                    duplicate.shutdown(socket.SHUT_RDWR)


def _plain(address: Any) -> tuple[str, int]:
    return (address[0].removeprefix("::ffff:"), address[1]) if address else ("", 0)
