"""Qwen3.5, dense or with experts: mostly recurrent layers, between a few of gated attention."""

from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import architecture, attention, layer, mlp, rope
from specdec.architectures.keys import require_one_of
from specdec.architectures.specs import BlockSpec, DeltaNetSpec, ExpertsSpec
from specdec.kernels.activation import Weighting


def qwen3_5(config: Any) -> Architecture:
    require_one_of("hidden_act", config.hidden_act, "silu")
    mixers: dict[str, BlockSpec] = {
        "full_attention": attention(config, rope=rope(config, may_be_partial=True), has_qk_norm=True, has_gate=True),
        "linear_attention": DeltaNetSpec(
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            config.linear_num_value_heads,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        ),
    }
    for kind in config.layer_types:
        require_one_of("layer_types", kind, *mixers)
    return architecture(config, [layer(mixers[kind], *_mlps(config)) for kind in config.layer_types], gain_offset=1)


def _mlps(config: Any) -> list[BlockSpec]:
    if config.model_type == "qwen3_5_text":
        return [mlp(config)]
    routed = ExpertsSpec(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    # The shared expert has a gate, which makes it a mixture of one.
    shared = ExpertsSpec(
        count=1,
        top_k=1,
        inner_size=config.shared_expert_intermediate_size,
        weighting=Weighting.SIGMOID,
        router="mlp.shared_expert_gate",
        each_expert="mlp.shared_expert",
    )
    return [routed, shared]
