"""What a model's small files say, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from specdec.architectures.architecture import Architecture


@dataclass(frozen=True)
class TokenizerDescription:
    backend_json: str = field(repr=False)  # for `tokenizers.Tokenizer.from_str`, after transformers' adjustments
    chat_template: str | None
    special_tokens: dict[str, Any]  # the template's variables, such as `bos_token`
    end_token_ids: tuple[int, ...]
    merge_scores: dict[str, float] = field(repr=False)  # empty where the backend's merges say it all


@dataclass(frozen=True)
class ModelDescription:
    architecture: Architecture
    tokenizer: TokenizerDescription
    generation_defaults: dict[str, Any]  # by request field
    digest: str  # of all that shapes the prompt or the sampling, apart from config.json's own fields
    suppressed_token_ids: tuple[int, ...] = ()  # which no reply may hold
    markers: tuple[str, ...] = ()  # the spellings that a video model reserves
    input_shape: str | None = None  # equal for two video models exactly when one's encoder inputs suit the other
    num_tower_weights: int = 0
