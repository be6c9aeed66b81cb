"""The scheduler against a simulated verifier that keeps real page tables."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdec.models.cache_layout import CacheLayout, CacheSizes
from specdec.protocol.costs import CostModel
from specdec.protocol.outputs import PrefillResult
from specdec.protocol.pages import PAGE_SIZE
from specdec.protocol.steps import StepResult, VerifierInfo
from specdec.router.pruning import Pruning, new_score_memory
from specdec.router.scheduler import Scheduler
from specdec.router.sequences import Sequence, SequenceGroup
from specdec.runtime import sequences
from specdec.runtime.pages import PageAllocator
from tests.requests import tokenized

IDS = count()


class CountingVerifier:
    """A reply's token is its position plus 1000 times its choice. A slot holds its token."""

    def __init__(self, num_pages, max_sequences, random=None):
        self.pages = PageAllocator(CacheLayout({}, {}, None), CacheSizes(num_pages * PAGE_SIZE, 0, 0), max_sequences)
        self.memory = np.zeros(num_pages * PAGE_SIZE, int)
        self.num_outputs = np.zeros(max_sequences, int)
        self.requests = {}
        self.sequences = {}
        self.prefilling = set()
        self.random = random
        self.num_rows = 0

    def step(self, step):
        for sequence_id in step.released:
            self.prefilling.discard(sequence_id)
            self.pages.release(self.sequences.pop(sequence_id).row)
        for new in step.admitted:
            self._admit(new)
        prefilling = [self.sequences[sequence_id] for sequence_id in self.prefilling]
        for sequence in prefilling:
            self.pages.claim_cached_pages(sequence.row)
        for source, target in [move for each in prefilling for move in self.pages.claim_end_of_prompt(each.row)]:
            self.memory[target] = self.memory[source]

        result = StepResult()
        step.rows = dict.fromkeys(self.sequences.keys() - self.prefilling - set(step.resting), 1) | step.prefills
        for sequence_id, rows in step.rows.items():  # the router has left room for these, but for no draft
            sequence = self.sequences[sequence_id]
            assert self.pages.reserve(sequence.row, min(self.pages.lengths[sequence.row] + rows, sequence.length))
        for sequence_id, rows in step.rows.items():
            if token_ids := self._run(self.sequences[sequence_id], rows):
                result.outputs.ids.append(sequence_id)
                result.outputs.token_ids += token_ids
                result.outputs.offsets.append(len(result.outputs.token_ids))
                if sequence_id in self.prefilling:
                    self.prefilling.remove(sequence_id)
                    result.prefills[sequence_id] = PrefillResult(0)
        result.num_computed_tokens = {each.id: self.pages.lengths[each.row] for each in prefilling}
        held = {page for table in self.pages.tables.values() for page in table.pages}
        assert len(held) == self.pages.num_pages - self.pages.num_free_pages
        return result

    def _admit(self, new):
        assert new.id not in self.sequences
        request = self.requests[new.request_id] = new.request or self.requests[new.request_id]
        row = min(set(range(len(self.num_outputs))) - self.pages.tables.keys())
        outputs = np.array(reply_tokens(new.choice, len(request.prompt), request.max_length))
        assert new.output_token_ids == outputs[: len(new.output_token_ids)].tolist()
        self.num_outputs[row] = len(new.output_token_ids)
        self.sequences[new.id] = sequences.Sequence(
            new.id, row, request, request.prompt, outputs, self.num_outputs, [], request.num_choices
        )
        self.pages.open(self.sequences[new.id])
        self.prefilling.add(new.id)

    def _run(self, sequence, rows):
        row, length = sequence.row, sequence.length
        start = self.pages.lengths[row]
        stop = min(start + rows, length)
        self.num_rows += stop - start
        is_drafted = self.random and sequence.id not in self.prefilling
        num_drafted = self.random.randint(0, sequence.request.max_length - length - 1) if is_drafted else 0
        num_drafted *= self.pages.reserve(row, stop + num_drafted)
        slots = (np.array(self.pages.tables[row].pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()
        self.memory[slots[start:stop]] = sequence.tokens(start, stop)
        self.memory[slots[stop : stop + num_drafted]] = -1
        if stop == length:
            num_accepted = self.random.randint(0, num_drafted) if num_drafted else 0
            self.memory[slots[stop : stop + num_accepted]] = sequence.tokens(stop, stop + num_accepted)
            stop += num_accepted
            self.num_outputs[row] += num_accepted + 1
        assert self.memory[slots[:stop]].tolist() == sequence.tokens(0, stop)
        self.pages.lengths[row] = stop
        self.pages.shrink(row, stop)
        self.pages.publish(row)
        return sequence.tokens(length, sequence.length)


def reply_tokens(choice, start, stop):
    return [position + 1000 * choice for position in range(start, stop)]


class Bench:
    def __init__(self, num_pages=10_000, max_rows=128, max_sequences=64, random=None, costs=None):
        costs = costs or CostModel([1, 128], [1e-3, 1e-3], 0, 0)
        self.scheduler = Scheduler(VerifierInfo("", "", 0, num_pages, max_rows, max_sequences, costs))
        self.queues = self.scheduler.queues
        self.verifier = CountingVerifier(num_pages, max_sequences, random)
        self.live = []

    def submit(self, prompt_length, max_tokens, n=1, client=None, first_token=None, cache_key=b"key", **fields):
        first_token = next(IDS) if first_token is None else first_token
        prompt = [first_token, *range(1, prompt_length)]
        request = replace(tokenized(prompt, prompt_length + max_tokens, n=n, cache_key=cache_key), **fields)
        group = SequenceGroup(next(IDS), client or object(), request, Pruning(request, new_score_memory()))
        group.sequences += [Sequence(next(IDS), group, choice) for choice in range(n)]
        for sequence in group.sequences:
            self.queues.add(sequence)
        self.live += group.sequences
        return group.sequences

    def step(self, meanwhile=lambda: None):
        step = self.scheduler.schedule()
        result = self.verifier.step(step)
        meanwhile()
        self.scheduler.commit(result)
        for sequence in [sequence for sequence in self.live if sequence.length >= sequence.group.request.max_length]:
            request = sequence.group.request
            assert sequence.output_token_ids == reply_tokens(sequence.choice, len(request.prompt), request.max_length)
            self.remove(sequence)
        return step

    def remove(self, sequence):
        self.live.remove(sequence)
        self.queues.remove(sequence)

    def steps_until(self, condition):
        for num_steps in range(10_000):
            if condition():
                return num_steps
            self.step()
        pytest.fail("it starved")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 40), st.integers(1, 8), st.randoms(use_true_random=True))
