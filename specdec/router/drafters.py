"""A model's drafter replicas, as the router sees them. Decoding never depends on them, and seldom waits."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from specdec.config import Limits
from specdec.protocol.drafts import DraftPlan, RemoteDrafts
from specdec.protocol.steps import DrafterInfo, DraftStep
from specdec.router.membership import Member, Membership
from specdec.router.sequences import Sequence, SequenceGroup

_PATIENCE_SECONDS = 5

DraftCall = asyncio.Task[RemoteDrafts]


@dataclass(eq=False)
class _Replica:
    member: Member
    num_sent: dict[int, int] = field(default_factory=dict)  # tokens of each sequence that it holds
    num_choices: Counter[SequenceGroup] = field(default_factory=Counter)  # that it holds of each prompt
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
                replica.num_choices -= Counter([sequence.group])
                if not replica.num_sent:
                    self._send(replica, None, {})

    def draft(self, plan: DraftPlan, sequences: Mapping[int, Sequence]) -> dict[DraftCall, Member]:
        """Sends the requests at once. `collect` waits for the answers."""
        groups: dict[_Replica, list[int]] = {replica: [] for replica in self._replicas.values()}  # places in the plan
        homes = {sequence_id: replica for replica in groups for sequence_id in replica.num_sent}
        answering = [replica for replica in groups if not replica.overdue]
        for place, sequence_id in enumerate(plan.requests["id"].tolist()):
            if sequence_id in homes:
                groups[homes[sequence_id]] += [place]
            elif answering:
                groups[min(answering, key=lambda replica: len(replica.num_sent) + len(groups[replica]))] += [place]
        return {
            self._send(replica, replace(plan, requests=plan.requests[groups[replica]]), sequences): replica.member
            for replica in answering
            if groups[replica]
        }

    async def collect(self, calls: dict[DraftCall, Member]) -> RemoteDrafts:
        """The answers that come in time, as one."""
        drafts = RemoteDrafts()
        if calls:
            await asyncio.wait(calls, timeout=_PATIENCE_SECONDS)
        for call, member in calls.items():
            if call.done():
                answer = call.result()
                drafts.requests = np.concatenate([drafts.requests, answer.requests])
                drafts.drafts += answer.drafts
                drafts.timings += answer.timings
                drafts.hop_seconds = answer.hop_seconds
            elif replica := self._replicas.get(member):
                replica.overdue.add(call)
        return drafts

    def _send(self, replica: _Replica, plan: DraftPlan | None, sequences: Mapping[int, Sequence]) -> DraftCall:
        admitted = []
        new_token_ids = []
        for sequence_id in plan.requests["id"].tolist() if plan else ():
            sequence = sequences[sequence_id]
            if sequence_id not in replica.num_sent:
                admitted.append(sequence.for_worker(has_sibling_there=sequence.group in replica.num_choices))
                replica.num_choices[sequence.group] += 1
                replica.num_sent[sequence_id] = sequence.length
            num_new = sequence.length - replica.num_sent[sequence_id]
            new_token_ids += [sequence.output_token_ids[-num_new:] if num_new else []]
            replica.num_sent[sequence_id] = sequence.length
        limits = self._limits()
        new_limits = None if limits is replica.limits else limits
        step = DraftStep(replica.released, admitted, plan, new_token_ids, new_limits)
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
        result.hop_seconds = max(0, time.perf_counter() - started - result.busy_seconds)
        return result
