"""Processes and nodes that end in mid-stream, on a Ray cluster of several nodes on loopback."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from deployments.app import build
from deployments.workers import NAMESPACE
from specdec import Client, Engine, SpecdecError
from specdec.api.reply import join
from specdec.errors import ConfigError
from tests.replies import content
from tests.servers import SERVICER, free_ports, metric
from tests.waiting import eventually

REQUESTS = [
    {"prompt": f"Stream {n}", "seed": n, "max_tokens": 200, "ignore_eos": True, "logprobs": True} for n in range(4)
]
DRAFTING = {"speculation": "drafter", "draft_tokens": 1}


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
        serve.run(build({"models": [model], "limits": {"max_step_seconds": 12}}))
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=60)
        self.client = Client(f"127.0.0.1:{grpc_port}", timeout=200)

    def leaders(self, role):
        """The process and node of each replica's rank 0."""
        names = serve.get_deployment_handle(f"{role}-0-tiny", "default").broadcast("roll_call", 0).results()
        locate = lambda _: (os.getpid(), ray.get_runtime_context().get_node_id())  # noqa: E731
        places = ray.get([ray.get_actor(name, NAMESPACE).__ray_call__.remote(locate) for name in names])
        return [(psutil.Process(pid), node) for pid, node in places]

    def processes(self, title):
        """Of those that this test has started."""
        family = {process.pid for process in psutil.Process().children(recursive=True)}
        return [p for p in psutil.process_iter(["cmdline"]) if p.pid in family and title in str(p.info["cmdline"])]

    def end_node(self, node_id, raylet):
        """All at once, as a power cut would: a worker outlives its raylet by a moment."""
        for process in raylet.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.cluster.remove_node(next(node for node in self.nodes if node.node_id == node_id), allow_graceful=False)

    def wait_for(self, verifiers):
        eventually(lambda: (metric(self.http, "verifiers"), metric(self.http, "drafters")) == (verifiers, 1), 300)

    def replies(self, disturb):
        streams = [self.client.stream(**request, **DRAFTING) for request in REQUESTS]
        with ThreadPoolExecutor(len(streams)) as pool:
            firsts = list(pool.map(next, streams))
        disturb()
        return [join([first, *stream]) for first, stream in zip(firsts, streams, strict=True)]


@pytest.fixture(scope="module")
def site(verifier, drafter):
    site = Site(verifier, drafter)
    yield site
    site.client.close()
    ray.shutdown()
    site.cluster.shutdown()


@pytest.fixture(scope="module")
def undisturbed(site):
    with Engine(site.worker, name="tiny") as engine:
        return [content(engine.generate(**request, speculation="off")) for request in REQUESTS]


@pytest.mark.parametrize("fault", ["a verifier dies", "a rank hangs", "a node dies"])
def test_streams_move_to_the_other_replica(site, undisturbed, fault):
    site.wait_for(verifiers=2)
    moves, leaders = metric(site.http, "moved_sequences_total"), site.leaders("verifier")
    router = site.processes(":router")[0]
    leader, node_id = next((process, node) for process, node in leaders if process.ppid() != router.ppid())
    others = [process for process, _ in leaders + site.leaders("drafter")]
    follower = next(p for p in site.processes("ray::Rank") if p not in others and p.ppid() == leader.ppid())
    disturb = {
        "a verifier dies": leader.kill,
        "a rank hangs": lambda: follower.send_signal(signal.SIGSTOP),
        "a node dies": lambda: site.end_node(node_id, leader.parent()),
    }
    assert list(map(content, site.replies(disturb[fault]))) == undisturbed
    assert metric(site.http, "moved_sequences_total") > moves
    eventually(lambda: not leader.is_running() or leader.status() == "zombie", 100)  # the whole gang goes


def test_streams_go_on_without_their_drafter(site, undisturbed):
    site.wait_for(verifiers=1)
    replies = site.replies(site.leaders("drafter")[0][0].kill)
    assert list(map(content, replies)) == undisturbed
    assert all(reply.specdec.drafted_tokens < reply.specdec.verifier_passes - 10 for reply in replies)


def test_a_new_router_takes_the_workers_over(site, undisturbed):
    def is_serving():
        return site.http.get("/health").status_code == 200

    leaders = site.leaders("verifier")
    with pytest.raises(SpecdecError):
        site.replies(site.processes(":router")[0].kill)
    eventually(is_serving, 200)
    assert list(map(content, site.replies(lambda: None))) == undisturbed
    assert set(site.leaders("verifier")) == set(leaders)
    eventually(lambda: metric(site.http, "cache_use_ratio") == 0)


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
