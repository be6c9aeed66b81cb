"""`specdec.Engine`: ingress, the router and the workers in one process, without Ray."""

import asyncio
import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from specdec.api.admin import AdapterLoad
from specdec.api.caller import SOLE_USER
from specdec.api.reply import Reply
from specdec.api.request import Messages, Request, make_request, with_defaults
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.given import GivenTensors, NamedTensors
from specdec.config import ModelConfig, ServerConfig, with_verifier_keys
from specdec.engine.identity import model_digest
from specdec.engine.threaded_ranks import gpus_of, load_in_process, loading_order, use_gpu
from specdec.errors import InvalidRequestError, SpecdecError, UnavailableError
from specdec.ingress.open_request import OpenRequest
from specdec.ingress.service import Service
from specdec.plan.checks import check_model
from specdec.plan.config_file import find_model, read_config
from specdec.plan.heads import with_heads_colocated
from specdec.plan.revisions import configured_state, pin_revisions
from specdec.protocol.changes import Store
from specdec.protocol.channel import Channel, LocalChannel
from specdec.router.links import LocalWorker
from specdec.router.router import Router

T = TypeVar("T")
WorkerSettings = str | Path | dict[str, Any]

_READ_AHEAD = 4  # batches, so that one long reply does not leave the batch empty


