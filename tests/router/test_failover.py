"""Streams go on unchanged when a worker, the router or an ingress goes."""

import asyncio
from dataclasses import replace

import pytest

from specdec import Engine
from specdec.config import ServerConfig
from specdec.engine.threaded_ranks import load_in_process
from specdec.errors import UnavailableError
from specdec.ingress.service import Service
from specdec.protocol.steps import SupersededError
from tests.router.cluster import Worker, request, solo


@pytest.mark.parametrize("fault", [MemoryError(), "hang"], ids=["dies", "hangs"])
@pytest.mark.parametrize("victim", ["verifier", "only verifier", "drafter"])
def test_streams_outlive_a_worker(cluster, engine, victim, fault, caplog):
    cluster.add(verifiers=1 if victim == "only verifier" else 2, drafters=2)

    def disturb():
        (cluster.drafters if victim == "drafter" else cluster.verifiers)[0].fault = fault
        if victim == "only verifier":
            cluster.add(verifiers=1)

    async def run():
        async with cluster.serving(max_step_seconds=2):
            replies = await cluster.disturbed(4, disturb)
            await asyncio.sleep(0.1)
            return replies, await cluster.metric("moved_sequences_total")

    replies, num_moved = asyncio.run(run())
    assert replies == solo(engine, 4)
    assert (num_moved == 0) == (victim == "drafter")
    assert all(worker.is_empty for worker in cluster.verifiers + cluster.drafters if not worker.fault)
    assert ("max_step_seconds (2)" in caplog.text) == (fault == "hang" and victim != "drafter")


def test_streams_fail_over_from_two_ranks_to_one(cluster, engine):
    model = cluster.model | {"verifier": cluster.model["verifier"] | {"tensor_parallel": 2}}
    group, dismiss = load_in_process(ServerConfig.parse({"models": [model]}).models[0], "verifier")
    cluster.verifiers.append(two_ranks := Worker(group))
    cluster.add(drafters=1)

    def disturb():
        two_ranks.fault = MemoryError()
        cluster.add(verifiers=1)

    async def run():
        async with cluster.serving():
            return await cluster.disturbed(4, disturb), await cluster.metric("moved_sequences_total")

    replies, num_moved = asyncio.run(run())
    dismiss()
    assert replies == solo(engine, 4)
    assert num_moved == len(cluster.verifiers[1].admitted) > 0


@pytest.mark.parametrize("name", ["qwen3_5, experts", "gemma4, small"])
def test_windows_and_recurrent_states_are_rebuilt_on_another_verifier(cluster, text_model, name):
    cluster.__init__(text_model(name), text_model(name, jitter=0.01))
    cluster.add(verifiers=2, drafters=1)

    async def run():
        async with cluster.serving():
            replies = await cluster.disturbed(4, lambda: setattr(cluster.verifiers[0], "fault", MemoryError()))
            return replies, await cluster.metric("moved_sequences_total")

    replies, num_moved = asyncio.run(run())
    with Engine({"model": text_model(name), "device": "cpu"}, name="tiny") as engine:
        assert (replies, num_moved > 0) == (solo(engine, 4, speculation="off"), True)


@pytest.mark.parametrize("fields", [{}, {"echo": True, "stop": "zzz", "top_logprobs": 2}], ids=["plain", "echo"])
def test_streams_outlive_the_router(cluster, engine, fields):
    cluster.add(verifiers=2, drafters=1)

    async def run():
        async with cluster.serving():
            first_router = cluster.router
            replies = await cluster.disturbed(4, first_router.stop, **fields)
            assert 0 < await cluster.metric("generated_tokens_total") < 4 * 40
            return replies

    assert asyncio.run(run()) == solo(engine, 4, **fields)


def test_streams_end_with_an_error_if_no_router_comes(cluster):
    cluster.add(verifiers=1, drafters=1)

    def disturb():
        cluster.has_router = False
        cluster.router.stop()

    async def run():
        async with cluster.serving(max_failover_seconds=0.2) as service:
            with pytest.raises(UnavailableError, match=r"router was lost, and no other came within 0\.2 s"):
                await cluster.disturbed(1, disturb)
            with pytest.raises(UnavailableError, match="being replaced"):
                service.check_ready()
            cluster.has_router = True
            return await cluster.generate(request(0))

    assert asyncio.run(run()).finish_reason == "length"


