"""A checkpoint loads only if all that may change its arithmetic is understood."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from specdec import Engine
from specdec.architectures.families import TEXT_FAMILIES, VIDEO_FAMILIES
from specdec.checkpoints.configs import read_architecture
from specdec.checkpoints.sources import open_tensors
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.models.vision.tower import load_tower
from specdec.precision import Precision
from tests.checkpoints.formats.test_formats import compressed

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LABELS = {
    "_name_or_path": "someone/model",
    "auto_map": {"AutoConfig": "configuration.Config"},
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
    "unsloth_fixed": True,
    "llamafactory_version": "0.9",
    "is_llama_config": True,
    "rope_interleaved": False,
    "use_mrope": False,
    "lm_head_bias": False,
    "sep_token_id": 3,
    "gradient_checkpointing": True,
    "use_flash_attention_2": True,
    "hidden_dropout_prob": 0.1,
    "weight_decay": 0.01,
    "training_args": {"epochs": 3},
    "global_step": 900,
    "max_sequence_length": 256,
    "repository": "where it came from",
    "attn_logit_softcapping": None,
}


@pytest.fixture
def read(tmp_path):
    def read(family, changes=(), part=None):
        """The architecture of a family's default config, with changes to it or to one of its parts."""
        needed = {"vision_config": {}} if family in ("gemma4", "gemma4_unified") else {}
        config = json.loads(AutoConfig.for_model(family, **needed).to_json_string())
        (config[part] if part else config).update(changes)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_architecture(str(tmp_path))

    return read


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VIDEO_FAMILIES])
def test_labels_pass_and_an_unknown_factor_is_refused_in_every_part(read, family):
    expected = read(family)
    for part in (None, "text_config", "vision_config") if family in VIDEO_FAMILIES else [None]:
        labels = {key: value for key, value in LABELS.items() if part != "vision_config" or "rope" not in key}
        assert read(family, labels, part) == expected
        with pytest.raises(ConfigError, match=f"its {part or 'config'} sets query_gain to 2.5"):
            read(family, {"query_gain": 2.5}, part)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "embedding_multiplier", 12.0),
        ("llama", "scale_factor", 4),
        ("llama", "norm_type", "layernorm"),
        ("llama", "position_embedding_type", "alibi"),
        ("llama", "rope_interleaved", True),
        ("llama", "scale_attn_weights", False),
        ("llama", "is_causal", False),
        ("llama", "attention_chunk_size", 16),
        ("llama", "sliding_window", 16),
        ("llama", "use_qk_norm", True),
        ("llama", "skip", [3, 4]),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qwen3", "use_qk_norm", False),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 16}),
        ("mistral", "mlp_bias", True),
        ("mistral", "use_sliding_window", False),
        ("phi3", "interpolate_factor", 2),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("gpt_oss", "experts_per_token", 1),
        ("gpt_oss", "hidden_act", "relu"),
        ("qwen3_vl", "rms_norm_eps", 0.1),
        ("qwen2_5_vl", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_by_name(read, family, key, value):
    with pytest.raises(ConfigError, match=key):
        read(family, {key: value})


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 2}),
        ("llama", {"sliding_window": 2048, "layer_types": ["full_attention"] * 32}),
        ("phi3", {"attention_bias": False, "full_attn_mod": 1, "interpolate_factor": 1}),
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("qwen3_5_text", {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}),
        ("gemma3_text", {"sliding_window_pattern": 6, "cache_implementation": "hybrid"}),
        ("gpt_oss", {"experts_per_token": 4, "initial_context_length": 4096}),
        ("llava_onevision", {"ignore_index": -100, "use_image_newline_parameter": True}),
        ("qwen2_5_vl", {"hidden_size": 8192, "rope_theta": 1e6, "rope_scaling": {"type": "mrope"}}),
    ],
)
def test_a_key_that_says_what_is_done_anyway_passes(read, family, changes):
    assert read(family, changes) == read(family)


@pytest.mark.parametrize(
    ("family", "part", "parameters", "named"),
    [
        ("llama", None, YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ("qwen3", None, YARN | {"attn_factor": 0.9}, "attn_factor"),
        ("llama", None, {"rope_type": "default", "factor": 4.0}, "factor"),
        ("llama", None, {"rope_type": "linear", "factor": 4.0, "beta_fast": 16}, "beta_fast"),
        ("gemma3_text", None, {"sliding_attention": {"rope_type": "default", "alpha": 3}}, "alpha"),
        ("qwen3_vl", "text_config", {"rope_type": "default", "mrope_interleaved": False}, "mrope_interleaved"),
    ],
)
def test_so_is_a_rope_parameter(read, family, part, parameters, named):
    with pytest.raises(ConfigError, match=named):
        read(family, {"rope_parameters": parameters}, part)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"dynamic": {".*mlp.*": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"dynamic": {".*mlp.*": {"zero_offset": 1}}}, "zero_offset"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "faulty pattern"),
        (GPTQ | {"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "fp8", "weight_shift": 2}, "weight_shift"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "codebook": "other"}, "codebook"),
        (compressed(num_bits=4, group_size=128, dynamic=True), "dynamic"),
        (compressed({"permutation": "random"}, num_bits=4, group_size=128), "permutation"),
    ],
)
def test_so_is_a_quantisation_setting(read, settings, named):
    with pytest.raises(ConfigError, match=named):
        read("llama", {"quantization_config": settings})


def add_tensor(folder, name, tensor):
    path = Path(folder, "model.safetensors")
    save_file({name: each.clone() for name, each in load_file(path).items()} | {name: tensor}, path)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.layers.0.self_attn.o_proj.bias", [64]),
        ("model.layers.0.mlp.down_proj.output_scale", [1]),
        ("norm.weight", [64]),
    ],
)
def test_so_is_a_tensor_that_the_config_does_not_provide_for(copy, name, shape):
    add_tensor(copy, name, torch.ones(shape))
    with pytest.raises(ConfigError, match=name):
        Engine(copy)


def test_so_is_one_in_a_vision_tower(video_model, tmp_path):
    folder = str(shutil.copytree(video_model("smolvlm"), tmp_path / "model"))
    add_tensor(folder, "model.connector.modality_projection.proj.bias", torch.ones(64))
    with pytest.raises(ConfigError, match=r"tower has no use for the tensor connector.*bias"):
        load_tower(folder, open_tensors(folder, read_architecture(folder)), CpuKernels(1), Precision.FP32)
