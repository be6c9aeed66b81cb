"""The router: takes tokenised requests from any number of ingress replicas, and sends their tokens back."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from specdec.config import ServerConfig
from specdec.errors import InvalidRequestError, QueueFullError, SpecdecError, UnknownModelError
from specdec.protocol.changes import Store
from specdec.protocol.channel import Channel
from specdec.protocol.submissions import (
    Answer,
    AskForMetrics,
    Cancel,
    CountArriving,
    CountRequest,
    EncodeEarly,
    Failed,
    SetAdapter,
    Status,
    Submit,
    UpdateWeights,
)
from specdec.router import membership
from specdec.router.links import Directory
from specdec.router.metrics import Metrics, ModelMetrics
from specdec.router.model import RoutedModel
from specdec.router.submission import Submission
from specdec.validation import quote


class Router:
    """Lives on one event loop. It keeps nothing that its successor could not get from ingress and the stores."""

    def __init__(
        self,
        config: ServerConfig,
        workers: Mapping[str, Mapping[str, Directory]],
        stores: Mapping[str, Store] | None = None,
    ) -> None:
        """`workers` holds each model's directories by role."""
        stores = stores or {name: Store() for name in workers}
        self.metrics = Metrics()
        self.models = {
            name: RoutedModel(
                directories, lambda: self._config.limits, ModelMetrics(self.metrics, name), self._report, stores[name]
            )
            for name, directories in workers.items()
        }
        self.has_stopped = False
        self._config = config
        self._submissions: dict[Channel, dict[int, Submission]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None

    @property
    def is_idle(self) -> bool:
        return not any(self._submissions.values())

    async def start(self) -> None:
        """Workers time themselves when they are taken over, so nothing else may be loading then."""
        memberships = [each for model in self.models.values() for each in model.memberships.values()]
        for each in memberships:
            await each.wait_until_listed()
        for model in self.models.values():
            await model.start()
        for each in memberships:
            self._spawn(self._stop_when_superseded(each))
        self._spawn(self._expire_stranded_groups())
        for model in self.models.values():
            self._spawn(model.keeper.keep_forever())

    def stop(self) -> None:
        """Its ingress replicas find their connections closed, and look for its successor."""
        self.has_stopped = True
        for model in self.models.values():
            model.close()
        for channel in self._submissions:
            channel.close()
        self._submissions.clear()
        for task in self._tasks:
            task.cancel()

    def check_health(self) -> None:
        if self._failure:
            raise RuntimeError("the router has stopped looking after its requests") from self._failure

    def reconfigure(self, config: ServerConfig) -> None:
        self._config = config
        self._report()

    def attach(self, channel: Channel) -> None:
        """Serves an ingress replica until its connection closes."""
        if self.has_stopped:
            channel.close()
            return
        self._submissions[channel] = {}
        channel.send(self._status())
        self._spawn(self._serve(channel))

    async def _serve(self, channel: Channel) -> None:
        with suppress(ConnectionError):
            while True:
                for message in await channel.receive():
                    self._handle(channel, message)
        channel.close()
        for submission in list(self._submissions.pop(channel).values()):
            submission.cancel()
        for model in self.models.values():
            model.arriving.pop(channel, None)

    def _handle(self, channel: Channel, message: Any) -> None:
        match message:
            case Submit():
                self._submit(channel, message)
            case Cancel() if message.id in self._submissions[channel]:
                self._submissions[channel][message.id].cancel(message.index)
            case EncodeEarly() if message.model in self.models:
                self.models[message.model].placement.encode_early(message.early)
            case CountRequest():
                self.metrics.requests.labels(message.status).inc()
            case CountArriving() if message.model in self.models:
                self.models[message.model].arriving[channel] = message
            case AskForMetrics():
                channel.send(Answer(message.id, self.metrics.exposition()))
            case UpdateWeights() | SetAdapter():
                self._spawn(self._administer(channel, message))

    async def _administer(self, channel: Channel, order: UpdateWeights | SetAdapter) -> None:
        """It goes on if its ingress is lost."""
        try:
            if order.model not in self.models:
                raise UnknownModelError(f"model {order.model!r} is no longer served")
            keeper = self.models[order.model].keeper
            answer: Any = None
            if isinstance(order, UpdateWeights):
                answer = await keeper.update_weights(order.path)
            elif order.path is None:
                await keeper.unload_adapter(order.name)
            else:
                self._check_adapter_name(order)
                answer = await keeper.load_adapter(order.name, order.path)
        except SpecdecError as error:
            channel.send(Answer(order.id, error))
        else:
            channel.send(Answer(order.id, answer))

    def _check_adapter_name(self, order: SetAdapter) -> None:
        for name, model in self.models.items():
            if order.name == name or (name != order.model and order.name in model.keeper.state.adapters):
                raise InvalidRequestError(f"lora_name: {quote(order.name)} is taken by the model {name}")

    def _submit(self, channel: Channel, message: Submit) -> None:
        model = self.models.get(message.model)
        if not model:  # an ingress of the previous config, which is draining
            channel.send(Failed(message.id, UnknownModelError(f"model {message.model!r} is no longer served")))
            return
        num_queued = len(model.placement.queue)
        if num_queued >= self._config.limits.max_queued_requests and not message.is_resubmission:
            channel.send(Failed(message.id, QueueFullError(f"the queue is full: {num_queued} requests are waiting")))
            return
        submissions = self._submissions[channel]
        submission = Submission(message, model, channel, on_end=submissions.pop)
        submissions[message.id] = submission
        model.placement.submit(submission.groups)

    def _status(self) -> Status:
        return Status(self._config, {name: model.status() for name, model in self.models.items()})

    def _report(self) -> None:
        status = self._status()
        for channel in self._submissions:
            channel.send(status)

    async def _stop_when_superseded(self, replicas: membership.Membership) -> None:
        await replicas.reconcile_forever()
        self.stop()

    async def _expire_stranded_groups(self) -> None:
        while True:
            await asyncio.sleep(membership.MEMBERSHIP_CHECK_SECONDS)
            for model in self.models.values():
                model.placement.expire_stranded()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            # Its books can no longer be trusted. Serve replaces it, and the streams go on with its successor.
            self._failure = task.exception()
            self.stop()
