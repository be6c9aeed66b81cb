"""Picks a model's adapter."""

from transformers import AutoConfig

from specdec.errors import ConfigError
from specdec.models.files import model_folder
from specdec.models.vision.adapter import Adapter
from specdec.models.vision.llava_onevision import LlavaOnevision
from specdec.models.vision.qwen2_5_vl import QwenVl
from specdec.models.vision.smolvlm import SmolVlm

_ADAPTERS: dict[str, type[Adapter]] = {"smolvlm": SmolVlm, "llava_onevision": LlavaOnevision, "qwen2_5_vl": QwenVl}


def load_adapter(model: str) -> Adapter:
    config = AutoConfig.from_pretrained(model_folder(model), trust_remote_code=False)
    if config.model_type not in _ADAPTERS:
        raise ConfigError(f"{model} is not a video model")
    return _ADAPTERS[config.model_type](model, config)
