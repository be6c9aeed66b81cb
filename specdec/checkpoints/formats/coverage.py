"""Which modules a quantisation config covers, and so what a checkpoint takes before any of it is here."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from specdec.architectures.architecture import Architecture, Quantization
from specdec.architectures.module_names import Names, listed
from specdec.architectures.specs import BlockSpec, ExpertsSpec
from specdec.checkpoints.formats.modules import module_sizes
from specdec.parallel.sharding import WHOLE

ModuleBits = Callable[[Names], float | None]  # for each of its weights, with the scales; None if it is left dense
Described = tuple[Quantization, ModuleBits]

OUTPUT_LAYER = "lm_head"
EMBEDDING = "embed_tokens"
# transformers has moved a video model's decoder about, and a config may name it by any of its places.
_VIDEO_DECODERS = ("model", "model.language_model", "language_model.model", "model.text_model")


def measure(architecture: Architecture, quantization: Quantization, bits_of: ModuleBits) -> Quantization:
    """With the sizes that it has in this model."""
    decoders = _VIDEO_DECODERS if architecture.vision_family else ("model",)

    def block_bits(layer: int, block: BlockSpec, module: str) -> float | None:
        is_stacked = isinstance(block, ExpertsSpec) and (block.stacks != ExpertsSpec.stacks or block.is_interleaved)
        if is_stacked and quantization.name in ("nf4", "fp4"):
            return None  # these families' originals hold stacks, which bitsandbytes does not take for matrices
        modules = map(module.format, range(block.count)) if isinstance(block, ExpertsSpec) else [module]
        widths = [bits_of([f"{decoder}.layers.{layer}.{name}" for decoder in decoders]) for name in modules]
        return max(filter(None, widths)) if all(widths) else None  # a layer's experts are loaded as one matrix

    sizes = [
        (size, block_bits(index, block, module))
        for index, layer in enumerate(architecture.layers)
        for block in layer.blocks
        for module, size in module_sizes(block, architecture.hidden_size, WHOLE).items()
    ]
    num_weights = sum(size for size, _ in sizes)
    num_quantized = sum(size for size, bits in sizes if bits)
    return replace(
        quantization,
        bits_per_weight=sum(size * bits for size, bits in sizes if bits) / max(num_quantized, 1),
        dense_share=1 - num_quantized / num_weights,
        embedding_bits=bits_of([f"{decoder}.{EMBEDDING}" for decoder in decoders]),
        output_bits=bits_of([OUTPUT_LAYER, f"language_model.{OUTPUT_LAYER}"]),
    )


def layers_except(left_out: Iterable[str] | None, bits: float) -> ModuleBits:
    """One width for the layers' matrices."""
    is_left_out = listed(left_out)
    return lambda names: None if is_table(names) or is_left_out(names) else bits


def is_table(names: Names) -> bool:
    return names[0].endswith((OUTPUT_LAYER, EMBEDDING))
