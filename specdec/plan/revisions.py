"""Ties a config to its files, so that all processes load the same ones: the hub's by commit, and others by digest."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from specdec.checkpoints import files
from specdec.checkpoints.digests import contents_digest
from specdec.checkpoints.files import hub_commit, is_on_the_hub
from specdec.config import ModelConfig, ServerConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.protocol.changes import ModelState, Source

Worker = TypeVar("Worker", bound=WorkerConfig)


def pin_revisions(config: ServerConfig) -> ServerConfig:
    return config.model_copy(update={"models": list(map(_pin_model, config.models))})


def configured_state(model: ModelConfig) -> ModelState:
    if not model.adapters:
        return ModelState()
    from specdec.checkpoints.adapters import adapter_digest  # imports torch

    return ModelState(adapters={name: Source(path, adapter_digest(path)) for name, path in model.adapters.items()})


def local_digests(models: Iterable[ModelConfig], *, with_weights: bool = True) -> dict[str, str]:
    """Of the checkpoints and adapters that are not the hub's. Weights that this machine lacks have no entry."""
    digests = {}
    for name in _local_names(models):
        finders: list[Callable[[str], list[Path]]] = [_small_files]
        if with_weights:
            finders += [files.gguf_files if files.is_gguf(name) else files.weight_files, _adapter_files]
        for find in finders:
            with suppress(ConfigError, OSError):
                digests[f"{find.__name__} of {name}"] = contents_digest(find(name))
    return digests


def _local_names(models: Iterable[ModelConfig]) -> Iterator[str]:
    for model in models:
        names = [model.verifier.model, model.verifier.adapter, *model.adapters.values()]
        if model.drafter:
            names += [None if model.drafter.is_built_in else model.drafter.model, model.drafter.adapter]
        yield from (name for name in names if name and not is_on_the_hub(name))


def _small_files(name: str) -> list[Path]:
    return sorted(files.small_files(files.model_folder(name) if files.is_gguf(name) else Path(name).expanduser()))


def _adapter_files(name: str) -> list[Path]:
    return [] if files.is_gguf(name) else [files.adapter_weights(name)]


def _pin_model(model: ModelConfig) -> ModelConfig:
    pinned: dict[str, Any] = {"verifier": _pin_worker(model.verifier)}
    if model.drafter and not model.drafter.is_built_in:
        pinned["drafter"] = _pin_worker(model.drafter)
    if model.adapters:
        pinned["adapters"] = {name: _pin_adapter(path) for name, path in model.adapters.items()}
    return model.model_copy(update=pinned)


def _pin_worker(settings: Worker) -> Worker:
    pinned = {}
    if is_on_the_hub(settings.model):
        pinned["model"] = settings.model.partition("@")[0]
        pinned["revision"] = hub_commit(settings.base)
    if settings.adapter:
        pinned["adapter"] = _pin_adapter(settings.adapter)
    return settings.model_copy(update=pinned)


def _pin_adapter(adapter: str) -> str:
    return f"{adapter.partition('@')[0]}@{hub_commit(adapter)}" if is_on_the_hub(adapter) else adapter
