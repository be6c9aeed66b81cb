"""A verifier's steps, as the router drives them."""

import pytest

from specdec import Engine
from specdec.config import ModelConfig
from specdec.models.decoder import Decoder
from specdec.plan.checks import read_architectures
from specdec.protocol.steps import NewSequence, RemoteDrafts, Step
from specdec.router import scheduler
from specdec.worker.loading import load_drafter, load_verifier
from specdec.worker.proposers import builder
from specdec.worker.proposers.draft import Candidate
from specdec.worker.proposers.interface import Proposer
from tests.replies import content
from tests.requests import tokenized

FOR_EVER = 1000


@pytest.fixture
def start(verifier, drafter):
    def start(placement, *max_lengths, speculation="drafter"):
        """A verifier that has prefilled a prompt of 10 tokens for each of these, and a step for them all."""
        config = ModelConfig(name="m", verifier={"model": verifier}, drafter={"model": drafter, "placement": placement})
        worker = load_verifier(config, read_architectures(config))
        worker.reset()
        requests = [tokenized(range(5, 15), length, speculation=speculation) for length in max_lengths]
        admitted = [NewSequence(number, number, request) for number, request in enumerate(requests)]
        worker.step(Step(admitted=admitted, rows=dict.fromkeys(range(len(requests)), 10)))
        step = Step(rows=dict.fromkeys(range(len(requests)), 1), seconds=FOR_EVER, spare_pages=100, spare_rows=64)
        if placement == "replica":
            step.drafter = load_drafter(config, read_architectures(config)).reset()
            step.drafts = RemoteDrafts()
        return worker, step

    return start


def test_a_slice_runs_rounds_until_a_sequence_ends(start):
    worker, step = start("colocated", 60, 250)
    short, long = worker.step(step).outputs.values()
    assert (len(short.token_ids), short.finish_reason, long.finish_reason) == (49, "length", None)
    assert len(short.num_drafted) == len(long.num_drafted) == short.sources.count("verifier") > 2
    assert "drafter" in short.sources


def test_a_slice_ends_with_its_time(start):
    worker, step = start("colocated", 250)
    step.seconds = 0
    assert len(worker.step(step).outputs[0].num_drafted) == 1


def test_a_slice_ends_with_its_pages(start):
    worker, step = start("colocated", 250)
    step.spare_pages = 2
    result = worker.step(step)
    assert 11 + len(result.outputs[0].token_ids) == 3 * 16 + 1  # the newest token has no slot yet
    assert worker.runner.pages.num_pages - result.num_free_pages == 3


@pytest.mark.parametrize(("speculation", "rounds"), [("drafter", 1), ("off", 49)])
def test_a_slice_ends_when_it_needs_a_drafter_on_another_replica(start, speculation, rounds):
    worker, step = start("replica", 60, speculation=speculation)
    result = worker.step(step)
    assert (len(result.outputs[0].num_drafted), result.plan is not None) == (rounds, speculation == "drafter")


def test_the_length_of_a_slice_changes_nothing(verifier, drafter, monkeypatch):
    request = {"max_tokens": 80, "seed": 1, "logprobs": True, "n": 2, "stop": "e", "min_tokens": 30}
    replies = []
    with Engine(verifier, {"model": drafter, "placement": "colocated"}, prefix_cache=False) as engine:
        for seconds in 0, 0.005, FOR_EVER:
            monkeypatch.setattr(scheduler, "SLICE_SECONDS", seconds)
            replies.append(engine.generate("Hi", **request, speculation="drafter", draft_tokens=3))
    assert len({repr([content(choice) for choice in reply.choices]) for reply in replies}) == 1


def test_nothing_is_published_when_moving_the_accepted_keys_fails(verifier, drafter, free_drafts, monkeypatch):
    def fail_at_a_border(self, moves, window_moves=()):
        """When an accepted node's keys are to go into the last slot of a page."""
        is_verifier = self.weights.head.format.name == "bf16"
        if is_verifier and not failures and any(target % 16 == 15 for _, target in moves):
            failures.append(moves)
            raise MemoryError
        move_slots(self, moves, window_moves)

    failures, move_slots = [], Decoder.move_slots
    request = {"prompt": "Once", "max_tokens": 240, "seed": 0, "ignore_eos": True, "logprobs": True}
    with Engine(verifier, {"model": drafter, "placement": "colocated"}) as engine:
        plain = engine.generate(**request, speculation="off", prompt_cache_key="plain")
        monkeypatch.setattr(Decoder, "move_slots", fail_at_a_border)
        assert content(engine.generate(**request, speculation="drafter")) == content(plain)
    assert failures


@pytest.mark.parametrize("placement", [None, "colocated", "replica"])
def test_a_new_source_of_drafts_is_one_class_and_one_line(verifier, drafter, engine, monkeypatch, placement):
    class Oracle(Proposer):
        def look_up(self, sequence, path):
            return [Candidate(plain.token_ids[sequence.num_output_tokens + len(path)], "oracle", 0.99)]

    request = {"prompt": "Once", "max_tokens": 60, "seed": 0, "ignore_eos": True, "token_origins": True}
    plain = engine.generate(**request, speculation="off")
    monkeypatch.setattr(builder, "PROPOSERS", [*builder.PROPOSERS, Oracle])
    with Engine(verifier, placement and {"model": drafter, "placement": placement}, name="tiny") as other:
        reply = other.generate(**request, draft_tokens=8, draft_shape="tree")
        assert 'source="oracle"' in other.metrics()
    assert content(reply) == content(plain)
    assert [origin.source for origin in reply.token_origins].count("oracle") > 20
