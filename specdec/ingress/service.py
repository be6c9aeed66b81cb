"""Admits requests and streams their replies: the router without its protocols."""

import itertools
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any

from specdec.api.reply import Reply, join_by_choice, total
from specdec.api.request import Request
from specdec.config import Limits, ModelConfig, ServerConfig
from specdec.errors import InvalidRequestError, QueueFullError, RequestTooLargeError, UnknownModelError
from specdec.ingress.admission import Admission
from specdec.ingress.choice import Generation, Inbox
from specdec.router.links import Directory
from specdec.router.metrics import Metrics, ModelMetrics
from specdec.router.placement import Fleet
from specdec.validation import quote

request_log = logging.getLogger("specdec.requests")

# A chunk costs Ray far more than a token costs us, so under load each stream gets fewer, larger ones.
_CHUNKS_PER_SECOND = 400
_UNPACED_STREAMS = 4


class ServedModel:
    def __init__(self, config: ModelConfig, workers: Mapping[str, Directory], limits: Limits, metrics: Metrics) -> None:
        self.name = config.name
        self.admission = Admission(config, limits)
        self.metrics = ModelMetrics(metrics, config.name)
        self.fleet = fleet = Fleet(workers["verifier"], workers.get("drafter"), limits, self.metrics)
        self.num_arriving = 0  # requests whose media are being decoded, or whose text tokenised
        self.metrics.waiting.set_function(lambda: fleet.num_waiting + self.num_arriving)
        self.metrics.running.set_function(lambda: sum(len(loop.scheduler.running) for loop in fleet.loops))
        self.metrics.verifiers.set_function(lambda: len(fleet.loops))
        self.metrics.drafters.set_function(lambda: fleet.num_drafters)
        self.metrics.cache_use.set_function(self._cache_use)

    def _cache_use(self) -> float:
        num_pages = sum(loop.info.num_pages for loop in self.fleet.loops)
        return 1 - sum(loop.num_free_pages for loop in self.fleet.loops) / num_pages if num_pages else 0


class Service:
    """Lives on one event loop."""

    def __init__(self, config: ServerConfig, workers: Mapping[str, Mapping[str, Directory]]) -> None:
        """`workers` holds each model's verifiers and, if they are apart, its drafters."""
        self.limits = config.limits
        self.metrics = Metrics()
        self.models = {m.name: ServedModel(m, workers[m.name], config.limits, self.metrics) for m in config.models}
        self._ids = itertools.count()
        self._num_streams = 0

    @property
    def is_ready(self) -> bool:
        return all(model.fleet.loops for model in self.models.values())

    @property
    def is_alive(self) -> bool:
        return all(model.fleet.is_alive for model in self.models.values())

    async def start(self) -> None:
        """Workers time themselves when they are taken over, so nothing else may be loading then."""
        for model in self.models.values():
            await model.fleet.wait_for_workers()
        for model in self.models.values():
            await model.fleet.start()
        for model in self.models.values():
            if model.admission.reader:
                model.admission.reader.start()

    async def stop(self) -> None:
        for model in self.models.values():
            await model.fleet.stop()
            model.admission.close()

    def reconfigure(self, config: ServerConfig) -> None:
        """For requests that arrive from now on."""
        self.limits = config.limits
        for settings in config.models:
            model = self.models[settings.name]
            model.admission.reconfigure(settings, config.limits)
            model.fleet.limits = config.limits

    def list_models(self) -> list[dict[str, Any]]:
        return [{"id": name, "context_length": model.fleet.info.context_length} for name, model in self.models.items()]

    def find(self, name: str | None, *, needs_vision: bool = False) -> ServedModel:
        """With no name, the first model that can take the request."""
        if name and name not in self.models:
            raise UnknownModelError(f"model {quote(name)} is not served, only {', '.join(self.models)}")
        able = [model for model in self.models.values() if model.admission.reader or not needs_vision]
        return self.models[name] if name else [*able, *self.models.values()][0]

    def check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self.limits.max_request_bytes):
            raise RequestTooLargeError(f"the request has at least {num_bytes} bytes, past the limit of {limit}")

    @contextmanager
    def screening(self) -> Iterator[None]:
        """Counts and logs a request that its protocol refuses."""
        try:
            yield
        except Exception as error:
            self._record(type(error).__name__, "")
            raise

    async def generate(self, *requests: Request) -> Reply:
        async with aclosing(self.stream(*requests)) as chunks:
            return total(join_by_choice([chunk async for chunk in chunks]), requests[0].n)

    async def stream(self, *requests: Request) -> AsyncGenerator[Reply, None]:
        """The requests differ in their prompts alone. A refusal comes before the first chunk. Closing cancels."""
        inbox, generations, status = Inbox(self.limits.max_unread_tokens), list[Generation](), "cancelled"
        with self.screening():
            model = self.find(requests[0].model, needs_vision=bool(requests[0].media))
        self._num_streams += 1
        try:
            generations = await self._admit(model, requests, inbox)
            for generation in generations:
                model.fleet.submit(generation.sequence, generation)
            num_open = len(generations)
            while num_open:
                for chunk in await inbox.read():
                    num_open -= chunk.finish_reason is not None
                    status = status if num_open else str(chunk.finish_reason)
                    yield chunk
                if num_open and self._num_streams > _UNPACED_STREAMS:
                    await inbox.gather(self._num_streams / _CHUNKS_PER_SECOND)
        except Exception as error:
            status = type(error).__name__
            raise
        finally:
            self._num_streams -= 1
            for generation in generations:
                model.fleet.cancel(generation.sequence)
            self._record(status, f" model={model.name!r} {_summary(generations, inbox)}")

    async def _admit(self, model: ServedModel, requests: tuple[Request, ...], inbox: Inbox) -> list[Generation]:
        if (choices := len(requests) * requests[0].n) > self.limits.max_choices:
            raise InvalidRequestError(f"n: {choices} choices in all are past the limit of {self.limits.max_choices}")
        if (waiting := model.fleet.num_waiting + model.num_arriving) >= self.limits.max_queued_requests:
            raise QueueFullError(f"the queue is full: {waiting} requests are waiting")
        generations: list[Generation] = []
        model.num_arriving += 1
        try:
            for request in requests:
                first, video = await model.admission.admit(request, model.fleet.info)
                for choice in range(request.n):
                    sampling = replace(first.sampling, choice=choice)
                    blank = Reply(model.name, "", "", [], [], index=len(generations))
                    sequence = replace(first, id=next(self._ids), token_ids=first.token_ids.copy(), sampling=sampling)
                    generations.append(
                        Generation(request, sequence, blank, video, model.admission.tokenizer, inbox, model.metrics)
                    )
        finally:
            model.num_arriving -= 1
        return generations

    def _record(self, status: str, details: str) -> None:
        self.metrics.requests.labels(status).inc()
        request_log.info("request status=%s%s", status, details)


def _summary(generations: list[Generation], inbox: Inbox) -> str:
    """Counts and times. Never a word of the prompt or the reply."""
    firsts = [g.first_token_seconds for g in generations if g.first_token_seconds is not None]
    return (
        f"prompt_tokens={sum(g.sequence.num_prompt_tokens for g in generations)} "
        f"cached_tokens={sum(g.statistics.cached_tokens for g in generations)} "
        f"completion_tokens={sum(g.num_tokens for g in generations)} "
        f"verifier_passes={sum(g.statistics.verifier_passes for g in generations)} "
        f"first_token_seconds={min(firsts, default=0):.3f} seconds={time.monotonic() - inbox.opened:.3f}"
    )
