"""The ingress deployment: both protocols in front of one service."""

import asyncio
import os

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.announce import announce_when_serving
from deployments.grpc_api import GrpcMethods
from deployments.http_api import http_app
from deployments.workers import LeasedLink
from specdec.api.access import API_KEY_VARIABLE, Gate
from specdec.config import ServerConfig
from specdec.engine.loop import DecodingLoop
from specdec.engine.service import ServedModel, Service
from specdec.models.tokenizer import ModelTokenizer
from specdec.progress import show_log


@serve.ingress()
class Router(GrpcMethods):
    async def __init__(self, config: ServerConfig, workers: dict[str, dict[str, DeploymentHandle]]) -> None:  # type: ignore[misc]
        show_log()
        models = []
        for model in config.models:
            links = {role: LeasedLink(deployment) for role, deployment in workers[model.name].items()}
            models.append(ServedModel(model, ModelTokenizer(model.verifier.model), DecodingLoop(**links)))
        self.service = Service(models, config.limits)
        self.gate = Gate(os.environ.get(API_KEY_VARIABLE), allow_remote=config.allow_remote_clients_without_api_key)
        await self.service.start()
        self._announcement = asyncio.create_task(announce_when_serving())

    def __serve_build_asgi_app__(self) -> object:
        return http_app(self.service, self.gate)
