"""Write timeouts, shortened, between real sockets and real gRPC peers."""

import asyncio
import socket
import time

import grpc
import pytest

from deployments import stalls

NARROW_WINDOW = [("grpc.http2.lookahead_bytes", 4096), ("grpc.http2.bdp_probe", 0)]
MESSAGE_BYTES = 1 << 20


@pytest.fixture(autouse=True)
def short_stall(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 1)


def test_a_socket_that_is_read_slowly_lives_until_its_reader_stops():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(listener.getsockname())
        with listener.accept()[0] as served:
            stalls.time_out_writes(served)
            served.settimeout(30)
            served.sendall(bytes(100_000))
            for _ in range(30):
                assert client.recv(3000)
                time.sleep(0.05)
            assert not served.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            with pytest.raises(TimeoutError, match="Connection timed out"):
                served.sendall(bytes(64 * MESSAGE_BYTES))


def run_beside_a_grpc_server(visit):
    """`visit` gets a function that opens a call for some messages, and the set of calls that the server holds."""
    watcher, held = stalls.GrpcStalls(), set()

    async def serve(request, context):
        with watcher.watch(context) as reader:
            held.add(reader)
            try:
                for _ in range(1_000_000 if request == b"small" else 1):
                    await reader.write(reader.expect(bytes(1000 if request == b"small" else MESSAGE_BYTES)))
                    await asyncio.sleep(0.01)
            finally:
                held.remove(reader)

    async def run():
        handler = grpc.method_handlers_generic_handler("a", {"b": grpc.unary_stream_rpc_method_handler(serve)})
        server = grpc.aio.server(handlers=[handler])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            await asyncio.wait_for(visit(port, held), 30)
        finally:
            await server.stop(None)

    asyncio.run(run())


async def read_for(call, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert await call.read()


def test_a_grpc_call_that_is_not_read_ends_once_no_other_shares_its_connection():
    async def visit(port, held):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", NARROW_WINDOW) as channel:
            unread, other = (channel.unary_stream("/a/b")(request) for request in (b"large", b"small"))
            await read_for(other, 1.5)
            assert len(held) == 2
            other.cancel()
            assert await unread.code() == grpc.StatusCode.UNAVAILABLE
            while held:
                await asyncio.sleep(0.01)

    run_beside_a_grpc_server(visit)


def test_a_busy_grpc_connection_cannot_hold_any_amount(monkeypatch):
    async def visit(port, _):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", NARROW_WINDOW) as channel:
            *_, other = _calls = [channel.unary_stream("/a/b")(request) for request in (b"large", b"large", b"small")]
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                await read_for(other, 20)

    monkeypatch.setattr(stalls, "_MAX_STALLED_BYTES", MESSAGE_BYTES)
    run_beside_a_grpc_server(visit)


def test_a_grpc_message_that_crosses_a_slow_link_is_not_cut_off():
    async def visit(port, _):
        async def pipe(source, sink, pause):
            while block := await source.read(4096):
                sink.write(block)
                await asyncio.sleep(pause)
            sink.close()

        async def link(from_client, to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=4096)
            await asyncio.gather(pipe(from_client, to_server, 0), pipe(from_server, to_client, 0.008))

        async with await asyncio.start_server(link, "127.0.0.1") as slow:
            address = f"127.0.0.1:{slow.sockets[0].getsockname()[1]}"
            async with grpc.aio.insecure_channel(address, NARROW_WINDOW) as channel:
                assert [len(message) async for message in channel.unary_stream("/a/b")(b"large")] == [MESSAGE_BYTES]

    run_beside_a_grpc_server(visit)
