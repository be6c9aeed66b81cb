"""Splits a video model's tensors between its decoder and its vision tower.

transformers has moved both about, so one tensor has several names, depending on the version that saved it.
"""

import re
from collections.abc import Iterable

from specdec.architectures.architecture import Architecture
from specdec.checkpoints.tensors import Renamed, TensorSource
from specdec.errors import ConfigError

_TOWER = re.compile(
    r"(model\.)?(vision_(model|tower|embedder)|connector|multi_modal_projector|image_newline|visual|embed_vision)\b"
)
_UNUSED = re.compile(r"(model\.)?(audio_tower|embed_audio|mtp)\b")  # the last is a head that drafts
_DECODER_PREFIX = re.compile(r"^((model|language_model|text_model)\.)+")
# Granite's experts, as a loaded model names them and as its checkpoints do.
_ENDINGS = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


def canonical_name(stored_name: str) -> str:
    """The one name that `text_tensors` or `tower_tensors` gives a tensor."""
    if _TOWER.match(stored_name):
        name = stored_name.removeprefix("model.").replace("tower.vision_model", "tower")
        return name.replace("vision_embedder", "embed_vision").replace(".multimodal_embedder", "")
    bare_name = _DECODER_PREFIX.sub("", stored_name)
    for ending, usual_ending in _ENDINGS.items():
        bare_name = bare_name.replace(ending, usual_ending)
    return bare_name if bare_name.startswith("lm_head.") else f"model.{bare_name}"


def text_tensors(source: TensorSource, architecture: Architecture) -> TensorSource:
    """The decoder's tensors, under the names that a Llama checkpoint gives them."""
    names = [name for name in source.names() if not _UNUSED.match(name)]
    return _under_canonical_names(source, (n for n in names if not (architecture.vision_family and _TOWER.match(n))))


def tower_tensors(source: TensorSource) -> TensorSource:
    """The tower's tensors, under their names in transformers' model without a head."""
    tensors = _under_canonical_names(source, filter(_TOWER.match, source.names()))
    if "embed_vision.patch_dense.weight" not in tensors:
        return tensors
    # The unified Gemma 4 has its last projection one level deeper than its checkpoints do.
    deeper = "multimodal_embedder.embedding_projection"
    return Renamed(tensors, {name.replace("embedding_projection", deeper): name for name in tensors.names()})


def _under_canonical_names(source: TensorSource, names: Iterable[str]) -> TensorSource:
    stored_names: dict[str, str] = {}
    for name in sorted(names):
        if (other := stored_names.setdefault(canonical_name(name), name)) != name:
            raise ConfigError(f"{source.name} holds both {other} and {name}, which are one tensor")
    return Renamed(source, stored_names)
