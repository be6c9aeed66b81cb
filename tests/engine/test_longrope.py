"""LongRoPE turns a sequence of up to 64 tokens by its short factors here, and a longer one by its long factors."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from specdec import Engine
from tests.models.test_families import logprobs_of, prompt_logprobs
from tests.models.test_models import TOKEN_IDS
from tests.replies import accepted, content

CROSSING = {"prompt_token_ids": TOKEN_IDS[:55].tolist(), "max_tokens": 20, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def theirs(text_model):
    model = AutoModelForCausalLM.from_pretrained(text_model("phi4"), attn_implementation="eager")
    return lambda token_ids: model(torch.as_tensor(token_ids)[None]).logits[0].detach()


@pytest.fixture(scope="module")
def ours(text_model):
    with Engine({"model": text_model("phi4"), "precision": "fp32"}, "self") as engine:
        yield engine


@pytest.mark.parametrize("length", [60, 65, 64, len(TOKEN_IDS), 33])
def test_a_prompt_gets_the_factors_for_its_length_whatever_is_cached(ours, theirs, length):
    expected = logprobs_of(theirs(TOKEN_IDS[:length]))
    torch.testing.assert_close(prompt_logprobs(ours, length), expected, atol=2e-4, rtol=0)


def test_a_reply_changes_factors_where_transformers_does(ours, theirs):
    reply = ours.generate(**CROSSING, seed=1, speculation="off")
    token_ids = CROSSING["prompt_token_ids"] + reply.token_ids
    expected = [theirs(token_ids[:length])[-1].log_softmax(0)[token_ids[length]].item() for length in range(55, 75)]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("placement", ["self", "colocated", "replica"])
def test_drafts_and_choices_change_nothing_across_the_border(ours, text_model, placement):
    fields = CROSSING | {"n": 3, "seed": 2, "temperature": 0.5}
    plain = ours.generate(**fields, speculation="off")
    drafter = "self" if placement == "self" else {"model": text_model("phi4", jitter=0.01), "placement": placement}
    with Engine({"model": text_model("phi4"), "precision": "fp32"}, drafter) as engine:
        drafted = engine.generate(**fields, speculation="drafter", draft_tokens=4)
    assert list(map(content, drafted.choices)) == list(map(content, plain.choices))
    assert accepted([drafted]) > 10