def test_no_page_leaks_no_key_is_wrong_and_everyone_finishes(num_pages, max_rows, max_sequences, random):
    def sometimes_cancel():
        if bench.live and random.random() < 0.02:
            bench.remove(random.choice(bench.live))

    bench = Bench(num_pages, max_rows, max_sequences, random)
    clients = [object() for _ in range(8)]
    arrivals = 0
    for _ in range(50_000):
        while arrivals < 15 and random.random() < 0.3:
            arrivals += 1
            max_length = random.randint(2, num_pages * PAGE_SIZE)
            prompt_length = random.randint(1, max_length - 1)
            options = random.choice([1, 1, 3]), random.choice(clients), random.randrange(2), random.choice([b"", None])
            bench.submit(prompt_length, max_length - prompt_length, *options)
        if arrivals == 15 and not bench.scheduler.has_work:
            break
        step = bench.step(sometimes_cancel)
        assert sum(step.rows.values()) + step.spare_rows <= max_rows
        assert len(bench.queues.running) <= max_sequences
    assert not bench.live
    assert bench.verifier.pages.num_free_pages == num_pages
    assert not (bench.queues._prefilled or bench.queues._num_running or bench.queues.num_waiting)


def test_a_long_prompt_is_cut_up_and_does_not_stop_decoding():
    bench = Bench(max_rows=32)
    [stream] = bench.submit(4, 50)
    bench.step()
    [long] = bench.submit(500, 100)
    assert bench.step().rows == {stream.id: 1, long.id: 31}


