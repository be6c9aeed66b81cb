"""The router's deployment. Ingress replicas ask it where it listens, and then talk to it directly."""

import asyncio
import gc
import logging
import time
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.announce import announce_when_serving
from deployments.exposure import check_rays_ports, listening_host, narrow_the_replicas_port
from deployments.sources import Sources
from deployments.workers import ReplicaDirectory
from specdec.api.access import Gate
from specdec.errors import ConfigError
from specdec.plan.serve_names import ONE_ROUTER
from specdec.progress import show_log
from specdec.protocol.channel import Address, accept_channels
from specdec.router.router import Router

logger = logging.getLogger("specdec")


class RouterReplica:
    async def __init__(self, sources: Sources, workers: dict[str, dict[str, Any]]) -> None:  # type: ignore[misc]
        """`workers` holds each model's deployments by role, or directories in their place."""
        show_log()
        if (serve.get_replica_context().world_size or 1) > 1:  # `serve run` and KubeRay check no config
            raise ConfigError(ONE_ROUTER)
        check_rays_ports()
        narrow_the_replicas_port()
        config = sources.config
        lease = time.time_ns()
        directories = {
            name: {role: _directory(deployment, lease) for role, deployment in roles.items()}
            for name, roles in workers.items()
        }
        self._config = config
        self._has_user_config = False
        # The key is read here alone, so that ingress replicas on other nodes need not have it.
        self._gate = Gate.from_environment(config)
        self._router = Router(config, directories, {name: sources.store(name) for name in workers})
        await self._router.start()
        self._listener, self._address = await accept_channels(listening_host(), self._router.attach)
        self._announcement = asyncio.create_task(announce_when_serving())
        self._following = asyncio.create_task(sources.follow_deploys())
        gc.freeze()

    async def directions(self) -> tuple[Address, Gate]:
        return self._address, self._gate

    async def reconfigure(self, user_config: Any) -> None:
        try:
            self._router.reconfigure(self._config.with_user_config(user_config))
        except ConfigError as error:
            # Raising would have Serve replace the router again and again.
            logger.error("user_config is ignored: %s", error)
            return
        if user_config or self._has_user_config:
            logger.info("user_config is %s", "applied" if user_config else "removed")
        self._has_user_config = bool(user_config)

    async def check_health(self) -> None:
        self._router.check_health()

    async def __del__(self) -> None:
        """Serve sees none of its requests. It goes on until they have ended, or its successor has taken over."""
        while hasattr(self, "_router") and not self._router.is_idle:
            await asyncio.sleep(0.2)


def _directory(deployment: Any, lease: int) -> Any:
    return ReplicaDirectory(deployment, lease) if isinstance(deployment, DeploymentHandle) else deployment
