"""An ingress replica without its protocols: the state that its requests share."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from specdec.api.caller import Caller
from specdec.config import Limits, ServerConfig
from specdec.errors import InvalidRequestError, QueueFullError, UnavailableError, UnknownModelError
from specdec.ingress.admission import Admission
from specdec.ingress.budget import ByteBudget
from specdec.ingress.pacer import Pacer
from specdec.ingress.parser import Parser
from specdec.ingress.router_client import RouterClient
from specdec.ingress.schemas import SchemaCompiler
from specdec.ingress.terms import Terms
from specdec.protocol.channel import Channel
from specdec.protocol.fingerprint import fingerprint
from specdec.protocol.submissions import CountArriving, ModelStatus, SetAdapter, Status, UpdateWeights
from specdec.sandbox import ForkServer, SandboxPool
from specdec.validation import quote

_MAX_PARSERS = 4
_JSON_BYTES_PER_CHARACTER = 12  # at worst: two escaped surrogates
_MIN_TEXT_BYTES = 16 << 20


class Service:
    """Lives on one event loop. It keeps nothing of a request that has ended."""

    def __init__(self, config: ServerConfig, connect: Callable[[], Awaitable[Channel]]) -> None:
        self.limits: Limits = config.limits
        self.budget = ByteBudget(config.limits.max_buffered_bytes)
        self.parsers = SandboxPool(ForkServer(Parser), _MAX_PARSERS)
        self.router = RouterClient(connect, self._apply)
        schemas = SchemaCompiler(self.parsers)
        self.models = {m.name: Admission(m, schemas, self.budget, config.media_hosts) for m in config.models}
        self.statuses: dict[str, ModelStatus] = {}
        self.is_draining = False
        # Of the requests.
        self.num_open = 0
        self._arriving = {name: Counter[str | None]() for name in self.models}  # by adapter: not yet submitted
        self.num_waiting: Counter[str] = Counter()  # by model: without a first token
        self.pacer = Pacer()

    async def start(self) -> None:
        await self.router.start()

    def warm_up(self) -> None:
        """Otherwise the first large body, schema or clip waits for its sandbox's imports."""
        for pool in self._pools():
            pool.server.start()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the open ones this long before they end with an error."""
        self.is_draining = True
        await self._wait_until_idle(seconds)
        self.router.fail_all(UnavailableError("the server is shutting down"))
        await self._wait_until_idle(1)

    def stop(self) -> None:
        self.is_draining = True
        self.router.stop(UnavailableError("the server is shutting down"))
        for pool in self._pools():
            pool.server.close()

    def check_ready(self) -> None:
        if self.is_draining:
            raise UnavailableError("the server is shutting down")
        if not self.router.is_connected:
            raise UnavailableError("the router is being replaced")
        if not all(status.has_verifier for status in self.statuses.values()):
            raise UnavailableError("no verifier is available")

    def check_available(self, model: str) -> None:
        """Unlike `check_ready`, it lets a request wait for a router that is being replaced."""
        if self.is_draining:
            raise UnavailableError("the server is shutting down")
        if self.router.is_connected and not self.statuses[model].has_verifier:
            raise UnavailableError("no verifier is available")

    def check_queue(self, model: str) -> None:
        num_waiting = self.num_waiting[model]
        if num_waiting >= self.limits.max_queued_requests:
            raise QueueFullError(f"the queue is full: {num_waiting} requests are waiting")

    def count_arriving(self, terms: Terms, change: int) -> None:
        counts = self._arriving[terms.config.name]
        counts += Counter({terms.adapter: change})  # which drops those that reach zero
        self.router.send(CountArriving(terms.config.name, counts.total(), frozenset(filter(None, counts))))

    def list_models(self) -> list[dict[str, Any]]:
        """Adapters come last, and name their `parent`."""
        models = [{"id": name, "context_length": status.context_length} for name, status in self.statuses.items()]
        return models + [
            model | {"id": name, "parent": model["id"]}
            for model, status in zip(models, self.statuses.values(), strict=True)
            for name in status.adapters
        ]

    def find(self, name: str | None, *, needs_vision: bool = False) -> Admission:
        """By its own name or an adapter's. With none, the first model that can take the request."""
        if name:
            for model_name, status in self.statuses.items():
                if name == model_name or name in status.adapters:
                    return self.models[model_name]
            served = ", ".join(model["id"] for model in self.list_models())
            raise UnknownModelError(f"model {quote(name)} is not served, only {served}")
        for model in self.models.values():
            if model.reader or not needs_vision:
                return model
        return next(iter(self.models.values()))  # which will refuse the media

    def terms(self, model: Admission, caller: Caller, name: str | None = None) -> Terms:
        """`name` is the one by which the model was found."""
        status = self.statuses[model.config.name]
        adapter = (name, status.adapters[name]) if name and name in status.adapters else None
        return model.terms(caller, self.limits, status.context_length, adapter)

    async def update_weights(self, name: str | None, path: Any) -> str:
        """Returns the `system_fingerprint` that replies have from now on."""
        model = self._to_change(name)
        of_verifier = await self.router.ask(UpdateWeights, model.config.name, path)
        return fingerprint(of_verifier, self.terms(model, Caller()).fingerprint)

    async def load_adapter(self, model_name: str | None, name: str, path: str) -> str:
        """Returns the `system_fingerprint` of its replies."""
        model = self._to_change(model_name, name)
        of_verifier, digest = await self.router.ask(SetAdapter, model.config.name, name, path)
        return fingerprint(of_verifier, model.terms(Caller(), self.limits, 0, (name, digest)).fingerprint)

    async def unload_adapter(self, model_name: str | None, name: str) -> None:
        await self.router.ask(SetAdapter, self.find(model_name or name).config.name, name, None)

    def max_text_bytes(self) -> int:
        """The longest JSON string that could be any model's prompt."""
        lengths = [self.models[name].max_characters(status.context_length) for name, status in self.statuses.items()]
        return max(_MIN_TEXT_BYTES, _JSON_BYTES_PER_CHARACTER * max(lengths))

    def _to_change(self, name: str | None, adapter: str | None = None) -> Admission:
        name = name or next((model for model, status in self.statuses.items() if adapter in status.adapters), None)
        if not name and len(self.models) > 1:
            raise InvalidRequestError(f"model: say which of {', '.join(self.models)} is meant")
        if name and name != self.find(name).config.name:
            raise InvalidRequestError(f"model: {quote(name)} is an adapter; name its model")
        return self.find(name)

    def _apply(self, status: Status) -> None:
        """For requests that arrive from now on."""
        self.limits = status.config.limits
        self.budget.max_bytes = self.limits.max_buffered_bytes
        for settings in status.config.models:
            model = self.models.get(settings.name)
            # During a rolling update the router may have other models than this replica's tokenizers are for.
            if model and model.config.verifier.checkpoint == settings.verifier.checkpoint:
                model.config = settings
        for name, model in self.models.items():
            is_served = any(model.config is settings for settings in status.config.models)
            self.statuses[name] = status.models[name] if is_served else ModelStatus(0, has_verifier=False, adapters={})

    def _pools(self) -> list[SandboxPool]:
        return [self.parsers, *(model.reader.decoders for model in self.models.values() if model.reader)]

    async def _wait_until_idle(self, seconds: float) -> None:
        deadline = asyncio.get_running_loop().time() + seconds
        while self.num_open and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)
