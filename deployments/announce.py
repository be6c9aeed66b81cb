"""Tells the user where to connect, once Serve routes requests."""

import asyncio
import logging

import ray
from ray import serve
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
from ray.job_submission import JobSubmissionClient

from specdec.api.client import DEFAULT_ADDRESS
from specdec.plan.serve_names import SERVICER

logger = logging.getLogger("specdec")


async def announce_when_serving() -> None:
    name = serve.get_replica_context().app_name
    while (await asyncio.to_thread(serve.status)).applications[name].status != "RUNNING":
        await asyncio.sleep(0.2)
    logger.info("ready. %s", await asyncio.to_thread(_directions, name))


def _directions(application: str) -> str:
    """The ports are not part of an application's config, so they are asked of Serve's REST API."""
    try:
        dashboard = JobSubmissionClient(ray.get_runtime_context().gcs_address).get_address()
        details = ServeSubmissionClient(dashboard).get_serve_details()
    except (OSError, RuntimeError, ValueError):
        return 'The ports are those of the Serve config. Try: specdec chat "Hello"'
    http = details["http_options"]
    prefix = details["applications"][application]["route_prefix"].rstrip("/")
    url = f"http://{http['host']}:{http['port']}{prefix}/v1"
    grpc_options = details.get("grpc_options") or {}
    if SERVICER not in [path.replace(":", ".") for path in grpc_options.get("grpc_servicer_functions") or ()]:
        return f"OpenAI API on {url}. gRPC is off, since the config's grpc_options do not name {SERVICER}."
    grpc_address = f"127.0.0.1:{grpc_options['port']}"
    option = "" if grpc_address == DEFAULT_ADDRESS else f" --address {grpc_address}"
    return f'gRPC on {grpc_address}, OpenAI API on {url}. Try: specdec chat{option} "Hello"'
