"""What the decoder needs to know of a checkpoint's config."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeVar

from specdec.architectures.head_specs import HeadSpec
from specdec.architectures.specs import AttentionSpec, BlockSpec, BranchSpec, DeltaNetSpec, LayerSpec, ResidualSpec
from specdec.precision import Precision

Spec = TypeVar("Spec")


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint stores its layers' matrices."""

    name: str
    bits: int  # of a code, in most of them
    bits_per_weight: float  # of those that are quantised, with the scales; an estimate
    is_integer: bool = True
    dense_share: float = 0  # of the layers' weights, which it leaves out
    embedding_bits: float | None = None  # for each weight, if it is quantised too
    output_bits: float | None = None


class Sharing(Enum):
    """What a self-drafter reads."""

    SAME_WEIGHTS = "on the verifier's weights"
    HIGH_NIBBLES = "on the high nibbles of the verifier's weights"
    OWN_COPY = "on a copy of its own"


@dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    context_length: int
    norm_eps: float
    ties_embeddings: bool
    biased_modules: tuple[str, ...] | None = ()  # by their last names; None if only the tensors tell
    gain_offset: float = 0  # what a norm adds to its stored weights
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None
    quantization: Quantization | None = None  # also of a GGUF file of floats
    vision_family: str | None = None
    num_deepstack_layers: int = 0  # after each of so many first layers, visual rows get a further embedding
    media_token_id: int | None = None  # is looked up for visual rows, in place of their placeholder
    max_image_tokens: int = 0  # of an image or a frame, if its tokens see each other and so need one pass
    head: HeadSpec | None = None  # if it is a draft head

    @property
    def window(self) -> int | None:
        """How many recent tokens its sliding or recurrent layers look back on."""
        windows = [spec.window for spec in self.blocks(AttentionSpec) if spec.window]
        return max(windows + [spec.taps for spec in self.blocks(DeltaNetSpec)], default=None)

    @property
    def is_recurrent(self) -> bool:
        return bool(self.blocks(DeltaNetSpec))

    @property
    def short_length(self) -> int:
        """The most tokens that LongRoPE turns by its short factors; 0 without it."""
        return max((spec.rope.num_short_positions for spec in self.blocks(AttentionSpec) if spec.rope), default=0)

    @property
    def visual_width(self) -> int:
        """Of a row of the vision tower's output."""
        return (1 + self.num_deepstack_layers) * self.hidden_size

    def blocks(self, kind: type[Spec]) -> list[Spec]:
        return [block for layer in self.layers for block in layer.blocks if isinstance(block, kind)]

    @property
    def is_quantized(self) -> bool:
        return self.quantization is not None and self.quantization.bits <= 8

    def precision(self, configured: Precision) -> Precision:
        """A bitsandbytes checkpoint brings its own."""
        return Precision.NF4 if self.quantization and self.quantization.name in ("nf4", "fp4") else configured

    def weight_bits(self, configured: Precision) -> int:
        """Of its layers' matrices, once they are loaded."""
        precision = self.precision(configured)
        keeps_codes = self.is_quantized and precision is not Precision.FP32
        return self.quantization.bits if self.quantization and keeps_codes else precision.weight_bits

    def label(self, precision: Precision) -> str:
        """What a log line calls its weights."""
        is_as_saved = self.weight_bits(precision) == (self.quantization and self.quantization.bits)
        return self.quantization.name if self.quantization and is_as_saved else precision.value

    def sharing(self, verifier: Precision, drafter: Precision) -> Sharing:
        bits = self.weight_bits(verifier)
        if bits == 4:
            return Sharing.SAME_WEIGHTS
        is_fp8 = self.quantization is not None and self.is_quantized and not self.quantization.is_integer
        if bits == 8 and not is_fp8 and drafter in (Precision.W4A8, Precision.W4A4):
            return Sharing.HIGH_NIBBLES
        return Sharing.OWN_COPY

    def with_attention(self, change: Callable[[AttentionSpec], AttentionSpec]) -> "Architecture":
        def block(spec: BlockSpec) -> BlockSpec:
            return change(spec) if isinstance(spec, AttentionSpec) else spec

        def branch(spec: BranchSpec) -> BranchSpec:
            return replace(spec, block=block(spec.block))

        def residual(spec: ResidualSpec) -> ResidualSpec:
            return replace(spec, branches=tuple(map(branch, spec.branches)))

        layers = [replace(layer, residuals=tuple(map(residual, layer.residuals))) for layer in self.layers]
        return replace(self, layers=tuple(layers))
