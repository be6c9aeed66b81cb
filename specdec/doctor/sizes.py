"""How large the problems are: real, small enough for any machine, or tiny enough for Triton's interpreter."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import Qwen2Config

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec
from specdec.checkpoints.configs import describe
from specdec.precision import Precision


def qwen2(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, head_dim: int, vocab: int) -> Any:
    return Qwen2Config.from_dict(
        {
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": mlp,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "vocab_size": vocab,
        }
    )


def _tower(layers: int, hidden: int, mlp: int, heads: int, out: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_heads": heads, "out_hidden_size": out}
    return sizes | {"depth": layers, "fullatt_block_indexes": list(range(7, layers, 8))}


@dataclass(frozen=True)
class Sizes:
    model: Any  # a transformers config, for whole steps
    engine_model: Any  # one that is quick to write to disk
    shapes: dict[str, Architecture]  # for single kernels
    experts: ExpertsSpec
    delta_net: DeltaNetSpec
    stacked_layers: int  # of one kind, that are timed together
    tower: dict[str, Any]  # Qwen2.5-VL's `vision_config`
    frame_sides: tuple[int, ...]
    precisions: tuple[Precision, ...]
    checked_rows: tuple[int, ...]  # each against `max_rows`
    timed_rows: tuple[int, ...]  # the first two are a decoding step's and a draft's
    max_rows: int
    prompt_length: int
    reply_length: int
    long_context: int
    cache_slots: int
    working_set: int  # timed products take turns over this many bytes of weights
    repeats: int


_7B = qwen2(28, 3584, 18944, 28, 4, 128, 152064)
_72B_QUARTER = qwen2(80, 8192, 7392, 16, 2, 128, 38016)
_SMALL = qwen2(2, 256, 704, 4, 2, 64, 2048)
_TINY = qwen2(1, 32, 32, 2, 1, 16, 48)

REAL = Sizes(
    model=_7B,
    engine_model=qwen2(4, 896, 4864, 14, 2, 64, 151936),
    shapes={"7B": describe(_7B), "72B/4": describe(_72B_QUARTER)},
    experts=ExpertsSpec(128, 8, 768),
    delta_net=DeltaNetSpec(16, 128, 32, 128, 4),
    stacked_layers=6,
    tower=_tower(32, 1280, 3420, 16, 3584),
    frame_sides=(448, 896),
    precisions=(Precision.BF16, Precision.W8A8, Precision.W4A16, Precision.W4A8, Precision.W4A4, Precision.FP32),
    checked_rows=(1, 5, 16, 40, 64, 100, 300),
    timed_rows=(1, 8, 16, 64),
    max_rows=2048,
    prompt_length=700,
    reply_length=48,
    long_context=25_000,
    cache_slots=4_500_000,  # so that a layer has more than 2^31 elements
    working_set=256 << 20,  # several times the L2 cache
    repeats=15,
)

SMALL = replace(
    REAL,
    model=_SMALL,
    engine_model=_SMALL,
    shapes={"small": describe(_SMALL)},
    experts=ExpertsSpec(8, 2, 128),
    stacked_layers=2,
    tower=_tower(2, 160, 320, 2, 256),
    max_rows=320,
    prompt_length=300,
    reply_length=16,
    long_context=1500,
    cache_slots=4000,
    working_set=1,
    repeats=2,
)

TINY = Sizes(
    model=_TINY,
    engine_model=_TINY,
    shapes={"tiny": describe(_TINY)},
    experts=ExpertsSpec(2, 1, 32),
    delta_net=DeltaNetSpec(1, 16, 1, 16, 2),
    stacked_layers=1,
    tower=_tower(1, 32, 32, 2, 32),
    frame_sides=(28,),
    precisions=(Precision.BF16,),
    checked_rows=(1,),
    timed_rows=(1, 2),
    max_rows=4,
    prompt_length=3,
    reply_length=5,
    long_context=140,
    cache_slots=200,
    working_set=1,
    repeats=1,
)


def matrix_shapes(architecture: Architecture) -> dict[str, tuple[int, int]]:
    """Each product's outputs and inputs."""
    hidden = architecture.hidden_size
    mlp = architecture.blocks(MlpSpec)[0].inner_size
    attention = architecture.blocks(AttentionSpec)[0]
    head_dim = attention.head_dim
    return {
        "qkv": ((attention.num_heads + 2 * attention.num_kv_heads) * head_dim, hidden),
        "out": (hidden, attention.num_heads * head_dim),
        "gate_up": (2 * mlp, hidden),
        "down": (hidden, mlp),
        "head": (architecture.vocab_size, hidden),
    }
