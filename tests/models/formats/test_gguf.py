"""What a GGUF file holds besides its weights."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from gguf import TokenType
from tokenizers import Tokenizer
from transformers import AutoConfig

from specdec import Engine
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.description import describe_model
from specdec.models.families import describe
from specdec.models.files import model_folder
from specdec.models.formats.gguf.families import FAMILIES, Metadata
from specdec.models.formats.gguf.tokenizer import build_tokenizer, end_token_ids
from specdec.models.specs import AttentionSpec
from tests.families import FAMILIES as CONFIGS
from tests.models.formats.writers import save_gguf
from tests.models.test_models import SMOLLM, our_logits

SHAPE = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
GRANITE = {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 1.5}
PHI_ROPE = CONFIGS["phi4"][1]["rope_parameters"]


def save(original, path, kind="F32", **options):
    return save_gguf(original, path, lambda _: kind, **options)[0]


def test_a_file_of_floats_answers_as_its_folder_does(verifier, tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(verifier, tmp_path / "tiny.gguf")
    options = "Hi", "--seed", 2, "--max-tokens", 20, "--precision", "w8a8", "--drafter", "none"
    assert run("generate", *options, "--model", "tiny.gguf") == run("generate", *options, "--model", verifier)
    save(verifier, tmp_path / "small.gguf", "Q8_0")
    plan = run("plan", "small.gguf")[1]
    assert "small.gguf in GGUF Q8_0" in plan
    assert "on the high nibbles" in plan


def test_a_replaced_file_is_read_anew(verifier, tmp_path):
    path = save(verifier, tmp_path / "tiny.gguf", metadata={"general.sampling.temp": 0.6})
    assert describe_model(path).generation_defaults == {"temperature": 0.6}
    save(verifier, path, metadata={"general.sampling.temp": 0.3})
    assert describe_model(path).generation_defaults == {"temperature": 0.3}


def test_it_needs_no_cache_folder(verifier, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert describe_model(save(verifier, tmp_path / "tiny.gguf")).tokenizer.end_token_ids == (1,)


def test_a_split_model_is_found_by_any_part(verifier, tmp_path):
    save(verifier, tmp_path / "tiny.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert torch.equal(our_logits(str(second), CpuKernels(1)), our_logits(verifier, CpuKernels(1)))
    third.unlink()
    with pytest.raises(ConfigError, match=f"{third.name} is missing"):
        Engine(str(first))


@pytest.mark.parametrize("size", [0, 3, 20, 300, 5000, -100_000, -1])
def test_a_truncated_file_says_so(verifier, tmp_path, size):
    path = Path(save(verifier, tmp_path / "tiny.gguf"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ConfigError, match="is not a GGUF file" if size in (0, 3) else "is damaged or incomplete"):
        Engine(str(path))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kind": "Q2_K"}, "type 'Q2_K' is not supported"),
        ({"architecture": "mamba"}, "architecture 'mamba' is not supported"),
        ({"metadata": {"general.type": "adapter"}}, "'adapter' is not supported"),
        ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, "'falcon' is not supported"),
        ({"metadata": {"llama.block_count": None}}, "lacks block_count"),
        ({"metadata": {"llama.block_count": 3}}, r"layers\.2\..* is missing"),
        ({"metadata": {"llama.block_count": 1}}, r"no use for the tensor model\.layers\.1"),
        ({"metadata": {"llama.feed_forward_length": 512}}, "but its config says"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 999}}, "inconsistent"),
    ],
)
def test_what_cannot_be_served_is_named(original, tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Engine(save(original, tmp_path / "tiny.gguf", **options))


@pytest.mark.parametrize(
    ("name", "architecture", "metadata"),
    [
        ("smollm3", "smollm3", {"attention.rope_pattern": [True, False], "rope.freq_base": 2e6}),
        ("granite", "granite", GRANITE),
        ("granite, experts", "granitemoe", GRANITE | {"expert_count": 8, "expert_used_count": 3}),
        ("qwen3, experts", "qwen3moe", {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 40}),
        ("phi3", "phi3", {"attention.sliding_window": 47}),
        (
            "phi4",
            "phi3",
            {
                "rope.dimension_count": 12,
                "rope.scaling.original_context_length": 64,
                "rope.scaling.attn_factor": math.sqrt(1 + math.log(4) / math.log(64)),
                "rope_factors_short": PHI_ROPE["short_factor"],
                "rope_factors_long": PHI_ROPE["long_factor"],
            },
        ),
        (
            "gemma3",
            "gemma3",
            {
                "attention.sliding_window": 20,
                "attention.sliding_window_pattern": 2,
                "rope.freq_base": 1e6,
                "rope.scaling.type": "linear",
                "rope.scaling.factor": 8.0,
            },
        ),
    ],
)
def test_metadata_gives_the_layers_of_its_familys_config(name, architecture, metadata):
    plain = FAMILIES["llama"].config(Metadata(SHAPE))
    del plain["model_type"], plain["rope_parameters"]
    model_type, particulars = CONFIGS[name]
    if name == "gemma3":
        particulars = particulars | {"query_pre_attn_scalar": 16}
    expected = describe(AutoConfig.for_model(model_type, **plain | particulars))
    found = describe(AutoConfig.for_model(**FAMILIES[architecture].config(Metadata(SHAPE | metadata))))
    assert (found.layers, found.logit_scale) == (expected.layers, expected.logit_scale)


def test_llama_3s_divisors_give_its_frequencies():
    def rope_of(metadata):
        config = AutoConfig.for_model(**FAMILIES["llama"].config(Metadata(SHAPE | metadata)))
        return describe(config).for_context(None).blocks(AttentionSpec)[0].rope

    divisors = [1.0, 1.0, 1.0, 1.5, 4.0, 8.0, 8.0, 8.0]
    plain, scaled = rope_of({}), rope_of({"rope_freqs": divisors})
    assert [a / b for a, b in zip(plain.frequencies, scaled.frequencies, strict=True)] == pytest.approx(divisors)
    assert scaled.scale == 1


def test_the_tokenizer_splits_text_as_the_original_does():
    theirs = Tokenizer.from_file(str(model_folder(SMOLLM) / "tokenizer.json"))
    tokens = list(map(theirs.id_to_token, range(theirs.get_vocab_size())))
    merges = json.loads(theirs.to_str())["model"]["merges"]
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [
            TokenType.CONTROL if index in theirs.get_added_tokens_decoder() else 1 for index in range(len(tokens))
        ],
        "merges": list(map(" ".join, merges)),
        "eos_token_id": 2,
    }
    text = "<|im_start|>In  2024,   12345 of them\n\n  7 didn't: 안녕 😊<|im_end|>"
    ours = build_tokenizer("llama", fields, None)
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.decode(ours.encode(text)) == text
    assert end_token_ids(fields) == [0, 2]


def test_a_sentencepiece_vocabulary_starts_with_its_first_token():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "ab", "▁ab"]
    fields = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 6, 6, 1, 1, 1, 1, 1], "bos_token_id": 1}
    tokenizer = build_tokenizer("llama", fields | {"scores": [0] * 5 + [-5, -4, -3, -1, -2]}, None)
    assert tokenizer.encode("ab bé") == [1, 9, 5, 7, 3, 4]
