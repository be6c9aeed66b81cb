"""Splits a video model's tensors between its decoder and its vision tower.

transformers has moved both about, so one tensor has several names, depending on the version that saved it.
"""

import re

from specdec.models.architecture import Architecture
from specdec.models.checkpoint import Renamed, TensorSource

_TOWER = re.compile(
    r"(model\.)?(vision_model|connector|vision_tower|multi_modal_projector|image_newline|visual|embed_vision)\b"
)
_UNUSED = re.compile(r"(model\.)?(audio_tower|embed_audio|mtp)\b")  # the last is a head that drafts
_DECODER_PREFIX = re.compile(r"^((model|language_model|text_model)\.)+")


def canonical_name(stored_name: str) -> str:
    """The one name that `text_tensors` or `tower_tensors` gives a tensor."""
    if _TOWER.match(stored_name):
        return stored_name.removeprefix("model.").replace("tower.vision_model", "tower")
    bare_name = _DECODER_PREFIX.sub("", stored_name)
    return bare_name if bare_name.startswith("lm_head.") else f"model.{bare_name}"


def text_tensors(source: TensorSource, architecture: Architecture) -> TensorSource:
    """The decoder's tensors, under the names that a Llama checkpoint gives them."""
    stored_names = {}
    for stored_name in source.names():
        if _UNUSED.match(stored_name) or (architecture.vision_family and _TOWER.match(stored_name)):
            continue
        stored_names[canonical_name(stored_name)] = stored_name
    return Renamed(source, stored_names)


def tower_tensors(source: TensorSource) -> TensorSource:
    """The tower's tensors, under their names in transformers' model without a head."""
    stored_names = {}
    for stored_name in source.names():
        if _TOWER.match(stored_name):
            stored_names[canonical_name(stored_name)] = stored_name
    return Renamed(source, stored_names)
