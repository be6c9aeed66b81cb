"""The manifests' start parameters, variables, probes and Serve config, on a head and two workers."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import httpx
import pytest

from rehearsals.checks import about_a_1080p_clip, check_that_a_stream_outlives
from rehearsals.pods import API_KEY, RAY_TOKEN, running_pods
from tests.manifests import Manifests
from tests.servers import descendants, metric
from tests.waiting import eventually

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)


def client(pod, port, token):
    headers = {"authorization": f"Bearer {token}"}
    return httpx.Client(base_url=f"http://{pod.address}:{port}", headers=headers, timeout=400, trust_env=False)


def deploy(head, manifests):
    def is_running():
        [application] = dashboard.get("/api/serve/applications/").json()["applications"].values()
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return application["status"] == "RUNNING"

    with client(head, manifests.ports["dashboard"], RAY_TOKEN) as dashboard:
        dashboard.put("/api/serve/applications/", json=manifests.serve).raise_for_status()
        eventually(is_running, 400)


@pytest.mark.parametrize("name", ["base", "gpu-72b"])
def test_a_stream_outlives_a_worker_node(narrowed, name):
    manifests = Manifests(name)
    narrowed(manifests.serve["applications"][0]["args"])
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as folder, running_pods(manifests, Path(folder)) as (head, *workers):
        head.start(head)
        eventually(lambda: head.passes("startupProbe") and head.passes("readinessProbe"), 200)
        # In turn: unlike real pods they share a folder, in which two raylets may pick the same socket.
        for worker in workers:
            worker.start(head)
            eventually(partial(worker.passes, "startupProbe"), 200)
        deploy(head, manifests)
        assert all(pod.passes("livenessProbe") for pod in (head, *workers))
        assert head.passes("readinessProbe")
        assert not any(worker.passes("readinessProbe") for worker in workers)
        assert not descendants(head.process, "ray::Rank")
        [victim] = [worker for worker in workers if descendants(worker.process, "verifier-0")]

        def replace_the_verifiers_node():
            victim.kill()
            victim.start(head)

        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 300}
        if name == "gpu-72b":
            assert [len(descendants(worker.process, "ray::Rank")) for worker in workers] == [4, 1]
            request = about_a_1080p_clip(max_tokens=8)
        with client(head, manifests.ports["serve"], API_KEY) as http:
            assert http.get("/v1/models", headers={"authorization": ""}).status_code == 401
            check_that_a_stream_outlives(replace_the_verifiers_node, http, request)
            assert metric(http, "moved_sequences_total") == 1
