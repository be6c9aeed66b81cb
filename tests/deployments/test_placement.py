"""What ranks reserve, on a cluster that is only described."""

import pytest
import ray

from deployments.placement import gpus_per_rank, kept_to_its_reservation
from specdec.config import ServerConfig


@pytest.mark.parametrize(
    ("device", "available", "reserved", "used"), [("auto", 0, 0, "cpu"), ("auto", 1, 1, "auto"), ("cuda", 0, 1, "cuda")]
)
def test_a_rank_uses_no_gpu_that_it_has_not_reserved(monkeypatch, device, available, reserved, used):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": available})
    model = {"name": "large", "verifier": {"model": "large", "device": device, "tensor_parallel": 4}}
    config = ServerConfig.parse({"models": [model], "cluster_autoscales": True})
    assert gpus_per_rank(config, config.models[0].verifier) == reserved
    assert kept_to_its_reservation(config, config.models[0], "verifier").verifier.device == used
