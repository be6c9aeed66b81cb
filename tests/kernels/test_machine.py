import os
from types import SimpleNamespace

import psutil
import pytest

from specdec.kernels import machine


@pytest.mark.parametrize(
    ("files", "threads", "memory"),
    [
        ({}, 8, 5000),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8, 5000),
        ({"cpu.max": "250000 100000", "memory.max": "1000", "memory.stat": "anon 300\nfile 600"}, 3, 700),
        ({"cpu.max": "9900000 100000", "memory.max": "9000", "memory.stat": "anon 300\nfile 600"}, 8, 5000),
    ],
    ids=["no container", "no limits", "tight limits", "loose limits"],
)
def test_the_tighter_of_a_containers_limits_and_the_machines_counts(tmp_path, monkeypatch, files, threads, memory):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.default_threads(), machine.available_memory()) == (threads, memory)
