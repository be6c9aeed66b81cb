"""Writes a Qwen3 and its heads with random weights, in the shapes and layouts of the published ones."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from specdec.doctor.random_weights import save_numbering_tokenizer

Shape = dict[str, Any]  # a Qwen3's config
Sizes = dict[str, tuple[int, ...]]  # by tensor

QWEN3_4B: Shape = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}
TINY = QWEN3_4B | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 8,
    "head_dim": 8,
    "vocab_size": 64,
}
HEADS = ("EAGLE-3", "DFlash", "DSpark")
_EAGLE_VOCAB_SIZE = 32_000
_BLOCK_LAYERS = 5
_BLOCK_SETTINGS = {"mask_token_id": 1, "target_layer_ids": [1, 9, 17, 25, 33]}
_MARKOV_RANK = 256


def save_verifier(folder: Path, shape: Shape) -> str:
    hidden = shape["hidden_size"]
    sizes: Sizes = {"model.embed_tokens.weight": (shape["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    for index in range(shape["num_hidden_layers"]):
        sizes |= _layer(f"model.layers.{index}", shape, hidden, has_qk_norm=True)
    _save(folder, shape, sizes)
    save_numbering_tokenizer(folder, shape["vocab_size"])
    return str(folder)


def save_head(folder: Path, name: str, shape: Shape) -> str:
    hidden = shape["hidden_size"]
    sizes: Sizes = {"norm.weight": (hidden,)}
    if name == "EAGLE-3":
        num_outputs = min(_EAGLE_VOCAB_SIZE, shape["vocab_size"] // 2)
        config = {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": num_outputs}
        sizes |= _layer("midlayer", shape, 2 * hidden, has_qk_norm=False) | {"midlayer.hidden_norm.weight": (hidden,)}
        sizes |= {"fc.weight": (hidden, 3 * hidden), "lm_head.weight": (num_outputs, hidden), "d2t": (num_outputs,)}
        return _save(folder, shape | config, sizes)

    config = {"num_hidden_layers": _BLOCK_LAYERS, "block_size": 16, "dflash_config": _BLOCK_SETTINGS}
    sizes |= {"fc.weight": (hidden, _BLOCK_LAYERS * hidden), "hidden_norm.weight": (hidden,)}
    for index in range(_BLOCK_LAYERS):
        sizes |= _layer(f"layers.{index}", shape, hidden, has_qk_norm=True)
    if name == "DSpark":
        config |= {"block_size": 7, "markov_rank": _MARKOV_RANK, "projector_type": "dspark"}
        sizes |= {f"markov_head.markov_w{index}.weight": (shape["vocab_size"], _MARKOV_RANK) for index in (1, 2)}
        sizes |= {"confidence_head.proj.weight": (1, hidden + _MARKOV_RANK), "confidence_head.proj.bias": (1,)}
    return _save(folder, shape | config, sizes)


def _layer(prefix: str, shape: Shape, inputs: int, *, has_qk_norm: bool) -> Sizes:
    hidden = shape["hidden_size"]
    inner = shape["intermediate_size"]
    queries = shape["num_attention_heads"] * shape["head_dim"]
    keys = shape["num_key_value_heads"] * shape["head_dim"]
    modules: Sizes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    if has_qk_norm:
        modules |= {"self_attn.q_norm": (shape["head_dim"],), "self_attn.k_norm": (shape["head_dim"],)}
    return {f"{prefix}.{module}.weight": size for module, size in modules.items()}


def _save(folder: Path, config: Shape, sizes: Sizes) -> str:
    """A file for each tensor, so that those of one size can be drawn once. Loaded, each has its own memory."""
    folder.mkdir()
    draw = cache(_draw)
    files = {name: f"{index}.safetensors" for index, name in enumerate(sizes)}
    for name, size in sizes.items():
        save_file({name: torch.zeros(size, dtype=torch.int64) if name == "d2t" else draw(size)}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _draw(size: tuple[int, ...]) -> Tensor:
    if len(size) == 1:
        return torch.ones(size, dtype=torch.bfloat16)
    bound = (3 / size[1]) ** 0.5  # so that products keep their inputs' size
    return torch.empty(size, dtype=torch.bfloat16).uniform_(-bound, bound, generator=torch.Generator().manual_seed(0))
