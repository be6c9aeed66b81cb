import pytest

from specdec import Engine
from specdec.runtime.runner import ModelRunner
from tests.replies import content

REQUEST = {"max_tokens": 20, "ignore_eos": True, "seed": 3, "logprobs": True}
PROMPT = list(range(5, 105))


def ask(engine, token_ids, **fields):
    return engine.generate(prompt_token_ids=token_ids, **REQUEST | fields)


@pytest.mark.parametrize("placement", ["replica", "colocated"])
def test_a_second_turn_runs_only_its_new_tokens_in_both_models(verifier, drafter, placement, monkeypatch):
    fresh, forward = {}, ModelRunner.forward

    def watch(self, *arguments):
        fresh[self] = min(fresh.get(self, 999), int(self.decoder.workspace.positions[0]))
        return forward(self, *arguments)

    with Engine(verifier, {"model": drafter, "placement": placement}, speculation="drafter") as engine:
        second_turn = PROMPT + ask(engine, PROMPT).token_ids + [7, 8, 9]
        cold = ask(engine, second_turn, prompt_cache_key="another user")
        monkeypatch.setattr(ModelRunner, "forward", watch)
        warm = ask(engine, second_turn)
    assert content(warm) == content(cold)
    assert (cold.specdec.cached_tokens, warm.specdec.cached_tokens) == (0, 112)
    assert len(fresh) == 2
    assert min(fresh.values()) >= 96


@pytest.mark.parametrize(
    ("token_ids", "cached"), [(PROMPT[:32], 16), (PROMPT[:33], 32), ([4, *PROMPT[1:]], 0), (PROMPT[16:], 0)]
)
def test_only_a_whole_prefix_counts_and_a_token_is_left_to_run(engine, token_ids, cached):
    ask(engine, PROMPT, prompt_cache_key="whole")
    assert ask(engine, token_ids, prompt_cache_key="whole", max_tokens=1).specdec.cached_tokens == cached


def test_the_least_recently_used_pages_go_first_and_from_the_end(verifier):
    with Engine({"model": verifier, "cache_tokens": 160}) as engine:
        first = ask(engine, PROMPT, max_tokens=1)
        ask(engine, PROMPT[::-1], max_tokens=1)
        again = ask(engine, PROMPT, max_tokens=1)
    assert (content(again), again.specdec.cached_tokens) == (content(first), 48)


def test_the_cache_can_be_turned_off(verifier):
    with Engine(verifier, prefix_cache=False) as engine:
        assert [ask(engine, PROMPT).specdec.cached_tokens for _ in range(2)] == [0, 0]
