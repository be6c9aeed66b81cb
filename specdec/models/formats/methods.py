"""The quantisation methods that a config.json may name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from specdec.errors import ConfigError
from specdec.kernels.coded import Coded
from specdec.models.architecture import Quantization
from specdec.models.formats import bitsandbytes, compressed, fp8, gptq
from specdec.models.formats.scales import Shape, Tensors

Settings = dict[str, Any]  # a `quantization_config`


class Method(NamedTuple):
    describe: Callable[[Settings], Quantization]  # refuses what cannot be read
    decode: Callable[[Tensors, Shape, Settings], Coded | Tensor]


_METHODS = {
    "bitsandbytes": Method(bitsandbytes.describe, bitsandbytes.decode_module),
    "compressed-tensors": Method(compressed.describe, compressed.decode),
    "awq": Method(gptq.describe_awq, gptq.decode_awq),
    "gptq": Method(gptq.describe_gptq, gptq.decode_gptq),
    "fp8": Method(fp8.describe, fp8.decode),
    "fbgemm_fp8": Method(fp8.describe, fp8.decode),
}


def find_method(settings: Settings) -> Method:
    name = settings.get("quant_method", "bitsandbytes")  # the oldest of its checkpoints do not say
    if name not in _METHODS:
        raise ConfigError(
            f"checkpoints quantised with {name} are not supported, only {', '.join(_METHODS)}, and gpt-oss's MXFP4"
        )
    return _METHODS[name]
