"""What a bug report should say about a machine. It names no host, user or path, and no variable's secret."""

import os
import platform
import re
import resource
import shutil
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

import torch

from specdec import __version__
from specdec.kernels.cpu.backend import instruction_sets
from specdec.kernels.machine import available_memory, default_threads
from specdec.kernels.selection import count_gpus
from specdec.plan.memory import gib

_LIBRARIES = ("torch", "triton", "transformers", "ray", "llguidance", "av")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "GLOO_SOCKET_IFNAME")


def list_facts() -> Iterator[tuple[str, str]]:
    yield "specdec", __version__
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    versions = {each.name.lower(): each.version for each in distributions()}
    yield "libraries", ", ".join(f"{name} {versions.get(name, 'missing')}" for name in _LIBRARIES)
    yield "processor", f"{_processor_name()}, {default_threads()} usable cores"
    yield "instruction sets", ", ".join(instruction_sets())
    yield "free memory", f"{gib(available_memory())} GiB"
    if Path("/dev/shm").is_dir():  # NCCL and Ray need it, and a container's is 64 MiB by default
        yield "free shared memory", f"{gib(shutil.disk_usage('/dev/shm').free)} GiB"
    yield "huge pages", _read("/sys/kernel/mm/transparent_hugepage/enabled").strip() or "none"
    yield "open files", str(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)
    yield from _list_gpus()


def _list_gpus() -> Iterator[tuple[str, str]]:
    count = count_gpus()
    if not count:
        yield "GPUs", "none found" if torch.version.cuda else "none, since this PyTorch is built without CUDA"
        return
    driver = _read("/sys/module/nvidia/version").strip() or "unknown"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    yield "CUDA", f"{torch.version.cuda}, driver {driver}, NCCL {nccl}"
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        free, total = torch.cuda.mem_get_info(index)
        peers = [other for other in range(count) if other != index and torch.cuda.can_device_access_peer(index, other)]
        yield (
            f"GPU {index}",
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gib(free)} of {gib(total)} GiB free, peers {peers}",
        )


def _processor_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", _read("/proc/cpuinfo"), re.MULTILINE))
    name = fields.get("model name", platform.machine())
    return f"{name}, family {fields['cpu family']}" if "cpu family" in fields else name


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).is_file() else ""
