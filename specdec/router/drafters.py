"""A model's drafter replicas, as the router sees them. Decoding never depends on them, and seldom waits."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from specdec.protocol.steps import DrafterInfo, DraftRequest, DraftResult, DraftStep
from specdec.protocol.trees import Prices
from specdec.router.links import Link
from specdec.router.scheduler import Sequence

logger = logging.getLogger("specdec")

_PATIENCE_SECONDS = 5


@dataclass(eq=False)
class _Replica:
    link: Link
    hardware: str
    num_sent: dict[int, int] = field(default_factory=dict)  # tokens of each sequence that it holds
    released: list[int] = field(default_factory=list)
    overdue: set[asyncio.Task[DraftResult | None]] = field(default_factory=set)  # it is left alone until they end


class DrafterPool:
    """A sequence stays on one replica, which is sent only the tokens that it lacks."""

    def __init__(self) -> None:
        self.info: DrafterInfo | None = None  # of the first replica
        self.replicas: dict[str, _Replica] = {}
        self._calls: set[asyncio.Task[DraftResult | None]] = set()

    def add(self, name: str, link: Link, info: DrafterInfo) -> None:
        self.info = self.info or info
        self.replicas[name] = _Replica(link, info.hardware)

    def shares(self, hardware: str) -> bool:
        return any(replica.hardware == hardware for replica in self.replicas.values())

    def release(self, sequence_id: int) -> None:
        """The news waits for the replica's next request, unless none is to come."""
        for replica in self.replicas.values():
            if replica.num_sent.pop(sequence_id, None):
                replica.released.append(sequence_id)
                if not replica.num_sent:
                    self._send(replica, [], None)

    def draft(
        self, wanted: Iterable[tuple[Sequence, DraftRequest]], prices: Prices
    ) -> "asyncio.Task[list[DraftResult]]":
        """Sends the requests at once. The task gives the answers that come in time."""
        groups: dict[_Replica, list[tuple[Sequence, DraftRequest]]] = {}
        for sequence, request in wanted if self.replicas else ():
            home = min(
                self.replicas.values(),
                key=lambda r: (
                    sequence.id not in r.num_sent,
                    bool(r.overdue),
                    len(r.num_sent) + len(groups.get(r, ())),
                ),
            )
            if not home.overdue:
                groups.setdefault(home, []).append((sequence, request))
        calls = {}
        for replica, group in groups.items():
            call = self._send(replica, group, prices)
            if any(sequence.drafter_products for sequence, _ in group):
                replica.overdue.add(call)  # nobody waits for a vision tower
            else:
                calls[call] = replica
        return asyncio.create_task(self._collect(calls))

    async def _collect(self, calls: dict[asyncio.Task[DraftResult | None], _Replica]) -> list[DraftResult]:
        if not calls:
            return []
        done, late = await asyncio.wait(calls, timeout=_PATIENCE_SECONDS)
        for call in late:
            calls[call].overdue.add(call)
        return [result for call in done if (result := call.result())]

    def _send(
        self, replica: _Replica, group: list[tuple[Sequence, DraftRequest]], prices: Prices | None
    ) -> asyncio.Task[DraftResult | None]:
        sequences, num_sent = [sequence for sequence, _ in group], replica.num_sent
        admitted = [sequence.copy() for sequence in sequences if sequence.id not in num_sent]
        new_token_ids = {s.id: s.token_ids[num_sent[s.id] :] for s in sequences if s.id in num_sent}
        num_sent |= {sequence.id: len(sequence.token_ids) for sequence in sequences}
        step = DraftStep(replica.released, admitted, new_token_ids, [request for _, request in group], prices)
        replica.released = []
        self._calls.add(call := asyncio.create_task(self._call(replica, step, sequences)))
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(replica.overdue.discard)
        return call

    async def _call(self, replica: _Replica, step: DraftStep, sequences: list[Sequence]) -> DraftResult | None:
        try:
            result: DraftResult = await replica.link.step(step)
        except Exception as error:
            logger.warning("a drafter failed, and decoding goes on without it: %r", error)
            self.replicas = {name: other for name, other in self.replicas.items() if other is not replica}
            return None
        for sequence in sequences:
            sequence.drafter_products *= sequence.id in result.encoding
        return result
