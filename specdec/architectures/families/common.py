"""What most families read from a transformers config in the same way."""

from typing import Any

from specdec.architectures.architecture import Architecture
from specdec.architectures.keys import Keys, require_one_of
from specdec.architectures.rope import Rope
from specdec.architectures.specs import AttentionSpec, BlockSpec, BranchSpec, LayerSpec, MlpSpec, ResidualSpec
from specdec.kernels.activation import GELU_TANH, SILU, Activation

_ACTIVATIONS = {"silu": SILU, "gelu_pytorch_tanh": GELU_TANH}
# What transformers reads for each `rope_type`. "dynamic" is missing: it changes with a sequence's length, so a token
# would depend on how it was batched.
_ROPE_KEYS = {
    "default": "",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor beta_fast beta_slow truncate mscale mscale_all_dim finetuned",
    "longrope": "factor attention_factor short_factor long_factor",
    "proportional": "factor",
}
_KEYS_OF_ANY_ROPE = "type rope_theta original_max_position_embeddings mrope_section mrope_interleaved"
_BIASES = {
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
}


def architecture(
    config: Any, layers: list[LayerSpec], *, also_biased: tuple[str, ...] = (), **particulars: Any
) -> Architecture:
    biased = [module for key, modules in _BIASES.items() if getattr(config, key, False) for module in modules]
    return Architecture(
        layers=tuple(layers),
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        context_length=_context_length(config),
        norm_eps=config.rms_norm_eps,
        ties_embeddings=getattr(config, "tie_word_embeddings", False),
        biased_modules=(*biased, *also_biased),
        **particulars,
    )


def layer(mixer: BlockSpec, *mlps: BlockSpec) -> LayerSpec:
    """Llama's: a norm before the attention, and another before the MLP. Several MLPs run side by side."""
    first = ResidualSpec((BranchSpec("input_layernorm", mixer),))
    second = ResidualSpec(tuple(BranchSpec("post_attention_layernorm", block) for block in mlps))
    return LayerSpec((first, second))


def attention(config: Any, **particulars: Any) -> AttentionSpec:
    fields: dict[str, Any] = {
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": _head_dim(config),
        "scale": _head_dim(config) ** -0.5,
    }
    if "rope" not in particulars:
        fields["rope"] = rope(config)
    return AttentionSpec(**fields | particulars)


def mlp(config: Any, *, is_fused: bool = False) -> MlpSpec:
    return MlpSpec(config.intermediate_size, activation(config), is_fused)


def activation(config: Any, key: str = "hidden_act") -> Activation:
    name = getattr(config, key)
    require_one_of(key, name, *_ACTIVATIONS)
    return _ACTIVATIONS[name]


def windows(config: Any) -> list[int | None]:
    """Each layer's. One that spans the whole context is none."""
    window = getattr(config, "sliding_window", None)
    if window and window >= _context_length(config):
        window = None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        require_one_of("layer_types", kind, "full_attention", "sliding_attention")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def rope(config: Any, layer_type: str | None = None, *, may_be_partial: bool = False, also_read: str = "") -> Rope:
    """In torch, to have transformers' bits."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = Keys(config.rope_parameters[layer_type] if layer_type else config.rope_parameters)
    kind = parameters["rope_type"]
    share = parameters.get("partial_rotary_factor", 1)
    require_one_of("rope_type", kind, *_ROPE_KEYS)
    neutral = dict.fromkeys(("factor", "attention_factor", "attn_factor"), 1)
    parameters.refuse_unread("its rope_parameters", f"{_KEYS_OF_ANY_ROPE} {_ROPE_KEYS[kind]} {also_read}", neutral)
    if layer_type:
        by_layer_type = Keys(config.rope_parameters)
        by_layer_type.refuse_unread("its rope_parameters", "full_attention sliding_attention", {"rope_type": "default"})
    if not may_be_partial and kind != "proportional":
        require_one_of("partial_rotary_factor", share, 1)
    if kind == "default":
        size = int(_head_dim(config) * share)
        return Rope(tuple((1 / parameters["rope_theta"] ** (torch.arange(0, size, 2) / size)).tolist()))

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind != "longrope":
        return Rope(tuple(frequencies.tolist()), scale)
    short_length = parameters["original_max_position_embeddings"]
    long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=short_length + 1, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), scale, None, tuple(long_frequencies.tolist()), short_length)


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _context_length(config: Any) -> int:
    length = config.max_position_embeddings
    parameters = config.rope_parameters
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        length = max(length, int(parameters["original_max_position_embeddings"] * parameters["factor"]))
    return length
