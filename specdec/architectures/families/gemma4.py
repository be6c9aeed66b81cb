"""Gemma 4: Gemma 3's layer, with shared keys and per-layer embeddings in the small sizes, and experts in one.

The unified models have neither per-layer embeddings nor experts.
"""

import math
from dataclasses import replace
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import activation, architecture, attention, rope, windows
from specdec.architectures.families.gemma3 import sandwiched
from specdec.architectures.keys import require_one_of
from specdec.architectures.specs import BranchSpec, ExpertsSpec, LayerInputSpec, LayerSpec, MlpSpec, ResidualSpec


def gemma4(config: Any) -> Architecture:
    require_one_of("use_bidirectional_attention", config.use_bidirectional_attention, None, "vision")
    first_sharing_layer = config.num_hidden_layers - config.num_kv_shared_layers
    last_with_keys = {kind: index for index, kind in enumerate(config.layer_types[:first_sharing_layer])}
    require_one_of("layer_types before the shared layers", sorted(last_with_keys), sorted(set(config.layer_types)))

    is_unified = config.model_type == "gemma4_unified_text"
    layers = []
    for index, (kind, window) in enumerate(zip(config.layer_types, windows(config), strict=True)):
        own_config = config.of_layer(index, "head_dim", "num_key_value_heads")  # full layers have wider heads
        shares_keys = index >= first_sharing_layer
        mixer = attention(
            own_config,
            scale=1,
            rope=rope(own_config, kind),
            window=window,
            has_qk_norm=True,
            has_value_norm=True,
            values_are_keys=config.attention_k_eq_v and kind == "full_attention",
            kv_layer=last_with_keys[kind] if shares_keys else None,
            sees_whole_images=config.use_bidirectional_attention == "vision"
            and (is_unified or kind == "sliding_attention"),
        )
        residuals = sandwiched(mixer, *_mlps(config, shares_keys)) + _layer_input(config)
        layers.append(LayerSpec(residuals, scalar="layer_scalar"))
    return architecture(
        config, layers, embedding_scale=math.sqrt(config.hidden_size), logit_cap=config.final_logit_softcapping
    )


def _mlps(config: Any, shares_keys: bool) -> list[BranchSpec]:
    gelu = activation(config, "hidden_activation")
    factor = 2 if config.use_double_wide_mlp and shares_keys else 1
    dense = BranchSpec("pre_feedforward_layernorm", MlpSpec(factor * config.intermediate_size, gelu))
    if not hasattr(config, "enable_moe_block"):
        return [dense]
    experts = ExpertsSpec(
        config.num_experts,
        config.top_k_experts,
        config.moe_intermediate_size,
        activation=gelu,
        router="router.proj",
        each_expert="experts.{}",
        stacks=("experts.gate_up_proj", "experts.down_proj"),
        router_gain="router.scale",
        scales="router.per_expert_scale",
    )
    if not config.enable_moe_block:
        return [dense]
    return [
        replace(dense, post_norm="post_feedforward_layernorm_1"),
        BranchSpec("pre_feedforward_layernorm_2", experts, post_norm="post_feedforward_layernorm_2"),
    ]


def _layer_input(config: Any) -> tuple[ResidualSpec, ...]:
    input_vocab_size = getattr(config, "vocab_size_per_layer_input", None)
    if not getattr(config, "hidden_size_per_layer_input", 0):
        return ()
    require_one_of("vocab_size_per_layer_input", input_vocab_size, config.vocab_size)
    block = LayerInputSpec(config.hidden_size_per_layer_input, activation(config, "hidden_activation"))
    return (ResidualSpec((BranchSpec(None, block),), post_norm="post_per_layer_input_norm"),)
