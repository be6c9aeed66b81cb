"""What sliding and recurrent layers keep of a sequence."""

import random

import pytest

from specdec import Engine
from specdec.kernels.cpu.backend import CpuKernels
from specdec.runtime.runner import ModelRunner
from tests.families import save_family
from tests.replies import accepted, content, run_all

REQUEST = {"max_tokens": 20, "ignore_eos": True, "seed": 3, "logprobs": True}
PROMPT = random.Random(0).choices(range(2, 258), k=700)


@pytest.fixture(scope="module", params=["mistral", "gemma3", "qwen3_5"])
def model(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("long"), request.param, max_position_embeddings=4096)


@pytest.fixture
def runners(monkeypatch):
    """For each that has run, how many window pages were held in each of its passes."""
    held, forward = {}, ModelRunner.forward

    def watch(self, *arguments):
        num_pages = self.decoder.cache.sizes.window_slots // 16
        held.setdefault(self, []).append(num_pages - self.pages.windows.pool.num_free)
        return forward(self, *arguments)

    monkeypatch.setattr(ModelRunner, "forward", watch)
    return held


def ask(engine, token_ids, **fields):
    return engine.generate(prompt_token_ids=token_ids, **REQUEST | fields)


def choices(reply):
    return [(choice.token_ids, choice.logprobs) for choice in reply.choices or [reply]]


def test_memory_stops_growing_and_is_all_given_back(model, runners):
    with Engine(model, max_sequences=1, max_rows=32) as engine:
        assert ask(engine, PROMPT, max_tokens=300).usage.total_tokens == 1000
        ask(engine, [5], max_tokens=1)
    [(runner, held)] = runners.items()
    assert runner.decoder.cache.sizes.window_slots <= 240
    assert (max(held) <= 5, held[-1]) == (True, 1)


def test_a_second_turn_and_a_repeated_prompt_resume_with_the_same_bits(model, either_device):
    with Engine(model, "self", speculation="drafter") as engine:
        first = ask(engine, PROMPT[:100], max_tokens=200)
        second_turn = PROMPT[:100] + first.token_ids + [7, 8, 9]
        warm, again = ask(engine, second_turn), ask(engine, PROMPT[:100], max_tokens=200)
        assert content(warm) == content(ask(engine, second_turn, prompt_cache_key="cold", speculation="off"))
    assert content(again) == content(first)
    assert (again.specdec.cached_tokens, warm.specdec.cached_tokens >= 256) == (96, True)


def test_a_prefix_whose_window_has_gone_is_run_again(model):
    with Engine(model, max_sequences=1, max_rows=16) as engine:
        cold = ask(engine, PROMPT[:100])
        ask(engine, 2 * PROMPT[::-1])
        again, once_more = ask(engine, PROMPT[:100]), ask(engine, PROMPT[:100])
    assert content(cold) == content(again) == content(once_more)
    assert (again.specdec.cached_tokens, once_more.specdec.cached_tokens) == (0, 96)


@pytest.mark.parametrize("placement", ["replica", "colocated"])
def test_a_crowd_of_shared_prefixes_choices_and_large_trees_changes_nothing(
    model, placement, free_drafts, either_device
):
    generator = random.Random(1)
    requests = [
        REQUEST | {"prompt_token_ids": PROMPT[: generator.randrange(1, 330)], "n": generator.choice([1, 1, 3])}
        for _ in range(20)
    ]
    with Engine(model, prefix_cache=False) as engine:
        plain = [engine.generate(**request, speculation="off") for request in requests]
    drafter = {"model": model, "precision": "w4a8", "placement": placement, "cache_tokens": 700}
    with Engine({"model": model, "cache_tokens": 900}, drafter, max_sequences=5, max_rows=70) as engine:
        replies = run_all(engine, requests, speculation="drafter", draft_tokens=32, draft_shape="tree")
    assert list(map(choices, replies)) == list(map(choices, plain))
    assert accepted(replies) > 50
    assert sum(reply.specdec.cached_tokens for reply in replies) > 0


def test_recurrent_states_that_do_not_fit_mean_fewer_sequences_at_once(text_model, runners, monkeypatch):
    monkeypatch.setattr(CpuKernels, "cache_budget", lambda *_: 4 << 20)
    with Engine(text_model("qwen3_5")) as engine:
        replies = run_all(engine, [REQUEST | {"prompt_token_ids": PROMPT[:40]}] * 12)
    [runner] = runners
    assert 1 < runner.decoder.max_sequences < 12
    assert len({tuple(reply.token_ids) for reply in replies}) == 1
