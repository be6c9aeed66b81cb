"""Llama, and the families that differ from it in a line."""

from dataclasses import replace
from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.families.common import architecture, attention, layer, mlp, rope, windows


def llama(config: Any) -> Architecture:
    return architecture(config, [layer(attention(config), mlp(config))] * config.num_hidden_layers)


def mistral(config: Any, **particulars: Any) -> Architecture:
    layers = [layer(attention(config, window=window), mlp(config)) for window in windows(config)]
    return architecture(config, layers, **particulars)


def ministral3(config: Any) -> Architecture:
    """Past its original length, its queries grow with their position."""
    rotation = replace(
        rope(config, also_read="llama_4_scaling_beta max_position_embeddings"),
        query_growth=config.rope_parameters["llama_4_scaling_beta"],
        growth_span=config.rope_parameters["original_max_position_embeddings"],
    )
    layers = [layer(attention(config, rope=rotation, window=window), mlp(config)) for window in windows(config)]
    return architecture(config, layers)


def qwen2(config: Any) -> Architecture:
    return mistral(config, also_biased=("q_proj", "k_proj", "v_proj"))


def smollm3(config: Any) -> Architecture:
    layers = []
    usual_rotation = rope(config)
    for index, window in enumerate(windows(config)):
        rotation = usual_rotation if config.no_rope_layers[index] else None  # despite its name, 1 means RoPE
        layers.append(layer(attention(config, rope=rotation, window=window), mlp(config)))
    return architecture(config, layers)


def phi3(config: Any) -> Architecture:
    """Also Phi-4."""
    rotation = rope(config, may_be_partial=True)
    mixers = [attention(config, rope=rotation, window=window, is_fused=True) for window in windows(config)]
    return architecture(config, [layer(mixer, mlp(config, is_fused=True)) for mixer in mixers])