def test_an_ingress_that_goes_takes_only_its_own_requests_along(cluster, engine):
    cluster.add(verifiers=1, drafters=1)

    async def run():
        async with cluster.serving():
            other = Service(cluster.config, cluster.connect)
            await other.start()
            await anext(stream := cluster.stream(request(7, max_tokens=200), other))
            replies = await cluster.disturbed(2, lambda: other.stop(), max_tokens=20)
            assert await cluster.metric("running_sequences") == 0
            await stream.aclose()
            return replies

    assert asyncio.run(run()) == solo(engine, 2, max_tokens=20)


@pytest.mark.parametrize("how", ["dies", "is scaled down"])
def test_an_idle_verifier_that_goes_is_forgotten(cluster, how):
    cluster.add(verifiers=4, drafters=1)

    async def run():
        async with cluster.serving() as service:
            for number, worker in enumerate(cluster.verifiers, 1):
                assert (await cluster.generate(request(0, max_tokens=1))).token_ids
                worker.fault = ConnectionError()
                worker.is_listed = how == "dies"
                if how == "dies":
                    worker.has_died.set()
                await cluster.until("verifiers", 4 - number)
            assert await cluster.metric("moved_sequences_total") == 0
            with pytest.raises(UnavailableError, match="no verifier"):
                service.check_ready()

    asyncio.run(run())


@pytest.mark.parametrize("num_verifiers", [1, 2])
def test_a_busy_verifier_that_is_scaled_down_hands_over_or_finishes(cluster, engine, num_verifiers):
    cluster.add(verifiers=num_verifiers, drafters=1)

    async def run():
        async with cluster.serving():
            scale_down = lambda: setattr(cluster.verifiers[0], "is_listed", False)  # noqa: E731
            replies = await cluster.disturbed(2, scale_down, max_tokens=200)
            await cluster.until("verifiers", num_verifiers - 1)
            return replies, await cluster.metric("moved_sequences_total")

    assert asyncio.run(run()) == (solo(engine, 2, max_tokens=200), num_verifiers - 1)


def test_any_replica_serves_a_request_without_max_tokens(cluster, engine):
    cluster.add(verifiers=1, drafters=1, cache_tokens=64)
    cluster.add(verifiers=1)
    small, large = cluster.verifiers

    async def run():
        async with cluster.serving():
            outgrown = await cluster.disturbed(1, lambda: None, max_tokens=None)
            assert small.admitted == large.admitted == [10]
            small_alone = await cluster.disturbed(2, lambda: setattr(large, "fault", MemoryError()), max_tokens=None)
            return outgrown, small_alone

    outgrown, small_alone = asyncio.run(run())
    assert outgrown == solo(engine, 1, max_tokens=None)
    for cut_short, whole in zip(small_alone, solo(engine, 2, max_tokens=64 - 20), strict=True):
        assert replace(cut_short, system_fingerprint=whole.system_fingerprint) == whole


def test_a_stream_does_not_move_to_another_fingerprint(cluster, engine):
    cluster.add(verifiers=1, drafters=1)

    def disturb():
        cluster.verifiers[0].fault = MemoryError()
        cluster.add(verifiers=1, fingerprint="another GPU")

    async def run():
        async with cluster.serving(max_failover_seconds=0.3):
            with pytest.raises(UnavailableError, match=r"no other came within 0\.3 s"):
                await cluster.disturbed(1, disturb)
            return await cluster.generate(request(0))

    assert asyncio.run(run()).system_fingerprint != solo(engine, 1)[0].system_fingerprint


def test_a_request_is_not_moved_for_ever(cluster):
    cluster.add(verifiers=4, drafters=1)

    async def run():
        async with cluster.serving():
            for worker in cluster.verifiers:
                worker.fault = MemoryError()
            with pytest.raises(UnavailableError, match="3 verifiers in a row"):
                await cluster.generate(request(0))

    asyncio.run(run())


def test_a_router_that_is_superseded_lets_its_ingress_go(cluster):
    cluster.add(verifiers=1, drafters=1)

    async def run():
        async with cluster.serving() as service:
            cluster.has_router = False
            cluster.verifiers[0].fault = SupersededError()
            cluster.verifiers[0].has_died.set()
            while service.router.is_connected:
                await asyncio.sleep(0.01)
            return cluster.router.has_stopped

    assert asyncio.run(run())
