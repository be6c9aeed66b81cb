"""A verifier's steps, as the router drives them."""

import pytest

from specdec import Engine
from specdec.config import ModelConfig
from specdec.models.decoder import Decoder
from specdec.plan.checks import read_architectures
from specdec.protocol.drafts import RemoteDrafts
from specdec.protocol.steps import NewSequence, Step
from specdec.router import scheduler
from specdec.worker.loading import load_drafter, load_verifier
from specdec.worker.verifier import Verifier
from tests.replies import content
from tests.requests import tokenized

FOR_EVER = 1000


@pytest.fixture
def start(verifier, drafter):
    def start(placement, *max_lengths, speculation="drafter", cache_tokens=None):
        """A verifier that has prefilled a prompt of 10 tokens for each of these, and a step for them all."""
        settings = {"model": verifier, "cache_tokens": cache_tokens}
        config = ModelConfig(name="m", verifier=settings, drafter={"model": drafter, "placement": placement})
        worker = load_verifier(config, read_architectures(config))
        worker.reset()
        requests = [tokenized(range(5, 15), length, speculation=speculation) for length in max_lengths]
        admitted = [NewSequence(number, number, request) for number, request in enumerate(requests)]
        worker.step(Step(admitted=admitted, prefills=dict.fromkeys(range(len(requests)), 10)))
        step = Step(seconds=FOR_EVER, spare_rows=64)
        if placement == "replica":
            step.drafter = load_drafter(config, read_architectures(config)).reset()
            step.drafts = RemoteDrafts()
        return worker, step

    return start


def test_a_slice_runs_rounds_until_a_sequence_ends(start):
    worker, step = start("colocated", 60, 250)
    outputs = worker.step(step).outputs
    short, long = outputs[0], outputs[1]
    assert (len(short.token_ids), short.finish_reason, long.finish_reason) == (49, "length", None)
    assert len(short.num_drafted) == len(long.num_drafted) == short.sources.count("verifier") > 2
    assert "drafter" in short.sources


def test_a_slice_ends_with_its_time(start):
    worker, step = start("colocated", 250)
    step.seconds = 0
    assert len(worker.step(step).outputs[0].num_drafted) == 1


def test_a_slice_ends_with_its_pages(start):
    worker, step = start("colocated", 250, 250, cache_tokens=80)
    result = worker.step(step)
    lengths = sorted(11 + len(result.outputs[place].token_ids) for place in range(2))
    assert lengths[0] in (33, 34)  # the newest token has no slot yet
    assert 33 <= lengths[1] <= 49
    assert not result.outputs.finish_reasons


@pytest.mark.parametrize(("speculation", "rounds"), [("drafter", 1), ("off", 49)])
def test_a_slice_ends_when_it_needs_a_drafter_on_another_replica(start, speculation, rounds):
    worker, step = start("replica", 60, speculation=speculation)
    result = worker.step(step)
    assert (len(result.outputs[0].num_drafted), result.plan is not None) == (rounds, speculation == "drafter")


def test_the_length_of_a_slice_changes_nothing(verifier, drafter, monkeypatch):
    request = {"max_tokens": 80, "seed": 1, "logprobs": True, "n": 2, "stop": "e", "min_tokens": 30}
    replies = []
    monkeypatch.setattr(scheduler, "_OVERRUN_SHARE", FOR_EVER)  # or its stop string would keep every slice short
    with Engine(verifier, {"model": drafter, "placement": "colocated"}, prefix_cache=False) as engine:
        for seconds in 0, 0.005, FOR_EVER:
            monkeypatch.setattr(scheduler, "SLICE_SECONDS", seconds)
            replies.append(engine.generate("Hi", **request, speculation="drafter", draft_tokens=3))
    assert len({repr([content(choice) for choice in reply.choices]) for reply in replies}) == 1


def test_a_slice_does_not_run_far_past_a_stop_string(verifier, monkeypatch):
    def counting(self, step):
        result = run_step(self, step)
        token_ids.extend(result.outputs.token_ids)
        return result

    token_ids, run_step = [], Verifier.step
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", FOR_EVER)
    request = {"prompt": "Once", "temperature": 0, "ignore_eos": True, "speculation": "off"}
    with Engine(verifier) as engine:
        beginning = engine.generate(**request, max_tokens=3).text
        monkeypatch.setattr(Verifier, "step", counting)
        assert engine.generate(**request, max_tokens=200, stop=beginning).finish_reason == "stop"
    assert 3 <= len(token_ids) < 100


def test_nothing_is_published_when_moving_the_accepted_keys_fails(verifier, drafter, free_drafts, monkeypatch):
    def fail_at_a_border(self, moves):
        """When an accepted node's keys are to go into the last slot of a page."""
        is_verifier = self.weights.head.format.name == "bf16"
        if is_verifier and not failures and any(moves[2 : 1 + 4 * moves[0] : 4] % 16 == 15):
            failures.append(moves)
            raise MemoryError
        move_slots(self, moves)

    failures, move_slots = [], Decoder.move_slots
    request = {"prompt": "Once", "max_tokens": 240, "seed": 0, "ignore_eos": True, "logprobs": True}
    with Engine(verifier, {"model": drafter, "placement": "colocated"}) as engine:
        plain = engine.generate(**request, speculation="off", prompt_cache_key="plain")
        monkeypatch.setattr(Decoder, "move_slots", fail_at_a_border)
        assert content(engine.generate(**request, speculation="drafter")) == content(plain)
    assert failures
