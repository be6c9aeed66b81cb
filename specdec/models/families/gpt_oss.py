"""OpenAI's gpt-oss: attention with sinks, every other layer sliding, and experts in MXFP4."""

from typing import Any

from specdec.kernels.activation import Activation
from specdec.models.architecture import Architecture
from specdec.models.families.common import architecture, attention, layer, windows
from specdec.models.specs import ExpertsSpec


def gpt_oss(config: Any) -> Architecture:
    quantization = getattr(config, "quantization_config", None) or {}
    experts = ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        activation=Activation(slope=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1),
        router="mlp.router",
        is_interleaved=True,
        is_mxfp4=quantization.get("quant_method") == "mxfp4",
    )
    mixers = [attention(config, window=window, has_sinks=True) for window in windows(config)]
    return architecture(config, [layer(mixer, experts) for mixer in mixers])
