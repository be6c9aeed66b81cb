"""What this process may use of its machine. In a container that is less than the machine has."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each physical core."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _numbers("cpu.max") or (allowed, 1)
    return min(allowed, psutil.cpu_count(logical=False) or allowed, math.ceil(quota / period))


def available_memory() -> int:
    available = psutil.virtual_memory().available
    if limit := _numbers("memory.max"):
        # Not `memory.current`: that counts the checkpoint's cached pages, which give way.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        return min(available, limit[0] - int(used))
    return available


def _numbers(name: str) -> list[int]:
    """Empty where there is no limit."""
    words = (_CGROUP / name).read_text().split() if (_CGROUP / name).exists() else ["max"]
    return [] if words[0] == "max" else list(map(int, words))
