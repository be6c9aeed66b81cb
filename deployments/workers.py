"""Verifier and drafter deployments, and the router's view of them.

A replica owns a group of plain actors that hold the model, and tells the router where the first one listens. Steps
then skip Serve's routing, which costs milliseconds and could not keep a sequence on one replica.
"""

import asyncio
import math
import secrets
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import AutoscalingContext
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.exposure import narrow_the_replicas_port
from deployments.ranks import Assignment, Rank
from deployments.sources import Sources
from specdec.checkpoints.files import stored_files
from specdec.errors import ConfigError
from specdec.progress import show_log
from specdec.protocol.changes import ModelState
from specdec.protocol.channel import Address
from specdec.router.links import Link, SocketLink

_MEMBERSHIP_CHECK_SECONDS = 5
_QUIET_SECONDS = 1


class WorkerReplica:
    def __init__(self, sources: Sources, assignment: Assignment, gpus: float) -> None:
        show_log()
        narrow_the_replicas_port()
        self._load = 0
        self._is_healthy = False
        self._name = serve.get_replica_context().replica_id.unique_id
        size = assignment.config.workers[assignment.role].tensor_parallel
        self._ranks = [_start_rank(bundle, gpus) for bundle in range(size)]
        sources.check_before_loading(sources.never_updated([assignment.config]), with_weights=True)
        hosts = ray.get([rank.host.remote() for rank in self._ranks])
        if len(set(hosts)) == 1:
            hosts = ["127.0.0.1"] * size
        port = ray.get(self._ranks[0].open_rendezvous.remote(hosts[0])) if size > 1 else 0
        secret = secrets.token_bytes()
        assignment = replace(assignment, state=_readable(sources.store(assignment.config.name).read()))
        loaded = [rank.load.remote(assignment, number, hosts, port, secret) for number, rank in enumerate(self._ranks)]
        self._address: Address = ray.get(loaded)[0]
        self._is_healthy = True

    async def check_membership(self, load: int) -> tuple[str, Address] | None:
        """Serve takes several failed health checks to drop a replica. The router need not wait for them."""
        self._load = load
        return (self._name, self._address) if self._is_healthy else None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"sequences": self._load}

    async def check_health(self) -> None:
        """Raises if a rank has died or is stuck. Serve's own time limit catches one that cannot answer."""
        try:
            await asyncio.gather(*(rank.check_health.remote() for rank in self._ranks))
        except BaseException:
            self._is_healthy = False
            raise
        self._is_healthy = True

    async def __del__(self) -> None:
        """Serve sees no steps, so it would stop a busy replica at once. This one waits until the router has left."""
        with suppress(RayError, TimeoutError):
            while self._is_healthy and await self._idle_seconds() < _QUIET_SECONDS:
                await asyncio.sleep(_QUIET_SECONDS / 2)

    async def _idle_seconds(self) -> float:
        return await asyncio.wait_for(self._ranks[0].idle_seconds.remote(), _MEMBERSHIP_CHECK_SECONDS)


def _readable(state: ModelState) -> ModelState:
    """If the latest weights are gone, it starts on the config's. It serves nothing then, but takes the next update."""
    try:
        if state.weights:
            stored_files(state.weights.path)
    except ConfigError:
        return replace(state, weights=None)
    return state


def _start_rank(bundle: int, gpus: float) -> Any:
    group = ray.util.get_current_placement_group()
    assert group
    placement = PlacementGroupSchedulingStrategy(group, bundle)
    return Rank.options(scheduling_strategy=placement, num_cpus=0, num_gpus=gpus).remote()  # type: ignore[attr-defined]


def follow_sequences(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy. Serve sees no steps, so each replica reports what the router has told it."""
    loads = (context.aggregated_metrics or {}).get("sequences")
    if not (loads and context.config):
        return context.target_num_replicas, {}
    num_sequences = statistics.mean(loads.values())
    return max(1, math.ceil(num_sequences / context.config.target_ongoing_requests)), {}


class ReplicaDirectory:
    def __init__(self, deployment: DeploymentHandle, lease: int) -> None:
        self._deployment = deployment
        self._lease = lease

    async def check_membership(self, load: int) -> Mapping[str, Link]:
        try:
            broadcast = self._deployment.broadcast("check_membership", load)
            answers = await broadcast.results_async(timeout_s=_MEMBERSHIP_CHECK_SECONDS, return_exceptions=True)
        except (RayServeException, TimeoutError):  # it has no replica just now
            return {}
        present = [answer for answer in answers if isinstance(answer, tuple)]
        return {name: SocketLink(address, self._lease) for name, address in present}