@pytest.mark.parametrize("hog", ["a long prompt", "many choices", "many prompts", "choices that fill the cache"])
def test_a_short_request_starts_within_two_steps(hog):
    bench = Bench(num_pages=40 if hog == "choices that fill the cache" else 10_000)
    if hog == "a long prompt":
        bench.submit(8000, 100)
    elif hog == "many prompts":
        for _ in range(128):
            bench.submit(1000, 100, client="one")
    else:
        bench.submit(100, 500, n=128)
    for _ in range(5):
        bench.step()
    [short] = bench.submit(40, 1)
    assert bench.steps_until(lambda: short.output_token_ids) <= 2


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    def has_started():
        bench.submit(128, 1)
        return long.output_token_ids

    bench = Bench()
    [long] = bench.submit(1280, 1)
    assert bench.steps_until(has_started) <= 20


@pytest.mark.parametrize("prompt_length", [1, 9, 17, 32, 300])
def test_choices_run_their_prompt_once(prompt_length):
    bench = Bench()
    bench.submit(prompt_length, 1, n=100)
    bench.steps_until(lambda: not bench.live)
    assert bench.verifier.num_rows == prompt_length + 99


def test_prompts_that_arrive_together_run_their_common_prefix_once():
    bench = Bench()
    for length in 1000, 1005, 1010:
        bench.submit(length, 1, first_token=0)
    bench.steps_until(lambda: not bench.live)
    assert bench.verifier.num_rows < 1200


def test_a_step_is_bounded_in_seconds_only_while_another_client_streams():
    costs = CostModel([1, 128], [0.01, 0.128], key_seconds=0, pair_seconds=1e-6)
    bench = Bench(num_pages=100_000, costs=costs)
    [long] = bench.submit(8000, 1)
    bench.steps_until(lambda: long.num_computed_tokens > 4000)
    assert bench.step().rows == {long.id: 128}
    [stream] = bench.submit(4, 10_000)
    bench.steps_until(lambda: stream.output_token_ids)
    assert 40 < bench.step().rows[long.id] < 50  # each takes 5.4 ms

    choices = bench.submit(8000, 20, n=60)
    bench.steps_until(lambda: all(choice.output_token_ids for choice in choices))
    step = bench.step()
    assert stream.id in step.rows
    assert 20 < len(step.rows) < 32  # each takes 9 ms
    bench.steps_until(lambda: bench.live == [stream])


def test_only_a_step_that_leaves_nobody_waiting_is_a_whole_slice():
    bench = Bench()
    bench.submit(200, 10)
    assert [bench.step().seconds > 0 for _ in range(3)] == [False, False, True]


def test_slices_grow_with_a_reply_that_a_stop_string_may_end():
    bench = Bench(costs=CostModel([1, 128], [0.02, 0.02], 0, 0))
    bench.submit(4, 100, has_stop_strings=True)
    seconds = [bench.step().seconds for _ in range(30)]
    assert [seconds[num_outputs] for num_outputs in (1, 8, 16, 29)] == pytest.approx([0.0025, 0.02, 0.04, 0.05])


@pytest.mark.parametrize(("has_stop_strings", "age"), [(False, 1), (True, 30)])
def test_a_new_reply_with_a_stop_string_leaves_the_slices_of_others_whole(has_stop_strings, age):
    bench = Bench(costs=CostModel([1, 128], [0.02, 0.02], 0, 0))
    [other] = bench.submit(4, 100, has_stop_strings=has_stop_strings)
    bench.steps_until(lambda: len(other.output_token_ids) == age)
    bench.submit(4, 100, has_stop_strings=True)
    assert [bench.step().seconds for _ in range(2)] == [0, pytest.approx(0.05)]
