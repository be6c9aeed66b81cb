"""Which of a verifier's sequences run, and which wait.

A running sequence counts as holding the pages for all its tokens, shared or not. Room goes to the client that runs
the fewest sequences, and is taken from the one that runs the most, so a wide request never locks a newcomer out.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from specdec.protocol.pages import PAGE_SIZE, pages_for
from specdec.protocol.steps import NewSequence
from specdec.router.sequences import Client, Sequence, SequenceGroup


@dataclass
class _Share:
    running: list[Sequence] = field(default_factory=list)  # oldest first
    waiting: deque[Sequence] = field(default_factory=deque)


class SequenceQueues:
    def __init__(self, max_sequences: int, num_pages: int) -> None:
        self.running: dict[int, Sequence] = {}  # oldest first
        self.num_waiting = 0
        self.released: list[int] = []  # since the verifier last heard
        self._max_sequences = max_sequences
        self._num_pages = num_pages
        self._shares: dict[Client, _Share] = {}  # oldest first
        self._num_running: Counter[SequenceGroup] = Counter()
        self._prefilled: set[SequenceGroup] = set()

    @property
    def num_clients(self) -> int:
        return len(self._shares)

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for share in self._shares.values() for sequence in (*share.running, *share.waiting)]

    def serves(self, client: Client) -> bool:
        return client in self._shares

    def has_room_for_a_client(self, pages: int) -> bool:
        """Beside one sequence of each that is here."""
        if len(self._shares) >= self._max_sequences:
            return False
        firsts = [share.running[0] if share.running else share.waiting[0] for share in self._shares.values()]
        return _pages_of(firsts) + pages <= self._num_pages

    def free_pages(self) -> int:
        return self._num_pages - _pages_of(list(self.running.values()))

    def add(self, sequence: Sequence) -> None:
        self._shares.setdefault(sequence.group.client, _Share()).waiting.append(sequence)
        self.num_waiting += 1

    def remove(self, sequence: Sequence) -> None:
        """Takes out a finished or cancelled sequence, even in the middle of a step."""
        share = self._shares[sequence.group.client]
        if sequence.id in self.running:
            self._stop(share, sequence)
        else:
            share.waiting.remove(sequence)
            self.num_waiting -= 1
        if not any(other.group is sequence.group for other in (*share.running, *share.waiting)):
            self._prefilled.discard(sequence.group)
        if not (share.running or share.waiting):
            del self._shares[sequence.group.client]

    def mark_prefilled(self, group: SequenceGroup) -> None:
        """From now on its other choices find the prompt in the verifier's cache."""
        self._prefilled.add(group)

    def assign(self) -> list[NewSequence]:
        """Preempts until the running sequences fit the cache, then starts what there is room for."""
        free_pages = self.free_pages()
        while free_pages < 0:
            free_pages += self._preempt()
        admitted: list[NewSequence] = []
        while self.num_waiting and (sequence := self._next_in_line()):
            share = self._shares[sequence.group.client]
            pages = pages_for(sequence.length)
            if not share.running and self._could_make_room(pages):
                while len(self.running) >= self._max_sequences or free_pages < pages:
                    free_pages += self._preempt()
            if len(self.running) >= self._max_sequences or free_pages < pages:
                break
            admitted.append(self._start(share, sequence))
            free_pages -= pages
            if admitted[-1].request and admitted[-1].request.prompt.encoder_inputs:
                break  # a step carries the pixels of one prompt at most
        return admitted

    def _next_in_line(self) -> Sequence | None:
        for share in sorted(self._shares.values(), key=lambda share: len(share.running)):
            for sequence in share.waiting:
                # Until one choice has run the prompt, the others wait for it.
                if sequence.group in self._prefilled or sequence.group not in self._num_running:
                    return sequence
        return None

    def _could_make_room(self, pages: int) -> bool:
        """Without taking any client's only running sequence."""
        firsts = [share.running[0] for share in self._shares.values() if share.running]
        return len(firsts) < self._max_sequences and _pages_of(firsts) + pages <= self._num_pages

    def _start(self, share: _Share, sequence: Sequence) -> NewSequence:
        admission = sequence.for_worker(has_sibling_there=sequence.group in self._num_running)
        share.waiting.remove(sequence)
        share.running.append(sequence)
        self.num_waiting -= 1
        self.running[sequence.id] = sequence
        self._num_running[sequence.group] += 1
        return admission

    def _stop(self, share: _Share, sequence: Sequence) -> None:
        share.running.remove(sequence)
        del self.running[sequence.id]
        self._num_running[sequence.group] -= 1
        if not self._num_running[sequence.group]:
            del self._num_running[sequence.group]
        self.released.append(sequence.id)

    def _preempt(self) -> int:
        """The newest sequence of the widest client, and of equals the newest, waits again. Returns its pages."""
        share = max(reversed(self._shares.values()), key=lambda share: len(share.running))
        sequence = share.running[-1]
        self._stop(share, sequence)
        share.waiting.appendleft(sequence)
        self.num_waiting += 1
        return pages_for(sequence.length)


def _pages_of(sequences: list[Sequence]) -> int:
    return sum([-(-sequence.length // PAGE_SIZE) for sequence in sequences])  # no call for each
