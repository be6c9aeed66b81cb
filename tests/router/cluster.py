"""Ingress and the router over several real workers, which a test can break, hang and replace."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from specdec.api.caller import SOLE_USER
from specdec.api.reply import join
from specdec.api.request import Request
from specdec.config import ServerConfig
from specdec.ingress.open_request import OpenRequest
from specdec.ingress.service import Service
from specdec.plan.checks import read_architectures
from specdec.protocol.changes import Store
from specdec.protocol.channel import LocalChannel
from specdec.protocol.steps import SupersededError
from specdec.router.router import Router
from specdec.worker.loading import load_drafter, load_verifier
from tests.replies import content

FIELDS = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "speculation": "drafter", "draft_tokens": 2}


class Worker:
    def __init__(self, worker, **info):
        self.worker = worker
        self.info = info
        self.fault = None  # an exception, or "hang"
        self.dies_in = None  # a change's method
        self.is_listed = True
        self.admitted = []
        self._first_tokens = {}
        self.is_busy = False

    async def connect(self):
        if self.fault:
            raise self.fault if isinstance(self.fault, SupersededError) else ConnectionError()
        self.has_died = asyncio.Event()
        return replace(self.worker.reset(), **self.info)

    async def step(self, step):
        self.is_busy = True
        if getattr(step, "change", None) and step.change.method == self.dies_in:
            self.fault = MemoryError()
        await asyncio.sleep(1000 if self.fault == "hang" else 0.001)
        if self.fault:
            raise self.fault
        self.is_busy = False
        result = self.worker.step(step)
        self._first_tokens |= {new.request_id: new.request.prompt.token_ids[0] for new in step.admitted if new.request}
        self.admitted += [self._first_tokens[new.request_id] for new in step.admitted]
        return result

    async def wait_closed(self):
        await self.has_died.wait()

    def close(self):
        pass

    @property
    def is_empty(self):
        return self.worker.runner.pages.num_free_pages == self.worker.runner.pages.num_pages


class Directory(list):
    async def check_membership(self, load):
        return {str(index): worker for index, worker in enumerate(self) if worker.is_listed}


class Cluster:
    def __init__(self, verifier, drafter):
        self.model = {"name": "tiny", "verifier": {"model": verifier, "device": "cpu"}, "drafter": {"model": drafter}}
        self.verifiers = Directory()
        self.drafters = Directory()
        self.has_router = True
        self.store = Store()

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
            self.router = Router(
                self.config, {"tiny": {"verifier": self.verifiers, "drafter": self.drafters}}, {"tiny": self.store}
            )
            await self.router.start()
        ours, theirs = LocalChannel.pair()
        self.router.attach(theirs)
        return ours

    async def stream(self, request, service=None, caller=SOLE_USER):
        with OpenRequest(service or self.service) as opened:
            opened.caller = caller
            await opened.start([request], is_streamed=True)
            async for chunks in opened.chunks():
                for chunk in chunks:
                    yield chunk

    async def generate(self, request, service=None, caller=SOLE_USER):
        with OpenRequest(service or self.service) as opened:
            opened.caller = caller
            await opened.start([request], is_streamed=False)
            return await opened.whole()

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


def request(index, length=20, **fields):
    return Request.parse({"prompt_token_ids": [10 + index] * length, "seed": index} | FIELDS | fields)


def solo(engine, count, **fields):
    requests = [request(index, **fields).model_dump(exclude_unset=True) for index in range(count)]
    return [content(engine.generate(**fields)) for fields in requests]
