"""Splits a video model's tensors between its decoder and its vision tower.

transformers has moved both about, so one tensor has several names, depending on the version that saved it.
"""

import re

from specdec.errors import ConfigError
from specdec.models.architecture import Architecture
from specdec.models.checkpoint import Part, TensorSource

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
    return _Renamed(source, stored_names)


def tower_tensors(source: TensorSource) -> TensorSource:
    """The tower's tensors, under their names in transformers' model without a head."""
    stored_names = {}
    for stored_name in source.names():
        if _TOWER.match(stored_name):
            stored_names[canonical_name(stored_name)] = stored_name
    return _Renamed(source, stored_names)


class _Renamed(TensorSource):
    def __init__(self, source: TensorSource, stored_names: dict[str, str]) -> None:
        self.name = source.name
        self._source = source
        self._stored_names = stored_names

    def names(self) -> set[str]:
        return set(self._stored_names)

    def read(self, name: str, *shape: int) -> Part:
        return self._source.read(self._stored_name(name), *shape)

    def read_slice(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Part:
        return self._source.read_slice(self._stored_name(name), shape, rows, columns)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._source.shape(self._stored_names[name]) if name in self._stored_names else ()

    def digest(self) -> str:
        return self._source.digest()

    def _stored_name(self, name: str) -> str:
        if name not in self._stored_names:
            raise ConfigError(f"{self.name}: the tensor {name} is missing")
        return self._stored_names[name]
