"""Heads keep the promise, are accepted as often as in speculators, and say when they are not."""

import logging
import random

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.precision import Precision
from tests.engine.test_promise import REQUESTS
from tests.heads.conftest import ONE_OF_EACH
from tests.replies import accepted, content, run_all
from tests.tiny_models import save_checkpoint

ALPHABET = range(10, 22)
# A random head is hardly ever right among all tokens.
NARROWED = [request | {"logit_bias": dict.fromkeys(ALPHABET[:4], 30), "max_tokens": 24} for request in REQUESTS[:8]]
WAYS = [{"speculation": "drafter", "draft_tokens": 3}, {"speculation": "drafter"}, {"speculation": "auto"}]


@pytest.mark.parametrize(("name", "precision"), list(zip(ONE_OF_EACH * 2, Precision, strict=True)))
def test_a_head_changes_nothing(head_of, free_drafts, name, precision):
    _, verifier, head = head_of(name)
    with Engine(verifier) as engine:
        plain = list(map(content, run_all(engine, NARROWED, speculation="off")))
    with Engine(verifier, {"model": head, "precision": precision}) as engine:
        for way in WAYS:
            replies = run_all(engine, NARROWED, token_origins=True, **way)
            assert list(map(content, replies)) == plain
            assert 0 < accepted(replies) < sum(reply.specdec.drafted_tokens for reply in replies)
    assert {"drafter", "retrieval"} <= {origin.source for reply in replies for origin in reply.token_origins}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_head_drafts_as_well_where_the_host_is_a_round_behind(head_of, request, name):
    _, verifier, head = head_of(name)

    def replies():
        with Engine(verifier, head) as engine:
            ways = [WAYS[0], {"speculation": "drafter", "draft_tokens": 8, "draft_shape": "tree"}]
            return [
                run_all(
                    engine,
                    [each | {"max_tokens": 60, "logprobs": False, "top_logprobs": 0} for each in NARROWED[:4]],
                    **way,
                )
                for way in ways
            ]

    expected = replies()
    request.getfixturevalue("like_a_gpu")
    for late, prompt in zip(replies(), expected, strict=True):
        assert list(map(content, late)) == list(map(content, prompt))
        assert accepted(late) > 0.8 * accepted(prompt) > 0


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A verifier that has learnt a small language: mostly, the last two letters decide the next."""
    folder = save_checkpoint(tmp_path_factory.mktemp("toy"), "qwen3", num_hidden_layers=3, head_dim=16, spread=0.05)
    model = AutoModelForCausalLM.from_pretrained(folder)
    chance = random.Random(0)
    rules = {(first, second): chance.choice(ALPHABET) for first in ALPHABET for second in ALPHABET}

    def sentence(length):
        letters = chance.choices(ALPHABET, k=2)
        while len(letters) < length:
            letters.append(rules[tuple(letters[-2:])] if chance.random() < 0.9 else chance.choice(ALPHABET))
        return letters

    def loss():
        batch = torch.tensor([sentence(24) for _ in range(12)])
        return model(batch, labels=batch).loss

    train(model, loss, steps=100)
    model.save_pretrained(folder)
    return folder, sentence


def train(model, loss, steps):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 6e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark"])
def test_a_trained_head_is_accepted_as_often_as_in_speculators(toy, tmp_path, caplog, kind):
    from tests.heads.outside import Head

    verifier, sentence = toy
    head = Head(kind, verifier, (1, 2), **({"markov_rank": 16} if kind == "dspark" else {}))

    def loss():
        text = sentence(96)
        states = head.states(text)
        if kind != "eagle3":
            anchors = list(range(2, 90, 3))
            logits, _ = head.blocks(states, text, anchors)
            lead = head.model.config.sample_from_anchor
            return cross_entropy(logits, torch.tensor([text[at + lead + row] for at in anchors for row in range(5)]))
        steps = head.eagle_steps(states[:, :-1], text[1:], 2)
        return sum(
            cross_entropy(logits[: -1 - step], torch.tensor(text[2 + step :])) for step, logits in enumerate(steps)
        )

    torch.manual_seed(0)
    train(head.model, loss, steps=120)
    prompts = [sentence(6) for _ in range(4)]
    fields = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "speculation": "drafter", "draft_tokens": 3}
    with Engine(
        {"model": verifier, "precision": "fp32"}, {"model": head.save(tmp_path), "precision": "fp32"}
    ) as engine:
        replies = [engine.generate(prompt_token_ids=prompt, **fields) for prompt in prompts]

    expected = [accepted_outside(head, prompt, reply.token_ids) for prompt, reply in zip(prompts, replies, strict=True)]
    assert [reply.specdec.accepted_tokens for reply in replies] == expected
    assert sum(expected) > 0.3 * 4 * 24
    assert "another verifier" not in caplog.text


def accepted_outside(head, prompt, reply):
    """By chains of three. The last token of a round, and so of the reply, is the verifier's own."""
    text = prompt + reply
    states = head.states(text)
    length = len(prompt) + 1
    total = 0
    while length < len(text):
        path = []
        for token_id in text[length : min(length + 3, len(text) - 1)]:
            if head.logits(states[:, : length - 1], text[:length], path).argmax() != token_id:
                break
            path.append(token_id)
        total += len(path)
        length += len(path) + 1
    return total


@pytest.mark.parametrize("name", ["EAGLE-3", "DFlash"])
def test_a_head_that_is_never_right_is_warned_of_once(head_of, caplog, monkeypatch, name):
    _, verifier, head = head_of(name)
    monkeypatch.setattr(logging.getLogger("specdec"), "propagate", True)
    with Engine(verifier, head) as engine:
        engine.generate("Hello", max_tokens=80, ignore_eos=True, seed=0, temperature=0, speculation="drafter")
    assert len({record for record in caplog.records if f"the {name} head was right in" in record.getMessage()}) == 1
