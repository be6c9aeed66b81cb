"""Cases in which speculation has changed other servers' replies."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.errors import ConfigError
from specdec.models.decoder import Decoder
from specdec.worker.drafter import Drafter
from specdec.worker.verifier import Verifier
from tests.replies import accepted, content, run_all
from tests.tiny_models import END_TOKEN_ID, VOCAB_SIZE, byte_tokenizer, save_checkpoint

DRAFTING = {"speculation": "drafter", "draft_tokens": 5}
GREEDY = {"prompt": "Once", "temperature": 0, "logprobs": True, "top_logprobs": 3}
LETTERS = byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
# Distinct letters, so that a stop can be aimed at any position.
SPELLING = GREEDY | {"logit_bias": dict.fromkeys(LETTERS, 50), "repetition_penalty": 10, "max_tokens": 20}


@pytest.fixture(scope="module")
def perfect(verifier):
    """Its drafter is the verifier, so every draft is accepted."""
    with Engine(verifier, {"model": verifier, "precision": "bf16"}) as engine:
        yield engine


def both_ways(engine, drafting=DRAFTING, **request):
    drafted, plain = engine.generate(**request | drafting), engine.generate(**request, speculation="off")
    assert content(drafted) == content(plain)
    return drafted


@pytest.mark.parametrize("position", range(13))
def test_a_stop_at_each_position_of_an_accepted_block(perfect, position):
    whole = perfect.generate(**SPELLING)
    assert len(set(whole.text)) == 20
    for stop, length in [
        ({"stop_token_ids": [whole.token_ids[position]]}, position + 1),
        ({"stop": whole.text[position : position + 3]}, position + 3),
    ]:
        reply = both_ways(perfect, **SPELLING, **stop)
        assert (reply.text, reply.finish_reason) == (whole.text[:position], "stop")
        assert (reply.token_ids, reply.logprobs) == (whole.token_ids[:length], whole.logprobs[:length])
        assert reply.usage.completion_tokens == length
        assert reply.specdec.verifier_passes == 1 + -(-(length - 1) // 6)


@pytest.mark.parametrize("position", range(13))
def test_the_end_token_at_each_position_of_an_accepted_block(perfect, position):
    reply = both_ways(perfect, **GREEDY, logit_bias={END_TOKEN_ID: 100}, min_tokens=position)
    assert (reply.token_ids.index(END_TOKEN_ID), len(reply.token_ids)) == (position, position + 1)
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", range(1, 14))
def test_max_tokens_with_every_draft_accepted(perfect, max_tokens):
    request = SPELLING | {"max_tokens": max_tokens}
    reply = both_ways(perfect, **request)
    assert (len(reply.token_ids), reply.finish_reason) == (max_tokens, "length")
    assert reply.specdec.accepted_tokens == reply.specdec.drafted_tokens == max_tokens - reply.specdec.verifier_passes
    assert both_ways(perfect, **request, stop=reply.text[-1]).finish_reason == "stop"


def test_one_reply_per_seed_alone_and_among_unseeded_requests(engine):
    request = {"prompt": "Once", "max_tokens": 20, "ignore_eos": True}
    alone = [engine.generate(**request, seed=seed, speculation="off").token_ids for seed in (0, 7)]
    crowd = run_all(engine, [request | {"seed": seed} for seed in (None, 0, None, 7, 0, None, 7)], **DRAFTING)
    assert [crowd[index].token_ids for index in (1, 3, 4, 6)] == alone * 2
    assert len({tuple(reply.token_ids) for reply in crowd}) == 5
    assert engine.generate(**request, seed=crowd[0].specdec.seed).token_ids == crowd[0].token_ids


def test_penalties_bias_and_logprobs_follow_their_definitions(verifier, drafter):
    prompt, bias = [5, 6, 7], {40: 3.0, 41: -100.0}
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": -1.5}
    request = GREEDY | penalties | {"prompt": None, "prompt_token_ids": prompt, "logit_bias": bias}
    with Engine({"model": verifier, "precision": "fp32"}, drafter) as engine:
        reply = both_ways(engine, **request, max_tokens=40, ignore_eos=True)
    assert len(set(reply.token_ids)) < 35

    rows = AutoModelForCausalLM.from_pretrained(verifier)(torch.tensor([prompt + reply.token_ids])).logits[0, 2:-1]
    for position, (logits, entry) in enumerate(zip(rows.detach(), reply.logprobs, strict=True)):
        logprobs, counts = logits.log_softmax(0), Counter(reply.token_ids[:position])
        scores = [logit + bias.get(token, 0) for token, logit in enumerate(logits.tolist())]
        for token in {*prompt, *counts}:
            scores[token] *= 1 / 1.1 if scores[token] > 0 else 1.1
            scores[token] -= 0.2 * counts[token] - 1.5 * (token in counts)
        assert entry.token_id == scores.index(max(scores))
        assert entry.logprob == pytest.approx(logprobs[entry.token_id].item(), abs=1e-4)
        assert [top.token_id for top in entry.top_logprobs] == logprobs.topk(3).indices.tolist()


def test_20000_draws_with_a_poor_drafter_fit_the_verifiers_distribution(tmp_path, monkeypatch):
    # Every position has the same logits, so all the tokens of a reply are draws from one distribution.
    logits = torch.tensor([2.0, 1.6, 1.5, 1.0, 0.8, 0.0, -0.5, -3.0])
    toy = {"vocab_size": 8, "num_hidden_layers": 1}
    folders = (
        save_checkpoint(tmp_path / "verifier", **toy),
        save_checkpoint(tmp_path / "drafter", **toy, hidden_size=32),
    )
    by_width = {64: logits, 32: logits.roll(2)}
    monkeypatch.setattr(Decoder, "logits", lambda _, hidden: by_width[hidden.shape[1]].repeat(len(hidden), 1))
    requests = [{"prompt_token_ids": [2], "max_tokens": 200, "seed": seed} for seed in range(100)]
    with Engine(*folders, max_rows=256) as engine:
        fields = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True, "speculation": "drafter", "draft_tokens": 2}
        replies = run_all(engine, requests, **fields)
    assert 2000 < accepted(replies) < 10_000

    counts = Counter(token for reply in replies for token in reply.token_ids)
    kept = int(((logits / 0.7).softmax(0).cumsum(0) < 0.9).sum()) + 1
    assert (set(counts), counts.total()) == (set(range(kept)), 20_000)
    expected = (logits[:kept].double() / 0.7).softmax(0) * 20_000
    assert chisquare([counts[token] for token in range(kept)], expected).pvalue > 0.01


@pytest.mark.parametrize("placement", ["replica", "colocated"])
@pytest.mark.parametrize("verifier_is_padded", [False, True])
def test_differently_padded_embeddings(verifier, tmp_path, placement, verifier_is_padded):
    padded = save_checkpoint(tmp_path, vocab_size=320)
    big, small = (padded, verifier) if verifier_is_padded else (verifier, padded)
    bias = {300: 3} if verifier_is_padded else {}
    with Engine(big, {"model": small, "placement": placement}) as engine:
        reply = both_ways(engine, **GREEDY, max_tokens=100, ignore_eos=True, logit_bias=bias, frequency_penalty=0.1)
    assert reply.specdec.accepted_tokens > 0
    assert (max(reply.token_ids) >= VOCAB_SIZE) == verifier_is_padded


def test_another_token_map_is_refused_before_weights_load(verifier, tmp_path):
    other = save_checkpoint(tmp_path, tokenizer=byte_tokenizer(reverse=True))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="another token map"):
        Engine(verifier, other)


@pytest.mark.parametrize("room", [1, 2, 3, 4, 9])
def test_drafts_shrink_at_the_verifiers_window(perfect, room):
    reply = both_ways(perfect, prompt_token_ids=[5] * (256 - room), max_tokens=50, ignore_eos=True, seed=0)
    assert (len(reply.token_ids), reply.finish_reason) == (room, "length")


@pytest.mark.parametrize("prompt_length", [25, 31, 32, 60])
@pytest.mark.parametrize("limit", ["window", "cache"])
def test_decoding_goes_on_past_the_drafters_room(verifier, tmp_path, prompt_length, limit):
    short = save_checkpoint(tmp_path, max_position_embeddings=32)
    with Engine(verifier, short if limit == "window" else {"model": verifier, "cache_tokens": 32}) as engine:
        reply = both_ways(engine, prompt_token_ids=[5] * prompt_length, max_tokens=30, ignore_eos=True, seed=0)
    assert len(reply.token_ids) == 30
    assert prompt_length > 25 or reply.specdec.drafted_tokens > 0
    assert prompt_length < 32 or reply.specdec.drafted_tokens == 0


def test_drafts_are_as_good_where_the_host_is_a_round_behind(engine, verifier, drafter, request):
    fields = GREEDY | DRAFTING | {"max_tokens": 40, "ignore_eos": True, "frequency_penalty": 0.5, "seed": 0}
    expected = engine.generate(**fields, prompt_cache_key="cold")
    request.getfixturevalue("like_a_gpu")
    for placement in "replica", "colocated":
        settings = {"model": drafter, "placement": placement}
        with Engine({"model": verifier, "device": "cpu"}, settings, name="tiny") as other:
            reply = other.generate(**fields)
        assert content(reply) == content(expected)
        assert reply.specdec.verifier_passes <= expected.specdec.verifier_passes + 1  # its first draft is a round later


def fail_once(monkeypatch, worker, after):
    calls, step = [], worker.step

    def flaky(self, work):
        calls.append(work)
        if len(calls) == after:
            raise MemoryError
        return step(self, work)

    monkeypatch.setattr(worker, "step", flaky)
    return calls


def test_a_reply_outlives_its_drafter(verifier, drafter, monkeypatch):
    calls = fail_once(monkeypatch, Drafter, after=3)
    with Engine(verifier, drafter) as engine:
        assert both_ways(engine, **GREEDY, max_tokens=60, ignore_eos=True).specdec.drafted_tokens >= 10
    assert len(calls) >= 3


def test_a_reply_outlives_a_failed_step(verifier, monkeypatch, one_round_a_step):
    calls = fail_once(monkeypatch, Verifier, after=3)
    with Engine(verifier) as engine:
        assert len(both_ways(engine, {}, **GREEDY, max_tokens=30, ignore_eos=True).token_ids) == 30
    assert len(calls) > 3
