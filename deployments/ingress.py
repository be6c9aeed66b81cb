"""The ingress deployment: both protocols in front of one service."""

import asyncio
import gc
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope

from deployments.backpressure import Write
from deployments.exposure import listening_host, narrow_the_replicas_port
from deployments.grpc_api import serve_grpc
from deployments.http_api import http_app
from deployments.proxy import introduce_to_proxies
from deployments.sources import Sources
from deployments.tunnel import IngressEnd
from specdec.ingress.service import Service
from specdec.progress import show_log
from specdec.protocol.channel import Address, Channel, SocketChannel, accept_channels

_CONNECT_SECONDS = 10


@serve.ingress()
class IngressReplica:
    async def __init__(self, sources: Sources, router: DeploymentHandle) -> None:  # type: ignore[misc]
        show_log(requests=True)
        narrow_the_replicas_port()
        config = sources.config
        sources.check_before_loading(sources.never_updated(config.models), with_weights=False)
        self._router = router
        self._tunnels: set[IngressEnd] = set()
        self._introducing: asyncio.Task[None] | None = None
        self.service = Service(config, self._connect)
        await self.service.start()
        self.service.warm_up()
        self._http_app = http_app(self.service, lambda: self.gate, config.cors)
        self._listener, self._address = await accept_channels(listening_host(), self._attach)
        gc.freeze()

    async def tunnel_address(self) -> Address:
        return self._address

    async def drain(self, seconds: float) -> None:
        await self.service.drain(seconds)

    async def check_health(self) -> None:
        if not self.service.router.is_alive:
            raise RuntimeError("ingress has stopped listening to the router")
        if not self._introducing or self._introducing.done():  # unawaited, since it blocks while Ray's head is slow
            self._introducing = asyncio.create_task(asyncio.to_thread(introduce_to_proxies, self._address))

    async def __del__(self) -> None:
        """Serve sees none of the tunnels' requests, so it has not waited for them."""
        if getattr(self, "_tunnels", None):  # the constructor may have failed
            self._listener.close()
            for tunnel in self._tunnels:
                tunnel.retire()
            await asyncio.wait([tunnel.listening for tunnel in self._tunnels])

    def _attach(self, channel: Channel) -> None:
        tunnel = IngressEnd(channel, self._serve)
        self._tunnels.add(tunnel)
        tunnel.listening.add_done_callback(lambda _: self._tunnels.remove(tunnel))

    async def _serve(self, scope: Scope, receive: Receive, send: Write) -> Any:
        if scope["type"] == "grpc":
            return await serve_grpc(self.service, self.gate, scope, receive, send)
        return await self._http_app(scope, receive, send)

    async def _connect(self) -> Channel:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                address, self.gate = await self._router.directions.remote()
                return await SocketChannel.connect(address)
        except (RayError, RayServeException, OSError) as error:
            raise ConnectionError("there is no router just now") from error

    def __serve_build_asgi_app__(self) -> object:
        """For a proxy that has no tunnel yet."""
        return self._http_app
