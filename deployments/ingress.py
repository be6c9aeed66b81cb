"""The ingress deployment: both protocols in front of one service."""

import asyncio
import gc

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.exposure import narrow_the_replicas_port
from deployments.grpc_api import GrpcMethods
from deployments.http_api import http_app
from deployments.proxy import guard_running_proxies
from deployments.sources import Sources
from specdec.ingress.service import Service
from specdec.progress import show_log
from specdec.protocol.channel import Channel, SocketChannel

_CONNECT_SECONDS = 10


@serve.ingress()
class IngressReplica(GrpcMethods):
    async def __init__(self, sources: Sources, router: DeploymentHandle) -> None:  # type: ignore[misc]
        show_log(requests=True)
        narrow_the_replicas_port()
        config = sources.config
        sources.check_before_loading(config.models, with_weights=False)
        self._router = router
        self._guarding: asyncio.Task[None] | None = None
        self._cors = config.cors
        self.service = Service(config, self._connect)
        await self.service.start()
        self.service.warm_up()
        gc.freeze()

    async def drain(self, seconds: float) -> None:
        await self.service.drain(seconds)

    async def check_health(self) -> None:
        if not self.service.router.is_alive:
            raise RuntimeError("ingress has stopped listening to the router")
        if not self._guarding or self._guarding.done():  # unawaited, since it blocks while Ray's head is slow
            self._guarding = asyncio.create_task(asyncio.to_thread(guard_running_proxies))

    async def _connect(self) -> Channel:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                address, self.gate = await self._router.directions.remote()
                return await SocketChannel.connect(address)
        except (RayError, RayServeException, OSError) as error:
            raise ConnectionError("there is no router just now") from error

    def __serve_build_asgi_app__(self) -> object:
        return http_app(self.service, lambda: self.gate, self._cors)
