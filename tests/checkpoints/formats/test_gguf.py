"""What a GGUF file holds besides its weights and its tokenizer."""

import math
import os
from pathlib import Path

import pytest
import torch
from gguf import GGUFEndian
from transformers import AutoConfig

from specdec import Engine
from specdec.architectures.specs import AttentionSpec
from specdec.checkpoints.configs import describe
from specdec.checkpoints.formats.gguf.families import FAMILIES
from specdec.checkpoints.formats.gguf.metadata import Metadata
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.text.description import describe_model
from tests.checkpoints.formats.writers import save_gguf
from tests.families import FAMILIES as CONFIGS
from tests.models.test_models import our_logits, their_logits
from tests.tiny_models import VOCAB_SIZE, edit_json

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
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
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


def test_a_file_is_known_by_its_first_bytes(verifier, tmp_path, run):
    blob = save(verifier, tmp_path / f"sha256-{'ab' * 32}")  # as Ollama stores it
    assert torch.equal(our_logits(blob, CpuKernels(1)), our_logits(verifier, CpuKernels(1)))
    assert "is valid" in run("plan", blob)[1]


def test_a_replaced_file_is_read_anew(verifier, tmp_path):
    path = save(verifier, tmp_path / "tiny.gguf", metadata={"general.sampling.temp": 0.6})
    assert describe_model(path).generation_defaults == {"temperature": 0.6}
    before = os.stat(path)
    save(verifier, path, metadata={"general.sampling.temp": 0.3})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` may
    assert describe_model(path).generation_defaults == {"temperature": 0.3}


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
        ({"metadata": {"llama.block_count": None}}, "lacks llama.block_count"),
        ({"metadata": {"llama.block_count": 3}}, r"layers\.2\..* is missing"),
        ({"metadata": {"llama.block_count": 1}}, r"no use for the tensor model\.layers\.1"),
        ({"metadata": {"llama.feed_forward_length": 512}}, "but its config says"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 999}}, "eos_token_id is 999"),
        ({"metadata": {"tokenizer.ggml.merges": ["no pair"]}}, "inconsistent"),
        ({"endianess": GGUFEndian.BIG}, "byte order 'BIG'"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 4]}}, "head_count_kv differs between layers"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "partial_rotary_factor"),
        ({"tensors": {"rope_extra.weight": [1.0]}}, "rope_extra.weight"),
        ({"tensors": {"blk.0.attn_sinks.weight": [1.0] * 4}}, "attn_sinks"),
        ({"tensors": {"blk.0.attn_q_norm.weight": [1.0] * 16}}, "q_norm"),
        ({"tensors": {"blk.0.attn_q.scale": [2.0]}}, r"q(_proj)?\.scale"),
        ({"tensors": {"output.bias": [1.0] * VOCAB_SIZE}}, r"lm_head\.bias"),
        ({"tensors": {"rope_freqs.weight": [2.0] * 8}, "metadata": {"llama.rope.scaling.type": "yarn"}}, "rope_freqs"),
        ({"tensors": {"rope_freqs.weight": [2.0]}}, "rope_freqs"),
    ],
)
def test_what_cannot_be_served_is_named(original, tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Engine(save(original, tmp_path / "tiny.gguf", **options))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.something_new", 1),
        ("llama.hidden_activation", "gelu"),
        ("llama.attention.causal", False),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.scale", 0.1),
        ("llama.attention.sliding_window", 16),
        ("llama.attention.value_length", 8),
        ("llama.expert_count", 8),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("general.sampling.mirostat", 2),
        ("tokenizer.ggml.metaspace.prepend_scheme", "first"),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("tokenizer.ggml.something_new", "yes"),
        ("prism.hadamard.version", 1),
    ],
)
def test_a_key_that_may_change_the_reply_is_refused_by_name(verifier, tmp_path, key, value):
    with pytest.raises(ConfigError, match=key):
        describe_model(save(verifier, tmp_path / "tiny.gguf", metadata={key: value}))


def test_the_keys_of_published_files_change_nothing(verifier, tmp_path):
    metadata = {
        "general.name": "Tiny",
        "general.tags": ["text-generation"],
        "general.base_model.0.name": "Tinier",
        "general.file_type": 0,
        "general.quantization_version": 2,
        "quantize.imatrix.file": b"C:\\mod\xe8les\\imatrix.dat",
        "quantize.imatrix.chunks_count": 125,
        "split.count": 0,
        "publisher.quantized_at": "2025-01-01",
        "llama.vocab_size": VOCAB_SIZE,
        "llama.expert_count": 0,
        "llama.attention.causal": True,
        "llama.attention.head_count_kv": [2, 2],
        "llama.attention.key_length": 16,
        "llama.attention.value_length": 16,
        "llama.rope.dimension_count": 16,
        "llama.rope.scaling.finetuned": False,
        "tokenizer.ggml.scores": [0.0] * VOCAB_SIZE,
        "tokenizer.ggml.seperator_token_id": 1,
        "tokenizer.ggml.add_sep_token": False,
        "tokenizer.ggml.add_space_prefix": False,
    }
    plain = describe_model(save(verifier, tmp_path / "plain.gguf"))
    assert describe_model(save(verifier, tmp_path / "signed.gguf", metadata=metadata)) == plain


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"scale_linear": 4.0}, LINEAR),
        ({"scaling.factor": 4.0}, LINEAR),
        ({"scaling.factor": 4.0, "scale_linear": 2.0}, LINEAR),
        ({"scaling.type": "none", "scale_linear": 4.0}, {"rope_type": "default"}),
        ({"scaling.type": "linear", "scaling.factor": 0.0}, {"rope_type": "default"}),
        ({"scaling.type": "yarn", "scale_linear": 4.0}, YARN),
        (
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.attn_factor": 1.2},
            YARN | {"attention_factor": 1.2 * (1 + 0.1 * math.log(4))},
        ),
        ({"scaling.attn_factor": 1.2}, YARN | {"factor": 1.0, "attention_factor": 1.2}),
    ],
)
def test_rope_keys_mean_what_they_do_in_llama_cpp(copy, tmp_path, keys, rope):
    path = save(copy, tmp_path / "tiny.gguf", metadata={f"llama.rope.{key}": value for key, value in keys.items()})
    edit_json(copy / "config.json", {"rope_parameters": rope | {"rope_theta": 1e4}})
    torch.testing.assert_close(our_logits(path, CpuKernels(1)), their_logits(copy), atol=4e-4, rtol=0)


def test_a_files_sampling_keys_are_its_defaults(verifier, tmp_path):
    metadata = {"general.sampling.temp": -1.0, "general.sampling.top_k": 5, "tokenizer.ggml.suppress_tokens": [7]}
    description = describe_model(save(verifier, tmp_path / "tiny.gguf", metadata=metadata))
    assert description.generation_defaults == {"temperature": 0, "top_k": 5}
    assert description.suppressed_token_ids == (7,)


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
                "rope_factors_short.weight": PHI_ROPE["short_factor"],
                "rope_factors_long.weight": PHI_ROPE["long_factor"],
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
        return describe(config).blocks(AttentionSpec)[0].rope

    divisors = [1.0, 1.0, 1.0, 1.5, 4.0, 8.0, 8.0, 8.0]
    plain, scaled = rope_of({}), rope_of({"rope_freqs.weight": divisors})
    assert [a / b for a, b in zip(plain.frequencies, scaled.frequencies, strict=True)] == pytest.approx(divisors)
    assert scaled.scale == 1
