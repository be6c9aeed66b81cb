"""Reads a checkpoint's config into an `Architecture`. What the decoder cannot run faithfully is refused.

torch and transformers are imported where they are used, since a cached architecture needs neither.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from specdec.errors import ConfigError
from specdec.models.architecture import Architecture
from specdec.models.disk_cache import load_or_compute
from specdec.models.files import model_folder, read_json

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_VISION_FAMILIES = ("smolvlm", "llava_onevision", "qwen2_5_vl")
# "dynamic" and "longrope" change with a sequence's length, so a token would depend on how it was batched.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_architecture(model: str) -> Architecture:
    """Needs config.json alone."""
    folder = model_folder(model)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{model}: config.json is missing")
    try:
        # config.json may defer to a file for this version of transformers, such as config.5.0.0.json.
        return load_or_compute(Architecture, folder.glob("config*.json"), lambda: _read_config(folder))
    except (ConfigError, OSError, ValueError, KeyError, TypeError, StrictDataclassError) as error:
        raise ConfigError(f"{model}: {error}") from error


def _read_config(folder: Path) -> Architecture:
    from transformers import AutoConfig

    family = read_json(folder / "config.json").get("model_type")
    _require_one_of("model_type", family, _FAMILIES + _VISION_FAMILIES)
    return describe(AutoConfig.from_pretrained(folder, trust_remote_code=False))


def describe(config: Any) -> Architecture:
    """The architecture of a transformers config."""
    if config.model_type in _VISION_FAMILIES:
        return _describe_video_model(config)
    rope = config.rope_parameters
    _require_one_of("rope_type", rope["rope_type"], _ROPE_TYPES)
    _require_one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    _require_one_of("hidden_act", config.hidden_act, ("silu",))

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(config, head_dim)
    return Architecture(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        context_length=_context_length(config),
        norm_eps=config.rms_norm_eps,
        has_qk_norm=config.model_type == "qwen3",
        ties_embeddings=getattr(config, "tie_word_embeddings", False),
        rope_frequencies=frequencies,
        rope_scale=scale,
        quantization=_quantization(config),
    )


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    """The frequencies, and the factor on their cosines and sines. In torch, to have transformers' bits."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), scale


def _describe_video_model(config: Any) -> Architecture:
    text = config.text_config
    sections = None
    if config.model_type == "qwen2_5_vl":
        sections = tuple(text.rope_parameters.get("mrope_section", (16, 24, 24)))
    else:
        _require_one_of("text_config.model_type", text.model_type, _FAMILIES)
    if config.model_type == "llava_onevision":
        _require_one_of("vision_feature_select_strategy", config.vision_feature_select_strategy, ("full",))
        _require_one_of("vision_config.model_type", config.vision_config.model_type, ("siglip_vision_model",))
    decoder = describe(text)
    if sections and 2 * sum(sections) != decoder.head_dim:
        raise ConfigError(f"mrope_section {list(sections)} does not add up to half of head_dim {decoder.head_dim}")
    return replace(
        decoder,
        ties_embeddings=config.tie_word_embeddings,
        quantization=_quantization(config),
        vision_family=config.model_type,
        rope_sections=sections,
    )


def _quantization(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes")  # the oldest of its checkpoints do not say
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    name = "8-bit bitsandbytes" if method == "bitsandbytes" else method
    raise ConfigError(f"checkpoints quantised with {name} are not supported, only bitsandbytes NF4 and FP4")


def _context_length(config: Any) -> int:
    length = config.max_position_embeddings
    rope = config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        length = max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    # Within its window, sliding attention is full attention.
    return min(length, getattr(config, "sliding_window", None) or length)


def _require_one_of(key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise ConfigError(f"{key} {value!r} is not supported, only {', '.join(map(str, supported))}")
