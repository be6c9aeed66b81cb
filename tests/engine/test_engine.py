"""Bad requests, cancellation and the life of `specdec.Engine`."""

import gc
import json
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from specdec import Engine
from specdec.errors import ConfigError, InvalidRequestError, UnavailableError, UnknownModelError
from specdec.models.decoder import Decoder
from specdec.worker.drafter import Drafter
from specdec.worker.verifier import Verifier
from tests.replies import content, join_by_choice
from tests.waiting import eventually

LONG = {"max_tokens": 200, "ignore_eos": True, "seed": 1, "logprobs": True}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt_token_ids": [5, -1]}, "prompt_token_ids.1"),
        ({"prompt_token_ids": [258]}, "token id 258 is past the vocabulary of 258"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt": ""}, "empty"),
        ({"prompt": "x" * 256}, "256 tokens.*context of 256"),
        ({"prompt": "x" * 10**7}, "10000000 characters"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": "x", "prompt_token_ids": [5]}, "exactly one"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "nothing is fetched"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "image": b"x"}]}]}, "tiny takes text only"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "has no tool calls"),
        ({"prompt": "x", "n": 129}, "129 choices in all are past the limit of 128"),
        ({"prompt": "x", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "x", "max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"prompt": "x", "temperature": float("nan")}, "temperature"),
        ({"prompt": "x", "top_p": -1}, "top_p"),
        ({"prompt": "x", "seed": 2**63}, "seed"),
        ({"prompt": "x", "logit_bias": {999: 1}}, "logit_bias: token id 999"),
        ({"prompt": "x", "stop_token_ids": [999]}, "stop_token_ids: token id 999"),
        ({"prompt": "x", "stop": [1]}, "stop"),
        ({"prompt": "x", "top_logprobs": 2}, "needs logprobs"),
        ({"prompt": "x", "speculation": "always"}, "speculation"),
        ({"prompt": "x", "best_of": 3}, "best_of: unknown"),
    ],
)
def test_a_bad_request_is_named_and_harms_no_other(engine, fields, named):
    good = {"prompt": "Once", **LONG, "max_tokens": 20}
    before, error, after = engine.generate_many([good, fields, good])
    assert content(before) == content(after) == content(engine.generate(**good))
    with pytest.raises(InvalidRequestError, match=named):
        raise error


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-40, "top_p": 0.5},
        {"temperature": 100, "top_k": 10**30, "min_p": 1},
        {"top_p": 1e-300, "min_p": 1e-300},
        {"min_tokens": 5, "stop_token_ids": list(range(258)), "logprobs": True},
        {"min_tokens": 5, "ignore_eos": True},
    ],
)
def test_extreme_settings_still_get_a_reply(engine, fields):
    assert engine.generate("Hi", max_tokens=5, speculation="drafter", **fields).finish_reason


def test_an_unknown_model_and_a_missing_drafter_are_named(verifier):
    with Engine(verifier, name="tiny") as engine:
        with pytest.raises(UnknownModelError, match="'huge' is not served, only tiny"):
            engine.generate("Hi", model="huge")
        with pytest.raises(InvalidRequestError, match="tiny has no drafter"):
            engine.generate("Hi", speculation="drafter")


def test_an_abandoned_stream_stops_and_frees_its_pages(verifier, drafter, monkeypatch, one_round_a_step):
    steps = {}

    def watch(kind):
        def step(self, work, original=kind.step):
            steps.setdefault(self, []).append(work)
            time.sleep(0.02)
            return original(self, work)

        monkeypatch.setattr(kind, "step", step)

    watch(Verifier)
    watch(Drafter)
    with Engine(verifier, drafter) as engine:
        stream = engine.stream("Hi", **LONG, speculation="drafter", draft_tokens=1)
        for _ in range(3):
            next(stream)
        stream.close()
        eventually(lambda: all(w.runner.pages.num_free_pages == w.runner.pages.num_pages for w in steps))
    assert len(steps) == 2
    assert max(map(len, steps.values())) < 50


@pytest.mark.parametrize("placement", ["colocated", "replica"])
def test_closing_frees_the_weights_without_the_garbage_collector(verifier, placement):
    engine = Engine(verifier, {"model": verifier, "placement": placement})
    engine.generate("Hi", max_tokens=8, ignore_eos=True, speculation="drafter")
    weights = [weakref.ref(each._worker.runner.decoder.weights) for each in engine._workers.values()]
    gc.disable()
    try:
        engine.close()
        assert not any(each() for each in weights)
    finally:
        gc.enable()


def test_closing_ends_open_streams_and_refuses_new_ones(verifier, monkeypatch, one_round_a_step):
    step = Verifier.step
    monkeypatch.setattr(Verifier, "step", lambda self, work: time.sleep(0.05) or step(self, work))
    engine = Engine(verifier)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(engine.generate, "Hi", **LONG)
        eventually(lambda: 'specdec_running_sequences{model="' + verifier + '"} 1.0' in engine.metrics())
        engine.close()
        with pytest.raises(UnavailableError, match="shutting down"):
            waiting.result()
    engine.close()
    with pytest.raises(UnavailableError, match="closed"):
        engine.generate("Hi")


def test_a_first_pass_that_raises_fails_the_start(verifier, monkeypatch):
    def forward(*_):
        raise MemoryError("no room for the activations")

    monkeypatch.setattr(Decoder, "forward", forward)
    threads = set(threading.enumerate())
    with pytest.raises(MemoryError, match="no room"):
        Engine(verifier)
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("specdec")]


def test_a_verifier_that_does_not_load_leaves_no_drafter_behind(verifier, drafter, tmp_path):
    folder = shutil.copytree(verifier, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    threads = set(threading.enumerate())
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        Engine(folder, {"model": drafter, "tensor_parallel": 2})
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("specdec")]


def test_a_stream_outlives_a_router_that_fails(verifier, engine, monkeypatch, one_round_a_step):
    expected = engine.generate("Hi", **LONG, n=2)
    with Engine(verifier, name="tiny") as other:
        stream = other.stream("Hi", **LONG, n=2)
        chunks = [next(stream)]
        first_router = other._router
        monkeypatch.setattr(first_router.metrics, "exposition", lambda: 1 / 0)
        with pytest.raises(UnavailableError, match="being replaced"):
            other.metrics()
        chunks += stream
        assert other._router is not first_router
    assert list(map(content, join_by_choice(chunks))) == list(map(content, expected.choices))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("chat_template.jinja", lambda text: text + " "),
        ("generation_config.json", lambda text: json.dumps(json.loads(text) | {"do_sample": True, "top_k": 5})),
        ("tokenizer.json", lambda text: text.replace('"add_prefix_space": false', '"add_prefix_space": true')),
        ("torch", None),
    ],
)
def test_whatever_shapes_the_reply_changes_the_fingerprint(verifier, engine, tmp_path, monkeypatch, file, change):
    def fingerprint():
        with Engine(folder) as other:
            return other.generate("Hi", max_tokens=1).system_fingerprint

    folder = shutil.copytree(verifier, tmp_path / "model")
    original = engine.generate("Hi", max_tokens=1).system_fingerprint
    assert fingerprint() == original
    if change:
        (folder / file).write_text(change((folder / file).read_text()))
    else:
        monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert fingerprint() != original
