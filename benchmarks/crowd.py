"""Many connections at once, on either protocol."""

import asyncio
import json
import resource
from collections import Counter
from urllib.parse import urlsplit

import grpc

from specdec.api import inference_pb2 as pb
from specdec.api.inference_pb2_grpc import InferenceStub

_PATIENCE_SECONDS = 500


async def http_crowd(url: str, api_key: str, model: str, size: int) -> Counter[str]:
    """How many got each status."""
    target = urlsplit(url)

    async def visit(number: int) -> str:
        body = json.dumps({"model": model, "prompt": str(number), "max_tokens": 1})
        headers = f"host: {target.netloc}\r\nauthorization: Bearer {api_key}\r\ncontent-length: {len(body)}"
        reader, writer = await asyncio.open_connection(target.hostname, target.port)
        try:
            writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\nconnection: close\r\n\r\n{body}".encode())
            return (await reader.read())[9:12].decode() or "no answer"
        finally:
            writer.close()

    _allow_open_files()
    async with asyncio.timeout(_PATIENCE_SECONDS):
        return Counter(await asyncio.gather(*map(visit, range(size))))


async def grpc_crowd(address: str, api_key: str, model: str, size: int) -> Counter[str]:
    async def visit(number: int) -> str:
        request = pb.GenerateRequest(model=model, prompt=str(number), max_tokens=1)
        async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            metadata = [("authorization", f"Bearer {api_key}")]
            call = InferenceStub(channel).Generate(request, timeout=_PATIENCE_SECONDS, metadata=metadata)
            return (await call.code()).name

    _allow_open_files()
    return Counter(await asyncio.gather(*map(visit, range(size))))


def _allow_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
