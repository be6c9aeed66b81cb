"""Seeded crowds of every kind of request, in tight room, some of which leave in mid-reply."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from specdec import Engine
from tests.heads.conftest import ONE_OF_EACH, deep, head_of  # noqa: F401
from tests.replies import content

SEEDS = range(int(os.environ.get("CROWDS", 1)))  # more for a longer search
DRAFTERS = ["self", "colocated", "replica", *ONE_OF_EACH]
SETTINGS = [
    {"temperature": 0},
    {"n": 3},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.3},
    {"stop_token_ids": [11], "min_tokens": 7, "max_tokens": 30},
    {"stop_token_ids": [12, 13]},
    {"logprobs": True, "top_logprobs": 2},
    {"logprobs": True, "echo": True},
    {"structured_outputs": {"regex": "hello [ab]{20} world"}, "ignore_eos": False, "n": 2},
    {"verification": "conditional"},
]
WAYS = [{"speculation": each} for each in ("off", "auto", "retrieval", "drafter", "drafter")]
SHAPES = [
    {},
    {"draft_tokens": 1},
    {"draft_tokens": 5},
    {"draft_tokens": 32},
    {"draft_tokens": 32, "draft_shape": "tree"},
]


def choices(reply):
    return list(map(content, reply.choices or [reply]))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_each_gets_what_it_would_alone(text_model, head_of, either_device, free_drafts, drafter, seed):  # noqa: F811
    chance = random.Random(f"{drafter} {seed}")
    if drafter in ONE_OF_EACH:
        _, model, drafter = head_of(drafter)
    else:
        family = chance.choice(["qwen3", "gemma3", "qwen3_5", "phi4"])
        model = text_model(family)
        drafter = drafter if drafter == "self" else {"model": text_model(family, jitter=0.01), "placement": drafter}
    text = chance.choices(range(10, 16), k=100)
    requests = [
        {"prompt_token_ids": text[: chance.randint(1, 100)], "max_tokens": chance.randint(1, 50), "seed": index}
        | {"logit_bias": dict.fromkeys(range(10, 14), 30), "ignore_eos": True}
        | chance.choice(SETTINGS)
        for index in range(12)
    ]
    ways = [{} if "verification" in each else chance.choice(WAYS) | chance.choice(SHAPES) for each in requests]
    room = {"max_rows": chance.choice([17, 40, 128]), "max_sequences": chance.choice([2, 5, 12])}

    def ask(request, way):
        left = engine.stream(**request | way | {"seed": 99})
        next(left)
        left.close()
        return choices(engine.generate(**request | way))

    with Engine({"model": model, "cache_tokens": chance.choice([160, 400])}, drafter, **room) as engine:
        with ThreadPoolExecutor(len(requests)) as clients:
            together = list(clients.map(ask, requests, ways))
        plain = [each if "verification" in each else each | {"speculation": "off"} for each in requests]
        assert together == [choices(engine.generate(**each, prompt_cache_key=str(id(each)))) for each in plain]
