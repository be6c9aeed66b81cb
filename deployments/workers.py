"""Verifier and drafter deployments.

A replica owns a plain actor that holds the model, and leases it to the router. Steps then skip Serve's
routing, which would double the cost of a hop and could not keep a sequence on one replica.
"""

import asyncio
import contextlib
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.serve.handle import DeploymentHandle

from specdec.config import ModelConfig
from specdec.progress import show_log

_HEALTH_WAIT_SECONDS = 1


class Rank:
    """A worker that one router at a time may drive: during a rolling update there are two."""

    def __init__(self, role: str, config: ModelConfig, memory_share: float) -> None:
        # Imported here, so that the replicas around a rank do without torch.
        import torch

        from specdec.engine.loading import load_drafter, load_verifier
        from specdec.kernels.selection import default_threads

        show_log()
        torch.set_num_threads(default_threads())
        self._worker: Any = (load_verifier if role == "verifier" else load_drafter)(config, memory_share)
        torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
        self._lease = 0

    def lease(self) -> tuple[int, Any]:
        self._lease += 1
        return self._lease, self._worker.reset()

    def step(self, lease: int, step: Any) -> Any:
        if lease != self._lease:
            raise RuntimeError("another router has taken this worker over")
        return self._worker.step(step)

    def ping(self) -> None:
        pass


class WorkerReplica:
    def __init__(self, role: str, config: ModelConfig, memory_share: float, gpus: float) -> None:
        self._rank: Any = ray.remote(Rank).options(num_cpus=0, num_gpus=gpus).remote(role, config, memory_share)
        ray.get(self._rank.ping.remote())

    async def lease(self) -> tuple[ActorHandle, int, Any]:
        return self._rank, *await self._rank.lease.remote()

    async def check_health(self) -> None:
        """Raises if the rank has died. One that is busy with a long step is fine."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._rank.ping.remote(), _HEALTH_WAIT_SECONDS)


class LeasedLink:
    """The router's end."""

    def __init__(self, deployment: DeploymentHandle) -> None:
        self._deployment = deployment

    async def connect(self) -> Any:
        self._rank, self._lease, info = await self._deployment.lease.remote()
        return info

    async def step(self, step: Any) -> Any:
        return await self._rank.step.remote(self._lease, step)
