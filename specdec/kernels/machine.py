"""What this process may use of its machine. In a container that is less than the machine has."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")


class Core(NamedTuple):
    node: int  # of NUMA
    processors: tuple[int, ...]  # more than one with SMT


def allowed_cores() -> list[Core]:
    """The physical cores that this process may run on, node by node. None if the system does not tell."""
    cores: dict[tuple[int, str], list[int]] = {}
    try:
        for processor in sorted(os.sched_getaffinity(0)):
            folder = _PROCESSORS / f"cpu{processor}"
            node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
            cores.setdefault((node, (folder / "topology/thread_siblings_list").read_text()), []).append(processor)
    except (AttributeError, OSError):  # only Linux tells, and not in every sandbox
        return []
    return sorted(Core(node, tuple(processors)) for (node, _), processors in cores.items())


def own_cores(threads: int, rank: int = 0, ranks: int = 1) -> list[Core]:
    """A core to pin each of a rank's threads to, if the ranks on this machine fill it.

    Otherwise none. Whoever shares the machine would choose the same few cores, and leave the others idle.
    """
    cores = allowed_cores()
    fills_machine = threads > 1 and threads == len(cores) // ranks
    return cores[len(cores) * rank // ranks :][:threads] if fills_machine else []


def has_several_nodes() -> bool:
    return len({link.name for link in _PROCESSORS.glob("cpu[0-9]*/node[0-9]*")}) > 1


def default_threads() -> int:
    """One for each physical core."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = len(allowed_cores()) or min(allowed, psutil.cpu_count(logical=False) or allowed)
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
