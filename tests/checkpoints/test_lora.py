"""LoRA adapters that PEFT wrote, against PEFT running them."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec import Engine
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.sources import open_tensors
from specdec.checkpoints.towers import canonical_name
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from tests.checkpoints.formats.test_bitsandbytes import distance
from tests.checkpoints.formats.writers import save_dense, save_packed
from tests.models.test_models import TOKEN_IDS, our_logits, their_logits
from tests.replies import content
from tests.tiny_models import VOCAB_SIZE, byte_tokenizer, edit_json, save_checkpoint

TRAINED = TOKEN_IDS[[3, 1]].tolist()
FORMS = {
    "queries and values": {"target_modules": ["q_proj", "v_proj"]},
    "all, rank-stabilised": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "target_modules": ["q_proj", "up_proj"],
        "rank_pattern": {"up_proj": 2},
        "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 3},
    },
    "one layer": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 1, "exclude_modules": ["v_proj"]},
    "DoRA": {"target_modules": ["o_proj", "gate_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "k_proj"]},
    "output layer": {"target_modules": ["lm_head"]},
    "whole modules and biases": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"], "bias": "all"},
    "some tokens": {"target_modules": ["q_proj"], "trainable_token_indices": TRAINED},
    "other tokens in each table": {
        "target_modules": ["q_proj"],
        "trainable_token_indices": {"embed_tokens": TRAINED, "lm_head": [7]},
    },
    "embedding, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole embedding, kept tied": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
}


def resized(model, rows):
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def save_adapter(base, folder, model_class=AutoModelForCausalLM, r=4, rows=None, **settings):
    model = get_peft_model(resized(model_class.from_pretrained(base), rows), LoraConfig(r=r, lora_alpha=6, **settings))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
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


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_alone_matches_peft(verifier, tmp_path, start):
    adapter = save_adapter(verifier, tmp_path, init_lora_weights=start, **FORMS["queries and values"])
    edit_json(tmp_path / "adapter_config.json", {"unsloth_fixed": True, "lorap_lr_ratio": 16, "a_later_option": False})
    logits = our_logits(verifier, CpuKernels(1), adapter=adapter)
    torch.testing.assert_close(logits, peft_logits(verifier, adapter), atol=3e-4, rtol=0)


@pytest.mark.parametrize("uses_dora", [False, True])
def test_the_merge_has_the_same_bits_on_any_threads_and_in_any_order(verifier, tmp_path, uses_dora):
    """A library may cut and order a sum as it likes. Reversing the rank shows that on any machine."""
    adapter = save_adapter(verifier, tmp_path, r=1024, target_modules=["q_proj"], use_dora=uses_dora)

    def merged(threads):
        torch.set_num_threads(threads)
        try:
            source = open_tensors(verifier, read_architecture(verifier), adapter)
            return source.read("model.layers.0.self_attn.q_proj.weight", 64, 64)
        finally:
            torch.set_num_threads(1)

    expected = merged(1)
    assert all(torch.equal(merged(threads), expected) for threads in (2, 3, 8))
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    flipped = {name: tensor.flip(int("lora_B" in name)) for name, tensor in tensors.items() if tensor.ndim == 2}
    save_file(
        {name: each.clone() for name, each in (tensors | flipped).items()}, tmp_path / "adapter_model.safetensors"
    )
    assert torch.equal(merged(1), expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_table_that_it_brings_replaces_both_of_a_tied_model(tmp_path):
    trained_on, base = (save_checkpoint(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    adapter = save_adapter(trained_on, tmp_path / "adapter", **FORMS["embedding"])
    logits = our_logits(base, CpuKernels(1), adapter=adapter)
    torch.testing.assert_close(logits, peft_logits(base, adapter), atol=3e-4, rtol=0)

    edit_json(Path(adapter, "adapter_config.json"), {"ensure_weight_tying": True})
    with pytest.raises(ConfigError, match="ensure_weight_tying"):
        our_logits(base, CpuKernels(1), adapter=adapter)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("base_rows", "rows", "is_tied", "form"),
    [
        (VOCAB_SIZE, VOCAB_SIZE + 2, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (VOCAB_SIZE, VOCAB_SIZE + 6, True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (VOCAB_SIZE, VOCAB_SIZE + 2, True, {"trainable_token_indices": [VOCAB_SIZE, VOCAB_SIZE + 1]}),
        (VOCAB_SIZE + 30, VOCAB_SIZE + 2, False, {}),
        (VOCAB_SIZE + 30, None, False, {"trainable_token_indices": [VOCAB_SIZE, VOCAB_SIZE + 1]}),
    ],
)
def test_added_tokens_come_with_its_tokenizer(tmp_path, base_rows, rows, is_tied, form):
    base = save_checkpoint(tmp_path / "base", vocab_size=base_rows, tie_word_embeddings=is_tied)
    adapter = save_adapter(base, tmp_path / "adapter", rows=rows, target_modules=["q_proj"], **form)
    settings = {"model": base, "adapter": adapter, "precision": "fp32"}
    if rows and rows > base_rows:
        with pytest.raises(ConfigError, match=f"adds {rows - base_rows} tokens, but no tokenizer.json"):
            Engine(settings)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<red>", "<blue>"])
    tokenizer.save_pretrained(adapter)

    prompt = "A <red> and a <blue> one"
    token_ids = torch.tensor(tokenizer.encode(prompt))
    model = PeftModel.from_pretrained(resized(AutoModelForCausalLM.from_pretrained(base), rows), adapter)
    expected = model(token_ids[None]).logits[0, :-1].log_softmax(1).gather(1, token_ids[1:, None]).flatten()
    with Engine(settings, base) as engine:
        reply = engine.generate(prompt=prompt, max_tokens=3, echo=True, logprobs=True, logit_bias={VOCAB_SIZE: 100})
    assert reply.text.endswith("<red><red><red>")
    assert [entry.logprob for entry in reply.prompt_logprobs[1:]] == pytest.approx(expected.tolist(), abs=3e-4)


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
        ({"init_lora_weights": "astra"}, "'astra', which may have changed the base model's weights"),
        ({"init_lora_weights": "a later method"}, "init_lora_weights 'a later method'"),
        ({"target_parameters": ["up_proj"]}, "target_parameters"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"use_qalora": True}, "use_qalora"),
        ({"lora_gain": 2}, "sets lora_gain to 2"),
        ({"use_dora": True}, "use_dora True"),
        ({"target_modules": ["q_proj"]}, "v_proj.*leaves it out"),
        ({"layers_to_transform": [0]}, r"layers\.1.*leaves it out"),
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
