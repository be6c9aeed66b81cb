"""The actor that holds one rank's part of a model."""

import gc
import os
import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from deployments.exposure import listening_host
from specdec.architectures.architecture import Architecture
from specdec.config import ModelConfig
from specdec.progress import show_log
from specdec.protocol.changes import ModelState
from specdec.protocol.channel import Address
from specdec.worker.server import WorkerServer


@dataclass(frozen=True)
class Assignment:
    """What every rank of a deployment is to load."""

    role: str
    config: ModelConfig
    architectures: dict[str, Architecture]
    memory_share: float
    state: ModelState = field(default_factory=ModelState)  # when its replica starts


@ray.remote
class Rank:
    """Rank 0 serves the router on a thread of its own, and the others follow it on theirs."""

    def __init__(self) -> None:
        show_log()
        self._server: WorkerServer | None = None
        self._follower: threading.Thread | None = None

    def host(self) -> str:
        return listening_host()

    def open_rendezvous(self, host: str) -> int:
        from specdec.parallel.group import open_rendezvous

        self._store, port = open_rendezvous(host)
        return port

    def load(self, assignment: Assignment, rank: int, hosts: list[str], port: int, secret: bytes) -> Address | None:
        """Rank 0 returns where the router finds it."""
        # Ranks load side by side, and torch's waiting threads would spin on the others' cores.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        gc.disable()  # loading makes a million objects that all stay
        # Imported here, so that the replicas around a rank do without torch.
        import torch

        from specdec.kernels.machine import default_threads
        from specdec.parallel.group import RankGroup, join_rendezvous
        from specdec.worker.loading import load_drafter, load_verifier, worker_kernels
        from specdec.worker.verifier import Verifier

        kernels = worker_kernels(assignment.config.workers[assignment.role], rank)
        group = None
        if len(hosts) > 1:
            store = join_rendezvous(hosts[0], port) if rank else self._store
            group = RankGroup(store, rank, len(hosts), kernels.device, secret, hosts[rank])
        torch.set_num_threads(max(1, default_threads() // hosts.count(hosts[rank])))
        load: Any = partial(load_verifier, state=assignment.state) if assignment.role == "verifier" else load_drafter
        self._worker: Any = load(assignment.config, assignment.architectures, assignment.memory_share, kernels, group)
        torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
        gc.collect()
        gc.freeze()  # or each full collection would hold a stream up while it walks them
        gc.enable()

        if group and rank:
            self._follower = threading.Thread(target=group.follow, daemon=True)
            self._follower.start()
            return None
        if isinstance(self._worker, Verifier):
            self._worker.prepare_for_schemas()
        self._server = WorkerServer(self._worker, self.host(), survives_failures=group is None)
        return self._server.address

    def idle_seconds(self) -> float:
        assert self._server
        return self._server.idle_seconds

    def check_health(self) -> None:
        if self._server:
            self._server.check_health()
        if self._follower and not self._follower.is_alive():
            raise RuntimeError("the rank has stopped following its group")
