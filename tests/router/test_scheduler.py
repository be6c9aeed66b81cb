"""The scheduler against a stand-in verifier that keeps real page tables."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec.protocol.steps import PAGE_SIZE, DraftRequest, Outcome, Sampling, StepResult
from specdec.router.scheduler import Scheduler, Sequence
from specdec.runtime.pages import PageAllocator


class CountingVerifier:
    """The token at each position is that position, plus 1000 for every other sequence. A slot holds its token."""

    def __init__(self, num_pages, random):
        self.pages = PageAllocator(num_pages)
        self.memory = np.zeros(num_pages * PAGE_SIZE, int)
        self.sequences = {}
        self.random = random

    def step(self, step, drafts):
        for sequence_id in step.released:
            del self.sequences[sequence_id]
            self.pages.release(sequence_id)
        assert not self.sequences.keys() & {sequence.id for sequence in step.admitted}
        self.sequences |= {sequence.id: sequence for sequence in step.admitted}
        cached = {sequence.id: self.pages.table(sequence).length for sequence in step.admitted}
        tables = {sequence_id: self.pages.table(sequence) for sequence_id, sequence in self.sequences.items()}
        for sequence_id, rows in step.rows.items():
            table, start = tables[sequence_id], tables[sequence_id].length
            table.length = min(start + rows, len(self.sequences[sequence_id].token_ids))
            stop = table.length + drafts.get(sequence_id, 0)
            assert self.pages.reserve(table, stop)
            self.memory[table.slots[start:stop]] = tokens(sequence_id, stop)[start:]
        slots = {slot for table in tables.values() for slot in table.slots}
        assert len(slots) == (self.pages.num_pages - self.pages.num_free_pages) * PAGE_SIZE

        outcomes = {}
        for sequence_id in step.rows:
            table, sequence = tables[sequence_id], self.sequences[sequence_id]
            if (start := table.length) == len(sequence.token_ids):
                table.length += self.random.randint(0, drafts.get(sequence_id, 0))
                outcomes[sequence_id] = Outcome(tokens(sequence_id, table.length + 1)[start:])
                sequence.token_ids += outcomes[sequence_id].token_ids
            assert self.memory[table.slots[: table.length]].tolist() == sequence.token_ids[: table.length]
            self.pages.reserve(table, table.length)
            self.pages.publish(sequence)
        return StepResult(outcomes, self.pages.num_free_pages, num_cached_tokens=cached)


def tokens(sequence_id, length):
    return [position + 1000 * (sequence_id % 2) for position in range(length)]


def new_sequence(sequence_id, prompt_length, max_length):
    prompt, cache_key = tokens(sequence_id, prompt_length), b"" if sequence_id % 3 else None
    return Sequence(sequence_id, prompt, prompt_length, Sampling(), max_length, cache_key=cache_key)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 40), st.integers(1, 8), st.randoms(use_true_random=True))
def test_no_page_leaks_and_nobody_starves(num_pages, max_rows, max_sequences, random):
    scheduler, verifier = Scheduler(num_pages, max_rows, max_sequences), CountingVerifier(num_pages, random)
    live, arrivals = [], 0
    while arrivals < 20 or scheduler.has_work:
        while arrivals < 20 and random.random() < 0.3:
            max_length = random.randint(2, num_pages * PAGE_SIZE)
            live.append(new_sequence(arrivals := arrivals + 1, random.randint(1, max_length - 1), max_length))
            scheduler.add(live[-1])

        step = scheduler.schedule()
        decoding = [sequence for sequence in scheduler.running.values() if sequence.is_decoding]
        depths = {sequence.id: sequence.max_length - len(sequence.token_ids) - 1 for sequence in decoding}
        wishes = [DraftRequest(key, min(depth, random.randint(1, 20)), depth) for key, depth in depths.items() if depth]
        drafts = {request.sequence_id: request.max_nodes for request in scheduler.grant(step, wishes)}
        assert sum(step.rows.values()) + sum(drafts.values()) <= max_rows
        assert len(scheduler.running) <= max_sequences
        assert all(sequence.id in step.rows for sequence in [*live[:1], *decoding]), "the oldest always moves"

        result = verifier.step(step, drafts)
        if live and random.random() < 0.02:
            scheduler.remove(live.pop(random.randrange(len(live))))  # a cancellation in mid-round
        scheduler.commit(step, result)
        for sequence in [sequence for sequence in live if len(sequence.token_ids) >= sequence.max_length]:
            assert sequence.token_ids == tokens(sequence.id, sequence.max_length)
            live.remove(sequence)
            scheduler.remove(sequence)
    assert not live
    assert verifier.pages.num_free_pages == num_pages


def test_a_long_prompt_is_cut_up_and_does_not_stop_decoding():
    scheduler = Scheduler(num_pages=100, max_rows=32, max_sequences=4)
    scheduler.add(new_sequence(0, 4, 50))
    scheduler.commit(scheduler.schedule(), StepResult({0: Outcome([4])}, 99))
    scheduler.add(new_sequence(1, 500, 600))
    assert scheduler.schedule().rows == {0: 1, 1: 31}
