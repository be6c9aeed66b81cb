"""The proxy's parts alone. The tests in serving/ have them in Ray's proxy."""

import asyncio
from contextlib import suppress

import pytest

from deployments import relay, turnstile, uploads


@pytest.mark.parametrize(("pause", "num_written"), [(0, 50), (1, 1)])
def test_a_reader_is_given_up_only_when_it_stays_behind(monkeypatch, pause, num_written):
    monkeypatch.setattr(relay, "_MAX_UNREAD_BYTES", 10)
    monkeypatch.setattr(relay, "_MAX_LAG_SECONDS", 0.05)
    produced, written = [], []

    async def produce(write):
        for _ in range(50):
            produced.append(await write(b"one large chunk"))
            await asyncio.sleep(0.01)

    async def write(message):
        written.append(message)
        await asyncio.sleep(pause)

    assert asyncio.run(relay.relay(produce, write, len)) == (not pause)
    assert (len(written), len(produced) < 50) == (num_written, bool(pause))


def test_a_burst_passes_in_order_and_its_excess_is_shed_at_once(monkeypatch):
    monkeypatch.setattr(turnstile, "_MAX_WAITING", 5)
    events = []

    async def visit(gate, number):
        events.append((number, await gate.enter()))

    async def run():
        gate = turnstile.Turnstile()
        await asyncio.gather(*(visit(gate, number) for number in range(9)))
        await visit(gate, "later")

    asyncio.run(run())
    assert events == [(n, False) for n in range(5, 9)] + [(n, True) for n in [*range(5), "later"]]


@pytest.mark.parametrize(("block_bytes", "num_blocks_read"), [(1000, 5), (100_000, 0)])
def test_only_a_large_upload_waits_for_its_refusal(monkeypatch, block_bytes, num_blocks_read):
    monkeypatch.setattr(uploads, "_REFUSAL_SECONDS", 60)
    read = []

    async def receive():
        return {"type": "http.request", "body": bytes(block_bytes), "more_body": True}

    async def run():
        paced = uploads.UploadPacer().pace(receive)
        with suppress(TimeoutError):
            while len(read) < 5:
                read.append(await asyncio.wait_for(paced(), 0.2))

    asyncio.run(run())
    assert len(read) == num_blocks_read
