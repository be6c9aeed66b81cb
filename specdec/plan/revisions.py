"""Ties a config's hub models to commits, so that every process loads the same files, however much later it starts."""

from typing import TypeVar

from specdec.config import ModelConfig, ServerConfig, WorkerConfig
from specdec.models.files import hub_commit, is_on_the_hub

Worker = TypeVar("Worker", bound=WorkerConfig)


def pin_revisions(config: ServerConfig) -> ServerConfig:
    return config.model_copy(update={"models": list(map(_pin_model, config.models))})


def _pin_model(model: ModelConfig) -> ModelConfig:
    workers = {"verifier": _pin_worker(model.verifier)}
    if model.drafter and not model.drafter.is_built_in:
        workers["drafter"] = _pin_worker(model.drafter)
    return model.model_copy(update=workers)


def _pin_worker(settings: Worker) -> Worker:
    pinned = {}
    if is_on_the_hub(settings.model):
        pinned["model"] = settings.model.partition("@")[0]
        pinned["revision"] = hub_commit(settings.checkpoint)
    if settings.adapter and is_on_the_hub(settings.adapter):
        pinned["adapter"] = f"{settings.adapter.partition('@')[0]}@{hub_commit(settings.adapter)}"
    return settings.model_copy(update=pinned)
