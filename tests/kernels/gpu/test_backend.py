"""Choosing and setting up the back end, on a mock GPU."""

import gc
import sys
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from specdec.config import ModelConfig
from specdec.engine import threaded_ranks as threaded_group
from specdec.errors import ConfigError
from specdec.kernels.selection import create_kernels


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def gpu(monkeypatch):
    """Enough of one to set the back end up."""
    properties = SimpleNamespace(name="Mock GPU", major=9, minor=0, multi_processor_count=132)
    zeros = torch.zeros
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "Stream", Mock())
    monkeypatch.setattr("specdec.kernels.cuda.backend.RoundOperators", Mock())
    monkeypatch.setattr(torch, "zeros", lambda *shape, device=None, **options: zeros(*shape, **options))
    return properties


def test_auto_takes_the_gpu(gpu):
    assert create_kernels().name == gpu.name


@pytest.mark.parametrize("settings", [{"device": "cpu"}, {"instruction_set": "portable"}])
def test_the_cpu_can_be_asked_for(gpu, settings):
    assert create_kernels(**settings).device.type == "cpu"


def test_auto_falls_back_to_the_cpu(no_gpu):
    assert create_kernels().device.type == "cpu"


def test_cuda_needs_a_gpu(no_gpu):
    with pytest.raises(ConfigError, match="finds no NVIDIA GPU"):
        create_kernels("cuda")


def test_cuda_needs_triton(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match="needs the triton package"):
        create_kernels("cuda")


def test_cuda_has_no_instruction_set(gpu):
    with pytest.raises(ConfigError, match="avx2 is a CPU's"):
        create_kernels("cuda", instruction_set="avx2")


def test_a_gpu_before_ampere_is_refused(gpu):
    gpu.major = 7
    with pytest.raises(ConfigError, match="no bf16 tensor cores"):
        create_kernels()


def test_caches_leave_what_the_warm_up_took(gpu, monkeypatch):
    warm_up = Mock()
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (45 << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 30 << 30)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: (30 + 5 * warm_up.call_count) << 30)
    assert create_kernels().cache_budget(warm_up) == 36 << 30
    with pytest.raises(ConfigError, match="lower max_rows"):
        create_kernels().cache_budget(Mock(side_effect=torch.OutOfMemoryError))


@pytest.mark.parametrize(
    ("available", "verifier", "drafter", "share"), [(5, [0, 1, 2, 3], [4], 1), (4, [0, 1, 2, 3], [0], 0.2)]
)
def test_in_process_a_drafter_loads_first_and_on_a_spare_gpu(gpu, monkeypatch, available, verifier, drafter, share):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: available)
    workers = {"verifier": {"model": "large", "tensor_parallel": 4}, "drafter": {"model": "small"}}
    config = ModelConfig.parse({"name": "pair", **workers})
    assert threaded_group.loading_order(config) == ["drafter", "verifier"]
    assert [threaded_group.gpus_of(config, role) for role in workers] == [verifier, drafter]
    assert [threaded_group._memory_share(config, role) for role in workers] == [1, share]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(ConfigError, match="the verifier needs 4 GPUs, but this machine has 3"):
        threaded_group.gpus_of(config, "verifier")


def test_rows_are_padded_to_a_few_buckets(gpu):
    kernels = create_kernels()
    padded = {rows: kernels.padded_rows(rows) for rows in range(1, 2049)}
    assert all(rows <= bucket < 2 * rows for rows, bucket in padded.items())
    assert len({padded[rows] for rows in range(1, 257)}) <= 12
    assert len(set(padded.values())) <= 24


def test_graphs_are_captured_warm_in_one_pool_with_the_collector_paused(gpu):
    kernels, events = create_kernels(), []
    with patch("torch.cuda.CUDAGraph", autospec=True) as graph_type, patch("torch.cuda.stream", autospec=True):
        graph = graph_type.return_value
        graph.capture_begin.side_effect = lambda pool, **_: events.append(pool)
        graph.capture_end.side_effect = lambda: events.append("end")
        replays = [kernels.capture(lambda: events.append(gc.isenabled())) for _ in range(2)]
    assert events == [True, None, False, "end", True, graph.pool(), False, "end"]
    for is_capturing in False, True:  # within another graph, it runs again
        with patch("torch.cuda.is_current_stream_capturing", return_value=is_capturing):
            replays[0]()
        assert (graph.replay.call_count, len(events)) == (1, 8 + is_capturing)


def test_a_failed_capture_is_ended(gpu):
    run = Mock(side_effect=[None, torch.OutOfMemoryError])
    with patch("torch.cuda.CUDAGraph") as graph_type, patch("torch.cuda.stream"), pytest.raises(torch.OutOfMemoryError):
        create_kernels().capture(run)
    graph_type.return_value.capture_end.assert_called_once()
    assert gc.isenabled()
