"""IBM's Granite: Llama with four constant factors."""

from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import activation, architecture, attention, layer, mlp
from specdec.architectures.specs import BlockSpec, ExpertsSpec


def granite(config: Any) -> Architecture:
    return _with_factors(config, mlp(config))


def granite_moe(config: Any) -> Architecture:
    experts = ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        activation=activation(config),
        router="block_sparse_moe.router.layer",
        each_expert="block_sparse_moe.experts.{}",
        stacks=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    )
    return _with_factors(config, experts)


def _with_factors(config: Any, feed_forward: BlockSpec) -> Architecture:
    return architecture(
        config,
        [layer(attention(config, scale=config.attention_multiplier), feed_forward)] * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
