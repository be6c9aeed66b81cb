"""Small configs with the features of each family's real ones. Windows are shorter than the tests' prompts."""

import torch
from safetensors.torch import load_file, save_file

from tests.tiny_models import VOCAB_SIZE, edit_json, save_checkpoint

_ALTERNATING = ["sliding_attention", "full_attention"]
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 1.5}
_PHI_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_PHI_ROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_GEMMA = {"head_dim": 16, "sliding_window": 20, "pad_token_id": None}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 6.0}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 24,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 4.0, "original_max_position_embeddings": 64}
_MINISTRAL_ROPE = _YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5, "mscale": 1.0}
_MINISTRAL_ROPE |= {"mscale_all_dim": 1.0, "factor": 64.0}

# By name: the `model_type`, and the config.
FAMILIES = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": None, "tie_word_embeddings": True}),
    "granite": ("granite", _GRANITE),
    "granite, experts": ("granitemoe", _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3}),
    "qwen3": ("qwen3", {"head_dim": 16, "num_hidden_layers": 3}),
    "qwen3, experts": ("qwen3_moe", _EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    "qwen3, some layers with experts": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 25}),
    "ministral": ("ministral", {"head_dim": 16, "sliding_window": 25, "layer_types": _ALTERNATING}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE, "max_position_embeddings": 2048}),
    "phi3": ("phi3", {"sliding_window": 47, "pad_token_id": None}),
    "phi4": ("phi3", {"rope_parameters": _PHI_ROPE, "original_max_position_embeddings": 64, "pad_token_id": None}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "layer_types": _ALTERNATING,
            "query_pre_attn_scalar": 200,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            },
        },
    ),
    "gemma4, small": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * _ALTERNATING,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4, large": (
        "gemma4_text",
        _GEMMA4
        | {
            "layer_types": _ALTERNATING,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 40,
        },
    ),
    "gemma4, unified": (
        "gemma4_unified_text",
        _GEMMA4 | {"layer_types": _ALTERNATING, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5, experts": ("qwen3_5_moe_text", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 72}),
    "gpt_oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "intermediate_size": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 20,
            "swiglu_limit": 2.0,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
}


def save_family(folder, name, **changes):
    model_type, config = FAMILIES[name]
    return save_checkpoint(folder, model_type, **config | changes)


def convert_to_mxfp4(folder):
    """Gives a gpt-oss checkpoint random experts, stored as the published ones are."""
    tensors, generator = load_file(f"{folder}/model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = tensors.pop(name).shape
        shape = count, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    edit_json(f"{folder}/config.json", {"quantization_config": {"quant_method": "mxfp4"}})
    return folder
