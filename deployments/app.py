"""Builds the Serve application from a config's `args`."""

import math
import re
from typing import Any

import ray
from ray import serve

from deployments.router import Router
from deployments.workers import WorkerReplica
from specdec.config import ModelConfig, ServerConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.plan import check_model

# Ray counts these as taken, and workers on one machine take turns on its cores anyway.
_CPUS_PER_REPLICA = 0.05
# The router bounds its own queue, and refuses with a clearer error.
_MAX_OPEN_REQUESTS = 100_000


def build(args: dict[str, Any]) -> serve.Application:
    config = ServerConfig.parse(args)
    for model in config.models:
        check_model(model)
    gpus = _gpus_per_worker(config)
    workers = {
        model.name: {role: _worker(config, model, role, gpus) for role in _replicas(model)} for model in config.models
    }
    router = serve.deployment(
        Router,
        name="router",
        ray_actor_options={"num_cpus": _CPUS_PER_REPLICA},
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        max_constructor_retry_count=2,
    )
    return router.bind(config, workers)


def _worker(config: ServerConfig, model: ModelConfig, role: str, gpus: float) -> serve.Application:
    gpus = 0 if _replicas(model)[role].device == "cpu" else gpus
    deployment = serve.deployment(
        WorkerReplica,
        name=re.sub(r"[^\w.-]", "-", f"{role}-{config.models.index(model)}-{model.name}"),
        ray_actor_options={"num_cpus": _CPUS_PER_REPLICA},
        placement_group_bundles=[{"CPU": _CPUS_PER_REPLICA} | ({"GPU": gpus} if gpus else {})],
        max_constructor_retry_count=2,
    )
    memory_share = 1 if gpus == 1 else model.memory_share(role) / len(config.models)
    return deployment.bind(role, model, memory_share, gpus)


def _replicas(model: ModelConfig) -> dict[str, WorkerConfig]:
    drafter = model.drafter_at("replica")
    return {"verifier": model.verifier} | ({"drafter": drafter} if drafter else {})


def _gpus_per_worker(config: ServerConfig) -> float:
    """A GPU each if there are enough, or else an equal part of one; 0 in a cluster with none."""
    devices = [settings.device for model in config.models for settings in _replicas(model).values()]
    wanting, available = len(devices) - devices.count("cpu"), ray.cluster_resources().get("GPU", 0)
    if "cuda" in devices and not available:
        raise ConfigError("device is 'cuda', but the Ray cluster has no GPU")
    return math.floor(100 / math.ceil(wanting / available)) / 100 if wanting and available else 0
