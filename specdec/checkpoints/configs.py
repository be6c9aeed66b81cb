"""Reads a checkpoint's config.json into an `Architecture`.

torch and transformers are imported where they are used, since a cached architecture needs neither.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from specdec.architectures.architecture import Architecture, Quantization
from specdec.architectures.families import TEXT_FAMILIES, VIDEO_FAMILIES, describe_family
from specdec.architectures.keys import require_one_of
from specdec.checkpoints.disk_cache import load_or_compute
from specdec.checkpoints.files import model_folder, read_json
from specdec.errors import ConfigError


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
    architecture = describe_family(config)
    if of_gguf := getattr(config, "gguf_quantization", None):
        return replace(architecture, quantization=Quantization(**of_gguf), biased_modules=None)
    return replace(architecture, quantization=_quantization(config, architecture))


def _quantization(config: Any, architecture: Architecture) -> Quantization | None:
    from specdec.checkpoints.formats.coverage import measure
    from specdec.checkpoints.formats.methods import describe_settings, find_settings

    settings = find_settings(config.to_dict())
    if not settings or (settings.get("quant_method") == "mxfp4" and config.model_type == "gpt_oss"):
        return None  # for MXFP4 its experts' specs say so, and the rest takes any precision
    return measure(architecture, *describe_settings(settings))
