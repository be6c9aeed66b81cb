"""The configs for several GPUs, on real Ray with made-up GPUs, and narrow weights of the real depth and heads."""

import httpx
import psutil
import pytest
import ray
import yaml
from ray import serve

from deployments.app import build
from rehearsals.checks import about_a_1080p_clip, check_that_a_stream_outlives
from tests.manifests import ROOT
from tests.servers import descendants, free_ports, metric

# The GPUs that each says it needs. test_pods.py rehearses the third, whose settings k8s/gpu-72b has too.
CONFIGS = {"qwen2.5-vl-32b": 3, "qwen2.5-vl-72b": 5}


@pytest.fixture(scope="module")
def http():
    ray.init("local", num_gpus=5, include_dashboard=False, log_to_driver=False)
    port, _ = free_ports()
    serve.start(http_options={"port": port})
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=400) as http:
        yield http
    ray.shutdown()


@pytest.mark.parametrize("name", CONFIGS)
def test_it_is_placed_takes_a_clip_and_outlives_a_rank(http, narrowed, name):
    config = yaml.safe_load((ROOT / "deployments" / "configs" / f"{name}.yaml").read_text())
    serve.run(build(narrowed(config["applications"][0]["args"])))
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    gpus = sorted(sum(bundle["GPU"] for bundle in group["bundles"].values()) for group in groups)
    assert gpus == [1, CONFIGS[name] - 1]

    ranks = descendants(psutil.Process(), "ray::Rank")
    assert len(ranks) == CONFIGS[name]
    answers = serve.get_deployment_handle(f"drafter-0-{name}", "default").broadcast("check_membership", 0).results()
    [(_, drafter)] = answers
    of_verifier = [rank for rank in ranks if drafter.port not in {each.laddr.port for each in rank.net_connections()}]
    check_that_a_stream_outlives(of_verifier[-1].kill, http, about_a_1080p_clip(max_tokens=8))
    assert metric(http, "moved_sequences_total") == 1
    assert metric(http, "drafted_tokens_total") > 0
    serve.delete("default")
