"""What each rank asks of the cluster, and whether the cluster has it."""

import math

import ray

from specdec.config import ModelConfig, ServerConfig, WorkerConfig
from specdec.errors import ConfigError
from specdec.progress import logger


def gpus_per_rank(config: ServerConfig, settings: WorkerConfig) -> float:
    """A GPU each if there are enough, or else an equal part of one; 0 on a CPU."""
    available = ray.cluster_resources().get("GPU", 0)
    if settings.device == "cpu" or settings.instruction_set or (settings.device == "auto" and not available):
        return 0
    workers = [worker for model in config.models for worker in model.workers.values() if worker.device != "cpu"]
    wanted = sum(worker.tensor_parallel * worker.min_replicas for worker in workers)
    # NCCL cannot put two ranks on one GPU.
    has_several_ranks = any(worker.tensor_parallel > 1 for worker in workers)
    if wanted <= available or not available or config.cluster_autoscales or has_several_ranks:
        return 1
    ranks_per_gpu = math.ceil(wanted / available)
    return math.floor(100 / ranks_per_gpu) / 100


def kept_to_its_reservation(config: ServerConfig, model: ModelConfig, role: str) -> ModelConfig:
    """Ranks that have reserved no GPU stay on the CPU. On a GPU node that joins later, all would take its first."""
    settings = model.workers[role]
    if settings.device != "auto" or gpus_per_rank(config, settings):
        return model
    if config.cluster_autoscales and not settings.instruction_set:
        logger.warning(
            "%s: the cluster has no GPU now, so the %s stays on CPUs; `device: cuda` waits for one", model.name, role
        )
    return model.model_copy(update={role: settings.model_copy(update={"device": "cpu"})})


def check_room(config: ServerConfig) -> None:
    """Ray would wait for ever for a placement that cannot be."""
    if config.cluster_autoscales:
        return
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    totals = {"CPU": 0.0, "GPU": 0.0}
    for model in config.models:
        for role, settings in model.workers.items():
            for resource, each in ("CPU", settings.cpus), ("GPU", gpus_per_rank(config, settings)):
                together = each * (1 if settings.spans_nodes else settings.tensor_parallel)
                largest = max(node.get(resource, 0) for node in nodes)
                if together > largest:
                    raise ConfigError(
                        f"{model.name}: the {role} needs {together:g} {resource}s on one node, but the largest has "
                        f"{largest:g}; change tensor_parallel, or set spans_nodes or cluster_autoscales"
                    )
                totals[resource] += each * settings.tensor_parallel * settings.min_replicas
    for resource, wanted in totals.items():
        available = sum(node.get(resource, 0) for node in nodes)
        if wanted > available:
            raise ConfigError(f"the workers need {wanted:g} {resource}s in all, but the cluster has {available:g}")
