"""Crowds. SPECDEC_SOAK_REQUESTS makes the mixed one larger."""

import asyncio
import os
import random
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from specdec import AsyncClient, errors
from specdec.api.reply import join
from specdec.bench.crowd import grpc_crowd, http_crowd
from tests.engine.test_video import question
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.replies import content
from tests.servers import KEY, MAX_BUFFERED_BYTES, MAX_REQUEST_BYTES, descendants, metric
from tests.video.clips import make_clip
from tests.waiting import eventually

NUM_REQUESTS = int(os.environ.get("SPECDEC_SOAK_REQUESTS", 100))
MAX_GROWTH_BYTES = 64 << 20  # of the whole server, once it is warm
MALFORMED = [{"prompt": "x" * 999}, {"prompt_token_ids": [10**6]}, {"messages": question(("video", b"no clip"))}]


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
