"""Reads a checkpoint's config into an `Architecture`. What the decoder cannot run faithfully is refused.

torch and transformers are imported where they are used, since a cached architecture needs neither.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from specdec.errors import ConfigError
from specdec.models.architecture import Architecture, Quantization
from specdec.models.disk_cache import load_or_compute
from specdec.models.families import gemma3, gemma4, gpt_oss, granite, llama, qwen3, qwen3_5, video
from specdec.models.families.common import require_one_of
from specdec.models.families.declared import DeclaredConfig
from specdec.models.files import model_folder, read_json

# By `model_type`.
TEXT_FAMILIES = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.mistral,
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
}
# With those that exist only within a video model.
_DECODERS = TEXT_FAMILIES | {
    "qwen2_5_vl_text": llama.qwen2,
    "qwen3_vl_text": qwen3.qwen3,
    "qwen3_vl_moe_text": qwen3.qwen3,
}


def read_architecture(model: str) -> Architecture:
    """Needs config.json alone."""
    folder = model_folder(model)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{model}: config.json is missing; for a GGUF model, name its file, or REPO:QUANT")
    try:
        # config.json may defer to a file for this version of transformers, such as config.5.0.0.json.
        return load_or_compute(Architecture, folder.glob("config*.json"), lambda: _read_config(folder))
    except (ConfigError, OSError, ValueError, KeyError, TypeError, AttributeError, StrictDataclassError) as error:
        raise ConfigError(f"{model}: {error}") from error


def _read_config(folder: Path) -> Architecture:
    from transformers import AutoConfig
    from transformers.integrations.heterogeneity import AmbiguousGlobalPerLayerAttributeError

    family = read_json(folder / "config.json").get("model_type")
    require_one_of("model_type", family, *TEXT_FAMILIES, *VIDEO_FAMILIES)
    try:
        return describe(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except AmbiguousGlobalPerLayerAttributeError as error:
        key = str(error).split()[0]
        raise ConfigError(f"its per_layer_config sets {key}, which is not supported") from error


def describe(config: Any) -> Architecture:
    """The architecture of a transformers config."""
    text = config.text_config if config.model_type in VIDEO_FAMILIES else config
    require_one_of("text_config.model_type", text.model_type, *_DECODERS)
    decoder = DeclaredConfig(text)
    architecture = _DECODERS[text.model_type](decoder)
    decoder.refuse_unread_of_decoder("its config" if text is config else "its text_config", architecture)
    if text is not config:
        architecture = _with_vision(DeclaredConfig(config), architecture)
    if of_gguf := getattr(config, "gguf_quantization", None):
        return replace(architecture, quantization=Quantization(**of_gguf), biased_modules=None)
    return replace(architecture, quantization=_quantization(config, architecture))


def _with_vision(config: DeclaredConfig, decoder: Architecture) -> Architecture:
    architecture = VIDEO_FAMILIES[config.model_type](config, decoder)
    architecture = replace(architecture, ties_embeddings=config.tie_word_embeddings, vision_family=config.model_type)
    config.refuse_unread_of_video_model()
    return architecture


def _quantization(config: Any, architecture: Architecture) -> Quantization | None:
    from specdec.models.formats.coverage import measure
    from specdec.models.formats.methods import describe_settings, find_settings

    settings = find_settings(config.to_dict())
    if not settings or (settings.get("quant_method") == "mxfp4" and config.model_type == "gpt_oss"):
        return None  # for MXFP4 its experts' specs say so, and the rest takes any precision
    return measure(architecture, *describe_settings(settings))
