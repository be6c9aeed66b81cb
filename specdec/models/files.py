"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from specdec.errors import ConfigError
from specdec.progress import LoggedProgress

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


@cache
def model_folder(model: str, *, with_weights: bool = False) -> Path:
    """Downloads what is missing. Code and pickled weights are never fetched."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder

    class Download(LoggedProgress):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"desc": f"downloading {model}"})
            # The hub keeps three bars; one says it all.
            self.disable = kwargs.get("desc") != "Downloading bytes"

    patterns = _SMALL_FILES + (_WEIGHT_FILES if with_weights else [])
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Download))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"{model!r} is not a folder, and the hub did not supply it: {cause}") from error


def small_files(folder: Path) -> list[Path]:
    """All that transformers reads for a config, a tokenizer or a processor."""
    patterns = [*_SMALL_FILES, "additional_chat_templates/*.jinja"]
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from error
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return fields
