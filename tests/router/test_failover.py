"""The router over several real workers, which a test can break, hang and replace."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from specdec.api.reply import join
from specdec.api.request import Request
from specdec.config import ServerConfig
from specdec.errors import QueueFullError, UnavailableError
from specdec.ingress.service import Service
from specdec.plan.checks import read_architectures
from specdec.router import drafters as drafter_pool
from specdec.router import placement as fleet
from specdec.router.links import SupersededError
from specdec.worker.loading import load_drafter, load_verifier
from specdec.worker.planner import Controller
from tests.replies import content

FIELDS = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "speculation": "drafter", "draft_tokens": 2}


class Worker:
    def __init__(self, worker, **info):
        self.worker, self.info = worker, info
        self.fault = None  # an exception, or "hang"
        self.admitted, self.is_busy = [], False

    async def connect(self):
        return replace(self.worker.reset(), **self.info)

    async def step(self, step):
        self.is_busy = True
        await asyncio.sleep(1000 if self.fault == "hang" else 0.001)
        if self.fault:
            raise self.fault
        self.admitted += [sequence.token_ids[0] for sequence in step.admitted]
        self.is_busy = False
        return self.worker.step(step)

    @property
    def is_empty(self):
        return self.worker.runner.pages.num_free_pages == self.worker.runner.pages.num_pages


class Directory(list):
    async def links(self, load):
        return {str(index): worker for index, worker in enumerate(self) if not worker.fault}


class Cluster:
    def __init__(self, verifier, drafter):
        self.model = {"name": "tiny", "verifier": {"model": verifier, "device": "cpu"}, "drafter": {"model": drafter}}
        self.verifiers, self.drafters = Directory(), Directory()

    def add(self, verifiers=0, drafters=0, **info):
        config = ServerConfig.parse({"models": [self.model]}).models[0]
        self.verifiers += [Worker(load_verifier(config, read_architectures(config)), **info) for _ in range(verifiers)]
        self.drafters += [Worker(load_drafter(config, read_architectures(config)), **info) for _ in range(drafters)]

    @asynccontextmanager
    async def serving(self, **limits):
        config = ServerConfig.parse({"models": [self.model], "limits": limits})
        service = Service(config, {"tiny": {"verifier": self.verifiers, "drafter": self.drafters}})
        await service.start()
        try:
            async with asyncio.timeout(30):
                yield service
        finally:
            await service.stop()


@pytest.fixture
def cluster(verifier, drafter, monkeypatch):
    monkeypatch.setattr(fleet, "_REFRESH_SECONDS", 0.02)
    monkeypatch.setattr(drafter_pool, "_PATIENCE_SECONDS", 0.5)
    return Cluster(verifier, drafter)


def request(index, length=20):
    return Request(prompt_token_ids=[10 + index] * length, seed=index, **FIELDS)


async def disturbed(service, count, disturb):
    """The replies to `count` requests, with a disturbance once each has a token."""
    streams = [service.stream(request(index)) for index in range(count)]
    firsts = await asyncio.gather(*map(anext, streams))
    disturb()
    return [
        content(join([first, *[chunk async for chunk in stream]]))
        for first, stream in zip(firsts, streams, strict=True)
    ]


def solo(engine, count):
    return [content(engine.generate(**request(index).model_dump(exclude_unset=True))) for index in range(count)]


@pytest.mark.parametrize("fault", [MemoryError(), "hang"], ids=["dies", "hangs"])
@pytest.mark.parametrize("victim", ["verifier", "only verifier", "drafter"])
def test_streams_outlive_a_worker(cluster, engine, victim, fault):
    cluster.add(verifiers=1 if victim == "only verifier" else 2, drafters=2)

    def disturb():
        (cluster.drafters if victim == "drafter" else cluster.verifiers)[0].fault = fault
        if victim == "only verifier":
            cluster.add(verifiers=1)

    async def run():
        async with cluster.serving(max_step_seconds=2) as service:
            replies = await disturbed(service, 4, disturb)
            await asyncio.sleep(0.1)
            return replies, service.metrics.exposition().decode()

    replies, metrics = asyncio.run(run())
    assert replies == solo(engine, 4)
    assert ('specdec_moved_sequences_total{model="tiny"} 0.0' in metrics) == (victim == "drafter")
    assert all(worker.is_empty for worker in cluster.verifiers + cluster.drafters if not worker.fault)


def test_a_stream_does_not_move_to_another_fingerprint(cluster):
    cluster.add(verifiers=1, drafters=1)

    def disturb():
        cluster.verifiers[0].fault = MemoryError()
        cluster.add(verifiers=1, fingerprint="another GPU")

    async def run():
        async with cluster.serving(max_failover_seconds=0.3) as service:
            with pytest.raises(UnavailableError, match=r"no other came within 0\.3 s"):
                await disturbed(service, 1, disturb)
            return await service.generate(request(0))

    assert asyncio.run(run()).system_fingerprint == "another GPU"


@pytest.mark.parametrize(
    ("fault", "named"), [(MemoryError(), "3 verifiers in a row"), (SupersededError(), "newer router")]
)
def test_a_request_is_not_moved_for_ever(cluster, fault, named):
    cluster.add(verifiers=4, drafters=1)

    async def run():
        async with cluster.serving() as service:
            for worker in cluster.verifiers:
                worker.fault = fault
            with pytest.raises(UnavailableError, match=named):
                await service.generate(request(0))

    asyncio.run(run())


def test_sequences_spread_out_and_return_to_their_prefix(cluster):
    cluster.add(verifiers=3, drafters=2)

    async def run():
        async with cluster.serving() as service:
            await asyncio.gather(*(service.generate(request(index, 40)) for index in range(6)))
            return [(await service.generate(request(index, 45))).specdec.cached_tokens for index in range(6)]

    assert asyncio.run(run()) == [32] * 6
    assert all(len(worker.admitted) == 4 and len(set(worker.admitted)) == 2 for worker in cluster.verifiers)
    assert all(worker.admitted for worker in cluster.drafters)


@pytest.mark.parametrize("hardware", [{"hardware": "elsewhere"}, {}], ids=["apart", "shared"])
def test_one_half_is_drafted_while_the_other_is_verified(cluster, engine, hardware, monkeypatch):
    monkeypatch.setattr(Controller, "prefers_halves", lambda *_: True)
    cluster.add(verifiers=1)
    cluster.add(drafters=1, **hardware)
    overlaps, drafter, step = [], cluster.drafters[0].worker, cluster.drafters[0].worker.step
    drafter.step = lambda work: overlaps.append(bool(work.requests) and cluster.verifiers[0].is_busy) or step(work)

    async def run():
        async with cluster.serving() as service:
            return await disturbed(service, 5, lambda: None)

    assert asyncio.run(run()) == solo(engine, 5)
    assert (sum(overlaps) > 10) if hardware else not any(overlaps)


def test_a_client_that_stops_reading_loses_its_seat(cluster):
    cluster.add(verifiers=1, drafters=1)

    async def run():
        async with cluster.serving(max_unread_tokens=5) as service:
            await anext(stream := service.stream(request(0)))
            await service.generate(request(1))
            with pytest.raises(QueueFullError, match="more than 5 tokens unread"):
                [chunk async for chunk in stream]

    asyncio.run(run())
    assert len(cluster.verifiers[0].admitted) == 2
