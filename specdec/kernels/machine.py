"""What this process may use of its machine. In a container that is less than the machine has."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each physical core."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(allowed, psutil.cpu_count(logical=False) or allowed)
    limit = _cgroup_limit("cpu.max")
    if not limit:
        return threads
    quota, period = limit
    return min(threads, math.ceil(quota / period))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    limit = _cgroup_limit("memory.max")
    if not limit:
        return available
    # Not `memory.current`: that counts the checkpoint's cached pages, which give way.
    statistics = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    return min(available, limit[0] - int(statistics["anon"]))


def _cgroup_limit(name: str) -> list[int]:
    """The file's numbers; none where there is no limit."""
    path = _CGROUP / name
    if not path.exists():
        return []
    words = path.read_text().split()
    return [] if words[0] == "max" else [int(word) for word in words]
