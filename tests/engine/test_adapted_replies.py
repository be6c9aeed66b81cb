"""The promise, where the rows of a batch have different adapters."""

from itertools import cycle

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from specdec import Engine
from specdec.api.reply import join
from specdec.kernels.cpu.backend import CpuKernels
from tests.checkpoints.test_lora import save_adapter
from tests.engine.test_promise import REQUESTS
from tests.models.test_models import TOKEN_IDS
from tests.replies import accepted, content, run_all
from tests.tiny_models import save_checkpoint

SHAPE = {"hidden_size": 128, "intermediate_size": 160, "attention_bias": True, "mlp_bias": True}
FORMS = {"all": {"target_modules": "all-linear", "r": 16}, "some": {"target_modules": ["v_proj", "down_proj"], "r": 3}}
MIXED = [request | {"model": name, "max_tokens": 16} for request, name in zip(REQUESTS[:7], cycle([*FORMS, "base"]))]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("base"), **SHAPE)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return {name: save_adapter(base, tmp_path_factory.mktemp(name), **form) for name, form in FORMS.items()}


@pytest.fixture(scope="module", params=["bf16", "w4a8"])
def start(request, base, adapters):
    def start(drafter=None, adapters=adapters, **settings):
        return Engine(base, drafter, name="base", device="cpu", precision=request.param, adapters=adapters, **settings)

    return start


@pytest.fixture(scope="module")
def alone(start, adapters):
    """Each from an engine that has no other adapter."""
    replies = {}
    for name in [*adapters, "base"]:
        with start(adapters={name: adapters[name]} if name in adapters else {}) as engine:
            own = {index: request for index, request in enumerate(MIXED) if request["model"] == name}
            replies |= {index: content(engine.generate(**request, speculation="off")) for index, request in own.items()}
    return [replies[index] for index in range(len(MIXED))]


def test_a_self_drafter_has_the_adapters_too(start, alone, either_device, free_drafts):
    with start({"model": "self", "precision": "w4a8"}) as engine:
        replies = run_all(engine, MIXED, speculation="drafter")
    assert list(map(content, replies)) == alone
    assert all(reply.specdec.accepted_tokens > 5 for reply in replies)


def test_another_model_drafts_for_all_and_preemption_changes_nothing(start, alone, base):
    with start(base, cache_tokens=128, max_rows=9) as engine:
        replies = run_all(engine, MIXED, speculation="drafter", draft_tokens=3)
    assert list(map(content, replies)) == alone
    assert 0 < accepted(replies) < sum(reply.specdec.drafted_tokens for reply in replies)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_give_the_bits_of_one(start, alone, size):
    with start(tensor_parallel=size) as engine:
        assert list(map(content, run_all(engine, MIXED))) == alone


def test_the_first_adapter_brings_graphs_that_serve_the_later_ones(start, alone, adapters, like_a_gpu, monkeypatch):
    long_request = MIXED[2] | {"max_tokens": 150, "ignore_eos": True, "speculation": "drafter"}
    with start({"model": "self", "precision": "w4a8"}, adapters={}, max_rows=40) as engine:
        undisturbed = content(engine.generate(**long_request))
        stream = engine.stream(**long_request)
        first_chunk = next(stream)
        engine.load_adapter("some", adapters["some"])
        assert content(join([first_chunk, *stream])) == undisturbed

        monkeypatch.setattr(CpuKernels, "graph", lambda *_: pytest.fail("a request waited for a capture"))
        engine.load_adapter("all", adapters["all"])
        assert list(map(content, run_all(engine, MIXED, speculation="drafter"))) == alone


def test_scoring_an_adapters_reply_gives_its_logprobs(start):
    with start() as engine:
        reply = engine.generate(**MIXED[0] | {"logprobs": True, "return_token_ids": True})
        token_ids = reply.prompt_token_ids + reply.token_ids
        scoring = [{"model": name, "prompt_token_ids": token_ids} for name in ("base", "all")]
        scored = run_all(engine, scoring, prompt_logprobs=0, max_tokens=0)
    by_base, by_adapter = (
        [entry.logprob for entry in each.prompt_logprobs[-len(reply.token_ids) :]] for each in scored
    )
    assert by_base != by_adapter == [entry.logprob for entry in reply.logprobs]


def test_a_prompts_logprobs_match_peft(base, adapters):
    requests = [{"model": name, "prompt_token_ids": TOKEN_IDS.tolist(), "prompt_logprobs": 0} for name in adapters]
    with Engine(base, precision="fp32", adapters=adapters) as engine:
        replies = run_all(engine, requests, max_tokens=1)
    for reply, folder in zip(replies, adapters.values(), strict=True):
        logits = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)(TOKEN_IDS[None]).logits
        expected = logits[0, :-1].log_softmax(1).gather(1, TOKEN_IDS[1:, None]).flatten()
        assert [entry.logprob for entry in reply.prompt_logprobs[1:]] == pytest.approx(expected.tolist(), abs=4e-4)
