"""Turns a transformers config into an `Architecture`. What the decoder cannot run faithfully is refused."""

from dataclasses import replace
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families import gemma3, gemma4, gpt_oss, granite, llama, qwen3, qwen3_5, video
from specdec.architectures.families.declared import DeclaredConfig
from specdec.architectures.keys import require_one_of

# By `model_type`.
TEXT_FAMILIES = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.mistral,
    "ministral3": llama.ministral3,
    "qwen2": llama.qwen2,
    "smollm3": llama.smollm3,
    "phi3": llama.phi3,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "qwen3": qwen3.qwen3,
    "qwen3_moe": qwen3.qwen3,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5,
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "gpt_oss": gpt_oss.gpt_oss,
}
VIDEO_FAMILIES = {
    "smolvlm": video.smolvlm,
    "llava_onevision": video.llava_onevision,
    "qwen2_5_vl": video.qwen2_5_vl,
    "qwen3_vl": video.qwen3_vl,
    "qwen3_vl_moe": video.qwen3_vl,
    "qwen3_5": video.qwen3_5,
    "qwen3_5_moe": video.qwen3_5,
    "gemma3": video.gemma3,
    "gemma4": video.gemma4,
    "gemma4_unified": video.gemma4,
    "mistral3": video.mistral3,
}
# With those that exist only within a video model.
_DECODERS = TEXT_FAMILIES | {
    "qwen2_5_vl_text": llama.qwen2,
    "qwen3_vl_text": qwen3.qwen3,
    "qwen3_vl_moe_text": qwen3.qwen3,
}


def describe_family(config: Any) -> Architecture:
    """Of a transformers config, apart from its quantisation."""
    text = config.text_config if config.model_type in VIDEO_FAMILIES else config
    require_one_of("text_config.model_type", text.model_type, *_DECODERS)
    decoder = DeclaredConfig(text)
    architecture = _DECODERS[text.model_type](decoder)
    decoder.refuse_unread_of_decoder("its config" if text is config else "its text_config", architecture)
    if text is not config:
        architecture = _with_vision(DeclaredConfig(config), architecture)
    return architecture


def _with_vision(config: DeclaredConfig, decoder: Architecture) -> Architecture:
    architecture = VIDEO_FAMILIES[config.model_type](config, decoder)
    architecture = replace(architecture, ties_embeddings=config.tie_word_embeddings, vision_family=config.model_type)
    config.refuse_unread_of_video_model()
    return architecture
