"""Crowds. SPECDEC_SOAK_REQUESTS makes the mixed one larger."""

import asyncio
import json
import os
import random
import socket
from collections import Counter
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import pytest

from benchmarks.crowd import grpc_crowd, http_crowd
from deployments.admission_control import BUSY
from deployments.stalls import STALL_SECONDS
from specdec import AsyncClient, errors
from specdec.api import inference_pb2 as pb
from specdec.api.inference_pb2_grpc import InferenceStub
from specdec.api.reply import join
from tests.engine.test_video import question
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.replies import content
from tests.servers import KEY, MAX_BUFFERED_BYTES, MAX_REQUEST_BYTES, descendants, metric
from tests.video.clips import make_clip
from tests.waiting import eventually

NUM_REQUESTS = int(os.environ.get("SPECDEC_SOAK_REQUESTS", 100))
MAX_GROWTH_BYTES = 64 << 20  # of the whole server, once it is warm
MALFORMED = [{"prompt": "x" * 999}, {"prompt_token_ids": [10**6]}, {"messages": question(("video", b"no clip"))}]
METADATA = [("authorization", f"Bearer {KEY}")]


@pytest.fixture(scope="module", autouse=True)
def unread(server):
    """Replies, whole and streamed, that nobody reads. Their time runs out during the other tests."""
    fields = {"prompt": "x" * 200, "echo": True, "n": 2, "max_tokens": 1}
    target = urlsplit(server.url)
    narrow = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    ports, calls = set(), []
    with ExitStack() as stack:
        for method in "Generate", "GenerateStream":
            body = json.dumps(fields | {"logprobs": 20, "stream": method == "GenerateStream"})
            headers = f"host: here\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(body)}"
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect((target.hostname, target.port))
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            assert connection.recv(12) == b"HTTP/1.1 200"
            ports.add(connection.getsockname()[1])

            channel = stack.enter_context(grpc.insecure_channel(server.address, narrow))
            request = pb.GenerateRequest(**fields, logprobs=True, top_logprobs=20).SerializeToString()
            calls.append(channel.unary_stream(f"/specdec.v1.Inference/{method}")(request, metadata=METADATA))
            calls[-1].initial_metadata()
        yield ports, calls


def valid_request(index):
    kinds = [{"prompt": "Once " * (1 + index)}] * 2 + [with_schema(SCHEMA)]
    kinds.append({"messages": question(("video", make_clip(4, seed=index)))})
    return kinds[index % 4] | {"seed": index, "max_tokens": 24, "logprobs": True}


def test_every_valid_reply_equals_its_solo_run(server, client, http):
    valid, generator = [valid_request(index) for index in range(24)], random.Random(0)
    solo = [content(client.generate(**request, speculation="off")) for request in valid]

    async def visit(client, roll, index):
        request = valid[index] | {"speculation": ["auto", "drafter", "retrieval"][int(100 * roll) % 3]}
        if roll < 0.05:
            with pytest.raises(errors.InvalidRequestError):
                await client.generate(**MALFORMED[index % 3])
        elif roll < 0.25:
            await anext(stream := client.stream(**request))
            await stream.aclose()
        else:
            assert content(join([chunk async for chunk in client.stream(**request)])) == solo[index]

    async def crowd(count):
        visits = iter([(generator.random(), generator.randrange(len(valid))) for _ in range(count)])

        async def visitor(client):
            for arguments in visits:
                while True:
                    try:
                        await visit(client, *arguments)
                        break
                    except errors.QueueFullError:
                        await asyncio.sleep(0.2)

        async with AsyncClient(server.address, api_key=KEY, timeout=100) as client:
            await asyncio.gather(*(visitor(client) for _ in range(64)))

    asyncio.run(crowd(NUM_REQUESTS // 2))
    halfway = server.private_bytes()
    asyncio.run(crowd(NUM_REQUESTS // 2))
    eventually(lambda: metric(http, "running_sequences") == metric(http, "cache_use_ratio") == 0)
    eventually(lambda: server.private_bytes() - halfway < MAX_GROWTH_BYTES)


@pytest.mark.parametrize("protocol", ["HTTP", "gRPC"])
def test_each_of_2000_connections_gets_a_reply_or_is_shed(server, client, http, protocol):
    replicas = descendants(server.process, "ray::ServeReplica") + descendants(server.process, "ray::ProxyActor")
    before = server.private_bytes()
    if protocol == "HTTP":
        crowd, expected = http_crowd(server.url, KEY, "tiny", 2000), {"200", "429"}
    else:
        crowd, expected = grpc_crowd(server.address, KEY, "tiny", 2000), {"OK", "RESOURCE_EXHAUSTED"}
    statuses = asyncio.run(crowd)
    assert statuses.keys() <= expected
    assert statuses["200"] + statuses["OK"] >= 16
    assert server.private_bytes() - before < MAX_BUFFERED_BYTES
    assert len(replicas) == 7
    assert all(replica.is_running() for replica in replicas)
    assert http.get("/health").status_code == 200


def test_the_excess_of_6000_calls_on_one_connection_is_shed_by_the_proxy(server):
    async def crowd():
        async with grpc.aio.insecure_channel(server.address) as channel:
            request = pb.GenerateRequest(prompt="Hi", max_tokens=1)
            calls = [InferenceStub(channel).Generate(request, metadata=METADATA) for _ in range(6000)]
            return Counter([BUSY if await call.details() == BUSY else (await call.code()).name for call in calls])

    outcomes = asyncio.run(crowd())
    assert outcomes.keys() <= {"OK", "RESOURCE_EXHAUSTED", BUSY}
    assert outcomes["OK"] >= 16
    assert outcomes[BUSY] > 3000


def test_stalled_uploads_hold_no_more_than_the_budget_and_time_out(server, http, start_bystander):
    target = urlsplit(server.url)
    headers = f"host: here\r\nauthorization: Bearer {KEY}\r\ncontent-length: {MAX_REQUEST_BYTES}"
    all_but_a_byte = b'{"prompt": "Hi"'.ljust(MAX_REQUEST_BYTES - 1)
    bystander = start_bystander()
    before = server.private_bytes()
    with ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection((target.hostname, target.port), 60)) for _ in range(24)]
        for upload in uploads:
            upload.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + all_but_a_byte)
        assert server.private_bytes() - before < MAX_BUFFERED_BYTES
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200
        bystander.check()
        assert {upload.recv(12)[-3:] for upload in uploads} == {b"408", b"429"}
    assert http.post("/v1/completions", content=all_but_a_byte + b"}").status_code == 200


def test_replies_that_are_never_read_lose_their_connections(server, unread):
    ports, calls = unread
    [proxy] = descendants(server.process, "ray::ProxyActor")
    http_port = urlsplit(server.url).port

    def held_ports():
        return {each.raddr.port for each in proxy.net_connections() if each.raddr and each.laddr.port == http_port}

    eventually(lambda: all(call.done() for call in calls) and ports.isdisjoint(held_ports()), 3 * STALL_SECONDS)
    assert [call.code() for call in calls] == [grpc.StatusCode.UNAVAILABLE] * 2
