"""What is particular to the families of `tests.families`. test_models.py compares their logits on one rank."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specdec import Engine
from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.plan.checks import read_architectures
from specdec.plan.memory import estimate
from specdec.protocol.costs import Timing
from specdec.worker.loading import load_verifier
from specdec.worker.profiling import measure_costs
from tests.families import FAMILIES, convert_to_mxfp4, save_family
from tests.kernels.problems import uncompressed_bytes
from tests.models.test_models import TOKEN_IDS, our_logits, their_logits
from tests.tiny_models import edit_json


def prompt_logprobs(engine, length):
    reply = engine.generate(prompt_token_ids=TOKEN_IDS[:length].tolist(), max_tokens=1, echo=True, logprobs=True)
    return torch.tensor([entry.logprob for entry in reply.prompt_logprobs[1:]])


def logprobs_of(logits):
    return logits[:-1].log_softmax(1)[range(len(logits) - 1), TOKEN_IDS[1 : len(logits)]]


def load(folder, precision="fp32", drafter=None, **settings):
    worker = {"model": folder, "precision": precision, "device": "cpu"} | settings
    config = ModelConfig(name="m", verifier=worker, drafter=drafter)
    return config, load_verifier(config, read_architectures(config))


@pytest.mark.parametrize("name", FAMILIES)
def test_two_ranks_match_transformers_in_chunks(text_model, name):
    with Engine({"model": text_model(name), "precision": "fp32", "tensor_parallel": 2}, max_rows=17) as engine:
        ours = prompt_logprobs(engine, len(TOKEN_IDS))
    torch.testing.assert_close(ours, logprobs_of(their_logits(text_model(name))), atol=2e-4, rtol=0)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_experts_load_alike_from_stacks(text_model, tmp_path, is_transposed):
    """Qwen3 publishes each expert apart, Qwen3.5 stacks them, and Qwen3-VL stacks them by input."""
    separate = text_model("qwen3, experts")
    assert any("experts.0." in name for name in load_file(f"{separate}/model.safetensors"))
    tensors = AutoModelForCausalLM.from_pretrained(separate).state_dict()
    if is_transposed:
        tensors = {name: tensor.mT.contiguous() if tensor.ndim == 3 else tensor for name, tensor in tensors.items()}
    stacked = str(shutil.copytree(separate, tmp_path / "stacked"))
    save_file(tensors, f"{stacked}/model.safetensors")
    for precision in "fp32", "w4a16", "nf4":
        assert torch.equal(*(our_logits(folder, CpuKernels(2), precision) for folder in (stacked, separate)))


def test_mxfp4_experts_keep_their_bits_and_their_numbers(tmp_path):
    packed = convert_to_mxfp4(save_family(tmp_path / "packed", "gpt_oss"))
    dense = save_family(tmp_path / "dense", "gpt_oss")
    tensors = load_file(f"{packed}/model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32)
    save_file(tensors, f"{dense}/model.safetensors", {"format": "pt"})

    torch.testing.assert_close(our_logits(packed, CpuKernels(2)), their_logits(dense), atol=2e-4, rtol=0)
    with Engine({"model": packed, "precision": "fp32", "tensor_parallel": 2}) as engine:
        torch.testing.assert_close(prompt_logprobs(engine, 90), logprobs_of(their_logits(dense)), atol=2e-4, rtol=0)
    # bf16 holds MXFP4's numbers exactly, so only the order of the sums differs.
    ours, widened = (our_logits(folder, CpuKernels(2), "bf16") for folder in (packed, dense))
    assert (ours - widened).abs().median() < 0.01

    _, verifier = load(packed, "bf16", {"model": "self"})
    experts = [
        [matrix for matrix, share in runner.decoder.weights.matrices() if share < 1]
        for runner in (verifier.runner, verifier.drafter)
    ]
    assert [matrix.format.bits for matrix in experts[0]] == [4] * 4
    assert all(ours is theirs for ours, theirs in zip(*experts, strict=True))


def test_tensors_that_published_checkpoints_hold_beside_the_model_are_left_out(text_model, tmp_path):
    extras = {"qwen3_5": "mtp.fc.weight", "gemma4, small": "model.layers.3.self_attn.k_proj.weight"}
    for name, extra in extras.items():
        folder = str(shutil.copytree(text_model(name), tmp_path / name))
        save_file(load_file(f"{folder}/model.safetensors") | {extra: torch.ones(2, 2)}, f"{folder}/model.safetensors")
        assert torch.equal(our_logits(folder, CpuKernels(1)), our_logits(text_model(name), CpuKernels(1)))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4, large", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4, small", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"layer_types": ["chunked_attention", "full_attention"]}, "chunked_attention"),
        ("qwen3, experts", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ("qwen3_5", {"model_type": "qwen3_next"}, "qwen3_next"),
        ("granite", {"model_type": "granitemoehybrid"}, "granitemoehybrid"),
    ],
)
def test_what_cannot_run_faithfully_is_refused_by_name(text_model, tmp_path, name, change, named):
    folder = shutil.copytree(text_model(name), tmp_path / "model")
    edit_json(folder / "config.json", change)
    with pytest.raises(ConfigError, match=named):
        Engine(folder)


def test_a_group_may_not_outnumber_the_recurrent_heads(text_model):
    with pytest.raises(ConfigError, match="2 key heads of its recurrent layers"):
        Engine({"model": text_model("qwen3_5"), "tensor_parallel": 4})


@pytest.mark.parametrize("name", ["granite, experts", "gemma4, small", "gemma4, large", "qwen3_5, experts", "gpt_oss"])
def test_the_estimate_is_what_the_tensors_take(tmp_path, name):
    """In sizes that the kernels need not pad."""
    sizes = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "moe_intermediate_size": 64}
    sizes |= {"shared_expert_intermediate_size": 64} | ({"hidden_size_per_layer_input": 32} if "small" in name else {})
    folder = save_family(tmp_path, name, hidden_size=256, **{k: v for k, v in sizes.items() if k in FAMILIES[name][1]})
    config, verifier = load(folder, cache_tokens=4096)
    memory, decoder = estimate(config, "verifier"), verifier.runner.decoder
    tables = [decoder.weights.embedding, *filter(None, [getattr(decoder.weights.layer_inputs, "table", None)])]
    matrices = tables + [matrix for matrix, _ in decoder.weights.matrices()]
    assert sum(map(uncompressed_bytes, matrices)) == pytest.approx(memory.weights, rel=0.1)
    storage = [*decoder.cache.groups.values(), *decoder.cache.states.values()]
    assert sum(tensor.nbytes for tensor in storage) == pytest.approx(memory.cache, rel=0.1)


def test_rows_are_not_priced_as_free_where_they_touch_more_experts(tmp_path, monkeypatch):
    """On a machine whose passes take just as long as reading their weights does."""
    ratios = []
    for name, changes in ("granite", {}), ("granite, experts", {"num_local_experts": 32}):
        runner = load(save_family(tmp_path / name, name, **changes))[1].runner
        monkeypatch.setattr("specdec.worker.profiling._time_pass", lambda r, rows: r.decoder.weights.bytes_read(rows))
        costs = measure_costs(runner)
        for _ in range(200):  # a row count that is not tried must not drift to one row's price
            costs.observe(Timing(1, 0, 0, runner.decoder.weights.bytes_read(1)))
        ratios.append(costs.seconds(4) / costs.seconds(1))
    assert ratios[0] == pytest.approx(1, abs=0.05)
    assert ratios[1] > 2.5
