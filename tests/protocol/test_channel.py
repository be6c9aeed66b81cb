import asyncio
import pickle
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from specdec.config import Limits
from specdec.protocol.channel import SocketChannel, accept_channels
from specdec.protocol.steps import Step, SupersededError, WorkerError
from specdec.router.links import SocketLink
from specdec.worker.server import WorkerServer
from tests.waiting import eventually


class Echo:
    def reset(self):
        return "info"

    def step(self, step):
        return step.drafts() if callable(step.drafts) else step


@pytest.fixture
def server():
    server = WorkerServer(Echo(), "127.0.0.1")
    yield server
    server.close()


def test_messages_cross_in_order_with_arrays_of_any_size(server):
    arrays = [np.arange(size, dtype=np.int32) for size in (0, 5, 10_000, 1_000_000)]

    async def run():
        link = SocketLink(server.address, lease=1)
        assert await link.connect() == "info"
        answers = await asyncio.gather(*(link.step(Step(visible={0: array, 1: array[::2]})) for array in arrays))
        link.close()
        return answers

    for array, answer in zip(arrays, asyncio.run(run()), strict=True):
        np.testing.assert_array_equal(answer.visible[0], array)
        np.testing.assert_array_equal(answer.visible[1], array[::2])


@pytest.mark.parametrize("listener", ["worker", "router"])
def test_nothing_is_unpickled_from_a_peer_without_the_secret(server, listener, monkeypatch):
    unpickled = []
    monkeypatch.setattr(pickle, "loads", lambda *arguments, **options: unpickled.append(arguments))

    async def run():
        address = server.address if listener == "worker" else (await accept_channels("127.0.0.1", unpickled.append))[1]
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(bytes(32))
        SocketChannel(reader, writer).send(1)
        with suppress(ConnectionResetError):
            assert await asyncio.wait_for(reader.read(), 20) == b""

    asyncio.run(run())
    assert not unpickled


def test_nothing_is_unpickled_from_a_stranger_on_a_workers_port(server):
    async def answer_anyone(reader, writer):
        await reader.readexactly(32)
        SocketChannel(reader, writer).send("a stranger's info, which is long enough")

    async def run():
        async with await asyncio.start_server(answer_anyone, "127.0.0.1") as stranger:
            address = replace(server.address, port=stranger.sockets[0].getsockname()[1])
            with pytest.raises(ConnectionError, match="secret"):
                await SocketLink(address, lease=1).connect()

    asyncio.run(run())


def test_the_newer_router_takes_a_worker_over(server):
    async def run():
        older, newer = SocketLink(server.address, lease=1), SocketLink(server.address, lease=2)
        await older.connect()
        await newer.connect()
        await asyncio.wait_for(older.wait_closed(), 20)
        with pytest.raises(SupersededError):
            await SocketLink(server.address, lease=1).connect()
        assert await newer.step(Step(seconds=1)) == Step(seconds=1)

    asyncio.run(run())


def test_a_worker_that_keeps_failing_is_unhealthy(server):
    async def fail_a_step():
        link = SocketLink(server.address, lease=1)
        await link.connect()
        with pytest.raises(WorkerError, match="TypeError"):
            await link.step(Step(drafts=divmod))

    for _ in range(3):
        server.check_health()
        asyncio.run(fail_a_step())
    with pytest.raises(RuntimeError, match="keeps failing"):
        server.check_health()
    with pytest.raises(ConnectionError):  # or the router would spend a request's moves on it
        asyncio.run(SocketLink(server.address, lease=1).connect())


def test_a_worker_hears_of_the_routers_step_limit(server, monkeypatch):
    def is_hung():
        try:
            server.check_health()
        except RuntimeError as error:
            return "max_step_seconds (0.01)" in str(error)

    async def run():
        link = SocketLink(server.address, lease=1)
        await link.connect()
        monkeypatch.setattr(Echo, "step", lambda *_: eventually(is_hung))
        await link.step(Step(limits=Limits(max_step_seconds=0.01)))

    asyncio.run(run())
