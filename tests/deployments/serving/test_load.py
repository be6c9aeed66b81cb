"""A mixed crowd. SPECDEC_SOAK_REQUESTS makes it larger."""

import asyncio
import os
import random
from contextlib import suppress

import psutil
import pytest

from specdec import AsyncClient, errors
from specdec.api.reply import join
from tests.engine.test_video import question
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.replies import content
from tests.servers import KEY, metric
from tests.video.clips import make_clip
from tests.waiting import eventually

NUM_REQUESTS = int(os.environ.get("SPECDEC_SOAK_REQUESTS", 100))
MALFORMED = [{"prompt": "x" * 999}, {"prompt_token_ids": [10**6]}, {"messages": question(("video", b"no clip"))}]


def valid_request(index):
    kinds = [{"prompt": "Once " * (1 + index)}] * 2 + [with_schema(SCHEMA)]
    kinds.append({"messages": question(("video", make_clip(4, seed=index)))})
    return kinds[index % 4] | {"seed": index, "max_tokens": 24, "logprobs": True}


def resident_mebibytes(server):
    """Decoding processes come and go, so they are counted apart."""
    sizes = {"decoders": [], "the rest": []}
    for process in server.process.children(recursive=True):
        with suppress(psutil.Error):
            kind = "decoders" if "specdec.ingress.media_process" in process.cmdline() else "the rest"
            sizes[kind].append(process.memory_info().rss >> 20)
    return f"{sum(sizes['the rest'])} MiB, and decoders {sizes['decoders']}"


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
    halfway = resident_mebibytes(server)
    asyncio.run(crowd(NUM_REQUESTS // 2))
    print(f"resident halfway: {halfway}; at the end: {resident_mebibytes(server)}")
    eventually(lambda: metric(http, "running_sequences") == metric(http, "cache_use_ratio") == 0)
