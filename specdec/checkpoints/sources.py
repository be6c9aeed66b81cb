"""Opens a model's tensors, whatever holds them."""

from specdec.architectures.architecture import Architecture
from specdec.architectures.specs import ExpertsSpec
from specdec.checkpoints.experts import SeparateExperts
from specdec.checkpoints.files import find_adapter, is_gguf
from specdec.checkpoints.gguf_tensors import GgufCheckpoint
from specdec.checkpoints.lora import Adapted
from specdec.checkpoints.tensors import Checkpoint, Renamed, TensorSource
from specdec.checkpoints.towers import canonical_name
from specdec.config import WITH_ADAPTER


def open_tensors(
    checkpoint: str, architecture: Architecture, adapter: str | None = None, given: TensorSource | None = None
) -> TensorSource:
    """`given` stands in for the checkpoint's own files."""
    model, _, named_adapter = checkpoint.partition(WITH_ADAPTER)
    base = given or (GgufCheckpoint(model) if is_gguf(model) else Checkpoint(model))
    if experts := architecture.blocks(ExpertsSpec):
        base = SeparateExperts(base, is_interleaved=experts[0].is_interleaved)
    if architecture.ties_embeddings:
        base = _with_embedding(base)
    adapter = find_adapter(model, adapter or named_adapter)
    return Adapted(base, adapter, ties_embeddings=architecture.ties_embeddings) if adapter else base


def _with_embedding(source: TensorSource) -> TensorSource:
    """A tied model may hold its one table under the output layer's name alone, as safetensors' `save_model` does."""
    stored = {canonical_name(name): name for name in source.names()}
    if "model.embed_tokens.weight" in stored or not {"lm_head.weight", "model.norm.weight"} <= stored.keys():
        return source
    stored_names = {name: name for name in source.names()}
    decoder = stored["model.norm.weight"].removesuffix("norm.weight")
    stored_names[f"{decoder}embed_tokens.weight"] = stored_names.pop(stored["lm_head.weight"])
    return Renamed(source, stored_names)
