"""A model's queue: gives each group a verifier, hands its tokens to the client, and moves it when it has to."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from itertools import takewhile

from cachetools import LRUCache

from specdec.config import Limits
from specdec.errors import UnavailableError, UnknownModelError
from specdec.protocol.changes import ModelState
from specdec.protocol.channel import Channel
from specdec.protocol.media import EarlyInput
from specdec.protocol.outputs import Outputs
from specdec.protocol.pages import PAGE_SIZE, pages_for
from specdec.protocol.steps import StepResult
from specdec.protocol.submissions import Tokens
from specdec.router.drafters import DrafterPool
from specdec.router.loop import VerifierLoop
from specdec.router.membership import Member, Membership
from specdec.router.metrics import ModelMetrics
from specdec.router.sequences import Sequence, SequenceGroup

_MAX_FRUITLESS_MOVES = 3  # a request that brings down every verifier must not go round for ever
_TOKENS_PER_NEIGHBOUR = 64  # of prefill: what one more stream beside it is taken to cost a sequence
_MAX_OVERTAKES = 16  # of the oldest group that finds too few pages; after that the others wait behind it


class Placement:
    """Tokens depend on the sequence alone, so wherever a group goes, a prefill of what it has continues it exactly."""

    def __init__(
        self,
        membership: Membership,
        drafters: DrafterPool | None,
        limits: Callable[[], Limits],
        metrics: ModelMetrics,
        on_change: Callable[[], None],
    ) -> None:
        self.loops: dict[Member, VerifierLoop] = {}
        self.queue: deque[SequenceGroup] = deque()
        self.num_sequences = 0
        self._membership = membership
        self._drafters = drafters
        self._limits = limits
        self._metrics = metrics
        self._on_change = on_change
        self._places: dict[SequenceGroup, VerifierLoop] = {}
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._likely_cached: dict[Member, LRUCache[bytes, bool]] = {}  # page hashes
        self._num_overtakes = 0
        self._stranded_since: dict[SequenceGroup, float] = {}
        self.state = ModelState()  # as the keeper has set it
        self._held: set[SequenceGroup] | None = None  # while the verifiers are being drained
        self._is_drained = asyncio.Event()

    @property
    def groups(self) -> list[SequenceGroup]:
        return [*self._places, *self.queue]

    def submit(self, groups: list[SequenceGroup]) -> None:
        self.queue += groups
        if self._held is not None and not any(group.fingerprint for group in groups):
            self._held.update(groups)
        self.num_sequences += sum(len(group.sequences) for group in groups)
        self.dispatch()

    @asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Begins once the requests so far have ended. Later ones wait until it is over."""
        self._held = set()
        try:
            self.dispatch()
            await self._is_drained.wait()
            yield
        finally:
            self._held = None
            self._is_drained.clear()
            self.dispatch()

    def encode_early(self, early: EarlyInput) -> None:
        """Only an idle verifier takes it, so a request that is then refused has cost the others nothing."""
        idle = [loop for loop in self.loops.values() if not (loop.queues.num_clients or loop.member.is_leaving)]
        if idle:
            idle[0].add_early_input(early)

    def remove(self, sequence: Sequence) -> None:
        """It has ended, or its client has left. `dispatch` gives its room to others."""
        group = sequence.group
        group.sequences.remove(sequence)
        self.num_sequences -= 1
        loop = self._places.get(group)
        if loop:
            loop.queues.remove(sequence)
        if self._drafters:
            self._drafters.release(sequence)
        if group.sequences:
            return
        if loop:
            del self._places[group]
        else:
            self.queue.remove(group)

    def dispatch(self) -> None:
        """Oldest first. A group that waits for a verifier of its own kind holds up nobody."""
        if self._is_drained.is_set():
            return
        passed_over: list[SequenceGroup] = []
        num_blocked = 0
        while self.queue and num_blocked < _MAX_OVERTAKES:
            group = self.queue.popleft()
            suitable = [] if self._held and group in self._held else self._suitable(group)
            roomy = [loop for loop in suitable if _has_room(loop, group)]
            may_go = not num_blocked or self._num_overtakes < _MAX_OVERTAKES
            if roomy and may_go:
                self._num_overtakes = self._num_overtakes + 1 if num_blocked else 0
                self._places[group] = self._choose(roomy, group)
                self._places[group].add(group)
                continue
            passed_over.append(group)
            if suitable:
                num_blocked += 1
        self.queue.extendleft(reversed(passed_over))
        if self._held is not None and not self._places:
            self._is_drained.set()

    def expire_stranded(self) -> None:
        """Fails the groups that have waited too long for a verifier of their own kind."""
        now = time.monotonic()
        seconds = self._limits().max_failover_seconds
        stranded = [group for group in self.queue if self._held is None and not self._suitable(group)]
        problems = [loop.problem for loop in self.loops.values()]
        self._stranded_since = {group: self._stranded_since.get(group, now) for group in stranded}
        for group in stranded:
            if not group.sequences:
                continue
            if group.request.prompt.adapter not in (None, *(source.digest for source in self.state.all_adapters)):
                group.client.fail(UnknownModelError("its adapter has been unloaded"))
            elif problems and all(problems):
                group.client.fail(UnavailableError("no verifier can load what this request needs; the log says why"))
            elif now - self._stranded_since[group] > seconds:
                group.client.fail(UnavailableError(f"its verifier was lost, and no other came within {seconds:g} s"))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def on_join(self, member: Member) -> None:
        self.loops[member] = VerifierLoop(member, self._drafters, self._limits, self._deliver)
        self._likely_cached[member] = LRUCache(member.info.num_pages)
        self._tasks[member] = asyncio.create_task(self._run(self.loops[member]))
        self._on_change()
        self.dispatch()

    def on_loss(self, member: Member) -> None:
        self.loops[member].close()
        orphans = _groups_on(self.loops.pop(member))
        self._tasks.pop(member).cancel()
        del self._likely_cached[member]
        for group in reversed(orphans):
            del self._places[group]
            self.queue.appendleft(group)
            group.num_fruitless_moves += 1
            self._metrics.moves.inc(len(group.sequences))
        for group in orphans:
            if group.sequences and group.num_fruitless_moves >= _MAX_FRUITLESS_MOVES:
                problem = f"{_MAX_FRUITLESS_MOVES} verifiers in a row failed while they ran this request"
                group.client.fail(UnavailableError(problem))
        self._on_change()
        self.dispatch()

    def is_needed(self, member: Member) -> bool:
        groups = _groups_on(self.loops[member])
        return any(all(loop.member.is_leaving for loop in self._suitable(group)) for group in groups)

    async def _run(self, loop: VerifierLoop) -> None:
        try:
            await loop.run()
        except Exception as error:
            self._membership.drop(loop.member, str(error) or repr(error))

    def _deliver(self, loop: VerifierLoop, result: StepResult) -> None:
        self._metrics.observe_step(result.statistics)
        num_sequences = self.num_sequences
        running, outputs = loop.queues.running, result.outputs
        for sequence_id in result.prefills.keys() & running.keys():
            group = running[sequence_id].group
            group.fingerprint = loop.info.fingerprint
            group.num_fruitless_moves = 0
            group.wants_prompt_logprobs = False
            group.client.start(running[sequence_id], result.prefills[sequence_id])
        ended = [running[sequence_id] for sequence_id in outputs.finish_reasons.keys() & running.keys()]
        outgrown = set()
        for sequence in ended:
            if outputs.finish_reasons[sequence.id] == "length" and self._could_go_on_elsewhere(sequence):
                del outputs.finish_reasons[sequence.id]
                outgrown.add(sequence.group)
        self._send_tokens(outputs, running)
        for sequence in ended:
            if sequence.id in outputs.finish_reasons:
                sequence.group.client.finish(sequence)
                self.remove(sequence)
        for sequence_id, error in result.errors.items():
            if sequence_id in running:
                running[sequence_id].group.client.fail(error)
        for group in outgrown & self._places.keys():
            for sequence in group.sequences:
                loop.queues.remove(sequence)
            del self._places[group]
            self.queue.appendleft(group)
        if outgrown or self.num_sequences < num_sequences:
            self.dispatch()

    def _send_tokens(self, outputs: Outputs, running: Mapping[int, Sequence]) -> None:
        """In one message for each ingress. The loop makes no call, since it runs for every sequence and step."""
        now = time.monotonic()
        addresses: dict[Channel, list[int]] = defaultdict(list)
        gaps: list[float] = []
        for place, (sequence_id, count) in enumerate(zip(outputs.ids, outputs.counts, strict=True)):
            if sequence_id in running:
                sequence = running[sequence_id]
                client = sequence.group.client
                addresses[client.channel] += place, client.id, sequence.index
                if sequence.last_token_time:
                    gaps += ((now - sequence.last_token_time) / count,)
                sequence.last_token_time = now
        self._metrics.between_tokens.observe_all(gaps)
        for channel, own in addresses.items():
            channel.send(Tokens(outputs, own[::3], own[1::3], own[2::3]))

    def _could_go_on_elsewhere(self, sequence: Sequence) -> bool:
        """Whether it has only outgrown LongRoPE's short factors, or a cache that is smaller than another verifier's."""
        return sequence.length < sequence.group.request.max_length and bool(self._suitable(sequence.group))

    def _suitable(self, group: SequenceGroup) -> list[VerifierLoop]:
        """A replica that is leaving is the last resort."""
        length, adapter = group.length, group.request.prompt.adapter
        suitable = [
            loop
            for loop in self.loops.values()
            if group.fingerprint in (None, loop.info.fingerprint)
            and self.state.has_weights(loop.info.weights)
            and (not adapter or adapter in loop.info.adapters)
            and length < loop.info.context_length
        ]
        return [loop for loop in suitable if not loop.member.is_leaving] or suitable

    def _choose(self, loops: list[VerifierLoop], group: SequenceGroup) -> VerifierLoop:
        """The one with the least to prefill before the first token, and the fewest streams after it."""
        if len(self.loops) == 1:
            return loops[0]

        prompt = group.request.prompt
        sizes = {(prompt.tenant, each.digest): each.num_tokens for _, each in prompt.encoder_inputs}

        def cost(loop: VerifierLoop) -> int:
            cached_pages = list(takewhile(self._likely_cached[loop.member].__contains__, group.page_hashes))
            neighbours = loop.queues.sequences
            num_pending = sum(_TOKENS_PER_NEIGHBOUR + sequence.num_pending_tokens for sequence in neighbours)
            num_encoded = sum(size for key, size in sizes.items() if key in loop.encoded_early)
            return num_pending - PAGE_SIZE * len(cached_pages) - num_encoded

        best = min(loops, key=cost)
        for page_hash in reversed(group.page_hashes):  # as in the cache itself, a prefix outlasts what follows it
            self._likely_cached[best.member][page_hash] = True
        return best


def _has_room(loop: VerifierLoop, group: SequenceGroup) -> bool:
    return loop.queues.serves(group.client) or loop.queues.has_room_for_a_client(pages_for(group.length))


def _groups_on(loop: VerifierLoop) -> list[SequenceGroup]:
    return list(dict.fromkeys(sequence.group for sequence in loop.queues.sequences))
