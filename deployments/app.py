"""Builds the Serve application from a config's `args`."""

import re
from typing import Any

from ray import serve

from deployments.placement import check_room, gpus_per_rank
from deployments.ranks import Assignment
from deployments.router import Router
from deployments.workers import WorkerReplica
from specdec.config import ModelConfig, ServerConfig, WorkerConfig
from specdec.plan.checks import check_model, read_architectures

# Ray counts these as taken, and processes on one machine take turns on its cores anyway.
_ROUTER_CPUS = 0.05
# The router bounds its own queue, and refuses with a clearer error.
_MAX_OPEN_REQUESTS = 100_000
_DRAIN_SECONDS = 600
_HEALTH_PERIOD_SECONDS = 3
_COMMON: dict[str, Any] = {"max_constructor_retry_count": 2, "logging_config": {"enable_access_log": False}}


def build(args: dict[str, Any]) -> serve.Application:
    config = ServerConfig.parse(args)
    for model in config.models:
        check_model(model)
    check_room(config)
    workers = {model.name: {role: _worker(config, model, role) for role in model.workers} for model in config.models}
    return bind_router(config, workers)


def bind_router(config: ServerConfig, workers: dict[str, dict[str, Any]]) -> serve.Application:
    options: dict[str, Any] = {
        "name": "router",
        "ray_actor_options": {"num_cpus": _ROUTER_CPUS},
        "max_ongoing_requests": _MAX_OPEN_REQUESTS,
        "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
    }
    return serve.deployment(Router, **options | _COMMON).bind(config, workers)


def _worker(config: ServerConfig, model: ModelConfig, role: str) -> serve.Application:
    settings = model.workers[role]
    gpus = gpus_per_rank(config, settings)
    options: dict[str, Any] = {
        "name": re.sub(r"[^\w.-]", "-", f"{role}-{config.models.index(model)}-{model.name}"),
        "ray_actor_options": {"num_cpus": settings.cpus},
        "placement_group_bundles": [{"CPU": settings.cpus} | ({"GPU": gpus} if gpus else {})]
        * settings.tensor_parallel,
        "placement_group_strategy": "PACK" if settings.spans_nodes else "STRICT_PACK",
        "health_check_period_s": _HEALTH_PERIOD_SECONDS,
        "health_check_timeout_s": min(30, config.limits.max_step_seconds),
    }
    memory_share = 1 if gpus == 1 else model.memory_share(role) / len(config.models) / settings.min_replicas
    deployment = serve.deployment(WorkerReplica, **options | _COMMON | _scaling(settings))
    assignment = Assignment(role, model, read_architectures(model), memory_share)
    return deployment.bind(assignment, gpus, config.limits.max_step_seconds)


def _scaling(settings: WorkerConfig) -> dict[str, Any]:
    if isinstance(replicas := settings.replicas, int):
        return {"num_replicas": replicas}
    autoscaling = {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        "target_ongoing_requests": replicas.target_sequences,
        "upscale_delay_s": replicas.upscale_seconds,
        "downscale_delay_s": replicas.downscale_seconds,
        "metrics_interval_s": 2,
        "look_back_period_s": 6,
        "policy": {"policy_function": "deployments.workers:follow_sequences"},
    }
    return {"autoscaling_config": autoscaling}
