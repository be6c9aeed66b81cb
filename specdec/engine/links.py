"""The router's ends of its connections to workers."""

import asyncio
import logging
from concurrent.futures import Executor
from typing import Generic, Protocol, TypeVar

from specdec.engine.costs import CostModel
from specdec.engine.messages import DraftRequest, DraftResult, DraftStep, Step
from specdec.engine.scheduler import Sequence
from specdec.proposers.tree import Prices

logger = logging.getLogger("specdec")

Info = TypeVar("Info", covariant=True)
Work = TypeVar("Work", contravariant=True)
Result = TypeVar("Result", covariant=True)


class Worker(Protocol[Info, Work, Result]):
    def reset(self) -> Info: ...

    def step(self, step: Work) -> Result: ...


class Link(Protocol[Info, Work, Result]):
    async def connect(self) -> Info:
        """Takes a worker over and empties it."""

    async def step(self, step: Work) -> Result: ...


class LocalLink(Generic[Info, Work, Result]):
    """A worker in this process, run off the event loop."""

    def __init__(self, worker: Worker[Info, Work, Result], executor: Executor) -> None:
        self._worker = worker
        self._executor = executor

    async def connect(self) -> Info:
        return await asyncio.wrap_future(self._executor.submit(self._worker.reset))

    async def step(self, step: Work) -> Result:
        return await asyncio.wrap_future(self._executor.submit(self._worker.step, step))


class RemoteDrafter:
    """Sends a drafter only the tokens that it lacks. While it is lost, decoding goes on without it."""

    def __init__(self, link: Link[CostModel, DraftStep, DraftResult]) -> None:
        self._link = link
        self._num_sent: dict[int, int] = {}
        self._released: list[int] = []
        self._reconnecting: asyncio.Task[None] | None = None

    async def connect(self) -> CostModel:
        self._num_sent, self._released = {}, []
        return await self._link.connect()

    async def draft(
        self, step: Step, sequences: list[Sequence], requests: list[DraftRequest], prices: Prices | None
    ) -> DraftResult | None:
        """None if the drafter was not asked, or did not answer."""
        self._released += [sequence_id for sequence_id in step.released if self._num_sent.pop(sequence_id, None)]
        # Releases wait for the next request, or for an idle moment.
        if self._reconnecting or not (requests or (self._released and not step.rows)):
            return None
        admitted = [sequence.copy() for sequence in sequences if sequence.id not in self._num_sent]
        new_token_ids = {s.id: s.token_ids[self._num_sent[s.id] :] for s in sequences if s.id in self._num_sent}
        self._num_sent |= {sequence.id: len(sequence.token_ids) for sequence in sequences}
        released, self._released = self._released, []
        try:
            return await self._link.step(DraftStep(released, admitted, new_token_ids, requests, prices))
        except Exception:
            logger.exception("the drafter failed; decoding goes on without it")
            self._reconnecting = asyncio.create_task(self._reconnect())
            return None

    async def _reconnect(self) -> None:
        while self._reconnecting:
            await asyncio.sleep(1)
            try:
                await self.connect()
                self._reconnecting = None
            except Exception as error:
                logger.warning("the drafter is still away: %s", type(error).__name__)
