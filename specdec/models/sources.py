"""Opens a model's tensors, whatever holds them."""

from specdec.models.adapter import Adapted
from specdec.models.architecture import Architecture
from specdec.models.checkpoint import Checkpoint, TensorSource
from specdec.models.files import find_adapter, is_gguf
from specdec.models.formats.gguf.tensors import GgufCheckpoint


def open_tensors(model: str, architecture: Architecture, adapter: str | None = None) -> TensorSource:
    base = GgufCheckpoint(model) if is_gguf(model) else Checkpoint(model)
    adapter = find_adapter(model, adapter)
    return Adapted(base, adapter, ties_embeddings=architecture.ties_embeddings) if adapter else base
