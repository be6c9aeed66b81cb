"""A worker whose ranks are threads of this process, so that `specdec.Engine` gives a sharded server's tokens."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from specdec.config import ModelConfig
from specdec.errors import ConfigError
from specdec.kernels.selection import count_gpus
from specdec.parallel.group import RankGroup
from specdec.plan.checks import read_architectures
from specdec.plan.revisions import configured_state
from specdec.worker.loading import load_drafter, load_verifier, worker_kernels

_JOIN_SECONDS = 5


def loading_order(config: ModelConfig) -> list[str]:
    """A verifier takes all that is left of its GPUs, so it comes last."""
    return sorted(config.workers, key=lambda role: role == "verifier")


def gpus_of(config: ModelConfig, role: str) -> list[int | None]:
    """Each rank's. A drafter has GPUs of its own if the verifier leaves enough, and else shares the verifier's."""
    settings = config.workers[role]
    size = settings.tensor_parallel
    available = count_gpus()
    if settings.device == "cpu" or settings.instruction_set or not available:
        return [None] * size
    if size > available:
        raise ConfigError(f"{config.name}: the {role} needs {size} GPUs, but this machine has {available}")
    first = torch.cuda.current_device() if config.verifier.tensor_parallel == 1 else 0
    if role == "drafter" and config.verifier.tensor_parallel + size <= available:
        first += config.verifier.tensor_parallel
    return [(first + rank) % available for rank in range(size)]


def use_gpu(index: int | None) -> None:
    """For this thread."""
    if index is not None:
        torch.cuda.set_device(index)


def load_in_process(config: ModelConfig, role: str) -> tuple[Any, Callable[[], None]]:
    """The worker, and what to call when it is no longer needed."""
    load: Any = partial(load_verifier, state=configured_state(config)) if role == "verifier" else load_drafter
    settings = config.workers[role]
    size = settings.tensor_parallel
    architectures = read_architectures(config)
    gpus = gpus_of(config, role)
    memory_share = _memory_share(config, role)
    if size == 1:
        with nullcontext() if gpus[0] is None else torch.cuda.device(gpus[0]):
            return load(config, architectures, memory_share), lambda: None
    store = dist.HashStore()
    secret = secrets.token_bytes()
    loaded = Future[tuple[Any, RankGroup]]()

    def run_rank(rank: int) -> None:
        try:
            use_gpu(gpus[rank])
            kernels = worker_kernels(settings, rank)
            group = RankGroup(store, rank, size, kernels.device, secret, are_threads=True)
            worker = load(config, architectures, memory_share, kernels, group)
            if rank:
                group.follow()
            else:
                loaded.set_result((worker, group))
        except Exception as error:
            if not loaded.done():
                loaded.set_exception(error)

    def dismiss() -> None:
        group.dismiss()
        for thread in threads:
            thread.join(_JOIN_SECONDS)

    threads = [Thread(target=run_rank, args=(rank,), name=f"specdec-rank-{rank}", daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    worker, group = loaded.result()
    return worker, dismiss


def _memory_share(config: ModelConfig, role: str) -> float:
    gpus = gpus_of(config, role)
    if gpus[0] is None:
        return config.memory_share(role)
    is_shared = role == "drafter" and gpus[0] in gpus_of(config, "verifier")
    return config.memory_share(role) * len(gpus) if is_shared else 1
