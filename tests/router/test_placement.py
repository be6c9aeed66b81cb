"""Where requests run, and whose turn it is."""

import asyncio

import pytest

from specdec.errors import QueueFullError
from specdec.ingress.pacer import Pacer
from specdec.worker.planner import Planner
from tests.router.cluster import request, solo


def test_sequences_spread_out_and_return_to_their_prefix(cluster):
    cluster.add(verifiers=3, drafters=2)

    async def run():
        async with cluster.serving():
            await asyncio.gather(*(cluster.generate(request(index, 40)) for index in range(6)))
            return [(await cluster.generate(request(index, 45))).specdec.cached_tokens for index in range(6)]

    assert asyncio.run(run()) == [32] * 6
    assert all(len(worker.admitted) == 4 and len(set(worker.admitted)) == 2 for worker in cluster.verifiers)
    assert all(worker.admitted for worker in cluster.drafters)


def test_short_prompts_pass_one_that_finds_no_pages_but_not_for_ever(cluster):
    cluster.add(verifiers=1, drafters=1, cache_tokens=256)

    async def run():
        async with cluster.serving():
            await anext(occupant := cluster.stream(request(0, 100, max_tokens=150, speculation="off")))
            lengths = [200] + [4] * 30
            requests = [request(1 + index, length, max_tokens=1) for index, length in enumerate(lengths)]
            await asyncio.gather(*map(cluster.generate, requests))
            await occupant.aclose()

    asyncio.run(run())
    assert cluster.verifiers[0].admitted.index(11) == 1 + 16


@pytest.mark.parametrize("hardware", [{"hardware": "elsewhere"}, {}], ids=["apart", "shared"])
def test_one_half_is_drafted_while_the_other_is_verified(cluster, engine, hardware, monkeypatch):
    monkeypatch.setattr(Planner, "prefers_halves", lambda *_: True)
    cluster.add(verifiers=1)
    cluster.add(drafters=1, **hardware)
    overlaps, drafter, step = [], cluster.drafters[0].worker, cluster.drafters[0].worker.step
    drafter.step = lambda work: overlaps.append(bool(work.plan) and cluster.verifiers[0].is_busy) or step(work)

    async def run():
        async with cluster.serving():
            return await cluster.disturbed(5, lambda: None)

    assert asyncio.run(run()) == solo(engine, 5)
    assert (sum(overlaps) > 10) if hardware else not any(overlaps)


def test_a_client_that_stops_reading_loses_its_place(cluster):
    cluster.add(verifiers=1, drafters=1)

    async def run():
        async with cluster.serving(max_unread_tokens=5):
            await anext(stream := cluster.stream(request(0)))
            await cluster.generate(request(1))
            with pytest.raises(QueueFullError, match="more than 5 tokens unread"):
                [chunk async for chunk in stream]

    asyncio.run(run())
    assert len(cluster.verifiers[0].admitted) == 2


def test_queued_requests_do_not_slow_the_pace_of_live_streams(cluster, monkeypatch):
    num_paced = []
    monkeypatch.setattr(Pacer, "wait", lambda pacer, _: asyncio.sleep(0, num_paced.append(len(pacer.streams))))
    cluster.model["max_sequences"] = 6
    cluster.add(verifiers=1, drafters=1)

    async def read(index):
        return [chunk async for chunk in cluster.stream(request(index, max_tokens=6))]

    async def run():
        async with cluster.serving():
            await asyncio.gather(*map(read, range(100)))

    asyncio.run(run())
    assert 4 < max(num_paced) <= 12
