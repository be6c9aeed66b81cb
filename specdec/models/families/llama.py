"""Llama, and the families that differ from it in a line."""

from typing import Any

from specdec.models.architecture import Architecture
from specdec.models.families.common import architecture, attention, layer, mlp, rope, windows


def llama(config: Any) -> Architecture:
    return architecture(config, [layer(attention(config), mlp(config))] * config.num_hidden_layers)


def mistral(config: Any) -> Architecture:
    """Also Qwen2. A block takes whatever biases the checkpoint holds."""
    return architecture(config, [layer(attention(config, window=window), mlp(config)) for window in windows(config)])


def smollm3(config: Any) -> Architecture:
    layers = []
    for index, window in enumerate(windows(config)):
        rotation = rope(config) if config.no_rope_layers[index] else None  # despite its name, 1 marks a layer with RoPE
        layers.append(layer(attention(config, rope=rotation, window=window), mlp(config)))
    return architecture(config, layers)


def phi3(config: Any) -> Architecture:
    """Also Phi-4."""
    rotation = rope(config, may_be_partial=True)
    mixers = [attention(config, rope=rotation, window=window, is_fused=True) for window in windows(config)]
    return architecture(config, [layer(mixer, mlp(config, is_fused=True)) for mixer in mixers])
