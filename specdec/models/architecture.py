"""A checkpoint's config, reduced to what the decoder needs. What it cannot run faithfully is refused."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specdec.errors import ConfigError
from specdec.models.files import model_folder

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_VISION_FAMILIES = ("smolvlm", "llava_onevision", "qwen2_5_vl")
# "dynamic" and "longrope" change with a sequence's length, so a token would depend on how it was batched.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    norm_eps: float
    has_qk_norm: bool
    ties_embeddings: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    quantization: str | None = None  # of a bitsandbytes checkpoint: nf4 or fp4
    vision_family: str | None = None
    rope_sections: tuple[int, ...] | None = None  # M-RoPE: how many frequencies follow time, height and width

    def rotation_table(self, length: int) -> Tensor:
        """Each position's cosines, then its sines."""
        return self._rotations(np.arange(length)[:, None])

    def rotation_rows(self, positions: np.ndarray) -> Tensor:
        """Rows like those of `rotation_table`, for M-RoPE's positions [3, rows]."""
        sections = self.rope_sections or (len(self.rope_frequencies),)
        return self._rotations(positions[np.repeat(np.arange(len(sections)) % 3, sections)].T)

    def _rotations(self, positions: np.ndarray) -> Tensor:
        # The angles are fp32 products, as in training.
        angles = (positions.astype(np.float32) * np.array(self.rope_frequencies, np.float32)).astype(np.float64, "C")
        return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)]) * self.rope_scale).float()


def read_architecture(model: str) -> Architecture:
    folder = model_folder(model)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{model}: config.json is missing")
    try:
        family = PretrainedConfig.get_config_dict(folder)[0].get("model_type")
        _require_one_of("model_type", family, _FAMILIES + _VISION_FAMILIES)
        return describe(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except (ConfigError, OSError, ValueError, KeyError, StrictDataclassError) as error:
        raise ConfigError(f"{model}: {error}") from error


def describe(config: Any) -> Architecture:
    """The architecture of a transformers config."""
    if config.model_type in _VISION_FAMILIES:
        return _describe_video_model(config)
    rope = config.rope_parameters
    _require_one_of("rope_type", rope["rope_type"], _ROPE_TYPES)
    _require_one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    _require_one_of("hidden_act", config.hidden_act, ("silu",))

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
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
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        quantization=_quantization(config),
    )


def _describe_video_model(config: Any) -> Architecture:
    text, sections = config.text_config, None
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
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = settings.get("quant_method", "bitsandbytes")  # the oldest of its checkpoints do not say
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    name = "8-bit bitsandbytes" if method == "bitsandbytes" else method
    raise ConfigError(f"checkpoints quantised with {name} are not supported, only bitsandbytes NF4 and FP4")


def _context_length(config: Any) -> int:
    length, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        length = max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    # Within its window, sliding attention is full attention.
    return min(length, getattr(config, "sliding_window", None) or length)


def _require_one_of(key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise ConfigError(f"{key} {value!r} is not supported, only {', '.join(map(str, supported))}")
