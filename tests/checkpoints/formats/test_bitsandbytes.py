"""Checkpoints that bitsandbytes wrote, against transformers running them with bitsandbytes."""

import json
from pathlib import Path

import pytest
import torch
from transformers import BitsAndBytesConfig

from specdec import Engine
from specdec.checkpoints.formats.bitsandbytes import quantize_nf4, quantize_nf4_columns
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from tests.models.test_models import TOKEN_IDS, our_logits, their_logits
from tests.replies import content
from tests.tiny_models import load_dequantized, save_checkpoint, save_quantized

FORMS = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "fp4": {"bnb_4bit_quant_type": "fp4"},
    "nf4, double, some dense": {
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp", "model.layers.1.self_attn.k_proj"],
    },
    "fp4, double, stored as bf16": {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
}


def distance(logits, expected):
    return (logits - expected).norm() / expected.norm()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [96, 100])
def test_logits_are_close_to_those_of_transformers(tmp_path, form, width):
    original = save_checkpoint(tmp_path / "original", "qwen2", intermediate_size=width)
    folder = save_quantized(original, tmp_path / "quantized", **FORMS[form])
    expected = load_dequantized(folder)(TOKEN_IDS[None]).logits[0]
    assert (
        distance(our_logits(folder, CpuKernels(2), None), expected)
        < 0.04
        < distance(their_logits(original), expected) / 4
    )


def test_nf4_on_load_equals_a_checkpoint_saved_as_nf4(verifier, tmp_path):
    folder = save_quantized(verifier, tmp_path, **FORMS["nf4"])
    assert torch.equal(our_logits(verifier, CpuKernels(2), "nf4"), our_logits(folder, CpuKernels(2), "nf4"))


@pytest.mark.parametrize("role", ["verifier", "drafter", "both"])
def test_a_checkpoint_serves_in_either_role(verifier, tmp_path, role):
    folder = save_quantized(verifier, tmp_path, **FORMS["nf4, double, some dense"])
    request = {"prompt": "Once", "max_tokens": 40, "ignore_eos": True, "seed": 0, "logprobs": True}
    with Engine(
        *{"verifier": (folder, verifier), "drafter": (verifier, folder), "both": (folder, "self")}[role]
    ) as engine:
        drafted, plain = (engine.generate(**request, speculation=mode) for mode in ("drafter", "off"))
    assert content(drafted) == content(plain)
    assert drafted.specdec.accepted_tokens > 5


def test_another_precision_and_8_bit_checkpoints_are_refused(verifier, tmp_path):
    folder = save_quantized(verifier, tmp_path, **FORMS["fp4"])
    with pytest.raises(ConfigError, match="quantised as fp4 already, so leave out `precision: w4a8`"):
        Engine({"model": folder, "precision": "w4a8"})
    path, eight_bits = Path(folder) / "config.json", BitsAndBytesConfig(load_in_8bit=True).to_dict()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": eight_bits}))
    with pytest.raises(ConfigError, match="8-bit bitsandbytes"):
        Engine(folder)


@pytest.mark.parametrize("width", [192, 160])
@pytest.mark.parametrize("columns", [slice(None), slice(0, 96), slice(96, 160), slice(64, 128)])
def test_a_ranks_columns_are_those_of_the_whole(width, columns):
    weight = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    own = quantize_nf4_columns(weight, columns, torch.device("cpu"))
    assert torch.equal(own.dense(), quantize_nf4(weight).dense()[:, columns])
