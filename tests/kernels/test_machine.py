import os
from types import SimpleNamespace

import psutil
import pytest

from specdec.kernels import machine


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Eight cores, numbered across the sockets in turn. Processors 8 to 15 are their second threads."""
    for processor in range(16):
        (tmp_path / f"cpu{processor}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{processor}/topology/thread_siblings_list").write_text(f"{processor % 8},{processor % 8 + 8}")
        (tmp_path / f"cpu{processor}/node{processor % 2}").mkdir()
    monkeypatch.setattr(machine, "_PROCESSORS", tmp_path)
    allowed = set(range(16))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    return allowed


def test_a_core_counts_once_and_only_its_allowed_processors_are_used(two_sockets):
    two_sockets &= {0, 1, 8, 9, 10}
    assert machine.default_threads() == 3
    assert machine.own_cores(3) == [(0, (0, 8)), (0, (10,)), (1, (1, 9))]


def test_ranks_take_a_socket_each(two_sockets):
    assert machine.has_several_nodes()
    for rank in 0, 1:
        assert machine.own_cores(4, rank, 2) == [(rank, (core, core + 8)) for core in range(rank, 8, 2)]


@pytest.mark.parametrize(("threads", "ranks"), [(4, 1), (7, 1), (16, 1), (8, 2), (2, 2)])
def test_threads_that_do_not_just_fill_the_machine_are_not_pinned(two_sockets, threads, ranks):
    assert machine.own_cores(threads, 0, ranks) == []


@pytest.mark.parametrize("tells_topology", [False, True])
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
def test_the_tighter_of_a_containers_limits_and_the_machines_counts(
    two_sockets, tmp_path, monkeypatch, tells_topology, files, threads, memory
):
    if not tells_topology:
        monkeypatch.setattr(machine, "_PROCESSORS", tmp_path / "missing")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.default_threads(), machine.available_memory()) == (threads, memory)
