"""Ingress and the router over several real workers, which a test can break, hang and replace."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from specdec import Engine
from specdec.api.reply import join
from specdec.api.request import Request
from specdec.config import ServerConfig
from specdec.errors import QueueFullError, UnavailableError
from specdec.ingress import router_client
from specdec.ingress.call import Call
from specdec.ingress.generation import Generation
from specdec.ingress.service import Service
from specdec.plan.checks import read_architectures
from specdec.protocol.channel import LocalChannel
from specdec.protocol.steps import SupersededError
from specdec.router import drafters, membership
from specdec.router.router import Router
from specdec.worker.loading import load_drafter, load_verifier
from specdec.worker.planner import Planner
from tests.replies import content

FIELDS = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "speculation": "drafter", "draft_tokens": 2}


class Worker:
    def __init__(self, worker, **info):
        self.worker = worker
        self.info = info
        self.fault = None  # an exception, or "hang"
        self.is_listed = True
        self.admitted = []
        self.is_busy = False

    async def connect(self):
        if self.fault:
            raise self.fault if isinstance(self.fault, SupersededError) else ConnectionError()
        self.has_died = asyncio.Event()
        return replace(self.worker.reset(), **self.info)

    async def step(self, step):
        self.is_busy = True
        await asyncio.sleep(1000 if self.fault == "hang" else 0.001)
        if self.fault:
            raise self.fault
        self.is_busy = False
        result = self.worker.step(step)
        self.admitted += [self.worker.sequences[new.id].token_ids[0] for new in step.admitted]
        return result

    async def wait_closed(self):
        await self.has_died.wait()

    def close(self):
        pass

    @property
    def is_empty(self):
        return self.worker.runner.pages.num_free_pages == self.worker.runner.pages.num_pages


class Directory(list):
    async def roll_call(self, load):
        return {str(index): worker for index, worker in enumerate(self) if worker.is_listed}


class Cluster:
    def __init__(self, verifier, drafter):
        self.model = {"name": "tiny", "verifier": {"model": verifier, "device": "cpu"}, "drafter": {"model": drafter}}
        self.verifiers = Directory()
        self.drafters = Directory()
        self.has_router = True

    def add(self, verifiers=0, drafters=0, cache_tokens=None, **info):
        model = self.model | {"verifier": self.model["verifier"] | {"cache_tokens": cache_tokens}}
        config = ServerConfig.parse({"models": [model]}).models[0]
        self.verifiers += [Worker(load_verifier(config, read_architectures(config)), **info) for _ in range(verifiers)]
        self.drafters += [Worker(load_drafter(config, read_architectures(config)), **info) for _ in range(drafters)]

    @asynccontextmanager
    async def serving(self, **limits):
        self.config = ServerConfig.parse({"models": [self.model], "limits": limits})
        self.router = None
        self.service = Service(self.config, self.connect)
        await self.service.start()
        try:
            async with asyncio.timeout(30):
                yield self.service
            self.router.check_health()
        finally:
            self.service.stop()
            self.router.stop()

    async def connect(self):
        if not self.has_router:
            raise ConnectionError
        if not self.router or self.router.has_stopped:
            self.router = Router(self.config, {"tiny": {"verifier": self.verifiers, "drafter": self.drafters}})
            await self.router.start()
        ours, theirs = LocalChannel.pair()
        self.router.attach(theirs)
        return ours

    async def stream(self, request, service=None):
        with Call(service or self.service) as call:
            await call.start([request])
            async for chunks in call.chunks():
                for chunk in chunks:
                    yield chunk

    async def generate(self, request, service=None):
        with Call(service or self.service) as call:
            await call.start([request])
            return await call.whole()

    async def disturbed(self, count, disturb, **fields):
        """The replies to `count` requests, with a disturbance once each has a token."""
        streams = [self.stream(request(index, **fields)) for index in range(count)]
        firsts = await asyncio.gather(*map(anext, streams))
        disturb()
        replies = []
        for first, stream in zip(firsts, streams, strict=True):
            replies.append(content(join([first, *[chunk async for chunk in stream]])))
        return replies

    async def metric(self, name):
        lines = (await self.service.router.metrics()).decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"specdec_{name}{{"))

    async def until(self, name, value):
        while await self.metric(name) != value:
            await asyncio.sleep(0.01)


@pytest.fixture
def cluster(verifier, drafter, monkeypatch, one_round_a_step):
    monkeypatch.setattr(membership, "ROLL_CALL_SECONDS", 0.02)
    monkeypatch.setattr(router_client, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(drafters, "_PATIENCE_SECONDS", 0.5)
    return Cluster(verifier, drafter)


def request(index, length=20, **fields):
    return Request.parse({"prompt_token_ids": [10 + index] * length, "seed": index} | FIELDS | fields)


def solo(engine, count, **fields):
    requests = [request(index, **fields).model_dump(exclude_unset=True) for index in range(count)]
    return [content(engine.generate(**fields)) for fields in requests]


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
    assert small_alone == solo(engine, 2, max_tokens=64 - 20)


def test_a_stream_does_not_move_to_another_fingerprint(cluster):
    cluster.add(verifiers=1, drafters=1)

    def disturb():
        cluster.verifiers[0].fault = MemoryError()
        cluster.add(verifiers=1, fingerprint="another GPU")

    async def run():
        async with cluster.serving(max_failover_seconds=0.3):
            with pytest.raises(UnavailableError, match=r"no other came within 0\.3 s"):
                await cluster.disturbed(1, disturb)
            return await cluster.generate(request(0))

    assert asyncio.run(run()).system_fingerprint == "another GPU"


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


def test_a_client_that_stops_reading_loses_its_seat(cluster):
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
    pauses = []
    monkeypatch.setattr(Generation, "pause", lambda _, seconds: asyncio.sleep(0, pauses.append(seconds)))
    cluster.model["max_sequences"] = 6
    cluster.add(verifiers=1, drafters=1)

    async def read(index):
        return [chunk async for chunk in cluster.stream(request(index, max_tokens=6))]

    async def run():
        async with cluster.serving():
            await asyncio.gather(*map(read, range(100)))

    asyncio.run(run())
    assert 0 < max(pauses) <= 12 / 400
