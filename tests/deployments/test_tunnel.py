"""Both ends of the tunnel, over real sockets."""

import asyncio
from contextlib import asynccontextmanager

from deployments.tunnel import IngressEnd
from deployments.upstream import Upstream
from specdec.protocol.channel import accept_channels


class Replica:
    """It greets a request by its name, and then does what the request's scope says."""

    def __init__(self, name):
        self.name = name
        self.may_end = asyncio.Event()
        self.was_cancelled = asyncio.Event()

    def attach(self, channel):
        self.channel, self.tunnel = channel, IngressEnd(channel, self.serve)

    async def serve(self, scope, receive, send):
        for _ in range(scope.get("reads", 0)):
            await receive()
        await send(self.name)
        if scope.get("fails"):
            raise RuntimeError
        try:
            if scope.get("waits"):
                await self.may_end.wait()
        except asyncio.CancelledError:
            self.was_cancelled.set()
            raise
        return "whole"


class Visit:
    def __init__(self, upstream, *blocks, **scope):
        self.unread, self.written = asyncio.Queue(), asyncio.Queue()
        for more_body in blocks:
            self.unread.put_nowait({"type": "http.request", "more_body": more_body})
        self.outcome = asyncio.create_task(upstream.forward(None, scope, self.unread.get, self.written.put))


@asynccontextmanager
async def connected(*names):
    upstream, replicas = Upstream(), list(map(Replica, names))
    async with asyncio.timeout(20):
        for replica in replicas:
            listener, address = await accept_channels("127.0.0.1", replica.attach)
            await upstream.connect(address)
            listener.close()
        yield upstream, *replicas


def test_only_as_much_of_a_body_is_read_as_ingress_asks_for():
    async def run():
        async with connected("one") as (upstream, _):
            visit = Visit(upstream, *[True] * 5, reads=2)
            assert (await visit.outcome, visit.unread.qsize()) == ("whole", 3)

    asyncio.run(run())


def test_a_request_that_fails_or_is_left_ends_alone():
    async def run():
        async with connected("one") as (upstream, replica):
            staying, leaving = Visit(upstream, waits=True), Visit(upstream, False, reads=1, waits=True)
            assert await Visit(upstream, fails=True).outcome is None
            await leaving.written.get()
            leaving.unread.put_nowait({"type": "http.disconnect"})
            await replica.was_cancelled.wait()
            replica.may_end.set()
            assert (await leaving.outcome, await staying.outcome) == (None, "whole")

    asyncio.run(run())


def test_a_retired_replica_finishes_its_requests_and_gets_no_more():
    async def run():
        async with connected("old", "new") as (upstream, old, _):
            visits = [Visit(upstream, waits=True) for _ in range(4)]
            assert [await visit.written.get() for visit in visits] == ["old", "new", "old", "new"]
            old.tunnel.retire()
            await Visit(upstream).outcome  # by when the proxy has heard
            assert [await Visit(upstream, waits=True).written.get() for _ in range(2)] == ["new", "new"]
            assert not old.tunnel.listening.done()
            old.may_end.set()
            await old.tunnel.listening
            assert [await visit.outcome for visit in visits[::2]] == ["whole", "whole"]

    asyncio.run(run())


def test_a_lost_connection_ends_its_requests_at_both_ends():
    async def run():
        async with connected("one") as (upstream, replica):
            visit = Visit(upstream, waits=True)
            await visit.written.get()
            replica.channel.close()
            assert await visit.outcome is None
            await replica.was_cancelled.wait()

    asyncio.run(run())
