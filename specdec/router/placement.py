"""A model's queue: gives each job a verifier, hands its tokens to the client, and moves it when it has to."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import takewhile

from cachetools import LRUCache

from specdec.config import Limits
from specdec.errors import UnavailableError
from specdec.protocol.channel import Channel
from specdec.protocol.media import EarlyInput
from specdec.protocol.outputs import Outputs
from specdec.protocol.pages import PAGE_SIZE, pages_for
from specdec.protocol.steps import StepResult
from specdec.protocol.submissions import Tokens
from specdec.router.drafters import DrafterPool
from specdec.router.jobs import Job, Sequence
from specdec.router.loop import VerifierLoop
from specdec.router.membership import Member, Membership
from specdec.router.metrics import ModelMetrics

_MAX_FRUITLESS_MOVES = 3  # a request that brings down every verifier must not go round for ever
_TOKENS_PER_NEIGHBOUR = 64  # of prefill: what one more stream beside it is taken to cost a sequence
_MAX_OVERTAKES = 16  # of the oldest job that finds too few pages; after that the others wait behind it


class Placement:
    """Tokens depend on the sequence alone, so wherever a job goes, a prefill of what it has continues it exactly."""

    def __init__(
        self,
        membership: Membership,
        drafters: DrafterPool | None,
        limits: Callable[[], Limits],
        metrics: ModelMetrics,
        on_change: Callable[[], None],
    ) -> None:
        self.loops: dict[Member, VerifierLoop] = {}
        self.queue: deque[Job] = deque()
        self.num_sequences = 0
        self._membership = membership
        self._drafters = drafters
        self._limits = limits
        self._metrics = metrics
        self._on_change = on_change
        self._places: dict[Job, VerifierLoop] = {}
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._likely_cached: dict[Member, LRUCache[bytes, bool]] = {}  # page hashes
        self._num_overtakes = 0
        self._stranded_since: dict[Job, float] = {}

    def submit(self, jobs: list[Job]) -> None:
        self.queue += jobs
        self.num_sequences += sum(len(job.sequences) for job in jobs)
        self.dispatch()

    def encode_early(self, early: EarlyInput) -> None:
        """Only an idle verifier takes it, so a request that is then refused has cost the others nothing."""
        idle = [loop for loop in self.loops.values() if not (loop.queues.num_clients or loop.member.is_leaving)]
        if idle:
            idle[0].add_early_input(early)

    def remove(self, sequence: Sequence) -> None:
        """It has ended, or its client has left. `dispatch` gives its room to others."""
        job = sequence.job
        job.sequences.remove(sequence)
        self.num_sequences -= 1
        loop = self._places.get(job)
        if loop:
            loop.queues.remove(sequence)
        if self._drafters:
            self._drafters.release(sequence)
        if job.sequences:
            return
        if loop:
            del self._places[job]
        else:
            self.queue.remove(job)

    def dispatch(self) -> None:
        """Oldest first. A job that waits for a verifier of its own kind holds up nobody."""
        passed_over: list[Job] = []
        num_blocked = 0
        while self.queue and num_blocked < _MAX_OVERTAKES:
            job = self.queue.popleft()
            suitable = self._suitable(job)
            roomy = [loop for loop in suitable if _has_room(loop, job)]
            may_go = not num_blocked or self._num_overtakes < _MAX_OVERTAKES
            if roomy and may_go:
                self._num_overtakes = self._num_overtakes + 1 if num_blocked else 0
                self._places[job] = self._choose(roomy, job)
                self._places[job].add(job)
                continue
            passed_over.append(job)
            if suitable:
                num_blocked += 1
        self.queue.extendleft(reversed(passed_over))

    def expire_stranded(self) -> None:
        """Fails the jobs that have waited too long for a verifier of their own kind."""
        now = time.monotonic()
        seconds = self._limits().max_failover_seconds
        stranded = [job for job in self.queue if not self._suitable(job)]
        self._stranded_since = {job: self._stranded_since.get(job, now) for job in stranded}
        for job in stranded:
            if job.sequences and now - self._stranded_since[job] > seconds:
                job.client.fail(UnavailableError(f"its verifier was lost, and no other came within {seconds:g} s"))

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
        orphans = _jobs_on(self.loops.pop(member))
        self._tasks.pop(member).cancel()
        del self._likely_cached[member]
        for job in reversed(orphans):
            del self._places[job]
            self.queue.appendleft(job)
            job.num_fruitless_moves += 1
            self._metrics.moves.inc(len(job.sequences))
        for job in orphans:
            if job.sequences and job.num_fruitless_moves >= _MAX_FRUITLESS_MOVES:
                problem = f"{_MAX_FRUITLESS_MOVES} verifiers in a row failed while they ran this request"
                job.client.fail(UnavailableError(problem))
        self._on_change()
        self.dispatch()

    def is_needed(self, member: Member) -> bool:
        jobs = _jobs_on(self.loops[member])
        return any(all(loop.member.is_leaving for loop in self._suitable(job)) for job in jobs)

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
            job = running[sequence_id].job
            job.fingerprint = loop.info.fingerprint
            job.num_fruitless_moves = 0
            job.wants_prompt_logprobs = False
            job.client.start(running[sequence_id], result.prefills[sequence_id])
        ended = [running[sequence_id] for sequence_id in outputs.finish_reasons.keys() & running.keys()]
        outgrown = set()
        for sequence in ended:
            if outputs.finish_reasons[sequence.id] == "length" and self._could_go_on_elsewhere(sequence):
                del outputs.finish_reasons[sequence.id]
                outgrown.add(sequence.job)
        self._send_tokens(outputs, running)
        for sequence in ended:
            if sequence.id in outputs.finish_reasons:
                sequence.job.client.finish(sequence)
                self.remove(sequence)
        for sequence_id, error in result.errors.items():
            if sequence_id in running:
                running[sequence_id].job.client.fail(error)
        for job in outgrown & self._places.keys():
            for sequence in job.sequences:
                loop.queues.remove(sequence)
            del self._places[job]
            self.queue.appendleft(job)
        if outgrown or self.num_sequences < num_sequences:
            self.dispatch()

    def _send_tokens(self, outputs: Outputs, running: Mapping[int, Sequence]) -> None:
        """In one message for each ingress. The loop makes no call, since it runs for every sequence and step."""
        now = time.monotonic()
        addresses: dict[Channel, list[tuple[int, int, int]]] = defaultdict(list)
        gaps = []
        for place, sequence_id in enumerate(outputs.ids):
            if sequence_id in running:
                sequence = running[sequence_id]
                client = sequence.job.client
                addresses[client.channel] += [(place, client.id, sequence.index)]
                if sequence.last_token_time:
                    gaps += [(now - sequence.last_token_time) / (outputs.offsets[place + 1] - outputs.offsets[place])]
                sequence.last_token_time = now
        self._metrics.between_tokens.observe_all(gaps)
        for channel, own in addresses.items():
            channel.send(Tokens(outputs, own))

    def _could_go_on_elsewhere(self, sequence: Sequence) -> bool:
        """Whether it has only outgrown LongRoPE's short factors, or a cache that is smaller than another verifier's."""
        return sequence.length < sequence.job.request.max_length and bool(self._suitable(sequence.job))

    def _suitable(self, job: Job) -> list[VerifierLoop]:
        """A replica that is leaving is the last resort."""
        length = job.length
        suitable = [
            loop
            for loop in self.loops.values()
            if job.fingerprint in (None, loop.info.fingerprint) and length < loop.info.context_length
        ]
        return [loop for loop in suitable if not loop.member.is_leaving] or suitable

    def _choose(self, loops: list[VerifierLoop], job: Job) -> VerifierLoop:
        """The one with the least to prefill before the first token, and the fewest streams after it."""
        if len(self.loops) == 1:
            return loops[0]

        prompt = job.request.prompt
        sizes = {(prompt.tenant, each.digest): each.num_tokens for _, each in prompt.encoder_inputs}

        def cost(loop: VerifierLoop) -> int:
            cached_pages = list(takewhile(self._likely_cached[loop.member].__contains__, job.page_hashes))
            neighbours = loop.queues.sequences
            num_pending = sum(_TOKENS_PER_NEIGHBOUR + sequence.num_pending_tokens for sequence in neighbours)
            num_encoded = sum(size for key, size in sizes.items() if key in loop.encoded_early)
            return num_pending - PAGE_SIZE * len(cached_pages) - num_encoded

        best = min(loops, key=cost)
        for page_hash in reversed(job.page_hashes):  # as in the cache itself, a prefix outlasts what follows it
            self._likely_cached[best.member][page_hash] = True
        return best


def _has_room(loop: VerifierLoop, job: Job) -> bool:
    return loop.queues.serves(job.client) or loop.queues.has_room_for_a_client(pages_for(job.length))


def _jobs_on(loop: VerifierLoop) -> list[Job]:
    return list(dict.fromkeys(sequence.job for sequence in loop.queues.sequences))
