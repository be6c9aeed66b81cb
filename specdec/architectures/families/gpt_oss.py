"""OpenAI's gpt-oss: attention with sinks, every other layer sliding, and experts in MXFP4."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import architecture, attention, layer, windows
from specdec.architectures.keys import Keys, require_one_of
from specdec.architectures.module_names import listed
from specdec.architectures.specs import ExpertsSpec
from specdec.kernels.activation import Activation


def gpt_oss(config: Any) -> Architecture:
    require_one_of("hidden_act", config.hidden_act, "silu")
    experts = ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        activation=Activation(slope=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1),
        router="mlp.router",
        is_interleaved=True,
    )
    is_mxfp4 = _mxfp4_modules(getattr(config, "quantization_config", None))
    layers = []
    for index, window in enumerate(windows(config)):
        own_experts = replace(experts, is_mxfp4=is_mxfp4(f"model.layers.{index}.mlp.experts"))
        layers.append(layer(attention(config, window=window, has_sinks=True), own_experts))
    return architecture(config, layers, also_biased=("router",))


def _mxfp4_modules(quantization_config: dict[str, Any] | None) -> Callable[[str], bool]:
    settings = Keys(quantization_config)
    if settings.get("quant_method") != "mxfp4":
        return lambda _: False
    is_left_out = listed(settings.get("modules_to_not_convert"))
    settings.refuse_unread("its quantization_config", "dequantize")
    return lambda module: not is_left_out([module])
