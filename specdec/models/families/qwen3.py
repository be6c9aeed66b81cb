"""Qwen3, dense or with experts. Qwen3-VL's decoder is the same."""

from typing import Any

from specdec.kernels.activation import Weighting
from specdec.models.architecture import Architecture
from specdec.models.families.common import activation, architecture, attention, layer, mlp, windows
from specdec.models.specs import BlockSpec, ExpertsSpec


def qwen3(config: Any) -> Architecture:
    mixers = [attention(config, window=window, has_qk_norm=True) for window in windows(config)]
    return architecture(config, [layer(mixer, _feed_forward(config, index)) for index, mixer in enumerate(mixers)])


def _feed_forward(config: Any, index: int) -> BlockSpec:
    count = getattr(config, "num_experts", 0)
    if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return mlp(config)
    # Qwen3-VL's router always renormalises.
    renormalises = config.model_type != "qwen3_moe" or config.norm_topk_prob
    weighting = Weighting.SOFTMAX_OF_CHOSEN if renormalises else Weighting.SOFTMAX_OF_ALL
    return ExpertsSpec(count, config.num_experts_per_tok, config.moe_intermediate_size, weighting, activation(config))
