"""Tells the user where to connect, once Serve routes requests."""

import asyncio
import logging

import ray
from ray import serve
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
from ray.job_submission import JobSubmissionClient

from specdec.api.client import DEFAULT_ADDRESS

logger = logging.getLogger("specdec")


async def announce_when_serving() -> None:
    name = serve.get_replica_context().app_name
    while (await asyncio.to_thread(serve.status)).applications[name].status != "RUNNING":
        await asyncio.sleep(0.5)
    logger.info("ready. %s", await asyncio.to_thread(_directions, name))


def _directions(application: str) -> str:
    """The ports are not part of an application's config, so they are asked of Serve's REST API."""
    try:
        dashboard = JobSubmissionClient(ray.get_runtime_context().gcs_address).get_address()
        details = ServeSubmissionClient(dashboard).get_serve_details()
    except (OSError, RuntimeError, ValueError):
        return 'The ports are those of the Serve config. Try: specdec chat "Hello"'
    grpc_address, http = f"127.0.0.1:{details['grpc_options']['port']}", details["http_options"]
    url = f"http://{http['host']}:{http['port']}{details['applications'][application]['route_prefix'].rstrip('/')}/v1"
    option = "" if grpc_address == DEFAULT_ADDRESS else f" --address {grpc_address}"
    return f'gRPC on {grpc_address}, OpenAI API on {url}. Try: specdec chat{option} "Hello"'
