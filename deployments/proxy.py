"""Installs our guards and tunnels in Ray's proxy. Serve has no public way to, so its private parts are used here."""

import asyncio
import os
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from typing import Any

import grpc
import ray
from ray import serve
from ray.serve._private.constants import SERVE_PROXY_NAME
from ray.serve._private.proxy import HTTPProxy
from ray.serve._private.proxy_request_response import gRPCStreamingType
from starlette.types import Receive, Scope, Send

from deployments.admission_control import AdmissionControl
from deployments.backpressure import Write
from deployments.grpc_guard import SERVER_OPTIONS, GrpcGuard
from deployments.http_guard import HttpGuard
from deployments.stalls import time_out_writes
from deployments.upstream import Upstream
from specdec.config import Limits
from specdec.protocol.channel import Address

_RAYS_ROUTES = ("/-/healthz", "/-/routes")

_admission = AdmissionControl()
_upstreams: defaultdict[str, Upstream] = defaultdict(Upstream)  # by application


def add_grpc_service(_: object, server: Any) -> None:
    """For `grpc_servicer_functions`, the one place where a Serve config can name code for the proxy.

    Ray has bound `server` to every interface by now, with options of its own. So another takes its place.
    """
    _guard_http()
    start_rays_server = server.start
    rays_proxy = server.service_handler_factory.__self__

    async def forward(scope: Scope, receive: Receive, write: Write) -> Any:
        route = rays_proxy.proxy_router.get_handle_for_endpoint(scope["metadata"].get("application", ""))
        if not route or route[1].deployment_name != "ingress":
            return grpc.StatusCode.NOT_FOUND, "specdec is not deployed, or the `application` metadata has to name it"
        return await _forward(rays_proxy, route[1], scope, receive, write)

    async def start() -> None:
        await start_rays_server()  # only a server that has started gives its port back
        await server.stop(None)
        max_bytes = int(os.environ.get("RAY_SERVE_GRPC_MAX_MESSAGE_SIZE", Limits().max_request_bytes))
        others = [handler for handlers in server.generic_rpc_handlers for handler in handlers]
        ours = grpc.aio.server(
            handlers=[*guard.handlers(), *others],  # the first that has a method gets its calls
            interceptors=[guard],
            options=[*SERVER_OPTIONS, ("grpc.max_receive_message_length", max_bytes)],
        )
        proxy = ray.get_runtime_context().current_actor
        _listen(ours, *await proxy.__ray_call__.remote(lambda self: (self._http_options.host, self._grpc_options.port)))
        await ours.start()
        server.wait_for_termination = ours.wait_for_termination

    guard = GrpcGuard(
        forward, partial(server.service_handler_factory, streaming_type=gRPCStreamingType.UNARY_UNARY), _admission
    )
    for handler in guard.handlers():
        server.add_generic_rpc_handlers((handler,))  # for reflection to list them
    server.start = start


def http_middleware() -> list[Any]:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, which guards a proxy that has no gRPC from its start."""
    _guard_http()
    return []


def introduce_to_proxies(address: Address) -> None:
    """For an ingress replica to repeat, since a config without gRPC names no code for proxies, and they come and go."""
    application = serve.get_replica_context().app_name
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["name"].startswith(SERVE_PROXY_NAME):
            with suppress(ValueError):  # it has just ended
                ray.get_actor(**actor).__ray_call__.remote(_meet, application, address)


def _meet(proxy: Any, application: str, address: Address) -> None:
    _guard_http()
    loop = proxy._start_http_server_task.get_loop()  # Ray calls this on another thread
    asyncio.run_coroutine_threadsafe(_upstreams[application].connect(address), loop)


async def _forward(rays_proxy: Any, ingress: Any, scope: Scope, receive: Receive, write: Write) -> Any:
    rays_proxy._ongoing_requests_start()  # a node that is being drained waits for these
    try:
        async with asyncio.timeout(rays_proxy.request_timeout_s or None):
            return await _upstreams[ingress.app_name].forward(ingress, scope, receive, write)
    finally:
        rays_proxy._ongoing_requests_end()


@cache
def _guard_http() -> None:
    guard = HttpGuard(_admission)
    unguarded = HTTPProxy.__call__

    async def guarded(self: HTTPProxy, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(AttributeError, OSError):  # ASGI has no socket, but uvicorn has, unless it is closed already
            time_out_writes(receive.__self__.transport.get_extra_info("socket"))  # type: ignore[attr-defined]
        path = scope["path"].removeprefix(scope["root_path"])
        route = self.proxy_router.match_route(path)
        if scope["type"] != "http" or path in _RAYS_ROUTES or not route:
            await unguarded(self, scope, receive, send)
        elif route[1].deployment_name == "ingress" and route[1].app_name in _upstreams:
            scope["root_path"] += route[0].rstrip("/")
            await guard.serve(partial(_forward, self, route[1]), scope, receive, send)
        else:  # another application's, or its ingress has yet to find this proxy
            await guard.serve(partial(unguarded, self), scope, receive, send)

    HTTPProxy.__call__ = guarded  # type: ignore[method-assign]


def _listen(server: grpc.aio.Server, http_host: str, port: int) -> None:
    """Where HTTP does, and on loopback."""
    server.add_insecure_port(f"[{http_host}]:{port}" if ":" in http_host else f"{http_host}:{port}")
    if http_host not in ("0.0.0.0", "::"):  # for gRPC, either means both
        for host in {"127.0.0.1", "[::1]"} - {http_host, f"[{http_host}]"}:
            with suppress(RuntimeError):  # a machine may lack IPv6
                server.add_insecure_port(f"{host}:{port}")
