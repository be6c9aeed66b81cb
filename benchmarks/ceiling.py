"""What the way out costs: the real proxy, ingress and router, over verifiers that only sleep.

Run as `python -m benchmarks.ceiling`.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

from deployments.ray_setup import set_variables

if __name__ == "__main__":
    set_variables("local")

import grpc
import numpy as np
import psutil
import ray
import typer
from ray import serve

from deployments.app import bind_front
from deployments.local_ray import LocalRay, end_descendants
from deployments.sources import Sources
from specdec.api.client import DEFAULT_ADDRESS
from specdec.api.protobuf import encode_request
from specdec.api.request import Request
from specdec.plan.serve_names import SERVICER
from specdec.protocol.channel import Address
from specdec.protocol.costs import CostModel
from specdec.protocol.outputs import MAX_NODES, SOURCES, VERIFIER, PrefillResult
from specdec.protocol.steps import Step, StepResult, VerifierInfo
from specdec.router.links import Link, SocketLink
from specdec.worker.server import WorkerServer

_SOURCES = bytes(map(SOURCES.index, ["drafter", "drafter", VERIFIER]))  # of the tokens that a pass gives each stream
# By their processes' titles. HAProxy runs only with RAY_SERVE_ENABLE_HA_PROXY=1.
_WAY_OUT = {"proxy": "proxyactor", "HAProxy": "haproxy", "ingress": ":ingress"}
_ROUTER = ":router"


class SleepingVerifier:
    """Each step is one round, however long its slice."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._tokens_left: dict[int, int] = {}

    def listen(self) -> Address:
        return WorkerServer(self, "127.0.0.1").address

    def reset(self) -> VerifierInfo:
        costs = CostModel([1, 2048], [self._step_seconds] * 2, 0, 0)
        return VerifierInfo("asleep", "none", 8192, 100_000, 2048, 256, costs)

    def step(self, step: Step) -> StepResult:
        for sequence_id in step.released:
            del self._tokens_left[sequence_id]
        for new in step.admitted:
            assert new.request
            self._tokens_left[new.id] = new.request.max_length - len(new.request.prompt)
        time.sleep(-time.monotonic() % self._step_seconds)  # to a beat, whatever the router has taken
        result = StepResult()
        result.num_computed_tokens = {new.id: len(new.request.prompt) for new in step.admitted if new.request}
        result.prefills = dict.fromkeys(result.num_computed_tokens, PrefillResult(0))
        outputs = result.outputs
        for sequence_id, tokens_left in self._tokens_left.items():
            count = min(len(_SOURCES), tokens_left)
            self._tokens_left[sequence_id] -= count
            outputs.ids.append(sequence_id)
            outputs.token_ids += [500] * count
            outputs.offsets.append(len(outputs.token_ids))
            outputs.sources += _SOURCES[-count:]
            outputs.num_drafted += bytes([count - 1] * count)
            if count == tokens_left:
                outputs.finish_reasons[sequence_id] = "length"
            result.statistics.num_tokens += count
            result.statistics.accepted += bytes(range(MAX_NODES, MAX_NODES + count - 1))
        result.statistics.drafted = result.statistics.accepted
        result.statistics.batches.append((len(outputs), result.statistics.num_tokens))
        result.statistics.verifier_seconds.append(self._step_seconds)
        return result


@dataclass
class _Directory:
    addresses: list[Address]

    async def check_membership(self, load: int) -> Mapping[str, Link]:
        return {str(index): SocketLink(address, 0) for index, address in enumerate(self.addresses)}


async def _over_http(fields: dict[str, Any]) -> AsyncIterator[bytes]:
    """Neither client parses its chunks, since they share the server's cores."""
    body = json.dumps(fields | {"stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", 8000)
    writer.write(
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    assert b" 200 " in await reader.readline()
    while b"[DONE]" not in (chunk := await reader.readuntil(b"\n\n\r\n")):
        yield chunk
    writer.close()
    yield chunk


async def _measure(protocol: str, model: str, streams: int, tokens: int) -> str:
    """Whole requests, from their arrival on."""
    async with grpc.aio.insecure_channel(DEFAULT_ADDRESS) as channel:
        over_grpc = channel.unary_stream("/specdec.v1.Inference/GenerateStream")

        async def arrivals(index: int, length: int = tokens) -> list[float]:
            fields = {"model": model, "messages": [{"role": "user", "content": f"Say {index}."}], "max_tokens": length}
            message = encode_request(Request.parse(fields)).SerializeToString()
            return [
                time.perf_counter() async for _ in (over_grpc(message) if protocol == "gRPC" else _over_http(fields))
            ]

        await arrivals(0, 3)  # the first pays for imports
        titles = [*_WAY_OUT.values(), _ROUTER]
        before = np.array([_cpu_seconds(title) for title in titles])
        started = time.perf_counter()
        times = await asyncio.gather(*map(arrivals, range(streams)))
        seconds = time.perf_counter() - started
    total = streams * tokens
    *way_out, router = ([_cpu_seconds(title) for title in titles] - before) / total * 1e6
    gaps = np.percentile(np.concatenate([np.diff(each) for each in times]), [50, 99, 100]) * 1e3
    parts = " + ".join(f"{name} {spent:.0f}" for name, spent in zip(_WAY_OUT, way_out, strict=True))
    return (
        f"{total / seconds:.0f} tokens/s, {total / sum(map(len, times)):.1f} a chunk; "
        f"ms between chunks: median {gaps[0]:.0f}, 99% {gaps[1]:.0f}, most {gaps[2]:.0f}; "
        f"CPU µs a token: {parts} = {sum(way_out):.0f}, router {router:.0f}"
    )


def _cpu_seconds(title: str) -> float:
    processes = [each.as_dict(["cmdline", "cpu_times"]) for each in psutil.Process().children(recursive=True)]
    return sum(sum(each["cpu_times"][:2]) for each in processes if title in str(each["cmdline"]).lower())


def main(
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    replicas: Annotated[list[int] | None, typer.Option(help="By default 1.")] = None,
    streams: Annotated[list[int] | None, typer.Option(help="By default 32 and 256.")] = None,
    step_seconds: float = 0.05,
    tokens: int = 512,
) -> None:
    own_ray = LocalRay(has_pages=False)
    own_ray.start()
    ray.init(own_ray.gcs_address, log_to_driver=False)
    serve.start(grpc_options={"grpc_servicer_functions": [SERVICER]})
    # A verifier obeys one connection, so each model has its own.
    verifier: Any = ray.remote(SleepingVerifier).options(num_cpus=0)
    fleets = {str(count): [verifier.remote(step_seconds) for _ in range(count)] for count in replicas or [1]}
    directories = {
        name: {"verifier": _Directory(ray.get([actor.listen.remote() for actor in actors]))}
        for name, actors in fleets.items()
    }
    models = [{"name": name, "verifier": {"model": tokenizer}, "max_sequences": 256} for name in fleets]
    serve.run(bind_front(Sources.read({"models": models}), directories))
    for name, width, protocol in product(fleets, streams or [32, 256], ["HTTP", "gRPC"]):
        offered = width * len(_SOURCES) / step_seconds
        print(f"{protocol}, {name} replicas, {width} streams, {offered:.0f} tokens/s offered:")
        print(" ", asyncio.run(_measure(protocol, name, width, tokens)), flush=True)
    ray.shutdown()
    end_descendants()


if __name__ == "__main__":
    typer.run(main)
