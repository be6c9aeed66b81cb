"""Groups of threads, joined by gloo. tests/deployments runs them as Ray actors."""

from collections import Counter
from pathlib import Path
from threading import current_thread

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, Qwen2Config

from specdec import Engine
from specdec.architectures.specs import AttentionSpec
from specdec.checkpoints import slices
from specdec.checkpoints.configs import describe
from specdec.checkpoints.tensors import Checkpoint
from specdec.engine import threaded_ranks
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.vision.tower import VisionTower
from specdec.parallel.sharding import scaled, split, width
from tests.engine.test_promise import REQUESTS
from tests.engine.test_video import CLIP, ask
from tests.families import save_family
from tests.replies import accepted, content, run_all
from tests.tiny_models import load_dequantized, save_checkpoint, save_quantized
from tests.video import oracle
from tests.video.checkpoints import save_video_checkpoint

SHAPE = {"hidden_size": 128, "intermediate_size": 160}
GREEDY = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 1, "echo": True, "logprobs": True}
QWEN_72B = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("wide"), attention_bias=True, mlp_bias=True, **SHAPE)


def sharded(folder, size, precision=None, drafter=None, **settings):
    return Engine(
        {"model": folder, "precision": precision, "tensor_parallel": size, "device": "cpu"}, drafter, **settings
    )


def distance(entries, expected):
    gaps = [abs(a.logprob - b.logprob) for a, b in zip(entries, expected, strict=True) if a.logprob is not None]
    return sum(gaps) / len(gaps)


def on_each_size(folder, sizes, precision=None):
    """The contents of the replies, and their fingerprints."""
    replies = []
    for size in sizes:
        with sharded(folder, size, precision) as engine:
            replies.append(engine.generate(**GREEDY | {"max_tokens": 3, "top_logprobs": 2}))
    return [(reply.prompt_logprobs, reply.logprobs) for reply in replies], {
        reply.system_fingerprint for reply in replies
    }


def assert_the_same_on(sizes, folder, precision=None):
    contents, fingerprints = on_each_size(folder, sizes, precision)
    assert contents == contents[:1] * len(sizes)
    assert len(fingerprints) == 1


@pytest.fixture(scope="module")
def eightfold(tmp_path_factory):
    """Its heads and its MLP are shared unevenly."""
    shape = {"num_attention_heads": 10, "hidden_size": 320, "intermediate_size": 352, "num_hidden_layers": 1}
    return save_checkpoint(tmp_path_factory.mktemp("eightfold"), attention_bias=True, mlp_bias=True, **shape)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "w8a8", "w4a8", "w4a16", "nf4"])
def test_any_number_of_ranks_gives_the_same_bits(eightfold, precision):
    assert_the_same_on((1, 2, 4, 8) if precision == "bf16" else (1, 4), eightfold, precision)


_EIGHT_HEADS = {"num_attention_heads": 8, "head_dim": 32, "intermediate_size": 288}
_RECURRENT = {"linear_num_key_heads": 8, "linear_num_value_heads": 16}


@pytest.mark.parametrize(
    ("name", "changes", "sizes"),
    [
        ("granite, experts", {"hidden_size": 256}, (1, 2, 8)),  # scales its branches
        ("qwen3_5, experts", _RECURRENT, (1, 4, 8)),  # has fewer experts than ranks, and a shared one
        ("gpt_oss", {}, (1, 4)),  # has biases and sinks
        ("gemma4, small", {}, (1, 2)),
        ("gemma4, large", {}, (1, 4)),
        ("phi3", {"hidden_size": 256}, (1, 4)),  # fuses its projections
    ],
)
def test_every_kind_of_layer_gives_the_same_bits(tmp_path, name, changes, sizes):
    assert_the_same_on(sizes, save_family(tmp_path, name, **_EIGHT_HEADS | changes))


