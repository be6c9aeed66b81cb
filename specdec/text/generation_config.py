"""What a model's generation_config.json asks of its replies. What transformers would do and we cannot is refused."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from transformers import GenerationConfig

from specdec.checkpoints.files import read_json
from specdec.errors import ConfigError

_READ_APART = ("do_sample", "eos_token_id")
_WITHOUT_EFFECT = re.compile(
    r"""
    _.* | transformers_version | (bos|pad|decoder_start)_token_id
    # How much to return is the request's choice.
    | max_(length|new_tokens|time) | num_return_sequences | output_.* | return_dict_in_generate
    # For beam search, which is refused.
    | early_stopping | length_penalty | diversity_penalty | num_beam_groups
    # How transformers computes the same tokens.
    | .*(cache|compile|assistant|lookbehind).* | continuous_batching_config | low_memory | prefill_chunk_size | use_mtp
    | speculation_type | prompt_lookup_num_tokens | max_matching_ngram_size | renormalize_logits | remove_invalid_values
    """,
    re.VERBOSE,
)
# Any other key is off if it is 0, false or empty.
_OFF = {
    "encoder_repetition_penalty": (1,),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),
    "num_beams": (1,),
    "typical_p": (1,),
}


class _Settings(BaseModel):
    temperature: float | None = Field(None, allow_inf_nan=False, ge=0)
    top_k: int | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, allow_inf_nan=False, gt=0)
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = Field(None, serialization_alias="stop")
    suppress_tokens: list[int] = Field([], exclude=True)
    bad_words_ids: list[tuple[int]] = Field([], exclude=True)  # words of one token


def read_generation_config(folder: Path, vocab_size: int) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The defaults by request field, and the tokens that no reply may hold."""
    path = folder / "generation_config.json"
    saved = {key: value for key, value in (read_json(path) if path.is_file() else {}).items() if value is not None}
    # A key that transformers does not know changes nothing there either.
    for key in sorted(saved.keys() & vars(GenerationConfig()).keys() - {*_Settings.model_fields, *_READ_APART}):
        if not _WITHOUT_EFFECT.fullmatch(key) and saved[key] not in _OFF.get(key, (0, [], {})):
            raise ConfigError(f"{path} sets {key}, which is not supported: serve a copy of the model without that key")
    # Only when it is explicit: a file that leaves it out says nothing, and OpenAI's API samples by default.
    if saved.get("do_sample") is False:
        saved["temperature"] = 0
    if isinstance(saved.get("stop_strings"), str):
        saved["stop_strings"] = [saved["stop_strings"]]
    try:
        settings = _Settings.model_validate(saved)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        raise ConfigError(f"{path}: {key} is {saved[key]!r}: {first['msg']}") from None
    suppressed = {*settings.suppress_tokens, *(token_id for (token_id,) in settings.bad_words_ids)}
    defaults = settings.model_dump(by_alias=True, exclude_none=True)
    return defaults, tuple(sorted(token_id for token_id in suppressed if 0 <= token_id < vocab_size))
