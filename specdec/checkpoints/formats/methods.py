"""The quantisation methods that a config.json may name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from specdec.architectures.keys import Keys
from specdec.checkpoints.formats import bitsandbytes, compressed, fp8, gptq
from specdec.checkpoints.formats.coverage import Described
from specdec.checkpoints.formats.scales import Shape, Tensors
from specdec.errors import ConfigError
from specdec.kernels.coded import Coded

Settings = dict[str, Any]  # a `quantization_config`


class Method(NamedTuple):
    describe: Callable[[Keys], Described]  # refuses what cannot be read
    decode: Callable[[Tensors, Shape, Settings], Coded | Tensor]
    inert_keys: str


_METHODS = {
    "bitsandbytes": Method(bitsandbytes.describe, bitsandbytes.decode_module, bitsandbytes.INERT_KEYS),
    "compressed-tensors": Method(compressed.describe, compressed.decode, compressed.INERT_KEYS),
    "awq": Method(gptq.describe_awq, gptq.decode_awq, gptq.INERT_KEYS),
    "gptq": Method(gptq.describe_gptq, gptq.decode_gptq, gptq.INERT_KEYS),
    "fp8": Method(fp8.describe, fp8.decode, fp8.INERT_KEYS),
    "fbgemm_fp8": Method(fp8.describe, fp8.decode, fp8.INERT_KEYS),
}


def find_settings(config: dict[str, Any]) -> Settings:
    """Empty if the model is not quantised."""
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def describe_settings(settings: Settings) -> Described:
    keys = Keys(settings)
    method = find_method(keys)
    try:
        described = method.describe(keys)
    except KeyError as error:
        raise ConfigError(f"its quantization_config lacks {error}") from None
    keys.refuse_unread("its quantization_config", method.inert_keys)
    return described


def find_method(settings: Settings) -> Method:
    name = settings.get("quant_method", "bitsandbytes")  # the oldest of its checkpoints do not say
    if name not in _METHODS:
        raise ConfigError(
            f"checkpoints quantised with {name} are not supported, only {', '.join(_METHODS)}, and gpt-oss's MXFP4"
        )
    return _METHODS[name]
