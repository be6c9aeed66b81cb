"""The files that a GGUF model's folder has beyond those of transformers."""

from dataclasses import dataclass

GGUF_INDEX = "gguf.index"
GGUF_SCORES = "scores.json"
# Of each quantised type that `blocks.py` decodes.
CODE_BITS = {
    "Q4_0": 4,
    "Q4_1": 4,
    "Q4_K": 4,
    "IQ4_NL": 4,
    "IQ4_XS": 4,
    "Q5_0": 5,
    "Q5_1": 5,
    "Q5_K": 5,
    "Q6_K": 6,
    "Q8_0": 8,
}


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
