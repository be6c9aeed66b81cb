"""LoRA adapters that PEFT wrote, against PEFT running them."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec import Engine
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.families import read_architecture
from specdec.models.sources import open_tensors
from specdec.models.vision.tensors import canonical_name
from tests.checkpoints import edit_json, save_checkpoint
from tests.models.formats.test_bitsandbytes import distance
from tests.models.formats.writers import save_dense, save_packed
from tests.models.test_models import TOKEN_IDS, our_logits, their_logits
from tests.replies import content

FORMS = {
    "queries and values": {"target_modules": ["q_proj", "v_proj"]},
    "all, rank-stabilised": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "target_modules": ["q_proj", "up_proj"],
        "rank_pattern": {"up_proj": 2},
        "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 3},
    },
    "DoRA": {"target_modules": ["o_proj", "gate_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "k_proj"]},
    "output layer": {"target_modules": ["lm_head"]},
    "whole modules and biases": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"], "bias": "all"},
}


def save_adapter(base, folder, model_class=AutoModelForCausalLM, **settings):
    model = get_peft_model(model_class.from_pretrained(base), LoraConfig(r=4, lora_alpha=6, **settings))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


def peft_logits(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)(TOKEN_IDS[None]).logits[0]


@pytest.fixture(scope="module")
def adapter(verifier, tmp_path_factory):
    return save_adapter(verifier, tmp_path_factory.mktemp("adapter"), **FORMS["queries and values"])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_logits_match_peft(tmp_path, form, is_tied):
    base = save_checkpoint(tmp_path / "base", tie_word_embeddings=is_tied, attention_bias=True)
    adapter = save_adapter(base, tmp_path / "adapter", **FORMS[form])
    logits = our_logits(base, CpuKernels(1), adapter=adapter)
    torch.testing.assert_close(logits, peft_logits(base, adapter), atol=3e-4, rtol=0)
    assert distance(logits, their_logits(base)) > 0.05


def test_one_in_the_models_folder_is_applied(copy, verifier, adapter):
    shutil.copytree(adapter, copy, dirs_exist_ok=True)
    torch.testing.assert_close(our_logits(str(copy), CpuKernels(1)), their_logits(copy), atol=3e-4, rtol=0)
    assert distance(their_logits(copy), their_logits(verifier)) > 0.05
    with pytest.raises(ConfigError, match="holds an adapter already"):
        Engine({"model": str(copy), "adapter": adapter})


def test_it_is_added_to_a_quantised_checkpoints_own_values(verifier, adapter, tmp_path):
    model, weights = save_packed(verifier, tmp_path / "awq", "awq", group_size=32)
    expected = peft_logits(save_dense(verifier, tmp_path / "dense", weights), adapter)
    assert distance(our_logits(model, CpuKernels(1), None, adapter=adapter), expected) < 0.08


def test_a_video_models_tower_is_adapted_too(video_model, tmp_path):
    base = video_model("llava_onevision")
    adapter = save_adapter(base, tmp_path, AutoModelForImageTextToText, target_modules=["q_proj", "fc1"])
    merged = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), adapter).merge_and_unload()
    expected = {canonical_name(name): tensor for name, tensor in merged.state_dict().items()}
    source = open_tensors(base, read_architecture(base), adapter)
    for name in source.names():
        torch.testing.assert_close(source.read(name, *source.shape(name)), expected[canonical_name(name)])


def test_the_promise_holds_and_the_fingerprint_tells(verifier, adapter, run):
    request = {"prompt": "Once", "max_tokens": 30, "ignore_eos": True, "seed": 0, "logprobs": True}
    with Engine({"model": verifier, "adapter": adapter}, "self") as engine, Engine(verifier) as base:
        drafted, plain = (engine.generate(**request, speculation=mode) for mode in ("drafter", "off"))
        assert base.generate(**request).system_fingerprint != plain.system_fingerprint
    assert content(drafted) == content(plain)
    assert drafted.specdec.accepted_tokens > 5
    assert f"with the adapter {adapter}" in run("plan", verifier, "--adapter", adapter)[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3'; only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base model's weights"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"r": 8}, "config says rank 8"),
    ],
)
def test_one_that_cannot_be_merged_is_named(verifier, adapter, tmp_path, changes, cause):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", changes)
    with pytest.raises(ConfigError, match=cause):
        Engine({"model": verifier, "adapter": str(tmp_path)})


@pytest.mark.parametrize(
    ("shape", "cause"), [({"hidden_size": 32}, "made for another model"), ({"num_hidden_layers": 1}, "does not have")]
)
def test_another_models_is_named(adapter, tmp_path, shape, cause):
    with pytest.raises(ConfigError, match=cause):
        Engine({"model": save_checkpoint(tmp_path, **shape), "adapter": adapter})


def test_missing_or_damaged_files_are_named(verifier, adapter, tmp_path):
    with pytest.raises(ConfigError, match=f"is an adapter alone: give it as the `adapter`, and {verifier}"):
        Engine(adapter)
    settings = {"model": verifier, "adapter": str(tmp_path)}
    with pytest.raises(ConfigError, match=r"adapter_config\.json cannot be read"):
        Engine(settings)
    shutil.copy(Path(adapter, "adapter_config.json"), tmp_path)
    with pytest.raises(ConfigError, match=r"has no adapter_model\.safetensors"):
        Engine(settings)
    (tmp_path / "adapter_model.safetensors").write_bytes(Path(adapter, "adapter_model.safetensors").read_bytes()[:-9])
    with pytest.raises(ConfigError, match="damaged or incomplete"):
        Engine(settings)
