"""The decoder against transformers, and the checkpoints that it must refuse."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specdec import Engine
from specdec.checkpoints.files import model_folder
from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.kernels.formats import INTEGERS, format_of
from specdec.kernels.quantization import quantize_weights, rotate
from specdec.kernels.reference import ReferenceKernels
from specdec.models.segments import Segment, run_segments
from specdec.plan.checks import read_architectures
from specdec.precision import Precision
from specdec.worker.loading import load_verifier
from tests.families import FAMILIES as CURRENT_FAMILIES
from tests.tiny_models import VOCAB_SIZE, byte_tokenizer, edit_json, save_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHORT_WINDOW = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, odd sizes": ("llama", {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6}),
    "llama, linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama3 rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT_WINDOW}},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SHORT_WINDOW}}),
    "qwen3": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True}),
} | CURRENT_FAMILIES
TOKEN_IDS = torch.randint(VOCAB_SIZE, (90,), generator=torch.Generator().manual_seed(0))


def our_logits(folder, kernels, precision="fp32", **settings):
    config = ModelConfig(name="model", verifier={"model": folder, "precision": precision, **settings})
    decoder = load_verifier(config, read_architectures(config), kernels=kernels).runner.decoder
    shift, short_length = decoder.workspace.long_shift, decoder.architecture.short_length  # of LongRoPE
    positions = [position + shift * (position < short_length) for position in range(len(TOKEN_IDS))]
    segment = Segment(np.arange(len(TOKEN_IDS), dtype=np.int32), positions)
    return decoder.logits(run_segments(decoder, TOKEN_IDS.tolist(), [segment]))


def their_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(TOKEN_IDS[None]).logits[0].detach()


@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_fp32_logits_match_transformers(tmp_path, family, config):
    folder = save_checkpoint(tmp_path, family, **config)
    for kernels in CpuKernels(2), ReferenceKernels():
        # Logits reach 12, and transformers' own lie up to 1e-4 from those in fp64.
        torch.testing.assert_close(our_logits(folder, kernels), their_logits(folder), atol=4e-4, rtol=0)


@pytest.mark.parametrize(
    ("precision", "bound"), [("bf16", 0.03), ("w8a8", 0.08), ("w5a8", 0.08), ("w4a16", 0.08), ("w4a8", 0.08)]
)
def test_lower_precisions_match_transformers_on_the_rounded_weights(verifier, copy, precision, bound):
    tensors, precision = load_file(copy / "model.safetensors"), Precision(precision)
    for name, weight in tensors.items():
        if weight.ndim == 2 and precision.is_quantized:
            weight_format = format_of(precision if "proj" in name else precision.for_vocabulary)
            turn = rotate if "proj" in name and precision.is_rotated else torch.clone  # its own inverse
            tensors[name] = turn(quantize_weights(turn(weight), weight_format).dense().contiguous())
    save_file(tensors, copy / "model.safetensors")
    expected = their_logits(copy)
    assert 0 < (our_logits(verifier, CpuKernels(2), precision) - expected).norm() / expected.norm() < bound


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.006), (4, 0.09)])
def test_quantisation_loses_no_more_than_its_bits_must(bits, bound):
    weight = torch.randn(64, 500, generator=torch.Generator().manual_seed(0))
    assert (quantize_weights(weight, INTEGERS[bits]).dense() - weight).norm() / weight.norm() < bound


def test_a_checkpoint_in_several_files_loads(verifier, tmp_path):
    AutoModelForCausalLM.from_pretrained(verifier).save_pretrained(tmp_path, max_shard_size="50KB")
    byte_tokenizer().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert torch.equal(our_logits(str(tmp_path), CpuKernels(2)), our_logits(verifier, CpuKernels(2)))


def test_greedy_text_matches_transformers_on_smollm2():
    folder = model_folder(SMOLLM, with_weights=True)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    )
    with Engine({"model": SMOLLM, "precision": "fp32"}, {"model": SMOLLM, "precision": "w4a8"}) as engine:
        for question in "Why is the sky blue?", "Write a haiku about 달 🌙.":
            messages = [{"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            expected = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
            reply = engine.generate(messages, max_tokens=32, temperature=0, speculation="drafter")
            assert reply.token_ids == expected.tolist()
            assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
            assert reply.specdec.accepted_tokens > 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rot"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \(96, 64\)"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "no use for the tensor model.layers.1"),
    ],
)
def test_a_config_that_cannot_run_faithfully_is_refused_by_name(copy, change, named):
    edit_json(copy / "config.json", change)
    with pytest.raises(ConfigError, match=named):
        Engine(copy)


def test_missing_and_damaged_files_are_named(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"model\.safetensors is damaged"):
        Engine(copy)
    weights.rename(copy / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="pickled weights are never loaded"):
        Engine(copy)
    (copy / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=r"tokenizer\.json is missing"):
        Engine(copy)
    with pytest.raises(ConfigError, match="is not a folder"):
        Engine(copy / "nothing" / "here")


def test_the_fingerprint_follows_weights_and_precision_but_not_path_threads_or_drafter(verifier, drafter, copy):
    def fingerprint(*args, **settings):
        with Engine(*args, **settings) as engine:
            return engine.generate("Hi", max_tokens=1).system_fingerprint

    original = fingerprint(verifier)
    assert fingerprint({"model": str(copy), "threads": 3}, drafter, max_rows=9) == original
    assert fingerprint({"model": verifier, "precision": "w8a8"}) != original
    # Saved as transformers does, so that the weights are all that differs.
    tensors = load_file(copy / "model.safetensors")
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert fingerprint(copy) == original
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert fingerprint(copy) != original