class Engine:
    """Runs one model. Any thread may call it, and concurrent requests share a batch.

    The arguments are one entry of a config's `models`, its `limits` and its `media_hosts`.
    A string stands for `{"model": string}`. The verifier's keys, such as `precision`, are keywords too.
    """

    def __init__(
        self,
        verifier: WorkerSettings,
        drafter: WorkerSettings | None = None,
        *,
        limits: Any = None,
        media_hosts: list[str] | None = None,
        **settings: Any,
    ) -> None:
        workers = {"verifier": _as_mapping(verifier), "drafter": _as_mapping(drafter)}
        if isinstance(settings.get("adapter"), Path):
            settings["adapter"] = str(settings["adapter"])
        if isinstance(adapters := settings.get("adapters"), dict):
            settings["adapters"] = {name: str(at) if isinstance(at, Path) else at for name, at in adapters.items()}
        model = with_verifier_keys({"name": workers["verifier"].get("model"), **workers, **settings})
        server = ServerConfig.parse({"models": [model], "limits": limits, "media_hosts": media_hosts})
        check_model(server.models[0])
        server = with_heads_colocated(pin_revisions(server))
        self.config: ModelConfig = server.models[0]

        self._architecture = read_architecture(self.config.verifier.checkpoint)
        self._server_config = server
        self._router: Router | None = None
        self._store = Store(configured_state(self.config))
        self._service = Service(server, self._connect)
        with ExitStack() as resources:  # frees the drafter if the verifier does not load
            self._workers = {role: self._load(role, resources) for role in loading_order(self.config)}
            self._resources = resources.pop_all()
        self._event_loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._event_loop.run_forever, name="specdec-router", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self._submit(self._service.start()).result()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_config(cls, path: str | Path, model: str | None = None) -> Self:
        """The named model of a Serve config file, or its first."""
        config = read_config(path)
        return cls(
            **find_model(config, model).model_dump(exclude_unset=True),
            limits=config.limits,
            media_hosts=config.media_hosts,
        )

    @cached_property
    def model_digest(self) -> str:
        """Names the weights, the tokenizer and the settings that decide replies, but not the machine or the release."""
        weights = self._store.read().weights
        return model_digest(self.config, weights.digest if weights else None)

    def generate(self, messages: Messages = None, **fields: Any) -> Reply:
        """A string is one user message. `fields` are those of the HTTP API."""
        return _wait(self._submit(self._generate(make_request(messages, fields))))

    def stream(self, messages: Messages = None, **fields: Any) -> Iterator[Reply]:
        """Like `generate`, in chunks. Closing the iterator cancels the request."""
        chunks = self._stream(make_request(messages, fields))

        async def read() -> Reply | None:
            return await anext(chunks, None)

        # Once `chunks` is dropped, the event loop closes it.
        while chunk := _wait(self._submit(read())):
            yield chunk

    def generate_many(
        self, requests: Iterable[Messages | dict[str, Any] | Request], **shared: Any
    ) -> Iterator[Reply | SpecdecError]:
        """Runs requests as a batch, and yields each one's reply or error in their order.

        A request is a string, a list of messages, or a dictionary of fields, which win over the `shared` ones.
        """
        if isinstance(requests, str):
            raise InvalidRequestError("generate_many takes several requests; for one string, use generate")
        max_in_flight = min(2 * self.config.max_sequences, self._service.limits.max_queued_requests)
        in_flight = asyncio.Semaphore(max_in_flight)

        async def answer(request: Any) -> Reply | SpecdecError:
            try:
                async with in_flight:
                    return await self._generate(_with_shared(request, shared))
            except SpecdecError as error:
                return error

        futures: deque[Future[Reply | SpecdecError]] = deque()
        try:
            for request in requests:
                futures.append(self._submit(answer(request)))
                if len(futures) >= _READ_AHEAD * max_in_flight:
                    yield _wait(futures.popleft())
            while futures:
                yield _wait(futures.popleft())
        finally:
            for future in futures:
                future.cancel()

    def update_weights(self, source: str | os.PathLike[str] | NamedTensors) -> str:
        """Replaces the weights, and returns the new `system_fingerprint`. If it raises, the old ones serve on.

        `source` is a checkpoint, or all of the model's tensors under transformers' names, as in its `state_dict()`.
        Requests that have begun end on the old weights first, and later ones wait.
        """
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else GivenTensors(source, self._architecture)
        try:
            return _wait(self._submit(self._service.update_weights(None, path)))
        finally:
            vars(self).pop("model_digest", None)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> str:
        """Lets requests pick a LoRA adapter as their `model`, and returns its `system_fingerprint`.

        Requests that have begun on another of this name end on that one.
        """
        order = AdapterLoad.parse({"lora_name": name, "lora_path": os.fspath(path)})
        return _wait(self._submit(self._service.load_adapter(None, order.lora_name, order.lora_path)))

    def unload_adapter(self, name: str) -> None:
        """Its memory is freed once its requests have ended."""
        _wait(self._submit(self._service.unload_adapter(None, name)))

    def metrics(self) -> str:
        """What a server shows at `/metrics`."""
        return _wait(self._submit(self._service.router.metrics())).decode()

    def close(self) -> None:
        """Fails the requests in flight and frees the model."""
        if self._event_loop.is_closed():
            return
        self._submit(self._shut_down()).result()
        self._event_loop.call_soon_threadsafe(self._event_loop.stop)
        self._thread.join()
        self._event_loop.close()
        self._resources.close()
        atexit.unregister(self.close)
        self._workers.clear()
        self._router = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, role: str, resources: ExitStack) -> LocalWorker:
        worker, dismiss = load_in_process(self.config, role)
        resources.callback(dismiss)
        resources.callback(worker.close)
        first_gpu = gpus_of(self.config, role)[0]
        executor = ThreadPoolExecutor(1, f"specdec-{role}", initializer=use_gpu, initargs=(first_gpu,))
        # Only the garbage collector frees a router, and the weights must not wait for that.
        return LocalWorker(weakref.proxy(worker), resources.enter_context(executor))

    async def _connect(self) -> Channel:
        """Nobody else would replace a router that has failed."""
        self._router = Router(self._server_config, {self.config.name: self._workers}, {self.config.name: self._store})
        await self._router.start()
        ours, theirs = LocalChannel.pair()
        self._router.attach(theirs)
        return ours

    async def _generate(self, request: Request) -> Reply:
        with OpenRequest(self._service) as opened:
            opened.caller = SOLE_USER
            await opened.start([request], is_streamed=False)
            return await opened.whole()

    async def _stream(self, request: Request) -> AsyncIterator[Reply]:
        with OpenRequest(self._service) as opened:
            opened.caller = SOLE_USER
            await opened.start([request], is_streamed=True)
            async for chunks in opened.chunks():
                for chunk in chunks:
                    yield chunk

    async def _shut_down(self) -> None:
        self._service.stop()
        if self._router:
            self._router.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        if others:
            await asyncio.wait(others, timeout=1)
        for task in others:
            task.cancel()
        await self._event_loop.shutdown_asyncgens()

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._event_loop.is_closed():
            coroutine.close()
            raise UnavailableError("the engine is closed")
        return asyncio.run_coroutine_threadsafe(coroutine, self._event_loop)


def _with_shared(request: Any, shared: dict[str, Any]) -> Request:
    if isinstance(request, str | list):
        return make_request(request, shared)
    return Request.parse(with_defaults(request, shared) if isinstance(request, dict) else request)


def _as_mapping(worker: Any) -> Any:
    return {"model": str(worker)} if isinstance(worker, str | Path) else worker


def _wait(future: Future[T]) -> T:
    """An interrupted caller cancels its request."""
    try:
        return future.result()
    finally:
        future.cancel()
