"""The relay alone. tests/serving has it in Ray's proxy."""

import asyncio

import pytest

from deployments import proxy


@pytest.mark.parametrize(("pause", "num_written"), [(0, 50), (1, 1)])
def test_a_reader_is_given_up_only_when_it_stays_behind(monkeypatch, pause, num_written):
    monkeypatch.setattr(proxy, "_MAX_UNREAD_BYTES", 10)
    monkeypatch.setattr(proxy, "_MAX_LAG_SECONDS", 0.05)
    produced, written = [], []

    async def produce(write):
        for _ in range(50):
            produced.append(await write(b"one large chunk"))
            await asyncio.sleep(0.01)

    async def write(message):
        written.append(message)
        await asyncio.sleep(pause)

    assert asyncio.run(proxy._relay(produce, write, len)) == (not pause)
    assert (len(written), len(produced) < 50) == (num_written, bool(pause))
