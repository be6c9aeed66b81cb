import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch

from specdec import Engine
from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.interface import Kernels
from specdec.runtime.heads import HeadRunner
from tests.families import save_family
from tests.replies import accepted, content, run_all
from tests.tiny_models import save_checkpoint

pytestmark = pytest.mark.usefixtures("gpu_or_interpreter")

SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
COMMON = {"max_tokens": 5, "ignore_eos": True, "seed": 1, "logprobs": True, "top_logprobs": 1}
REQUESTS = [
    COMMON | {"prompt_token_ids": [5, 6, 7], "temperature": 0},
    COMMON | {"prompt_token_ids": [8], "top_k": 9, "repetition_penalty": 1.2, "logit_bias": {3: 1}, "min_tokens": 2},
]
HOST_READS = ("cpu", "numpy", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__", "__index__")


@contextmanager
def host_reads():
    """Lists the functions of specdec that read a tensor, which on a GPU would wait for it."""
    readers = []

    def watched(method):
        def read(*args, **kwargs):
            if (caller := sys._getframe(1)).f_globals["__name__"].startswith("specdec."):
                readers.append(caller.f_code.co_name)
            return method(*args, **kwargs)

        return read

    with ExitStack() as stack:
        for name in HOST_READS:
            stack.enter_context(patch.object(torch.Tensor, name, watched(getattr(torch.Tensor, name))))
        yield readers


@pytest.mark.usefixtures("interpreter")
def test_speculation_changes_nothing_and_the_host_reads_only_downloads(tmp_path):
    verifier = {"model": save_checkpoint(tmp_path, "qwen3", head_dim=16, **SHAPE), "precision": "w4a16"}
    with Engine(verifier | {"device": "cuda"}, {"model": "self", "precision": "w4a4"}, max_rows=5) as engine:
        plain = [engine.generate(**request, speculation="off") for request in REQUESTS]
        batched = run_all(engine, REQUESTS, speculation="drafter")
        with host_reads() as readers:
            chained = engine.generate(**REQUESTS[1], speculation="drafter", draft_tokens=2)

    drafted = [*batched, chained]
    assert list(map(content, drafted)) == list(map(content, [*plain, plain[1]]))
    assert 0 < accepted(drafted) < sum(reply.specdec.drafted_tokens for reply in drafted)
    assert set(readers) == {"download"}

    with Engine(verifier | {"device": "cpu"}) as engine:
        on_cpu = engine.generate(**REQUESTS[0])
    assert on_cpu.token_ids == plain[0].token_ids
    assert on_cpu.system_fingerprint != plain[0].system_fingerprint


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4, small", {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}),
        ("qwen3_5, experts", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
        ("gpt_oss", {"sliding_window": 2}),
        ("smollm3", {"num_hidden_layers": 1, "no_rope_layers": [0]}),
    ],
)
def test_each_kind_of_layer_gives_what_the_cpu_does(tmp_path, name, changes):
    folder = save_family(tmp_path, name, **changes)
    logprobs = []
    for device in "cuda", "cpu":
        with Engine({"model": folder, "precision": "fp32", "device": device}, max_rows=3) as engine:
            reply = engine.generate(**REQUESTS[0] | {"max_tokens": 2}, speculation="off")
        logprobs.append([entry.logprob for entry in reply.logprobs])
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


@pytest.mark.usefixtures("interpreter")
def test_two_ranks_give_the_bits_of_one(tmp_path):
    """With a recurrent layer, experts, and a KV head that both hold."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = save_family(tmp_path, "qwen3_5, experts", **SHAPE | layers, num_experts=3)
    replies = []
    for size in 1, 2:
        with Engine(
            {"model": folder, "precision": "fp32", "device": "cuda", "tensor_parallel": size}, max_rows=2
        ) as engine:
            replies.append(
                engine.generate(**REQUESTS[0] | {"max_tokens": 1, "prompt_token_ids": [5, 6]}, speculation="off")
            )
    assert content(replies[0]) == content(replies[1])
    assert replies[0].system_fingerprint == replies[1].system_fingerprint


@pytest.mark.usefixtures("interpreter")
def test_an_adapter_gives_what_the_cpu_does_and_the_same_bits_on_two_ranks(tmp_path):
    from tests.checkpoints.test_lora import save_adapter

    base = save_checkpoint(tmp_path / "base", hidden_size=32, head_dim=128, intermediate_size=64, **SHAPE)
    adapters = {"tuned": save_adapter(base, tmp_path / "adapter", target_modules=["v_proj", "o_proj", "up_proj"])}
    logprobs = []
    for device, size in ("cuda", 1), ("cuda", 2), ("cpu", 1):
        settings = {"precision": "fp32", "device": device, "tensor_parallel": size, "max_rows": 1}
        with Engine(base, adapters=adapters, **settings) as engine:
            reply = engine.generate(**REQUESTS[1] | {"max_tokens": 2}, model="tuned")
        logprobs.append([entry.logprob for entry in reply.logprobs])
    assert logprobs[0] == logprobs[1] == pytest.approx(logprobs[2], abs=1e-4)


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_a_head_guesses_what_it_does_on_the_cpu(tmp_path, monkeypatch, kind):
    from tests.heads.outside import Head

    verifier = save_checkpoint(tmp_path / "verifier", **SHAPE)
    settings = {"block_size": 3, "markov_rank": 32} if kind == "dspark" else {}
    head = Head(kind, verifier, (0, 1), layer=SHAPE, known_tokens=range(40), **settings).save(tmp_path / "head")
    adjust = HeadRunner.adjust
    logits, first_token = [], None
    monkeypatch.setattr(CpuKernels, "graph", Kernels.graph)
    monkeypatch.setattr(HeadRunner, "adjust", lambda *each: logits[-1].append(each[1][:1].clone()) or adjust(*each))
    for device in "cuda", "cpu":
        logits.append([])
        worker = {"model": verifier, "precision": "fp32", "device": device}
        with Engine(worker, {"model": head, "precision": "fp32"}, max_rows=4) as engine:
            # On a GPU the first draft comes a round later, so there the head is given a prompt that is a token shorter.
            request = REQUESTS[0] | {"max_tokens": 5, "speculation": "drafter", "draft_tokens": 2}
            if device == "cpu":
                request["prompt_token_ids"] = [*request["prompt_token_ids"], first_token]
            first_token = engine.generate(**request).token_ids[0]
    on_gpu, on_cpu = (torch.cat(each[:2]) for each in logits)
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=1e-3)