@pytest.mark.parametrize(
    ("shape", "precision", "size", "reason"),
    [
        ({"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 96}, "bf16", 3, "into 3 subtrees"),
        ({"head_dim": 8}, "bf16", 2, "self_attn.o_proj cannot be cut"),
        ({"hidden_size": 96, "head_dim": 32}, "nf4", 2, "run on from one row"),
        ({"intermediate_size": 100}, "w4a16", 2, "different formats"),  # only whole groups are rotated
    ],
)
def test_a_size_that_may_give_other_bits_has_its_own_fingerprint(tmp_path, caplog, shape, precision, size, reason):
    caplog.set_level("INFO", "specdec")
    (whole, shared), fingerprints = on_each_size(save_checkpoint(tmp_path, **shape), (1, size), precision)
    assert len(fingerprints) == 2
    assert reason in caplog.text
    assert distance(whole[0], shared[0]) < (0.5 if reason == "different formats" else 0.02)


def test_ranks_with_different_kernels_do_not_claim_the_fingerprint_of_one(wide, monkeypatch):
    def worker_kernels(settings, rank):
        kernels = CpuKernels(1)
        kernels.name += "" if current_thread().name.endswith("rank-0") else " on another node"
        return kernels

    monkeypatch.setattr(threaded_ranks, "worker_kernels", worker_kernels)
    assert len(on_each_size(wide, (1, 2))[1]) == 2


@pytest.mark.parametrize(
    ("size", "precision", "drafter_ranks"), [(2, "bf16", None), (4, "w4a16", None), (2, "w8a8", 1), (2, "bf16", 2)]
)
def test_the_promise_holds_in_a_group(wide, size, precision, drafter_ranks, free_drafts):
    drafter = {"model": wide, "placement": "colocated", "tensor_parallel": drafter_ranks} if drafter_ranks else "self"
    requests = [request | {"max_tokens": 12} for request in REQUESTS[-4:]]
    with sharded(wide, size, precision, drafter, max_rows=50) as engine:
        plain = [engine.generate(**request, speculation="off", prompt_cache_key="plain") for request in requests]
        drafted = run_all(engine, requests, speculation="drafter")
    assert list(map(content, drafted)) == list(map(content, plain))
    assert accepted(drafted) > 10


def test_a_drafter_on_its_own_replica_can_be_sharded(wide):
    with Engine(
        {"model": wide, "precision": "fp32"}, {"model": wide, "precision": "fp32", "tensor_parallel": 2}
    ) as engine:
        reply = engine.generate(**REQUESTS[0], speculation="drafter", draft_tokens=3)
    assert reply.specdec.accepted_tokens == reply.specdec.drafted_tokens > 20


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_video_model_spreads_its_frames_over_the_ranks(tmp_path, is_quantized, monkeypatch, decoding_in_process):
    folder = save_video_checkpoint(tmp_path / "dense", "qwen2_5_vl", **SHAPE)
    if is_quantized:
        dense = ["lm_head", "model.visual", "model.language_model.layers.0.mlp"]
        form = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": dense}
        folder = save_quantized(folder, tmp_path / "nf4", AutoModelForImageTextToText, **form)
    towers, encode, replies = set(), VisionTower.encode, []
    monkeypatch.setattr(
        VisionTower, "encode", lambda self, encoder_input: towers.add(self) or encode(self, encoder_input)
    )
    for size in (1, 2) if is_quantized else (1, 4):
        with sharded(folder, size, None if is_quantized else "fp32", "self") as engine:
            replies.append(ask(engine, speculation="drafter", draft_tokens=2, fps=4))
            assert content(replies[-1]) == content(ask(engine, speculation="off", fps=4, prompt_cache_key="plain"))
    assert len(towers) == 1 + size
    assert content(replies[0]) == content(replies[1])
    assert replies[0].system_fingerprint == replies[1].system_fingerprint

    if not is_quantized:
        assert replies[0].specdec == replies[1].specdec  # the same scores kept the same tokens
    else:
        model = load_dequantized(folder, AutoModelForImageTextToText, attn_implementation="eager")
        monkeypatch.setattr(oracle, "load_model", lambda _: model)
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens here?"}]}]
    token_ids = replies[1].token_ids
    logits = oracle.model_outputs(folder, messages, [oracle.raw_clip(CLIP)], token_ids).logits[-len(token_ids) - 1 : -1]
    gaps = logits.log_softmax(1)[range(len(token_ids)), token_ids] - torch.tensor(
        [e.logprob for e in replies[1].logprobs]
    )
    assert gaps.abs().mean() < (0.1 if is_quantized else 1e-4)


@pytest.mark.parametrize(
    ("size", "mlp_widths"), [(2, {14720, 14848}), (4, {7296, 7424}), (8, {3584, 3712}), (16, {1792, 1920})]
)
def test_the_72b_shards(size, mlp_widths):
    architecture = describe(Qwen2Config(**QWEN_72B, vocab_size=152064, num_hidden_layers=80))
    shards = split(architecture, size, is_quantized=True)
    heads, kv_heads = zip(*(shard.heads(architecture.blocks(AttentionSpec)[0]) for shard in shards), strict=True)
    assert {width(shard.channels(29568)) for shard in shards} == mlp_widths
    assert (set(map(width, heads)), set(map(width, kv_heads))) == ({64 // size}, {max(1, 8 // size)})
    assert [own.start for own in kv_heads] == [own.start // 8 for own in heads]
    cuts_by_total = {total: [shard.channels(total) for shard in shards] for total in (29568, 152064)}
    for total, cuts in (cuts_by_total | {8192: [scaled(own, 128) for own in heads]}).items():
        assert [0, *(cut.stop for cut in cuts)] == [*(cut.start for cut in cuts), total]
        assert not any(cut.start % 128 for cut in cuts)


def test_a_kv_head_with_an_odd_number_of_queries_is_shared_unevenly():
    qwen_7b = describe(Qwen2Config(hidden_size=3584, num_attention_heads=28, num_key_value_heads=4))
    cuts = [shard.heads(qwen_7b.blocks(AttentionSpec)[0]) for shard in split(qwen_7b, 8)[:4]]
    assert [(width(heads), kv_heads.start) for heads, kv_heads in cuts] == [(3, 0), (4, 0), (3, 1), (4, 1)]


@pytest.mark.parametrize(("size", "named"), [(3, "2 KV heads"), (8, "4 heads"), (4, "96 channels")])
def test_an_impossible_size_says_why(verifier, size, named):
    with pytest.raises(ConfigError, match=f"tensor_parallel {size} does not suit this model.*{named}"):
        sharded(verifier, size)


def test_heads_may_not_cut_a_quantisation_group(tmp_path):
    folder = save_checkpoint(tmp_path, **SHAPE | {"head_dim": 16})
    with pytest.raises(ConfigError, match="heads of 16 channels would cut a quantisation group"):
        sharded(folder, 4, "w8a8")


def test_a_rank_reads_its_own_rows_in_large_reads(tmp_path, monkeypatch):
    weight = torch.randn(1024, 512).bfloat16()
    save_file({"before": torch.ones(3), "weight": weight}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(str(tmp_path))
    monkeypatch.setattr(slices, "_BYTES_AT_ONCE", 100 * weight[0].nbytes)
    for columns in slice(None), slice(32, 96):
        before = thread_io()
        own = checkpoint.read_slice("weight", (1024, 512), slice(256, 512), columns)
        used = thread_io() - before
        assert torch.equal(own, weight[256:512, columns])
        assert weight.nbytes / 4 <= used["rchar:"] < weight.nbytes / 3
        assert used["syscr:"] < 12


def thread_io():
    lines = Path("/proc/thread-self/io").read_text().splitlines()
    return Counter({name: int(value) for name, value in map(str.split, lines)})


def test_ranks_share_out_batches_of_frames(video_model, decoding_in_process, monkeypatch):
    replies = []
    sizes = []
    encode_all = VisionTower.encode_all
    monkeypatch.setattr(
        VisionTower, "encode_all", lambda tower, each: sizes.append(len(each)) or encode_all(tower, each)
    )
    for frames_at_once in 1, 2:
        monkeypatch.setattr(VisionTower, "frames_at_once", frames_at_once)
        with sharded(video_model("llava_onevision"), 2) as engine:
            replies.append(content(ask(engine, max_tokens=4)))
        assert max(sizes) == frames_at_once
    assert replies[0] == replies[1]
