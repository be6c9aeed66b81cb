"""Choices, echoes, JSON output and a model's own defaults."""

import json
import shutil

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.errors import InvalidRequestError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.decoder import Decoder
from specdec.runtime.runner import ModelRunner
from tests.replies import content, join_by_choice, run_all
from tests.tiny_models import byte_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green", "파랑"]},
        "is_ripe": {"type": "boolean"},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
        "name": {"type": "string", "maxLength": 5},
    },
    "required": ["colour", "is_ripe", "sizes", "name"],
    "additionalProperties": False,
}


def with_schema(schema):
    return {
        "prompt": "Once",
        "logprobs": True,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


def test_choices_differ_and_the_first_is_the_reply_alone(engine):
    request = {"prompt": "Once", "max_tokens": 10, "ignore_eos": True, "seed": 4, "speculation": "drafter"}
    reply, alone = engine.generate(**request, n=3), engine.generate(**request)
    assert content(reply.choices[0]) == content(alone)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 30)
    streamed = join_by_choice(engine.stream(**request | {"speculation": "off"}, n=3))
    assert list(map(content, streamed)) == list(map(content, reply.choices))


def test_an_echo_has_a_logprob_for_every_prompt_token_but_the_first(verifier):
    prompt = list(range(40, 110))
    request = {"prompt_token_ids": prompt, "max_tokens": 1, "seed": 0, "logprobs": True, "top_logprobs": 1}
    with Engine({"model": verifier, "precision": "fp32"}, max_rows=32) as engine:
        plain, echo = engine.generate(**request), engine.generate(**request, echo=True)
    expected = AutoModelForCausalLM.from_pretrained(verifier)(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    first, *rest = echo.prompt_logprobs
    assert (first.token_id, first.logprob, [entry.token_id for entry in rest]) == (40, None, prompt[1:])
    assert [entry.logprob for entry in rest] == pytest.approx(expected[range(69), prompt[1:]].tolist(), abs=1e-4)
    assert [entry.top_logprobs[0].token_id for entry in rest] == expected.argmax(1).tolist()
    assert (echo.text[70:], echo.logprobs) == (plain.text, plain.logprobs)


def test_the_models_own_defaults_apply_unless_a_request_says_otherwise(verifier, engine, tmp_path):
    folder = shutil.copytree(verifier, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "eos_token_id": [1, 77]}))
    request = {"prompt": "Once", "max_tokens": 12, "seed": 0, "ignore_eos": True}
    with Engine(folder) as other:
        assert other.generate(**request).text == engine.generate(**request, temperature=0).text
        assert other.generate(**request, top_k=0).text == engine.generate(**request).text
        assert other.generate(prompt="Once", logit_bias={77: 100}).token_ids == [77]


@pytest.mark.parametrize("speculation", ["auto", "drafter", "retrieval"])
def test_json_fits_its_schema_and_equals_plain_decoding(engine, speculation, free_drafts):
    requests = [
        with_schema(SCHEMA) | {"seed": seed, "token_origins": True, "draft_from_history": False} for seed in range(6)
    ]
    replies = run_all(engine, requests, speculation=speculation)
    assert list(map(content, replies)) == list(map(content, run_all(engine, requests, speculation="off")))
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.finish_reason == "stop"
        assert "grammar" in {origin.source for origin in reply.token_origins}
        assert reply.specdec.verifier_passes < len(reply.token_ids) / 2
    assert len({reply.text for reply in replies}) == 6


def test_a_grammar_sees_drafts_that_were_left_on_the_device(engine, verifier, drafter, monkeypatch):
    request = with_schema(SCHEMA) | {"seed": 0, "speculation": "drafter", "draft_tokens": 4}
    expected = engine.generate(**request)
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)
    with Engine(
        {"model": verifier, "device": "cpu"}, {"model": drafter, "placement": "colocated"}, name="tiny"
    ) as other:
        assert content(other.generate(**request)) == content(expected)


def test_json_mode_gives_an_object(engine):
    closers = dict.fromkeys(byte_tokenizer().encode('"}'), 6)
    reply = engine.generate("Hi", response_format={"type": "json_object"}, seed=1, logit_bias=closers)
    assert isinstance(json.loads(reply.text), dict)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "wizard"}, "wizard"),
        ({"$ref": "http://127.0.0.1:1/schema.json"}, "schema cannot be used"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"const": "x" * 100_000}, "past the limit of 100000"),
    ],
)
def test_a_schema_that_cannot_be_used_is_named(engine, schema, named):
    with pytest.raises(InvalidRequestError, match=named):
        engine.generate(**with_schema(schema))


def test_a_model_that_does_not_sample_is_greedy_by_default(verifier, engine, tmp_path):
    folder = shutil.copytree(verifier, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, "eos_token_id": 1}))
    request = {"prompt": "Once", "max_tokens": 12, "seed": 0, "ignore_eos": True}
    with Engine(folder) as other:
        assert other.generate(**request).text == engine.generate(**request, temperature=0).text
        assert other.generate(**request, temperature=1).text == engine.generate(**request).text


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("aligns", [True, False])
def test_choices_run_and_score_their_prompt_once(verifier, monkeypatch, prefix_cache, aligns):
    rows, forward = [], Decoder.forward
    request = {"prompt_token_ids": list(range(40, 110)), "max_tokens": 9, "seed": 0, "ignore_eos": True}
    request |= {"logprobs": True, "top_logprobs": 2, "echo": True, "alignment_sampling": aligns}
    with Engine(verifier, prefix_cache=prefix_cache, max_sequences=8) as engine:
        alone = engine.generate(**request, prompt_cache_key="alone")
        drafted = engine.generate(**request, n=20, speculation="retrieval", prompt_cache_key="drafted")
        monkeypatch.setattr(
            Decoder, "forward", lambda self, count, *rest: rows.append(count) or forward(self, count, *rest)
        )
        reply = engine.generate(**request, n=20, speculation="off")
        assert 'specdec_prompt_tokens_total{model="' + verifier + '"} 210.0' in engine.metrics()
    assert sum(rows) == 69 + 20 * 9
    assert content(reply.choices[0]) == content(alone)
    assert list(map(content, reply.choices)) == list(map(content, drafted.choices))
    assert all(choice.prompt_logprobs is reply.prompt_logprobs for choice in reply.choices)


def test_a_choice_that_shared_its_prompt_continues_as_one_that_ran_it(verifier, monkeypatch):
    request = {"prompt_token_ids": list(range(40, 80)), "max_tokens": 20, "seed": 0, "logprobs": True, "n": 4}
    with Engine(verifier) as engine:
        shared = engine.generate(**request)
        monkeypatch.setattr(ModelRunner, "claim_cached", lambda *_: [])
        apart = engine.generate(**request)
    assert [choice.specdec.cached_tokens for choice in shared.choices + apart.choices] == [0, 39, 39, 39, 0, 0, 0, 0]
    assert list(map(content, shared.choices)) == list(map(content, apart.choices))
