"""The router's ceiling: its real front and loops, over verifiers that only sleep.

Run as `python -m deployments.ceiling`.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import ray
import typer
from ray import serve

from deployments.app import bind_router
from deployments.workers import NAMESPACE, LeasedLink
from specdec.api.client import AsyncClient
from specdec.config import ServerConfig
from specdec.protocol.costs import CostModel
from specdec.protocol.steps import Outcome, Step, StepResult, VerifierInfo
from specdec.router.links import Link

_TOKENS_PER_PASS = 3
_SERVICER = "deployments.proxy.add_grpc_service"


class SleepingVerifier:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    def lease(self, lease: int) -> VerifierInfo:
        costs = CostModel([1, 2048], [self._step_seconds] * 2, 0, 0)
        return VerifierInfo("stand-in", "none", 1000, 8192, 100_000, 2048, 256, costs, None)

    def step(self, lease: int, step: Step) -> StepResult:
        time.sleep(self._step_seconds)
        outcome = Outcome([500] * _TOKENS_PER_PASS, sources=["drafter"] * (_TOKENS_PER_PASS - 1))
        return StepResult(dict.fromkeys(step.rows, outcome), 0)


@dataclass
class _Directory:
    size: int

    async def links(self, load: int) -> Mapping[str, Link]:
        return {str(index): LeasedLink(str(index), 0) for index in range(self.size)}


async def _measure(model: str, streams: int, tokens: int) -> str:
    async with AsyncClient() as client:

        async def count_chunks(index: int) -> int:
            fields: Any = {"model": model, "prompt_token_ids": [index % 1000] * 4, "max_tokens": tokens}
            return len([chunk async for chunk in client.stream(**fields)])

        started = time.perf_counter()
        chunks = sum(await asyncio.gather(*map(count_chunks, range(streams))))
    return (
        f"{streams * tokens / (time.perf_counter() - started):7.0f} tokens/s, {streams * tokens / chunks:5.1f} a chunk"
    )


def main(
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    replicas: Annotated[list[int] | None, typer.Option(help="By default 1, 4 and 32.")] = None,
    streams: Annotated[list[int] | None, typer.Option(help="By default 32 and 256.")] = None,
    step_seconds: float = 0.05,
    tokens: int = 384,
) -> None:
    replicas = replicas or [1, 4, 32]
    ray.init("local", include_dashboard=False, log_to_driver=False)
    serve.start(grpc_options={"grpc_servicer_functions": [_SERVICER]})
    actor: Any = ray.remote(SleepingVerifier)
    actors = [
        actor.options(name=str(n), namespace=NAMESPACE, num_cpus=0).remote(step_seconds) for n in range(max(replicas))
    ]
    ray.get([actor.lease.remote(0) for actor in actors])
    config = ServerConfig.parse(
        {"models": [{"name": str(count), "verifier": {"model": tokenizer}} for count in replicas]}
    )
    serve.run(bind_router(config, {str(count): {"verifier": _Directory(count)} for count in replicas}))
    for count in replicas:
        for width in streams or [32, 256]:
            offered = f"{width * _TOKENS_PER_PASS / step_seconds:.0f} offered"
            print(f"{count:3} replicas {width:4} streams {asyncio.run(_measure(str(count), width, tokens))}, {offered}")
    serve.shutdown()


if __name__ == "__main__":
    typer.run(main)
