import pytest
import torch

from specdec import Engine
from specdec.errors import SpecdecError
from specdec.kernels.cache_rows import encode
from specdec.kernels.interface import Heads
from specdec.models.scores import attention_received
from tests.engine.test_promise import REQUESTS
from tests.kernels.problems import randn
from tests.replies import accepted, content, run_all


@pytest.mark.parametrize("family", ["llama", "gemma4, small", "qwen3_5, experts"])
def test_an_int8_cache_keeps_the_promise(verifier, text_model, free_drafts, family):
    worker = {"model": verifier if family == "llama" else text_model(family), "cache_precision": "int8"}
    requests = REQUESTS[-3:]
    with Engine(worker | {"threads": 1}, prefix_cache=False) as engine:
        plain = [content(engine.generate(**request, speculation="off")) for request in requests]
    with Engine(worker, "self", max_rows=33) as engine:
        cold, warm = (run_all(engine, requests, speculation="drafter", draft_shape="tree") for _ in range(2))
    assert list(map(content, cold)) == list(map(content, warm)) == plain
    assert accepted(cold) > 10 and any(reply.specdec.cached_tokens for reply in warm)


def test_an_int8_cache_is_another_model_with_nearly_the_same_logprobs(verifier):
    results = []
    for precision in "bf16", "int8":
        with Engine({"model": verifier, "cache_precision": precision}) as engine:
            reply = engine.generate(**REQUESTS[4] | {"max_tokens": 1})
            results.append((reply.logprobs[0].logprob, reply.system_fingerprint, engine.model_digest))
    assert all(first != second for first, second in zip(*results, strict=True))
    assert results[1][0] == pytest.approx(results[0][0], abs=0.05)


def test_a_self_drafter_has_no_cache_precision_of_its_own(verifier):
    with pytest.raises(SpecdecError, match=r"has the verifier's .* cache_precision"):
        Engine(verifier, {"model": "self", "cache_precision": "int8"})


def test_pruning_scores_an_int8_caches_keys():
    queries, entries = randn(0, 3, 4 * 32), randn(1, 2, 2, 20, 32)
    rounded = encode(entries, torch.empty(0, 36, dtype=torch.int8))
    actual, expected = (
        attention_received(queries, each[0], torch.arange(20), None, Heads(32, 0.2)) for each in (rounded, entries)
    )
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
