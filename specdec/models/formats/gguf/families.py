"""From llama.cpp's metadata and tensor names to transformers'."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdec.errors import ConfigError
from specdec.models.families.common import require_one_of

Config = dict[str, Any]


class Metadata(dict[str, Any]):
    """An architecture's own keys without their prefix, and its tensors of RoPE factors."""

    def __missing__(self, key: str) -> Any:
        raise ConfigError(f"its metadata lacks {key}")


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
        heads = metadata["attention.head_count"]
        config = {
            "model_type": self.model_type,
            "num_hidden_layers": metadata["block_count"],
            "max_position_embeddings": metadata["context_length"],
            "hidden_size": metadata["embedding_length"],
            "intermediate_size": metadata["feed_forward_length"],
            "num_attention_heads": heads,
            "num_key_value_heads": metadata.get("attention.head_count_kv", heads),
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


def _head_dim(metadata: Metadata) -> int:
    return metadata.get("attention.key_length") or metadata["embedding_length"] // metadata["attention.head_count"]


def _rope(metadata: Metadata) -> Config:
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    share = metadata.get("rope.dimension_count", _head_dim(metadata)) / _head_dim(metadata)
    if share != 1:
        rope["partial_rotary_factor"] = share
    length = metadata["context_length"]
    short_length = metadata.get("rope.scaling.original_context_length", length)
    # Llama 3's scaling comes as a divisor for each frequency, which LongRoPE can express.
    short_factors = metadata.get("rope_factors_short") or metadata.get("rope_freqs")
    if short_factors:
        return rope | {
            "rope_type": "longrope",
            "short_factor": short_factors,
            "long_factor": metadata.get("rope_factors_long", short_factors),
            "original_max_position_embeddings": short_length,
            "factor": length / short_length,
            "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
        }
    kind = metadata.get("rope.scaling.type", "none")
    require_one_of("rope.scaling.type", kind, "none", "linear", "yarn")
    if kind == "none":
        return rope
    rope |= {"rope_type": kind, "factor": metadata["rope.scaling.factor"]}
    return rope | {"original_max_position_embeddings": short_length} if kind == "yarn" else rope


def _llama(metadata: Metadata) -> Config:
    if metadata.get("expert_count"):
        raise ConfigError("Mixtral's experts are not supported")
    return {}


def _smollm3(metadata: Metadata) -> Config:
    pattern = metadata.get("attention.rope_pattern")
    return {"no_rope_layers": list(map(int, pattern))} if pattern else {}


def _phi3(metadata: Metadata) -> Config:
    length = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
    window = metadata.get("attention.sliding_window")
    return {"sliding_window": window or None, "original_max_position_embeddings": length}


def _granite(metadata: Metadata) -> Config:
    return {
        "attention_multiplier": metadata["attention.scale"],
        "embedding_multiplier": metadata["embedding_scale"],
        "residual_multiplier": metadata["residual_scale"],
        "logits_scaling": metadata["logit_scale"],
    }


def _granite_moe(metadata: Metadata) -> Config:
    experts = {"num_local_experts": metadata["expert_count"], "num_experts_per_tok": metadata["expert_used_count"]}
    return _granite(metadata) | experts


def _qwen3_moe(metadata: Metadata) -> Config:
    return {
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _gemma3(metadata: Metadata) -> Config:
    """The file does not hold the scale of the scores. As in llama.cpp, the 27B model is known by its depth."""
    num_layers = metadata["block_count"]
    window = metadata.get("attention.sliding_window")
    pattern = metadata.get("attention.sliding_window_pattern", 6)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(num_layers)]
    local_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10000.0)}
    even_share = metadata["embedding_length"] // metadata["attention.head_count"]
    return {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in pattern],
        "rope_parameters": {"full_attention": _rope(metadata), "sliding_attention": local_rope},
        "query_pre_attn_scalar": even_share if num_layers == 62 else _head_dim(metadata),
        "final_logit_softcapping": metadata.get("final_logit_softcapping"),
    }


# By `general.architecture`. Mistral's files call themselves llama.
FAMILIES = {
    "llama": Family("llama", _llama, pairs_channels=True),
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
