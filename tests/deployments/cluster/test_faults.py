"""Processes and nodes that end in mid-stream, on a Ray cluster of several nodes on loopback."""

import os
import shutil
import signal
from contextlib import suppress
from unittest.mock import patch

import httpx
import psutil
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from deployments.app import build
from deployments.ray_setup import QUIET_SETTINGS
from specdec import Client, Engine
from specdec.api.access import ADMIN_KEY_VARIABLE
from specdec.errors import ConfigError
from tests.checkpoints.test_lora import save_adapter
from tests.replies import content
from tests.servers import SERVICER, descendants, free_ports, metric
from tests.streams import Stream, check_all
from tests.tiny_models import save_checkpoint
from tests.waiting import eventually

ADMIN_KEY = "the trainer's"
REQUEST = {"prompt": "Once", "seed": 1, "max_tokens": 8, "logprobs": True}


class Site:
    """Two nodes have room for one verifier of two ranks each. The head has not."""

    def __init__(self, verifier, drafter):
        self.worker = {"model": verifier, "device": "cpu", "tensor_parallel": 2}
        self.cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        ray.init(self.cluster.address)  # first, or this process might join a node that is to die, and die with it
        self.nodes = [self.cluster.add_node(num_cpus=2, object_store_memory=10**8) for _ in range(2)]
        self.cluster.wait_for_nodes()
        http_port, grpc_port = free_ports()
        serve.start(
            http_options={"port": http_port},
            grpc_options={"port": grpc_port, "grpc_servicer_functions": [SERVICER]},
            proxy_location="HeadOnly",
        )
        model = {"name": "tiny", "verifier": self.worker | {"replicas": 2, "cpus": 0.9}, "drafter": {"model": drafter}}
        serve.run(build({"models": [model], "limits": {"max_step_seconds": 8}}))
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=60)
        self.client = Client(f"127.0.0.1:{grpc_port}", timeout=400)

    def processes(self, title):
        return descendants(psutil.Process(), title)

    def leaders(self, role):
        """Each replica's rank 0, which is the one that listens where its membership check says."""
        replicas = serve.get_deployment_handle(f"{role}-0-tiny", "default")
        answers = replicas.broadcast("check_membership", 0).results(return_exceptions=True)
        # Serve lists a dead node's replica for some seconds more than the router does.
        ports = {answer[1].port for answer in answers if not isinstance(answer, ray.exceptions.RayActorError)}
        return [rank for rank in self.processes("ray::Rank") if ports & {c.laddr.port for c in rank.net_connections()}]

    def end_node(self, raylet):
        """All at once, as a power cut would: a worker outlives its raylet by a moment."""
        node = next(node for node in self.nodes if node.all_processes["raylet"][0].process.pid == raylet.pid)
        for process in raylet.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.cluster.remove_node(node, allow_graceful=False)

    def wait_for(self, verifiers, drafters=1):
        wanted = (verifiers, drafters)
        eventually(lambda: (metric(self.http, "verifiers"), metric(self.http, "drafters")) == wanted, 300)

    def administer(self, route, key=ADMIN_KEY, **body):
        return self.http.post(route, json=body, headers={"authorization": f"Bearer {key}"})

    def replies(self):
        """Of each listed model, to one request."""
        names = [model["id"] for model in self.http.get("/v1/models").json()["data"]]
        return {name: content(self.client.generate(model=name, **REQUEST)) for name in names}

    def open_streams(self):
        return [Stream(self.client, seed, speculation="drafter", draft_tokens=1) for seed in range(2)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    drafter = save_checkpoint(tmp_path_factory.mktemp("drafter"), jitter=0.05, max_position_embeddings=100_000)
    folder = shutil.copytree(drafter, tmp_path_factory.mktemp("trainer") / "model")  # the weights before training
    with patch.dict(os.environ, QUIET_SETTINGS | {ADMIN_KEY_VARIABLE: ADMIN_KEY}):
        site = Site(str(folder), drafter)
        yield site
    site.client.close()
    ray.shutdown()
    site.cluster.shutdown()


@pytest.fixture(scope="module")
def trained(site, roomy, tmp_path_factory):
    """The site's replies once a trainer has saved over its folder, and has had it load that and an adapter."""
    adapter = save_adapter(roomy, tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "down_proj"])
    site.wait_for(verifiers=2)
    folder = shutil.copytree(roomy, site.worker["model"], dirs_exist_ok=True)
    updated = site.administer("/update_weights_from_disk", model_path=folder).json()
    loaded = site.administer("/v1/load_lora_adapter", lora_name="tuned", lora_path=adapter).json()
    with Engine(roomy, name="tiny", device="cpu", adapters={"tuned": adapter}) as fresh:
        replies = {name: content(fresh.generate(model=name, **REQUEST)) for name in ("tiny", "tuned")}
    assert [each["system_fingerprint"] for each in (updated, loaded)] == [
        r.system_fingerprint for r in replies.values()
    ]
    return replies


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_server_without_a_key_serves_local_programs_but_no_web_page_or_proxy(site):
    def status(headers):
        return site.http.post("/tokenize", content='{"prompt": "Hi"}', headers=headers).status_code

    assert status({}) == status({"host": "localhost"}) == 200
    page = {"content-type": "text/plain", "origin": "https://site.example"}
    assert status(page) == status({"host": "site.example"}) == status({"x-forwarded-for": "127.0.0.1"}) == 401


