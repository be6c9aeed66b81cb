"""The actor that holds one rank's part of a model."""

import os
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray

from specdec.config import ModelConfig
from specdec.models.architecture import Architecture
from specdec.progress import show_log
from specdec.router.links import SupersededError

_MAX_FAILURES = 3  # in a row, before the rank is given up


@dataclass(frozen=True)
class Assignment:
    """What every rank of a deployment is to load."""

    role: str
    config: ModelConfig
    architectures: dict[str, Architecture]
    memory_share: float


@ray.remote(concurrency_groups={"health": 1})  # type: ignore[call-overload]
class Rank:
    """Rank 0 takes the steps, from one router at a time: during a rolling update there are two."""

    def __init__(self) -> None:
        show_log()
        self._lease = 0
        self._step_started: float | None = None
        self._failures = 0

    def host(self) -> str:
        return ray.util.get_node_ip_address()

    def open_rendezvous(self, host: str) -> int:
        from specdec.models.gang import open_rendezvous

        self._store, port = open_rendezvous(host)
        return port

    def load(self, assignment: Assignment, rank: int, hosts: list[str], port: int) -> None:
        # Ranks load side by side, and torch's waiting threads would spin on the others' cores.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # Imported here, so that the replicas around a rank do without torch.
        import torch

        from specdec.kernels.machine import default_threads
        from specdec.models.gang import Gang, join_rendezvous
        from specdec.worker.loading import load_drafter, load_verifier, worker_kernels

        kernels, self._gang = worker_kernels(assignment.config.workers[assignment.role]), None
        if len(hosts) > 1:
            store = join_rendezvous(hosts[0], port) if rank else self._store
            self._gang = Gang(store, rank, len(hosts), kernels.device, hosts[rank])
        torch.set_num_threads(max(1, default_threads() // hosts.count(hosts[rank])))
        load = load_verifier if assignment.role == "verifier" else load_drafter
        self._worker: Any = load(
            assignment.config, assignment.architectures, assignment.memory_share, kernels, self._gang
        )
        torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
        if rank:
            threading.Thread(target=self._follow, daemon=True).start()

    def lease(self, lease: int) -> Any:
        """A router's lease is the time when it started, so the newer one wins."""
        self._lease = max(self._lease, lease)
        self._check(lease)
        return self._worker.reset()

    def step(self, lease: int, step: Any) -> Any:
        self._check(lease)
        self._step_started = time.monotonic()
        try:
            result = self._worker.step(step)
        except Exception:
            # After a failure the ranks of a gang no longer agree on what comes next.
            self._failures += _MAX_FAILURES if self._gang else 1
            raise
        finally:
            self._step_started = None
        self._failures = 0
        return result

    @ray.method(concurrency_group="health")
    def check_health(self, max_step_seconds: float) -> None:
        """Answers even in the middle of a long step."""
        if self._failures >= _MAX_FAILURES:
            raise RuntimeError("the rank keeps failing")
        if (started := self._step_started) and time.monotonic() - started > max_step_seconds:
            raise RuntimeError(f"a step has been running for more than {max_step_seconds:g} s")

    def _follow(self) -> None:
        try:
            assert self._gang
            self._gang.follow()
        finally:
            self._failures = _MAX_FAILURES

    def _check(self, lease: int) -> None:
        if lease < self._lease:
            raise SupersededError
