"""Verifier and drafter deployments, and the router's view of them.

A replica owns a gang of plain actors that hold the model, and names the first to the router. Steps then skip
Serve's routing, which would double the cost of a hop and could not keep a sequence on one replica.
"""

import asyncio
import math
import statistics
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingContext
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.ranks import Assignment, Rank
from specdec.router.links import Link

NAMESPACE = "specdec"
_ROLL_CALL_SECONDS = 5


class WorkerReplica:
    def __init__(self, assignment: Assignment, gpus: float, max_step_seconds: float) -> None:
        self._max_step_seconds = max_step_seconds
        self._load = 0
        self._name = serve.get_replica_context().replica_id.unique_id
        size = assignment.config.workers[assignment.role].tensor_parallel
        self._ranks = [_start_rank(self._name, bundle, gpus) for bundle in range(size)]
        hosts = ray.get([rank.host.remote() for rank in self._ranks])
        hosts = hosts if len(set(hosts)) > 1 else ["127.0.0.1"] * len(hosts)
        port = ray.get(self._ranks[0].open_rendezvous.remote(hosts[0])) if len(hosts) > 1 else 0
        ray.get([rank.load.remote(assignment, n, hosts, port) for n, rank in enumerate(self._ranks)])

    async def roll_call(self, load: int) -> str:
        """Not a handle: Ray's reference counting can abort a process that borrows and drops one again and again."""
        self._load = load
        return f"{self._name}-0"

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"sequences": self._load}

    async def check_health(self) -> None:
        """Raises if a rank has died or is stuck. Serve's own time limit catches one that cannot answer."""
        await asyncio.gather(*(rank.check_health.remote(self._max_step_seconds) for rank in self._ranks))


def _start_rank(replica: str, bundle: int, gpus: float) -> Any:
    group = ray.util.get_current_placement_group()
    assert group
    placement = PlacementGroupSchedulingStrategy(group, bundle)
    options = {"name": f"{replica}-{bundle}", "namespace": NAMESPACE, "num_cpus": 0, "num_gpus": gpus}
    return Rank.options(scheduling_strategy=placement, **options).remote()  # type: ignore[attr-defined]


def follow_sequences(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy. Serve sees no steps, so each replica reports what the router has told it."""
    if not (loads := (context.aggregated_metrics or {}).get("sequences")) or not context.config:
        return context.target_num_replicas, {}
    return max(1, math.ceil(statistics.mean(loads.values()) / context.config.target_ongoing_requests)), {}


class ReplicaDirectory:
    def __init__(self, deployment: DeploymentHandle, lease: int) -> None:
        self._deployment = deployment
        self._lease = lease

    async def links(self, load: int) -> Mapping[str, Link]:
        try:
            roll_call = self._deployment.broadcast("roll_call", load)
            answers = await roll_call.results_async(timeout_s=_ROLL_CALL_SECONDS, return_exceptions=True)
        except (RayServeException, TimeoutError):  # it has no replica just now
            return {}
        return {name: LeasedLink(name, self._lease) for name in answers if isinstance(name, str)}


class LeasedLink:
    def __init__(self, name: str, lease: int) -> None:
        self._name = name
        self._lease = lease

    async def connect(self) -> Any:
        self._rank: Any = await asyncio.to_thread(ray.get_actor, self._name, NAMESPACE)
        return await self._rank.lease.remote(self._lease)

    async def step(self, step: Any) -> Any:
        return await self._rank.step.remote(self._lease, step)
