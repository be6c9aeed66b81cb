"""Runs in Ray's proxy, and chooses the ingress replica for a request."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope

from deployments.backpressure import Write
from deployments.tunnel import ProxyEnd
from specdec.protocol.channel import Address, SocketChannel

_CONNECT_SECONDS = 10


class Upstream:
    """The ingress replicas of one application."""

    def __init__(self) -> None:
        self._tunnels: dict[Address, ProxyEnd] = {}
        self._connecting = asyncio.Lock()

    async def connect(self, address: Address) -> None:
        async with self._connecting:
            self._tunnels = {
                known: each for known, each in self._tunnels.items() if each.takes_requests or each.clients
            }
            if address not in self._tunnels:
                with suppress(OSError):  # it has ended meanwhile
                    async with asyncio.timeout(_CONNECT_SECONDS):
                        self._tunnels[address] = ProxyEnd(await SocketChannel.connect(address))

    async def forward(self, handle: DeploymentHandle, scope: Scope, receive: Receive, write: Write) -> Any:
        """Like `ProxyEnd.forward`. While there is no replica, Serve waits for one."""
        if not self._least_busy():
            with suppress(RayError, RayServeException):
                await self.connect(await handle.options(method_name="tunnel_address", stream=False).remote())
        tunnel = self._least_busy()
        return await tunnel.forward(scope, receive, write) if tunnel else None

    def _least_busy(self) -> ProxyEnd | None:
        tunnels = [tunnel for tunnel in self._tunnels.values() if tunnel.takes_requests]
        return min(tunnels, key=lambda tunnel: len(tunnel.clients), default=None)
