"""What one hard request, or a crowd, does to an ordinary stream and to `/health` on a running server.

Run as `python -m benchmarks.bystander`. The API key is read from SPECDEC_API_KEY.
"""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from typing import Annotated

import grpc
import httpx
import typer

from benchmarks.crowd import grpc_crowd, http_crowd
from benchmarks.hard_requests import COMPLETIONS, GENERATE, HardRequest, hard_requests
from specdec.api.access import API_KEY_VARIABLE
from specdec.api.client import DEFAULT_ADDRESS

_PATIENCE_SECONDS = 600


def send(request: HardRequest, body: bytes, url: str, address: str, api_key: str) -> str:
    """Returns the status."""
    headers = {"authorization": f"Bearer {api_key or 'none'}"}
    if request.route != GENERATE:
        with httpx.stream(
            "POST", url + request.route, content=body, headers=headers, timeout=_PATIENCE_SECONDS
        ) as reply:
            for _ in reply.iter_raw():
                pass
        return str(reply.status_code)
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary(GENERATE).future(body, _PATIENCE_SECONDS, list(headers.items())).code().name


def _stream_forever(url: str, api_key: str, model: str, longest_gap: "Synchronized[float]") -> None:
    fields = {"model": model, "prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    headers = {"authorization": f"Bearer {api_key or 'none'}"}
    with httpx.Client(headers=headers, timeout=_PATIENCE_SECONDS) as client:
        last_chunk = time.monotonic()
        while True:
            with client.stream("POST", url + COMPLETIONS, json=fields) as reply:
                for _ in reply.iter_raw() if reply.status_code == 200 else ():
                    longest_gap.value = max(longest_gap.value, time.monotonic() - last_chunk)
                    last_chunk = time.monotonic()


def _probe_forever(url: str, slowest_answer: "Synchronized[float]") -> None:
    with httpx.Client(timeout=_PATIENCE_SECONDS) as client:
        while True:
            started = time.monotonic()
            is_healthy = client.get(f"{url}/health").status_code == 200
            slowest_answer.value = max(slowest_answer.value, time.monotonic() - started if is_healthy else float("inf"))
            time.sleep(0.25)


def main(
    url: str = "http://127.0.0.1:8000",
    address: str = DEFAULT_ADDRESS,
    only: Annotated[list[str] | None, typer.Option(help="Only the rows whose name holds this.")] = None,
    connections: int = 2000,
) -> None:
    api_key = os.environ.get(API_KEY_VARIABLE, "")
    model = httpx.get(f"{url}/v1/models", headers={"authorization": f"Bearer {api_key or 'none'}"}).json()["data"][0]
    # In processes of their own, so that this one's work is not taken for the server's.
    processes = multiprocessing.get_context("spawn")
    gap = processes.Value("d", 0)
    health = processes.Value("d", 0)
    bystanders = [
        processes.Process(target=_stream_forever, args=(url, api_key, model["id"], gap), daemon=True),
        processes.Process(target=_probe_forever, args=(url, health), daemon=True),
    ]
    for bystander in bystanders:
        bystander.start()
    while not (gap.value and health.value):
        time.sleep(0.1)

    def measure(name: str, disturb: Callable[[], object]) -> None:
        gap.value = health.value = 0
        started = time.monotonic()
        outcome = disturb()
        seconds = time.monotonic() - started
        time.sleep(1.5)
        if not all(bystander.is_alive() for bystander in bystanders):
            raise SystemExit(f"{name}: a bystander was cut off")
        print(f"{name:44} gap {gap.value:5.2f} s, health {health.value:5.2f} s; after {seconds:6.2f} s: {outcome}")

    def is_wanted(name: str) -> bool:
        return not only or any(part in name for part in only)

    measure("nothing", lambda: "")
    for request in hard_requests(model["id"], min(8000, model["context_length"] - 50)):
        if is_wanted(request.name):
            measure(request.name, partial(send, request, request.make_body(), url, address, api_key))
    if is_wanted(name := f"{connections} connections"):
        measure(name, lambda: dict(asyncio.run(http_crowd(url, api_key, model["id"], connections))))
    if is_wanted(name := f"gRPC: {connections} connections"):
        measure(name, lambda: dict(asyncio.run(grpc_crowd(address, api_key, model["id"], connections))))


if __name__ == "__main__":
    typer.run(main)
