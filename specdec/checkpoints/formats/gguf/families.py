"""From llama.cpp's metadata and tensor names to transformers'. Older keys and defaults are llama.cpp's too."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdec.checkpoints.formats.gguf.metadata import Metadata
from specdec.errors import ConfigError

Config = dict[str, Any]

# Tensors with a divisor for each frequency. A family reads them as keys of its metadata.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_GLOBAL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _plain(_: Metadata) -> Config:
    return {}


class Family(NamedTuple):
    model_type: str
    particulars: Callable[[Metadata], Config] = _plain
    layer_names: Mapping[str, str] = {}  # where they differ from Llama's
    pairs_channels: bool = False  # of its queries and keys, for the rotation
    norm_excess: float = 0

    def config(self, metadata: Metadata) -> Config:
        heads = metadata.size("attention.head_count")
        metadata.one_of("attention.value_length", _head_dim(metadata))
        config = {
            "model_type": self.model_type,
            "num_hidden_layers": metadata["block_count"],
            "max_position_embeddings": metadata["context_length"],
            "hidden_size": metadata["embedding_length"],
            "intermediate_size": metadata.size("feed_forward_length"),
            "num_attention_heads": heads,
            "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
            "head_dim": _head_dim(metadata),
            "rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"],
            "rope_parameters": _rope(metadata),
        }
        return config | self.particulars(metadata)

    def tensor_name(self, name: str) -> str:
        """A stack of experts has `{}` for their numbers. A name that no block knows stays, and is refused on load."""
        match name.split("."):
            case ["blk", layer, module, kind]:
                return f"model.layers.{layer}.{(_LAYER_NAMES | dict(self.layer_names)).get(module, module)}.{kind}"
            case [module, kind] if module in _GLOBAL_NAMES:
                return f"{_GLOBAL_NAMES[module]}.{kind}"
        return name


def _even_share(metadata: Metadata) -> int:
    return metadata["embedding_length"] // metadata.size("attention.head_count")


def _head_dim(metadata: Metadata) -> int:
    return metadata.get("attention.key_length") or _even_share(metadata)


def _trained_length(metadata: Metadata) -> int:
    return metadata.get("rope.scaling.original_context_length") or metadata["context_length"]


def _rope(metadata: Metadata) -> Config:
    # The second key is Ollama's.
    base = metadata.get("rope.freq_base", metadata.get("rope.global.freq_base", 10000.0))
    kind = metadata.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear")) or 1.0
    short_length = _trained_length(metadata)
    if kind == "yarn":
        scale = metadata.get("rope.scaling.attn_factor", 1.0) * (0.1 * math.log(max(factor, 1)) + 1)
        yarn = {"factor": factor, "original_max_position_embeddings": short_length, "attention_factor": scale}
        return _plain_rope(metadata, base) | yarn | {"rope_type": "yarn"}
    factor = 1.0 if kind == "none" else factor
    if divisors := _divisors(metadata, "rope_freqs.weight"):  # Llama 3's
        return _slowed_rope(metadata, base, factor, divisors, divisors)
    short, long = _divisors(metadata, "rope_factors_short.weight"), _divisors(metadata, "rope_factors_long.weight")
    return _slowed_rope(metadata, base, factor, short, long)


def _rotated_channels(metadata: Metadata) -> int:
    return metadata.get("rope.dimension_count", _head_dim(metadata))


def _divisors(metadata: Metadata, name: str) -> list[float] | None:
    divisors = metadata.get(name)
    if divisors and len(divisors) != (count := _rotated_channels(metadata) // 2):
        raise ConfigError(f"{name} has {len(divisors)} values for {count} frequencies")
    return divisors


def _slowed_rope(
    metadata: Metadata,
    base: float,
    factor: float = 1,
    short: list[float] | None = None,
    long: list[float] | None = None,
) -> Config:
    """Each frequency is divided by `factor`, and by its own divisor for a short or a long sequence."""
    rope = _plain_rope(metadata, base)
    scale = metadata.get("rope.scaling.attn_factor", 1.0)
    if not short and not long and scale == 1:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    ones = [1.0] * (_rotated_channels(metadata) // 2)
    length = metadata["context_length"]
    short_length = length if short == long else _trained_length(metadata)
    return rope | {
        "rope_type": "longrope",
        "short_factor": [factor * divisor for divisor in short or ones],
        "long_factor": [factor * divisor for divisor in long or ones],
        "original_max_position_embeddings": short_length,
        "factor": length / short_length,
        "attention_factor": scale,
    }


def _plain_rope(metadata: Metadata, base: float) -> Config:
    rope = {"rope_type": "default", "rope_theta": base}
    share = _rotated_channels(metadata) / _head_dim(metadata)
    return rope if share == 1 else rope | {"partial_rotary_factor": share}


def _smollm3(metadata: Metadata) -> Config:
    pattern = metadata.get("attention.rope_pattern")
    return {"no_rope_layers": list(map(int, pattern))} if pattern else {}


def _phi3(metadata: Metadata) -> Config:
    """The window applies, as in training. llama.cpp has it switched off for now."""
    window = metadata.get("attention.sliding_window")
    return {"sliding_window": window or None, "original_max_position_embeddings": _trained_length(metadata)}


def _granite(metadata: Metadata) -> Config:
    metadata.one_of("rope.scaling.finetuned", True)  # here it means that the layers have RoPE
    return _granite_factors(metadata)


def _granite_factors(metadata: Metadata) -> Config:
    return {
        "attention_multiplier": metadata.get("attention.scale") or _head_dim(metadata) ** -0.5,
        "embedding_multiplier": metadata.get("embedding_scale") or 1.0,
        "residual_multiplier": metadata.get("residual_scale") or 1.0,
        "logits_scaling": metadata["logit_scale"],
    }


def _granite_moe(metadata: Metadata) -> Config:
    return _granite_factors(metadata) | {
        "num_local_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata.size("expert_used_count"),
    }


def _qwen3_moe(metadata: Metadata) -> Config:
    top_k = metadata.size("expert_used_count")
    width = metadata.size("expert_feed_forward_length", 0) or metadata.size("feed_forward_length") // top_k
    return {
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def _gemma3(metadata: Metadata) -> Config:
    """The file does not hold the scale of the scores. As in llama.cpp, the 27B model is known by its depth."""
    num_layers = metadata["block_count"]
    window = metadata.get("attention.sliding_window")
    pattern = metadata.get("attention.sliding_window_pattern", 6)
    if not isinstance(pattern, list):
        pattern = [not pattern or (index + 1) % pattern for index in range(num_layers)]
    # The second key is Ollama's.
    local_base = metadata.get("rope.freq_base_swa", metadata.get("rope.local.freq_base", 10000.0))
    return {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in pattern],
        "rope_parameters": {"full_attention": _rope(metadata), "sliding_attention": _slowed_rope(metadata, local_base)},
        "query_pre_attn_scalar": _even_share(metadata) if num_layers == 62 else _head_dim(metadata),
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
    }


# By `general.architecture`. Mistral's files call themselves llama.
FAMILIES = {
    "llama": Family("llama", pairs_channels=True),
    "smollm3": Family("smollm3", _smollm3, pairs_channels=True),
    "granite": Family("granite", _granite, pairs_channels=True),
    "granitemoe": Family(
        "granitemoe", _granite_moe, {"ffn_gate_inp": "block_sparse_moe.router.layer"}, pairs_channels=True
    ),
    "phi3": Family("phi3", _phi3, {"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen3moe": Family("qwen3_moe", _qwen3_moe),
    "gemma3": Family("gemma3_text", _gemma3, _GEMMA_NAMES, norm_excess=1),
}
