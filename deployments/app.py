"""Builds the Serve application from a config's `args`."""

from typing import Any

from ray import serve

from deployments.ingress import IngressReplica
from deployments.placement import check_room, gpus_per_rank, kept_to_its_reservation
from deployments.ranks import Assignment
from deployments.ray_setup import DRAIN_SECONDS
from deployments.router import RouterReplica
from deployments.sources import Sources
from deployments.workers import WorkerReplica
from specdec.config import ModelConfig, WorkerConfig
from specdec.plan.checks import read_architectures
from specdec.plan.serve_names import worker_deployment_name

# Ray counts these as taken, and processes on one machine take turns on its cores anyway.
_FEW_CPUS = {"num_cpus": 0.05}
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
# Ingress bounds its own queue, and refuses with a clearer error.
_MAX_OPEN_REQUESTS = 100_000
_WORKER_DRAIN_SECONDS = 60
_HEALTH_PERIOD_SECONDS = 3
_HEALTH_TIMEOUT_SECONDS = 15
_COMMON: dict[str, Any] = {"max_constructor_retry_count": 2, "logging_config": {"enable_access_log": False}}


def build(args: dict[str, Any]) -> serve.Application:
    sources = Sources.read(args)
    config = sources.config
    check_room(config)
    workers = {model.name: {role: _worker(sources, model, role) for role in model.workers} for model in config.models}
    return bind_front(sources, workers)


def bind_front(sources: Sources, workers: dict[str, dict[str, Any]]) -> serve.Application:
    """Ingress, and the router behind it."""
    config = sources.config
    router = serve.deployment(
        name="router",
        ray_actor_options=_FEW_CPUS,
        user_config={},  # without one of its own, Serve would not say that a config's has been removed
        health_check_period_s=_HEALTH_PERIOD_SECONDS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        **_COMMON,
    )(RouterReplica)
    ingress = serve.deployment(
        name="ingress",
        num_replicas=config.ingress.replicas,
        # A stream ends with its ingress, and the head is the one node that is never scaled away.
        ray_actor_options=_ON_THE_HEAD if config.ingress.replicas == 1 or config.cluster_autoscales else _FEW_CPUS,
        max_ongoing_requests=_MAX_OPEN_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        **_COMMON,
    )(IngressReplica)
    return ingress.bind(sources, router.bind(sources, workers))


def _worker(sources: Sources, model: ModelConfig, role: str) -> serve.Application:
    config = sources.config
    settings = model.workers[role]
    gpus = gpus_per_rank(config, settings)
    bundle = {"CPU": settings.cpus, "GPU": gpus} if gpus else {"CPU": settings.cpus}
    deployment = serve.deployment(
        name=worker_deployment_name(config, model, role),
        ray_actor_options={"num_cpus": settings.cpus},
        placement_group_bundles=[bundle] * settings.tensor_parallel,
        placement_group_strategy="PACK" if settings.spans_nodes else "STRICT_PACK",
        health_check_period_s=_HEALTH_PERIOD_SECONDS,
        health_check_timeout_s=_HEALTH_TIMEOUT_SECONDS,
        graceful_shutdown_timeout_s=_WORKER_DRAIN_SECONDS,
        **_scaling(settings),
        **_COMMON,
    )(WorkerReplica)
    memory_share = 1 if gpus == 1 else model.memory_share(role) / len(config.models) / settings.min_replicas
    model = kept_to_its_reservation(config, model, role)
    return deployment.bind(sources, Assignment(role, model, read_architectures(model), memory_share), gpus)


def _scaling(settings: WorkerConfig) -> dict[str, Any]:
    replicas = settings.replicas
    if isinstance(replicas, int):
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
