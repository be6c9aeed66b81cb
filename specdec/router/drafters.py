"""A model's drafter replicas, as the router sees them. Decoding never depends on them, and seldom waits."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from specdec.config import Limits
from specdec.protocol.steps import DrafterInfo, DraftPlan, DraftRequest, DraftStep, RemoteDrafts
from specdec.router.jobs import Job, Sequence
from specdec.router.membership import Member, Membership

_PATIENCE_SECONDS = 5

DraftCall = asyncio.Task[RemoteDrafts]


@dataclass(eq=False)
class _Replica:
    member: Member
    num_sent: dict[int, int] = field(default_factory=dict)  # output tokens of each sequence that it holds
    num_choices: Counter[Job] = field(default_factory=Counter)  # that it holds of each prompt
    released: list[int] = field(default_factory=list)
    limits: Limits | None = None  # that it has been told
    overdue: set[DraftCall] = field(default_factory=set)  # it is left alone until they end


class DrafterPool:
    """A sequence stays on one replica, which is sent only the tokens that it lacks."""

    def __init__(self, membership: Membership, limits: Callable[[], Limits]) -> None:
        self.info: DrafterInfo | None = None  # of the first replica
        self._membership = membership
        self._limits = limits
        self._replicas: dict[Member, _Replica] = {}
        self._calls: set[DraftCall] = set()

    @property
    def is_available(self) -> bool:
        return any(not replica.overdue for replica in self._replicas.values())

    def on_join(self, member: Member) -> None:
        self.info = self.info or member.info
        self._replicas[member] = _Replica(member)

    def on_loss(self, member: Member) -> None:
        del self._replicas[member]

    def is_needed(self, member: Member) -> bool:
        return False

    def shares(self, hardware: str) -> bool:
        return any(member.info.hardware == hardware for member in self._replicas)

    def release(self, sequence: Sequence) -> None:
        """The replica is told with its next request, or at once if none is to come."""
        for replica in self._replicas.values():
            if replica.num_sent.pop(sequence.id, None) is not None:
                replica.released.append(sequence.id)
                replica.num_choices -= Counter([sequence.job])
                if not replica.num_sent:
                    self._send(replica, None, {})

    def draft(self, plan: DraftPlan, sequences: Mapping[int, Sequence]) -> dict[DraftCall, Member]:
        """Sends the requests at once. `collect` waits for the answers."""
        groups: dict[_Replica, list[DraftRequest]] = {}
        for request in plan.requests:
            replica = self._home_of(sequences[request.sequence_id], groups)
            if replica and not replica.overdue:
                groups.setdefault(replica, []).append(request)
        return {
            self._send(replica, replace(plan, requests=requests), sequences): replica.member
            for replica, requests in groups.items()
        }

    async def collect(self, calls: dict[DraftCall, Member]) -> RemoteDrafts:
        """The answers that come in time, as one."""
        drafts = RemoteDrafts()
        if calls:
            await asyncio.wait(calls, timeout=_PATIENCE_SECONDS)
        for call, member in calls.items():
            if call.done():
                answer = call.result()
                drafts.requests += answer.requests
                drafts.trees |= answer.trees
                drafts.timings += answer.timings
                drafts.hop_seconds = answer.hop_seconds
            elif replica := self._replicas.get(member):
                replica.overdue.add(call)
        return drafts

    def _home_of(self, sequence: Sequence, groups: dict[_Replica, list[DraftRequest]]) -> _Replica | None:
        """The replica that holds it, or else the least busy."""
        for replica in self._replicas.values():
            if sequence.id in replica.num_sent:
                return replica
        answering = [replica for replica in self._replicas.values() if not replica.overdue]
        return min(answering, key=lambda replica: len(replica.num_sent) + len(groups.get(replica, ())), default=None)

    def _send(self, replica: _Replica, plan: DraftPlan | None, sequences: Mapping[int, Sequence]) -> DraftCall:
        admitted = []
        new_token_ids = {}
        for request in plan.requests if plan else ():
            sequence = sequences[request.sequence_id]
            if sequence.id in replica.num_sent:
                new_token_ids[sequence.id] = sequence.output_token_ids[replica.num_sent[sequence.id] :]
            else:
                admitted.append(sequence.for_worker(has_sibling_there=sequence.job in replica.num_choices))
                replica.num_choices[sequence.job] += 1
            replica.num_sent[sequence.id] = len(sequence.output_token_ids)
        limits = self._limits()
        new_limits = None if limits is replica.limits else limits
        step = DraftStep(replica.released, admitted, new_token_ids, plan, new_limits)
        replica.released = []
        replica.limits = limits

        call = asyncio.create_task(self._call(replica.member, step))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(replica.overdue.discard)
        return call

    async def _call(self, member: Member, step: DraftStep) -> RemoteDrafts:
        started = time.perf_counter()
        try:
            result = await member.link.step(step)
        except Exception as error:
            self._membership.drop(member, f"{error}; decoding goes on without it")
            return RemoteDrafts()
        hop_seconds = max(0, time.perf_counter() - started - result.busy_seconds)
        asked = step.plan.requests if step.plan else []
        answered = [request for request in asked if request.sequence_id in result.trees]
        return RemoteDrafts(answered, result.trees, result.timings, hop_seconds)
