"""What a video model's config adds to that of its decoder."""

from dataclasses import replace
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.keys import require_one_of, unsupported
from specdec.architectures.specs import AttentionSpec
from specdec.errors import ConfigError

_GEMMA4_MAX_IMAGE_TOKENS = 1120  # the most that its processor can be set to


def smolvlm(config: Any, decoder: Architecture) -> Architecture:
    """It has an output layer of its own, without the factors and caps that these decoders put around theirs."""
    if config.text_config.model_type in ("granite", "granitemoe", "gemma4_text", "gemma4_unified_text"):
        raise unsupported("its text_config", "model_type", config.text_config.model_type)
    return decoder


def llava_onevision(config: Any, decoder: Architecture) -> Architecture:
    require_one_of("vision_feature_select_strategy", config.vision_feature_select_strategy, "full")
    require_one_of("vision_config.model_type", config.vision_config.model_type, "siglip_vision_model")
    return smolvlm(config, decoder)


def mistral3(config: Any, decoder: Architecture) -> Architecture:
    require_one_of("vision_feature_layer", config.vision_feature_layer, -1)
    require_one_of("vision_config.model_type", config.vision_config.model_type, "pixtral")
    return smolvlm(config, decoder)


def qwen2_5_vl(config: Any, decoder: Architecture) -> Architecture:
    """Each axis has a run of frequencies."""
    sections = _sections(config, [16, 24, 24], is_interleaved=False)
    head_dim = decoder.blocks(AttentionSpec)[0].head_dim
    if 2 * sum(sections) != head_dim:
        raise ConfigError(f"mrope_section {list(sections)} does not add up to half of head_dim {head_dim}")
    return _with_axes(decoder, [index % 3 for index, count in enumerate(sections) for _ in range(count)])


def qwen3_vl(config: Any, decoder: Architecture) -> Architecture:
    num_deepstack_layers = len(config.vision_config.deepstack_visual_indexes)
    return replace(_with_interleaved_axes(config, decoder, [24, 20, 20]), num_deepstack_layers=num_deepstack_layers)


def qwen3_5(config: Any, decoder: Architecture) -> Architecture:
    return _with_interleaved_axes(config, decoder, [11, 11, 10])


def gemma3(config: Any, decoder: Architecture) -> Architecture:
    require_one_of("vision_config.model_type", config.vision_config.model_type, "siglip_vision_model")
    decoder = decoder.with_attention(lambda spec: replace(spec, sees_whole_images=True))
    return replace(decoder, max_image_tokens=config.mm_tokens_per_image, media_token_id=0)


def gemma4(config: Any, decoder: Architecture) -> Architecture:
    if config.vision_config is None:
        raise ConfigError("vision_config is missing")
    sees_whole_images = any(spec.sees_whole_images for spec in decoder.blocks(AttentionSpec))
    max_image_tokens = _GEMMA4_MAX_IMAGE_TOKENS if sees_whole_images else 0
    return replace(decoder, max_image_tokens=max_image_tokens, media_token_id=config.text_config.pad_token_id)


def _with_interleaved_axes(config: Any, decoder: Architecture, default_sections: list[int]) -> Architecture:
    """The axes take the frequencies in turn. Once height or width has had its share, time takes its turns."""
    sections = _sections(config, default_sections, is_interleaved=True)
    head_dim = decoder.blocks(AttentionSpec)[0].head_dim
    axes = []
    for index in range(head_dim // 2):
        turn, axis = divmod(index, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return _with_axes(decoder, axes)


def _sections(config: Any, default: list[int], *, is_interleaved: bool) -> list[int]:
    parameters = config.text_config.rope_parameters
    require_one_of("mrope_interleaved", parameters.get("mrope_interleaved", is_interleaved), is_interleaved)
    return parameters.get("mrope_section", default)


def _with_axes(decoder: Architecture, axes: list[int]) -> Architecture:
    def follow_axes(spec: AttentionSpec) -> AttentionSpec:
        assert spec.rope
        return replace(spec, rope=replace(spec.rope, axes=tuple(axes[: len(spec.rope.frequencies)])))

    return decoder.with_attention(follow_axes)