def test_only_the_admin_key_changes_weights_and_adapters(site, trained, tmp_path):
    assert site.replies() == trained
    assert site.http.get("/v1/models/tuned").json()["parent"] == "tiny"
    for route in "/update_weights_from_disk", "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
        assert (
            site.http.post(route).status_code == site.administer(route, "another", lora_name="tuned").status_code == 401
        )
    assert site.administer("/update_weights_from_disk", model_path=str(tmp_path)).status_code == 400
    assert site.administer("/v1/unload_lora_adapter", lora_name="nobody").status_code == 404
    assert site.replies() == trained


@pytest.mark.parametrize("fault", ["a verifier dies", "a rank dies", "a rank hangs", "a node dies"])
def test_streams_move_to_the_other_replica(site, trained, fault):
    site.wait_for(verifiers=2)
    moves = metric(site.http, "moved_sequences_total")
    [router] = site.processes(":router")
    assert site.replies() == trained
    leaders = site.leaders("verifier")
    leader = next(leader for leader in leaders if leader.ppid() != router.ppid())
    followers = set(site.processes("ray::Rank")) - {*leaders, *site.leaders("drafter")}
    [follower] = [rank for rank in followers if rank.ppid() == leader.ppid()]
    disturb = {
        "a verifier dies": leader.kill,
        "a rank dies": follower.kill,
        "a rank hangs": lambda: follower.send_signal(signal.SIGSTOP),
        "a node dies": lambda: site.end_node(leader.parent()),
    }

    streams = site.open_streams()
    disturb[fault]()
    eventually(lambda: metric(site.http, "moved_sequences_total") > moves, 60)
    check_all(streams)
    eventually(lambda: has_ended(leader) and has_ended(follower), 100)


def test_streams_go_on_without_their_drafter(site):
    site.wait_for(verifiers=1)
    [drafter] = site.leaders("drafter")
    drafted = metric(site.http, "drafted_tokens_total")
    streams = site.open_streams()
    eventually(lambda: metric(site.http, "drafted_tokens_total") > drafted)
    drafter.kill()
    site.wait_for(verifiers=1, drafters=0)
    check_all(streams)


def test_streams_go_on_with_a_new_router_which_takes_the_workers_over(site, trained):
    site.wait_for(verifiers=1)
    leaders = site.leaders("verifier")
    [router] = site.processes(":router")
    streams = site.open_streams()
    router.kill()
    eventually(lambda: site.http.get("/health").status_code == 503)
    eventually(lambda: site.http.get("/health").status_code == 200, 200)
    check_all(streams)
    assert (site.leaders("verifier"), site.replies()) == (leaders, trained)
    eventually(lambda: metric(site.http, "cache_use_ratio") == 0)


def test_health_fails_when_the_last_verifier_dies_while_idle(site):
    site.wait_for(verifiers=1)
    [leader] = site.leaders("verifier")
    leader.kill()
    eventually(lambda: site.http.get("/health").status_code == 503, 10)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"cpus": 1.5}, "needs 3 CPUs on one node, but the largest has 2"),
        ({"cpus": 1, "replicas": 9}, "need 18 CPUs in all"),
        ({"device": "cuda"}, "needs 2 GPUs on one node, but the largest has 0"),
    ],
)
def test_an_impossible_placement_is_an_error(site, settings, named):
    with pytest.raises(ConfigError, match=named):
        build({"models": [{"name": "huge", "verifier": site.worker | settings}]})
