"""Finds a model's files, in a folder or on the Hugging Face Hub. Code and pickled weights are never fetched.

A name on the hub may end in `@REVISION`. An adapter may follow it, as in `WorkerConfig.checkpoint`.
"""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import get_token, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from specdec.architectures.keys import require_one_of
from specdec.checkpoints.added_tokens import with_added_tokens
from specdec.checkpoints.disk_cache import cached_folder
from specdec.checkpoints.formats.gguf.index import CODE_BITS
from specdec.checkpoints.lora_config import LoraSettings
from specdec.config import WITH_ADAPTER
from specdec.errors import ConfigError
from specdec.progress import LoggedProgress

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_ADAPTER_FILE = "adapter_model.safetensors"
_REPO_AND_QUANT = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)(@.+)?")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# Those among them that a reply may depend on. A cache that another program filled lacks the others.
_DECIDING_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*processor_config.json",
    ADAPTER_CONFIG,
]
_GGUF_TYPE = re.compile(r"[IT]?Q\d_(0_\d_\d|\d|[A-Z]+)|(MX|NV)FP4")  # within a mix's name, such as UD-Q3_K_XL
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HOW_TO_LOG_IN = "set HF_TOKEN or run `hf auth login`"


def model_folder(model: str, *, with_weights: bool = False) -> Path:
    """Downloads what is missing.

    A GGUF model's is a folder in the cache, with what its header says. So is that of one whose adapter adds tokens.
    """
    model, _, adapter = model.partition(WITH_ADAPTER)
    if is_gguf(model):
        return _gguf_folder(gguf_files(model))
    folder = _small_files_folder(model)
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base"
        raise ConfigError(f"{model} is an adapter alone: give it as the `adapter`, and {base} as the model")
    if with_weights and not _is_local(model):
        _download_weights(model, folder)
    if adapter and not with_weights:
        adapter_settings(adapter)  # refuses what cannot be merged, before its weights are fetched
        weights = adapter_weights(adapter)
        return with_added_tokens(small_files(folder), small_files(weights.parent), weights) or folder
    return folder


def is_gguf(model: str) -> bool:
    """A file, whatever its name, or REPO:QUANT."""
    model, _, _ = model.partition(WITH_ADAPTER)
    if (path := Path(model).expanduser()).is_file() and path.suffix.lower() != ".gguf":
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return not _is_local(model) and (model.lower().endswith(".gguf") or bool(_REPO_AND_QUANT.fullmatch(model)))


def is_on_the_hub(name: str) -> bool:
    return not Path(name).expanduser().exists()


def hub_commit(name: str) -> str:
    """That this process reads the repository at. The hub's cache names a snapshot's folder after it."""
    path = gguf_files(name)[0] if is_gguf(name) else _download_small_files(name)
    return next(folder.name for folder in (path, *path.parents) if folder.parent.name == "snapshots")


def gguf_files(model: str) -> list[Path]:
    """One, or all the parts of a split model."""
    path = Path(model).expanduser().absolute()
    if not path.is_file() and (match := _REPO_AND_QUANT.fullmatch(model)):
        repository, quant, revision = match.groups("")
        path = _download_gguf(repository + revision, quant)
    paths = [path]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", path.name, re.IGNORECASE):
        stem, count, suffix = split.groups()
        paths = [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)]
    for part in paths:
        if not part.is_file():
            raise ConfigError(f"the GGUF file {part} is missing")
    return paths


def find_adapter(model: str, configured: str | None) -> str | None:
    """The configured one, or else one that lies in the model's folder, which transformers would apply too."""
    has_own = (model_folder(model) / ADAPTER_CONFIG).is_file()
    if has_own and configured and _small_files_folder(configured).resolve() != model_folder(model).resolve():
        raise ConfigError(f"{model} holds an adapter already, so {configured} cannot be applied as well")
    adapter = configured or (model if has_own else None)
    if adapter:
        adapter_settings(adapter)  # refuses what cannot be merged
    return adapter


def adapter_settings(adapter: str) -> LoraSettings:
    return LoraSettings(adapter, read_json(_small_files_folder(adapter) / ADAPTER_CONFIG))


def adapter_weights(adapter: str) -> Path:
    folder = _small_files_folder(adapter)
    if not _is_local(adapter):
        _download(adapter, [_ADAPTER_FILE], revision=folder.name, allow_patterns=[ADAPTER_CONFIG, _ADAPTER_FILE])
    if not (folder / _ADAPTER_FILE).is_file():
        raise ConfigError(f"the adapter {adapter} has no {_ADAPTER_FILE}; pickled weights are never loaded")
    return folder / _ADAPTER_FILE


