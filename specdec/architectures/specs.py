"""A layer as plain data: its blocks, their shapes, and their tensors' names within the layer. It needs no torch.

`blocks/` loads and runs each kind. A `kind` field tells them apart in the description cache.
"""

from dataclasses import dataclass
from typing import Literal

from specdec.architectures.rope import Rope
from specdec.kernels.activation import SILU, Activation, Weighting


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # the tokens that a row sees, with its own
    has_qk_norm: bool = False
    has_value_norm: bool = False
    has_sinks: bool = False
    has_gate: bool = False  # on its output. `q_proj` then holds each head's query, followed by its gate.
    is_fused: bool = False  # one `qkv_proj` holds the three projections
    values_are_keys: bool = False  # `k_proj` gives both
    kv_layer: int | None = None  # the earlier layer whose keys and values it reads, in place of its own
    sees_whole_images: bool = False  # a token of an image or a frame sees the later ones of it too
    input_size: int | None = None  # of the buffer "joined", if it reads that in place of the hidden state
    kind: Literal["attention"] = "attention"


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int  # of its convolution
    kind: Literal["delta_net"] = "delta_net"


@dataclass(frozen=True)
class MlpSpec:
    inner_size: int
    activation: Activation = SILU
    is_fused: bool = False  # one `gate_up_proj` holds both projections
    kind: Literal["mlp"] = "mlp"


@dataclass(frozen=True)
class ExpertsSpec:
    """A checkpoint holds each expert as an MLP of its own, or else all of them in two stacks."""

    count: int
    top_k: int
    inner_size: int
    weighting: Weighting = Weighting.SOFTMAX_OF_CHOSEN
    activation: Activation = SILU
    router: str = "mlp.gate"
    each_expert: str = "mlp.experts.{}"
    stacks: tuple[str, str] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    is_interleaved: bool = False  # the first stack alternates between gate and up
    is_mxfp4: bool = False
    router_gain: str | None = None  # of a norm that the router has to itself, before it divides by √hidden_size
    scales: str | None = None  # a factor for each expert
    kind: Literal["experts"] = "experts"


@dataclass(frozen=True)
class LayerInputSpec:
    """Gemma 4's per-layer embeddings: each layer mixes in a small vector of its own for the token."""

    size: int
    activation: Activation
    kind: Literal["layer_input"] = "layer_input"


BlockSpec = AttentionSpec | DeltaNetSpec | MlpSpec | ExpertsSpec | LayerInputSpec


@dataclass(frozen=True)
class BranchSpec:
    """`post_norm(block(norm(hidden)))`."""

    norm: str | None
    block: BlockSpec
    post_norm: str | None = None


@dataclass(frozen=True)
class ResidualSpec:
    """Adds `post_norm` of the sum of its branches to the hidden state."""

    branches: tuple[BranchSpec, ...]
    post_norm: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    residuals: tuple[ResidualSpec, ...]
    scalar: str | None = None  # multiplies the hidden state at the layer's end

    @property
    def blocks(self) -> list[BlockSpec]:
        return [branch.block for residual in self.residuals for branch in residual.branches]
