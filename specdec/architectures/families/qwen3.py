"""Qwen3, dense or with experts. Qwen3-VL's decoder is the same."""

from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import activation, architecture, attention, layer, mlp, windows
from specdec.architectures.specs import BlockSpec, ExpertsSpec
from specdec.kernels.activation import Weighting


def qwen3(config: Any) -> Architecture:
    mixers = [attention(config, window=window, has_qk_norm=True) for window in windows(config)]
    return architecture(config, [layer(mixer, _feed_forward(config, index)) for index, mixer in enumerate(mixers)])


def _feed_forward(config: Any, index: int) -> BlockSpec:
    if not hasattr(config, "num_experts"):
        return mlp(config)
    # Qwen3-VL's router always renormalises.
    weighting = Weighting.SOFTMAX_OF_CHOSEN if getattr(config, "norm_topk_prob", True) else Weighting.SOFTMAX_OF_ALL
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    dense, experts = mlp(config), ExpertsSpec(*sizes, weighting, activation(config))
    is_dense = [not experts.count, index in config.mlp_only_layers, (index + 1) % config.decoder_sparse_step]
    return dense if any(is_dense) else experts
