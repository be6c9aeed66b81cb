"""Tokens and logprobs, bit for bit, whatever else changes."""

import random
from itertools import cycle

import pytest

from specdec import Engine
from specdec.kernels.cpu.backend import instruction_sets
from specdec.kernels.selection import count_gpus
from specdec.precision import Precision
from specdec.router.queues import SequenceQueues
from tests.replies import accepted, content, run_all
from tests.tiny_models import VOCAB_SIZE

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {7: 2.5, 9: -100}},
    {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "frequency_penalty": 0.4, "presence_penalty": 0.3},
]
_random = random.Random(0)
REQUESTS = [
    {
        "prompt_token_ids": [_random.randrange(VOCAB_SIZE) for _ in range(1 + 5 * index)],
        "max_tokens": 40,
        "ignore_eos": True,
        "seed": index,
        "logprobs": True,
        "top_logprobs": index % 3,
        **SETTINGS[index % len(SETTINGS)],
    }
    for index in range(16)
]
BEST, *OLDER = instruction_sets()
LLAMA_CASES = [(precision, BEST) for precision in Precision if precision is not Precision.W4A4]
LLAMA_CASES += zip(cycle([Precision.W4A8, Precision.BF16]), OLDER)  # tests/kernels has every pair
EVERY_BLOCK = [("gemma4, small", "bf16", BEST), ("qwen3_5, experts", "w8a8", BEST), ("gpt_oss", "w4a16", BEST)]
CASES = [("llama", *case) for case in LLAMA_CASES] + EVERY_BLOCK
CASES += [(family, precision, "cuda") for family, precision, back_end in CASES if back_end == BEST and count_gpus()]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(case))
def start(request, verifier, drafter, text_model):
    family, precision, back_end = request.param
    device = {"device": "cuda"} if back_end == "cuda" else {"device": "cpu", "instruction_set": back_end}
    if family != "llama":
        verifier, drafter = text_model(family), text_model(family, jitter=0.01)

    def start(placement="replica", worker=(), drafter=drafter, draft_precision=None, **settings):
        model = {"model": verifier, "precision": precision, **device}
        drafting = {"model": drafter, "placement": placement, "precision": draft_precision}
        return Engine(model | dict(worker), placement and drafting, **settings)

    return start


@pytest.fixture(scope="module")
def plain(start):
    with start(placement=None, worker={"threads": 1}, prefix_cache=False) as engine:
        return [content(engine.generate(**request, speculation="off")) for request in REQUESTS]


@pytest.mark.parametrize("placement", ["replica", "colocated"])
def test_chains_change_nothing(start, plain, placement):
    with start(placement) as engine:
        replies = [engine.generate(**request, speculation="drafter", draft_tokens=5) for request in REQUESTS[:4]]
    assert list(map(content, replies)) == plain[:4]
    assert 0 < accepted(replies) < sum(reply.specdec.drafted_tokens for reply in replies)


def test_trees_change_nothing(start, plain, free_drafts):
    with start() as engine:
        replies = run_all(engine, REQUESTS[4:8], speculation="drafter")
    assert list(map(content, replies)) == plain[4:8]
    assert all(reply.specdec.drafted_tokens > 10 * reply.specdec.verifier_passes for reply in replies)
    assert accepted(replies) > 40


@pytest.mark.parametrize("shape", [{"draft_tokens": 3}, {}], ids=["chain", "tree"])
@pytest.mark.parametrize("precision", ["w4a4", "w4a8"])
def test_self_drafting_changes_nothing(start, plain, free_drafts, precision, shape):
    with start("colocated", drafter="self", draft_precision=precision) as engine:
        replies = run_all(engine, REQUESTS[4:8], speculation="drafter", **shape)
    assert list(map(content, replies)) == plain[4:8]
    assert accepted(replies) > 20


@pytest.mark.parametrize("speculation", ["retrieval", "auto"])
def test_retrieval_and_cache_hits_change_nothing(start, plain, free_drafts, speculation):
    with start("colocated", alignment_sampling=True) as engine:
        cold, warm = (run_all(engine, REQUESTS[-4:], speculation=speculation) for _ in range(2))
    assert list(map(content, cold)) == list(map(content, warm)) == plain[-4:]
    assert all(reply.specdec.cached_tokens >= 48 for reply in warm)
    assert sum(reply.specdec.drafted_tokens for reply in warm) > 20  # one random text may never repeat a token


@pytest.mark.parametrize("speculation", ["off", "auto", "drafter"])
def test_a_batch_of_16_changes_nothing(start, plain, speculation):
    with start() as engine:
        assert list(map(content, run_all(engine, REQUESTS, speculation=speculation))) == plain


@pytest.mark.parametrize("max_rows", [1, 7, 33])
def test_the_prefill_chunk_changes_nothing(start, plain, max_rows):
    with start(max_rows=max_rows) as engine:
        assert list(map(content, run_all(engine, REQUESTS[-4:], speculation="drafter"))) == plain[-4:]


def test_preemption_changes_nothing(start, plain, monkeypatch):
    preemptions, preempt = [], SequenceQueues._preempt
    monkeypatch.setattr(SequenceQueues, "_preempt", lambda self: preemptions.append(1) or preempt(self))
    with start(worker={"cache_tokens": 160}) as engine:
        assert list(map(content, run_all(engine, REQUESTS, speculation="drafter", draft_tokens=3))) == plain
    assert len(preemptions) >= 3


def test_the_thread_count_changes_nothing(start, plain):
    with start(placement=None, worker={"threads": 5}) as engine:
        assert list(map(content, run_all(engine, REQUESTS))) == plain


@pytest.mark.parametrize("start", [("llama", "bf16", BEST), *EVERY_BLOCK], indirect=True, ids="-".join)
@pytest.mark.parametrize("placement", ["replica", "colocated", "self"])
def test_a_host_that_is_a_round_behind_changes_nothing(start, plain, like_a_gpu, placement):
    """With graphs and padded passes, prompts in chunks beside the drafts, and too few pages."""
    drafting = {"placement": "colocated", "drafter": "self"} if placement == "self" else {"placement": placement}
    ways = cycle([{"speculation": "off"}, {"draft_tokens": 3}, {"draft_tokens": 9, "draft_shape": "tree"}, {}, {}])
    requests = [each | {"speculation": "drafter"} | way for each, way in zip(REQUESTS, ways, strict=False)]
    with start(**drafting, worker={"cache_tokens": 480}, max_rows=40) as engine:
        replies = run_all(engine, requests)
        replayed = run_all(engine, requests, logprobs=False, top_logprobs=0)  # only then is the verifier's a graph
    assert list(map(content, replies)) == plain
    assert [reply.token_ids for reply in replayed] == [reply.token_ids for reply in plain]
    assert accepted(replies) > 40
