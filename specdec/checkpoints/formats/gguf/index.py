"""The files that a GGUF model's folder has beyond those of transformers."""

from dataclasses import dataclass

GGUF_INDEX = "gguf.index"
GGUF_SCORES = "scores.json"


@dataclass(frozen=True)
class Entry:
    """Of the index."""

    path: str
    offset: int
    num_bytes: int
    type: str
    shape: list[int]
    paired_heads: int = 0  # llama.cpp rotates neighbouring channels of some families' heads, transformers their halves
    excess: float = 0  # that its converter has added
