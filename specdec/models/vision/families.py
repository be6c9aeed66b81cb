"""Picks a model's vision family."""

from transformers import AutoConfig

from specdec.checkpoints.files import model_folder
from specdec.errors import ConfigError
from specdec.models.vision.family import VisionFamily
from specdec.models.vision.gemma3 import Gemma3
from specdec.models.vision.gemma4 import Gemma4
from specdec.models.vision.gemma4_unified import Gemma4Unified
from specdec.models.vision.llava_onevision import LlavaOnevision
from specdec.models.vision.mistral3 import Mistral3
from specdec.models.vision.qwen2_5_vl import QwenVl
from specdec.models.vision.qwen3_vl import Qwen3Vl
from specdec.models.vision.smolvlm import SmolVlm

_FAMILIES: dict[str, type[VisionFamily]] = {
    "smolvlm": SmolVlm,
    "llava_onevision": LlavaOnevision,
    "qwen2_5_vl": QwenVl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
    "qwen3_5": Qwen3Vl,
    "qwen3_5_moe": Qwen3Vl,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "mistral3": Mistral3,
}


def load_family(model: str) -> VisionFamily:
    config = AutoConfig.from_pretrained(model_folder(model), trust_remote_code=False)
    if config.model_type not in _FAMILIES:
        raise ConfigError(f"{model} is not a video model")
    return _FAMILIES[config.model_type](model, config)
