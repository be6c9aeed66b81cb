"""Finds a model's files, in a folder or on the Hugging Face Hub. Code and pickled weights are never fetched."""

import glob
import json
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import get_token, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from specdec.errors import ConfigError
from specdec.progress import LoggedProgress

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HOW_TO_LOG_IN = "set HF_TOKEN or run `hf auth login`"


def model_folder(model: str, *, with_weights: bool = False) -> Path:
    """Downloads what is missing."""
    folder = Path(model).expanduser()
    is_local = folder.is_dir()
    if not is_local:
        folder = _download_small_files(model)
    if (folder / "adapter_config.json").is_file():
        # transformers would apply it, so the weights beside it are not the model that was meant.
        raise ConfigError(
            f"{model} holds a LoRA or other PEFT adapter (adapter_config.json), which is not supported: "
            "merge it into the weights with `merge_and_unload()`, or move it out to serve the base model"
        )
    if with_weights and not is_local:
        _download_weights(model, folder)
    return folder


def small_files(folder: Path) -> list[Path]:
    """All that transformers reads for a config, a tokenizer or a processor."""
    patterns = [*_SMALL_FILES, "additional_chat_templates/*.jinja"]
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def weight_files(model: str) -> list[Path]:
    """The files that transformers would load. Others may lie beside them, left by an earlier save."""
    folder = model_folder(model, with_weights=True)
    names = _weight_names(model, folder)
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"{model}: the weights file {name} is missing")
    return [folder / name for name in names]


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from error
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return fields


def _weight_names(model: str, folder: Path) -> list[str]:
    """In transformers' order of preference: what the config names, a single file, an index."""
    present = [name for name in (_SINGLE_FILE, _INDEX) if (folder / name).is_file()]
    name = _configured_weights(folder) or next(iter(present), None)
    if name is None:
        raise ConfigError(f"{model} has no {_SINGLE_FILE} and no {_INDEX}; pickled weights are never loaded")
    if name.endswith(".safetensors"):
        return [name]

    index = folder / name
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ConfigError(f"{index} has no weight_map")
    return sorted({_checked_name(shard, index, ".safetensors") for shard in weight_map.values()})


def _configured_weights(folder: Path) -> str | None:
    config = folder / "config.json"
    name = read_json(config).get("transformers_weights") if config.is_file() else None
    return None if name is None else _checked_name(name, config, ".safetensors", ".safetensors.index.json")


def _checked_name(name: object, source: Path, *suffixes: str) -> str:
    if not isinstance(name, str) or not name.endswith(suffixes):
        raise ConfigError(f"{source} names {name!r}, which is not a safetensors file; pickled weights are never loaded")
    # By its spelling, since every file in the hub's cache is a link that leads out of its folder.
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise ConfigError(f"{source} names {name!r}, which lies outside the model's folder")
    return name


@cache
def _download_small_files(model: str) -> Path:
    return _download(model, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"])


@cache
def _download_weights(model: str, snapshot: Path) -> None:
    def fetch(names: list[str]) -> None:
        # From the commit that the small files came from. With config.json something matches, or the hub would warn.
        _download(model, revision=snapshot.name, allow_patterns=["config.json", *map(glob.escape, names)])

    # Which shards count, if any, shows only once the preferred file is here or known to be absent.
    fetch([_configured_weights(snapshot) or _SINGLE_FILE])
    fetch(_weight_names(model, snapshot))


def _download(model: str, **options: Any) -> Path:
    class Download(LoggedProgress):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"desc": f"downloading {model}"})
            # The hub keeps three bars; one says it all.
            self.disable = kwargs.get("desc") != "Downloading bytes"

    try:
        return Path(snapshot_download(model, tqdm_class=Download, **options))
    except GatedRepoError as error:
        cause = "the token in use has no access to it" if get_token() else "no token is set"
        raise ConfigError(
            f"{model} is gated, and {cause}: request access at https://huggingface.co/{model}, "
            f"then {_HOW_TO_LOG_IN} with that account"
        ) from error
    except RepositoryNotFoundError as error:
        raise ConfigError(
            f"{model!r} is not a folder, and the hub shows no such repository; if it is private, {_HOW_TO_LOG_IN}"
        ) from error
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{model!r} is not a folder, and the hub did not supply it: {cause}") from error
