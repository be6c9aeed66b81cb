"""Gemma 3: norms on both sides of each block, and five sliding layers for each full one."""

import math
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import activation, architecture, attention, rope, windows
from specdec.architectures.keys import require_one_of
from specdec.architectures.specs import AttentionSpec, BranchSpec, LayerSpec, MlpSpec, ResidualSpec


def gemma3(config: Any) -> Architecture:
    for key in "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
        require_one_of(key, getattr(config, key) or None, None)
    mlp = MlpSpec(config.intermediate_size, activation(config, "hidden_activation"))
    scale = config.query_pre_attn_scalar**-0.5
    layers = []
    for kind, window in zip(config.layer_types, windows(config), strict=True):
        mixer = attention(config, scale=scale, rope=rope(config, kind), window=window, has_qk_norm=True)
        layers.append(LayerSpec(sandwiched(mixer, BranchSpec("pre_feedforward_layernorm", mlp))))
    return architecture(config, layers, gain_offset=1, embedding_scale=math.sqrt(config.hidden_size))


def sandwiched(mixer: AttentionSpec, *mlps: BranchSpec) -> tuple[ResidualSpec, ...]:
    first = ResidualSpec((BranchSpec("input_layernorm", mixer),), post_norm="post_attention_layernorm")
    return first, ResidualSpec(mlps, post_norm="post_feedforward_layernorm")
