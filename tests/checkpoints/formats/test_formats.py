"""What holds for every kind of quantised checkpoint."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec import Engine
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.matrices import dense
from specdec.checkpoints.sources import open_tensors
from specdec.checkpoints.towers import text_tensors
from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.weights import load_weights
from specdec.parallel.sharding import Shard
from specdec.plan.memory import estimate
from specdec.precision import Precision
from tests.checkpoints.formats.test_bitsandbytes import distance
from tests.checkpoints.formats.writers import save_compressed, save_dense, save_fp8, save_gguf, save_packed
from tests.models.test_models import our_logits, their_logits
from tests.parallel.test_tensor_parallel import assert_the_same_on, on_each_size
from tests.parallel.test_tensor_parallel import distance as logprob_distance
from tests.replies import content
from tests.tiny_models import edit_json, save_checkpoint


def as_gguf(usual, **others):
    def type_of(name):
        return others.get(name.split(".")[-2], usual)

    return lambda original, folder: save_gguf(original, folder.with_suffix(".gguf"), type_of)


def as_compressed(activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return partial(save_compressed, groups={"group_0": group})


MIXED = {
    "narrow": {"targets": ["re:.*(q|gate|down)_proj"], "weights": {"num_bits": 5, "group_size": 32}},
    "wide": {"targets": ["re:.*(k|v|o|up)_proj"], "weights": {"num_bits": 6, "group_size": 64, "symmetric": False}},
}
WRITERS = {
    "GGUF F16": as_gguf("F16"),
    "GGUF BF16": as_gguf("BF16"),
    "GGUF Q8_0": as_gguf("Q8_0"),
    "GGUF Q4_0": as_gguf("Q4_0", ffn_down="Q4_1", attn_v="Q5_0", attn_output="Q5_1"),
    "GGUF Q4_K_M": as_gguf("Q4_K", attn_v="Q6_K", ffn_down="Q6_K", output="Q6_K"),
    "GGUF Q5_K": as_gguf("Q5_K", ffn_up="Q4_K"),
    "GGUF IQ4_XS": as_gguf("IQ4_XS", ffn_down="IQ4_NL", attn_v="Q5_K", token_embd="Q4_K", output="Q6_K"),
    "W4A16": as_compressed(num_bits=4, group_size=128),
    "W4A16 with zero points": as_compressed(num_bits=4, group_size=64, symmetric=False),
    "W8A8": as_compressed({"strategy": "token", "dynamic": True}, num_bits=8, strategy="channel"),
    "FP8 by tensor": as_compressed({"type": "float"}, num_bits=8, type="float", strategy="tensor"),
    "5 and 6 bits": partial(save_compressed, groups=MIXED),
    "FP8 in blocks": save_fp8,
    "AWQ": partial(save_packed, method="awq"),
    "GPTQ": partial(save_packed, method="gptq", sym=True),
    "GPTQ with act-order": partial(save_packed, method="gptq", desc_act=True, sym=False),
    "GPTQ v2 in 8 bits": partial(save_packed, method="gptq", bits=8, sym=False, checkpoint_format="gptq_v2"),
}


@pytest.fixture(scope="module")
def saved(original, tmp_path_factory):
    return cache(lambda name: WRITERS[name](original, tmp_path_factory.mktemp("saved") / "model"))


@pytest.mark.parametrize("name", WRITERS)
def test_the_weights_are_its_librarys_in_every_shard(saved, name):
    model, expected = saved(name)
    source = open_tensors(model, read_architecture(model))
    for tensor_name, weight in expected.items():
        part = source.read(tensor_name, *weight.shape)
        assert torch.equal(dense(part).float(), weight.float()), tensor_name
        for rank in range(5) if weight.ndim == 2 else ():
            own = slice(3, 40), Shard(rank, 5).channels(weight.shape[1])
            assert type(part[own]) is type(part)
            assert torch.equal(dense(part[own]).float(), weight[own].float()), tensor_name


@pytest.mark.parametrize("name", WRITERS)
def test_logits_match_transformers_on_those_weights(saved, original, tmp_path, name):
    model, weights = saved(name)
    expected = their_logits(save_dense(original, tmp_path / "dense", weights))
    torch.testing.assert_close(our_logits(model, CpuKernels(1), "fp32"), expected, atol=2e-4, rtol=0)
    assert distance(our_logits(model, CpuKernels(1), None), expected) < 0.03


@pytest.mark.parametrize("name", WRITERS)
def test_it_keeps_about_its_size_and_plan_knows_that(saved, name):
    model, _ = saved(name)
    architecture = read_architecture(model)
    source = text_tensors(open_tensors(model, architecture), architecture)
    kernels = CpuKernels(1, compresses=False)  # the plan counts bf16 as a GPU holds it
    weights = load_weights(source, architecture, kernels, Precision.BF16)
    matrices = [weights.embedding, *(matrix for matrix, _ in weights.matrices())]
    loaded = sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors)
    stored = (Path(model) if model.endswith(".gguf") else Path(model, "model.safetensors")).stat().st_size
    assert loaded < 1.1 * stored
    assert estimate(ModelConfig(name="m", verifier={"model": model}), "verifier").weights == pytest.approx(loaded, 0.1)
    assert weights.head.format.name != "bf16" or name not in ("GGUF F16", "AWQ")


@pytest.mark.parametrize("name", WRITERS)
def test_the_promise_holds(saved, original, name, free_drafts):
    model, _ = saved(name)
    request = {"prompt": "Once", "max_tokens": 24, "ignore_eos": True, "seed": 0, "logprobs": True}
    with Engine(model, "self") as engine:
        drafted, plain = (engine.generate(**request, speculation=mode) for mode in ("drafter", "off"))
    assert content(drafted) == content(plain)
    assert drafted.specdec.accepted_tokens > 8


@pytest.mark.parametrize("name", ["GGUF Q4_K_M", "AWQ", "FP8 in blocks", "5 and 6 bits"])
def test_shards_give_the_bits_of_the_whole(saved, name):
    assert_the_same_on((1, 4), saved(name)[0])


def test_shards_in_act_order_come_near_the_whole_under_their_own_fingerprint(saved):
    (whole, shared), fingerprints = on_each_size(saved("GPTQ with act-order")[0], (1, 4))
    assert logprob_distance(whole[0], shared[0]) < 0.02
    assert len(fingerprints) == 2


def test_a_precision_of_its_own_width_picks_the_activations(saved, original, tmp_path):
    model, weights = saved("GGUF Q4_K_M")
    expected = their_logits(save_dense(original, tmp_path / "dense", weights))
    narrow, wide = (our_logits(model, CpuKernels(1), precision) for precision in ("w4a8", "w4a16"))
    assert torch.equal(narrow, our_logits(model, CpuKernels(1), None))
    assert distance(wide, expected) < distance(narrow, expected)
    for precision in "w8a8", "bf16", "nf4":
        with pytest.raises(ConfigError, match=f"quantised as GGUF Q4_K already, so leave out `precision: {precision}`"):
            Engine({"model": model, "precision": precision})


def test_experts_keep_their_codes_but_take_no_act_order(tmp_path):
    shape = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
    original = save_checkpoint(tmp_path / "original", "qwen3_moe", **shape)
    model, weights = save_packed(original, tmp_path / "awq", "awq", group_size=32)
    expected = their_logits(save_dense(original, tmp_path / "dense", weights))
    assert distance(our_logits(model, CpuKernels(1), "w4a16"), expected) < 0.08

    model, _ = save_packed(original, tmp_path / "gptq", "gptq", group_size=32, desc_act=True)
    tensors = load_file(Path(model, "model.safetensors"))
    tensors["model.layers.0.mlp.experts.1.down_proj.g_idx"] = (
        1 - tensors["model.layers.0.mlp.experts.1.down_proj.g_idx"]
    )
    save_file(tensors, Path(model, "model.safetensors"))
    with pytest.raises(ConfigError, match="experts of layer 0 differ in their formats or use act-order"):
        Engine(model)


def compressed(fields=(), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **dict(fields)}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "group_size": 128}, "quantization_config lacks 'bits'"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}, "gemv"),
        (compressed(num_bits=2, group_size=128), "num_bits 2"),
        (compressed({"format": "nvfp4-pack-quantized"}, num_bits=4, type="float"), "nvfp4"),
        (compressed({"transform_config": {"config_groups": {}}}, num_bits=4), "transforms"),
        (compressed({"sparsity_config": {"format": "sparse-24-bitmask"}}, num_bits=4), "sparse-24-bitmask"),
    ],
)
def test_another_format_is_refused_by_name(copy, settings, named):
    edit_json(copy / "config.json", {"quantization_config": settings})
    with pytest.raises(ConfigError, match=named):
        Engine(str(copy))


@pytest.mark.parametrize(
    ("name", "last_name", "change", "cause"),
    [
        ("AWQ", "scales", None, "'scales' is missing"),
        ("AWQ", "scales", lambda scales: scales[1:], "no group size of its config"),
        ("AWQ", "qzeros", lambda zeros: zeros[:, 1:], "zero points for"),
        ("AWQ", "qweight", lambda words: words[32:], r"has shape \(256, 736\)"),
        ("GPTQ", "qweight", lambda words: words[1:], "95 words do not hold the 768 codes of 4 bits"),
        ("GPTQ with act-order", "g_idx", lambda group_ids: group_ids + 1, "g_idx"),
        ("W4A16", "weight_packed", lambda words: words[1:], r"has shape \(255, 768\)"),
        ("W4A16", "weight_scale", lambda scales: scales * torch.nan, "not finite"),
        ("W4A16 with zero points", "weight_zero_point", None, "'weight_zero_point' is missing"),
        ("FP8 in blocks", "weight_scale_inv", None, "float8_e4m3fn without scales"),
        ("FP8 in blocks", "weight", lambda weight: weight.to(torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_an_inconsistent_tensor_is_named(original, tmp_path, name, last_name, change, cause):
    model, _ = WRITERS[name](original, tmp_path / "model")
    tensors = load_file(Path(model, "model.safetensors"))
    tensor = tensors.pop(f"model.layers.1.mlp.down_proj.{last_name}")
    if change:
        tensors[f"model.layers.1.mlp.down_proj.{last_name}"] = change(tensor).contiguous()
    save_file(tensors, Path(model, "model.safetensors"))
    with pytest.raises(ConfigError, match=rf"layers\.1\.mlp\.down_proj\.weight.*{cause}"):
        Engine(model)
