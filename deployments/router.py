"""The ingress deployment: both protocols in front of one service."""

import asyncio
import logging
import os
import time
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.announce import announce_when_serving
from deployments.grpc_api import GrpcMethods
from deployments.http_api import http_app
from deployments.workers import ReplicaDirectory
from specdec.api.access import API_KEY_VARIABLE, Gate
from specdec.config import ServerConfig
from specdec.errors import ConfigError
from specdec.ingress.service import Service
from specdec.progress import show_log

logger = logging.getLogger("specdec")


@serve.ingress()
class Router(GrpcMethods):
    async def __init__(self, config: ServerConfig, workers: dict[str, dict[str, Any]]) -> None:  # type: ignore[misc]
        """`workers` holds each model's deployments by role, or directories that stand in for them."""
        show_log(requests=True)
        lease, self._config = time.time_ns(), config
        directories = {
            name: {
                role: ReplicaDirectory(w, lease) if isinstance(w, DeploymentHandle) else w for role, w in roles.items()
            }
            for name, roles in workers.items()
        }
        self.service = Service(config, directories)
        self.gate = Gate(os.environ.get(API_KEY_VARIABLE), allow_remote=config.allow_remote_clients_without_api_key)
        await self.service.start()
        self._announcement = asyncio.create_task(announce_when_serving())

    async def reconfigure(self, user_config: Any) -> None:
        try:
            self.service.reconfigure(self._config.with_user_config(user_config))
            logger.info("user_config is applied")
        except ConfigError as error:
            # Raising would have Serve replace the router, and end its streams.
            logger.error("user_config is ignored: %s", error)

    async def check_health(self) -> None:
        if not self.service.is_alive:
            raise RuntimeError("the router has stopped looking after its workers")

    def __serve_build_asgi_app__(self) -> object:
        return http_app(self.service, self.gate)
