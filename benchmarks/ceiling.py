"""The ceiling of ingress and the router: the real proxy and both, over verifiers that only sleep.

Run as `python -m benchmarks.ceiling`.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from deployments.ray_setup import set_variables

if __name__ == "__main__":
    set_variables("local")

import psutil
import ray
import typer
from ray import serve

from deployments.app import bind_front
from deployments.local_ray import LocalRay, end_descendants
from deployments.sources import Sources
from specdec.api.client import AsyncClient
from specdec.plan.serve_names import SERVICER
from specdec.protocol.channel import Address
from specdec.protocol.costs import CostModel
from specdec.protocol.outputs import VERIFIER, Output
from specdec.protocol.steps import Step, StepResult, VerifierInfo
from specdec.router.links import Link, SocketLink
from specdec.worker.server import WorkerServer

_SOURCES = ["drafter", "drafter", VERIFIER]  # of the tokens that a pass gives each stream
_FRONT = {"proxy": "ProxyActor", "ingress": ":ingress", "router": ":router"}  # by their processes' titles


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
        for new in step.admitted:
            assert new.request
            self._tokens_left[new.id] = new.request.max_length - len(new.request.prompt)
        time.sleep(self._step_seconds)
        result = StepResult()
        for sequence_id in step.rows:
            count = min(len(_SOURCES), self._tokens_left[sequence_id])
            self._tokens_left[sequence_id] -= count
            result.outputs[sequence_id] = Output([500] * count, _SOURCES[-count:], [count - 1])
            if not self._tokens_left[sequence_id]:
                result.outputs[sequence_id].finish_reason = "length"
            result.statistics.num_tokens += count
            result.statistics.accepted.update(("drafter", depth) for depth in range(1, count))
        result.statistics.drafted = result.statistics.accepted
        result.statistics.batches.append((len(step.rows), result.statistics.num_tokens))
        result.statistics.verifier_seconds.append(self._step_seconds)
        return result


@dataclass
class _Directory:
    addresses: list[Address]

    async def check_membership(self, load: int) -> Mapping[str, Link]:
        return {str(index): SocketLink(address, 0) for index, address in enumerate(self.addresses)}


async def _measure(model: str, streams: int, tokens: int) -> str:
    async with AsyncClient() as client:

        async def count_chunks(index: int) -> int:
            fields: Any = {"model": model, "prompt_token_ids": [index % 1000] * 4, "max_tokens": tokens}
            return len([chunk async for chunk in client.stream(**fields)])

        cpu_before = _cpu_seconds()
        started = time.perf_counter()
        chunks = sum(await asyncio.gather(*map(count_chunks, range(streams))))
        seconds = time.perf_counter() - started
    total = streams * tokens
    cpu = ", ".join(f"{name} {(spent - cpu_before[name]) / total * 1e6:.0f}" for name, spent in _cpu_seconds().items())
    return f"{total / seconds:7.0f} tokens/s, {total / chunks:5.1f} a chunk, CPU µs a token: {cpu}"


def _cpu_seconds() -> dict[str, float]:
    seconds = dict.fromkeys(_FRONT, 0.0)
    ours = {process.pid for process in psutil.Process().children(recursive=True)}
    for process in psutil.process_iter(["cmdline", "cpu_times"]):
        for name, title in _FRONT.items():
            if process.pid in ours and title in str(process.info["cmdline"]):
                seconds[name] += process.info["cpu_times"].user + process.info["cpu_times"].system
    return seconds


def main(
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    replicas: Annotated[list[int] | None, typer.Option(help="By default 1, 4 and 32.")] = None,
    streams: Annotated[list[int] | None, typer.Option(help="By default 32 and 256.")] = None,
    step_seconds: float = 0.05,
    tokens: int = 384,
) -> None:
    own_ray = LocalRay(has_pages=False)
    own_ray.start()
    ray.init(own_ray.gcs_address, log_to_driver=False)
    serve.start(grpc_options={"grpc_servicer_functions": [SERVICER]})
    # A verifier obeys one connection, so each model has its own.
    verifier: Any = ray.remote(SleepingVerifier).options(num_cpus=0)
    fleets = {str(count): [verifier.remote(step_seconds) for _ in range(count)] for count in replicas or [1, 4, 32]}
    directories = {
        name: {"verifier": _Directory(ray.get([actor.listen.remote() for actor in actors]))}
        for name, actors in fleets.items()
    }
    sources = Sources.read({"models": [{"name": name, "verifier": {"model": tokenizer}} for name in fleets]})
    serve.run(bind_front(sources, directories))
    for name in fleets:
        for width in streams or [32, 256]:
            offered = f"{width * len(_SOURCES) / step_seconds:.0f} offered"
            print(f"{name:>3} replicas {width:4} streams {asyncio.run(_measure(name, width, tokens))}; {offered}")
    ray.shutdown()
    end_descendants()


if __name__ == "__main__":
    typer.run(main)
