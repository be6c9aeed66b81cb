"""Models of any shape, with no download. They cost what real ones do, but say nothing about acceptance."""

import hashlib
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerFast

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import AttentionSpec, MlpSpec
from specdec.checkpoints.configs import describe
from specdec.checkpoints.tensors import TensorSource


class RandomWeights(TensorSource):
    """Qwen2's tensors in bf16, each drawn from its name when it is read."""

    name = "random weights"

    def __init__(self, architecture: Architecture | None, device: torch.device) -> None:
        """Without an architecture it lists nothing, and so suits any model that has no biases."""
        self.shapes = _tensor_shapes(architecture) if architecture else {}
        self._device = device

    def names(self) -> set[str]:
        return set(self.shapes)

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=self._device, dtype=torch.bfloat16)
        values *= shape[-1] ** -0.5  # so that products keep their inputs' size
        if "norm" in name:
            values += 1  # gains lie near 1
        return values

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shapes.get(name, ())

    def digest(self) -> str:
        return hashlib.sha256(repr((self.shapes, self._device.type)).encode()).hexdigest()


def save_random_checkpoint(config: PretrainedConfig, folder: Path, device: torch.device) -> None:
    weights = RandomWeights(describe(config), device)
    tensors = {name: weights.read(name, *shape).cpu() for name, shape in weights.shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config.save_pretrained(folder)
    save_numbering_tokenizer(folder, config.vocab_size)


def save_numbering_tokenizer(folder: Path, vocab_size: int) -> PreTrainedTokenizerFast:
    """It spells each token as its id."""
    vocabulary = {f"<{token_id}>": token_id for token_id in range(vocab_size)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, [])))
    tokenizer.save_pretrained(folder)
    return tokenizer


def _tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    hidden = architecture.hidden_size
    mlp = architecture.blocks(MlpSpec)[0].inner_size
    attention = architecture.blocks(AttentionSpec)[0]
    queries = attention.num_heads * attention.head_dim
    keys = attention.num_kv_heads * attention.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    for name, size in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
        layer |= {f"self_attn.{name}.weight": (size, hidden), f"self_attn.{name}.bias": (size,)}

    shapes = {
        f"model.layers.{i}.{name}": shape for i in range(len(architecture.layers)) for name, shape in layer.items()
    }
    shapes |= {"model.embed_tokens.weight": (architecture.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not architecture.ties_embeddings:
        shapes["lm_head.weight"] = (architecture.vocab_size, hidden)
    return shapes
