"""What the decoder needs to know of a checkpoint's config."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from specdec.models.specs import AttentionSpec, BlockSpec, BranchSpec, DeltaNetSpec, LayerSpec, ResidualSpec
from specdec.precision import Precision

Spec = TypeVar("Spec")


@dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    context_length: int
    norm_eps: float
    ties_embeddings: bool
    gain_offset: float = 0  # what a norm adds to its stored weights
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None
    quantization: str | None = None  # of a bitsandbytes checkpoint: nf4 or fp4
    vision_family: str | None = None
    num_deepstack_layers: int = 0  # after each of so many first layers, visual rows get a further embedding
    media_token_id: int | None = None  # is looked up for visual rows, in place of their placeholder
    max_image_tokens: int = 0  # of an image or a frame, if its tokens see each other and so need one pass

    @property
    def window(self) -> int | None:
        """How many recent tokens its sliding or recurrent layers look back on."""
        windows = [spec.window for spec in self.blocks(AttentionSpec) if spec.window]
        return max(windows + [spec.taps for spec in self.blocks(DeltaNetSpec)], default=None)

    @property
    def is_recurrent(self) -> bool:
        return bool(self.blocks(DeltaNetSpec))

    @property
    def visual_width(self) -> int:
        """Of a row of the vision tower's output."""
        return (1 + self.num_deepstack_layers) * self.hidden_size

    def blocks(self, kind: type[Spec]) -> list[Spec]:
        return [block for layer in self.layers for block in layer.blocks if isinstance(block, kind)]

    def precision(self, configured: Precision) -> Precision:
        """A quantised checkpoint brings its own."""
        return Precision.NF4 if self.quantization else configured

    def for_context(self, length: int | None) -> "Architecture":
        """As a deployment with this `context_length` runs it."""

        def settle(spec: AttentionSpec) -> AttentionSpec:
            return replace(spec, rope=spec.rope and spec.rope.for_context(length or self.context_length))

        return self.with_attention(settle)

    def with_attention(self, change: Callable[[AttentionSpec], AttentionSpec]) -> "Architecture":
        def block(spec: BlockSpec) -> BlockSpec:
            return change(spec) if isinstance(spec, AttentionSpec) else spec

        def branch(spec: BranchSpec) -> BranchSpec:
            return replace(spec, block=block(spec.block))

        def residual(spec: ResidualSpec) -> ResidualSpec:
            return replace(spec, branches=tuple(map(branch, spec.branches)))

        layers = [replace(layer, residuals=tuple(map(residual, layer.residuals))) for layer in self.layers]
        return replace(self, layers=tuple(layers))
