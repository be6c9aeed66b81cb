"""A worker whose ranks are threads of this process, so that `specdec.Engine` gives a sharded server's tokens."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from specdec.config import ModelConfig
from specdec.models.gang import Gang
from specdec.plan.checks import read_architectures
from specdec.worker.loading import load_drafter, load_verifier, worker_kernels

_PARTING_SECONDS = 5


def load_in_process(config: ModelConfig, role: str) -> tuple[Any, Callable[[], None]]:
    """The worker, and what to call when it is no longer needed."""
    load = load_verifier if role == "verifier" else load_drafter
    settings = config.workers[role]
    size = settings.tensor_parallel
    architectures = read_architectures(config)
    if size == 1:
        return load(config, architectures, config.memory_share(role)), lambda: None
    store = dist.HashStore()
    loaded = Future[tuple[Any, Gang]]()

    def run_rank(rank: int) -> None:
        try:
            if settings.device != "cpu" and torch.cuda.is_available():
                torch.cuda.set_device(rank)
            kernels = worker_kernels(settings)
            gang = Gang(store, rank, size, kernels.device)
            memory_share = 1 if kernels.device.type == "cuda" else config.memory_share(role)
            worker = load(config, architectures, memory_share, kernels, gang)
            if rank:
                gang.follow()
            else:
                loaded.set_result((worker, gang))
        except Exception as error:
            if not loaded.done():
                loaded.set_exception(error)

    def dismiss() -> None:
        gang.dismiss()
        for thread in threads:
            thread.join(_PARTING_SECONDS)

    threads = [Thread(target=run_rank, args=(rank,), name=f"specdec-rank-{rank}", daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    worker, gang = loaded.result()
    return worker, dismiss