def stored_files(model: str) -> list[Path]:
    """That hold its weights."""
    return gguf_files(model) if is_gguf(model) else weight_files(model)


def stored_bytes(model: str) -> int | None:
    """Of its weights, if they are on this machine already."""
    if not is_gguf(model) and not _is_local(model):
        return None
    try:
        paths = stored_files(model)
    except ConfigError:
        return None
    return sum(path.stat().st_size for path in paths)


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


def _is_local(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _small_files_folder(name: str) -> Path:
    return Path(name).expanduser() if _is_local(name) else _download_small_files(name)


def _gguf_folder(paths: list[Path]) -> Path:
    def make() -> dict[str, str]:
        from specdec.checkpoints.formats.gguf.header import read_header  # imports transformers

        return read_header(paths)

    # The time of the last change, since a copy can keep another file's time of modification.
    return cached_folder([(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in paths], make)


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
    revision = _served_revision(model)
    return _download(model, _DECIDING_FILES, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"])


def _served_revision(model: str) -> str | None:
    """The commit that transformers would read. A mirror may name another for a branch, whose files it cannot list."""
    repository, _, revision = model.partition("@")
    with _explained_hub_errors(model), suppress(EntryNotFoundError):  # an adapter comes without a config
        return Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent.name
    return revision or None


@cache
def _download_weights(model: str, snapshot: Path) -> None:
    def fetch(names: list[str]) -> None:
        # From the commit that the small files came from. With config.json something matches, or the hub would warn.
        patterns = ["config.json", *map(glob.escape, names)]
        _download(model, patterns, revision=snapshot.name, allow_patterns=patterns)

    # Which shards count, if any, shows only once the preferred file is here or known to be absent.
    fetch([_configured_weights(snapshot) or _SINGLE_FILE])
    fetch(_weight_names(model, snapshot))


@cache
def _download_gguf(repository: str, quant: str) -> Path:
    if kind := _GGUF_TYPE.search(quant.upper()):
        require_one_of(f"{repository}: the GGUF type", kind[0], *CODE_BITS)
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in quant)
    patterns = [f"*[-./]{any_case}.gguf", f"*[-./]{any_case}-?????-of-?????.gguf"]
    snapshot = _download(
        repository, patterns, allow_patterns=[*patterns, ".gitattributes"], ignore_patterns=["*mmproj*"]
    )
    files = [path for path in sorted(snapshot.rglob("*.gguf")) if "mmproj" not in path.name]
    for path in files:
        if any(fnmatchcase(str(path), pattern) for pattern in patterns):
            return path
    raise ConfigError(f"{repository} has no GGUF file whose name ends in {quant}")


def _download(model: str, needed: list[str], **options: Any) -> Path:
    """Offline, the cache need only hold the `needed` files among those that `options` ask for."""

    class Download(LoggedProgress):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"desc": f"downloading {repository}"})
            # The hub keeps three bars; one says it all.
            self.disable = kwargs.get("desc") != "Downloading bytes"

    repository, _, revision = model.partition("@")
    options.setdefault("revision", revision or None)
    with _explained_hub_errors(model):
        try:
            return Path(snapshot_download(repository, tqdm_class=Download, **options))
        except LocalEntryNotFoundError as unreachable:
            options["allow_patterns"] = needed
            try:
                return Path(snapshot_download(repository, local_files_only=True, **options))
            except IncompleteSnapshotError as error:
                missing, _, _ = str(error).partition("). ")
                raise ConfigError(f"the hub cannot be reached. {missing})") from unreachable
            except LocalEntryNotFoundError:
                raise unreachable from None


@contextmanager
def _explained_hub_errors(model: str) -> Iterator[None]:
    repository, _, revision = model.partition("@")
    try:
        yield
    except RevisionNotFoundError as error:
        raise ConfigError(f"{repository} has no revision {revision!r} on the hub") from error
    except GatedRepoError as error:
        cause = "the token in use has no access to it" if get_token() else "no token is set"
        raise ConfigError(
            f"{model} is gated, and {cause}: request access at https://huggingface.co/{repository}, "
            f"then {_HOW_TO_LOG_IN} with that account"
        ) from error
    except RepositoryNotFoundError as error:
        raise ConfigError(
            f"{model!r} is not a folder, and the hub shows no such repository; if it is private, {_HOW_TO_LOG_IN}"
        ) from error
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{model!r} is not a folder, and the hub did not supply it: {cause}") from error
