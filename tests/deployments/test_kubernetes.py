"""That the manifests in k8s/ agree with themselves and the code. rehearsals/test_pods.py runs them."""

import math
import os
import re
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import pytest
from ray.serve.schema import DeploymentSchema, RayActorOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from deployments.ray_setup import DRAIN_SECONDS, NO_REPORTS, QUIET_SETTINGS, START_DEADLINES
from specdec.api.access import API_KEY_VARIABLE
from specdec.plan.config_file import parse_serve_config
from specdec.plan.serve_keys import check_keys
from specdec.plan.serve_names import check_names
from tests.manifests import ROOT, Manifests, read

DOCKERFILE = (ROOT / "k8s/Dockerfile").read_text()


@pytest.fixture(params=sorted(path.parent.name for path in ROOT.glob("k8s/*/kustomization.yaml")))
def manifests(request):
    return Manifests(request.param)


def test_ray_accepts_the_serve_config(manifests):
    ServeDeploySchema.model_validate(manifests.serve)
    # Ray passes over keys that it does not know.
    (application,) = manifests.serve["applications"]
    (router,) = application["deployments"]
    assert manifests.serve.keys() <= ServeDeploySchema.model_fields.keys()
    assert application.keys() <= ServeApplicationSchema.model_fields.keys()
    assert router.keys() <= DeploymentSchema.model_fields.keys()
    assert router["ray_actor_options"].keys() <= RayActorOptionsSchema.model_fields.keys()
    assert manifests.cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]


def test_plan_accepts_the_serve_config(manifests):
    check_keys(manifests.serve)
    check_names(manifests.serve, manifests.config)


@pytest.mark.parametrize(
    ("name", "path"), [("base", "serve_config.yaml"), ("gpu-72b", "deployments/configs/llava-onevision-72b.yaml")]
)
def test_the_cluster_serves_what_one_machine_does(name, path):
    def essentials(serve):
        placement = {"device", "threads", "cache_tokens", "replicas", "cpus"}
        config = parse_serve_config(serve)
        return (
            serve["grpc_options"],
            serve["applications"][0]["import_path"],
            config.limits,
            [model.model_dump(exclude={"verifier": placement, "drafter": placement}) for model in config.models],
        )

    assert essentials(Manifests(name).serve) == essentials(read(ROOT / path))


def test_both_protocols_are_published(manifests):
    assert manifests.serve["http_options"] == {"host": "0.0.0.0", "port": manifests.ports["serve"]}
    assert manifests.serve["grpc_options"]["port"] == manifests.ports["serve-grpc"]
    largest_message = int(manifests.head.env["RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"]["value"])
    assert largest_message >= manifests.config.limits.max_request_bytes


def test_a_stream_passes_through_no_pod_that_may_be_scaled_away(manifests):
    (router,) = manifests.serve["applications"][0]["deployments"]
    options = router["ray_actor_options"]
    matching = [g for g in manifests.groups if options["label_selector"].items() <= g.spec.get("labels", {}).items()]
    assert router["name"] == "router" and matching == [manifests.head]
    assert options["num_cpus"] == manifests.head.cpus == 0
    assert manifests.config.cluster_autoscales  # which keeps ingress on the head
    assert manifests.serve["proxy_location"] == "HeadOnly"
    for worker in manifests.workers:
        assert worker.container["readinessProbe"]["httpGet"]["port"] == manifests.ports["serve"]


def test_no_pod_is_ended_for_loading_a_model_slowly(manifests):
    probes = [group.container[kind] for group in manifests.groups for kind in ("startupProbe", "livenessProbe")]
    for probe in probes:
        assert probe["httpGet"] == {"path": "/api/healthz", "port": 52365}


@pytest.mark.skipif(not shutil.which("wget"), reason="the probe runs wget, as the image has it")
def test_readiness_follows_health_but_never_locks_the_operator_out(tmp_path):
    statuses = {"/api/healthz": 200, "/health": 404}

    class Pod(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses[self.path])
            self.end_headers()

    def is_ready(changes):
        statuses.update(changes)
        return subprocess.run([*shell, script]).returncode == 0

    manifests = Manifests("base")
    *shell, script = manifests.head.container["readinessProbe"]["exec"]["command"]
    assert f":{manifests.ports['serve']}/health " in script
    with ThreadingHTTPServer(("127.0.0.1", 0), Pod) as pod:
        threading.Thread(target=pod.serve_forever, args=[0.01], daemon=True).start()
        script = re.sub(r":\d+/", f":{pod.server_port}/", script).replace("/tmp/", f"{tmp_path}/")
        assert [is_ready({"/health": status}) for status in (404, 503, 200, 503, 200, 503)] == [1, 1, 1, 0, 1, 0]
        os.utime(next(tmp_path.iterdir()), (0, time.time() - 301))
        assert is_ready({})
        assert not is_ready({"/health": 200, "/api/healthz": 503})
        pod.shutdown()


def test_the_pod_monitor_scrapes_the_head_with_its_key(manifests):
    monitor = read(ROOT / "monitoring/pod-monitor.yaml")
    assert monitor["metadata"]["namespace"] == manifests.objects["Namespace"]["metadata"]["name"]
    assert monitor["spec"]["selector"]["matchLabels"] == manifests.head.labels | {"ray.io/node-type": "head"}
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert manifests.ports[endpoint["port"]] == manifests.serve["http_options"]["port"]
    key = manifests.head.env[API_KEY_VARIABLE]["valueFrom"]["secretKeyRef"]
    assert endpoint["authorization"]["credentials"] == key
    assert f'job="{endpoint["relabelings"][0]["replacement"]}"' in (ROOT / "monitoring/alerts.yaml").read_text()


def test_grace_periods_outlast_the_drain_of_ingress(manifests):
    assert manifests.service["rayClusterDeletionDelaySeconds"] >= DRAIN_SECONDS
    for group in manifests.groups:
        ray_drain = int(group.env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        assert DRAIN_SECONDS < ray_drain < group.pod["terminationGracePeriodSeconds"]


def test_every_pod_is_as_silent_patient_and_quiet_as_specdec_serve(manifests):
    wanted = NO_REPORTS | START_DEADLINES | QUIET_SETTINGS
    for group in manifests.groups:
        assert {name: group.env[name]["value"] for name in wanted} == wanted
    assert "WORKDIR /home/specdec\n" in DOCKERFILE and "> ray_bootstrap_config.yaml\n" in DOCKERFILE


def test_the_autoscaler_can_place_every_replica(manifests):
    assert manifests.cluster["enableInTreeAutoscaling"] and manifests.config.cluster_autoscales
    pods = dict.fromkeys(manifests.workers, 0)
    for model in manifests.config.models:
        for worker in model.workers.values():
            homes = [group for group in manifests.workers if group.room_for(worker)]
            # With a choice, a drafter could take one of the GPUs that a verifier needs together.
            assert len(homes) == 1, worker.model
            pods[homes[0]] += math.ceil(worker.replicas.max / homes[0].room_for(worker))
    for group, needed in pods.items():
        assert 0 < needed < group.spec["maxReplicas"]


def test_cpu_workers_do_not_size_themselves_by_the_node():
    for model in Manifests("base").config.models:
        for worker in model.workers.values():
            assert worker.threads == worker.cpus and worker.cache_tokens


def test_the_head_has_memory_for_the_budget_of_ingress(manifests):
    memory = int(manifests.head.container["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
    object_store = int(manifests.head.spec["rayStartParams"]["object-store-memory"])
    processes = 4 << 30  # an estimate for Ray's and ours
    # Small bodies, and each model's cache of media, take a quarter more each.
    buffered = manifests.config.limits.max_buffered_bytes * (1 + 0.25 + 0.25 * len(manifests.config.models))
    assert buffered + object_store + processes <= memory


def test_shared_memory_holds_the_object_store(manifests):
    for group in manifests.groups:
        volume = group.volume_at("/dev/shm")["emptyDir"]
        assert volume["medium"] == "Memory"
        size = int(volume["sizeLimit"].removesuffix("Gi")) << 30
        assert size > int(group.spec["rayStartParams"]["object-store-memory"])


def test_models_are_cached_on_a_volume(manifests):
    claim = manifests.objects.get("PersistentVolumeClaim")
    for group in manifests.groups:
        volume = group.volume_at(re.search(r"HF_HOME=(\S+)", DOCKERFILE)[1])
        assert volume.get("persistentVolumeClaim") == (claim and {"claimName": claim["metadata"]["name"]})


def test_secrets_are_required_and_only_referenced(manifests):
    assert "Secret" not in manifests.objects
    assert manifests.cluster["authOptions"] == {"mode": "token", "secretName": "specdec"}
    assert manifests.head.env[API_KEY_VARIABLE]["valueFrom"] == {"secretKeyRef": {"name": "specdec", "key": "api_key"}}
    assert not manifests.config.allow_remote_clients_without_api_key
    for group in manifests.groups:
        assert group.env["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "specdec"


def test_pods_are_unprivileged(manifests):
    for group in manifests.groups:
        security = group.pod["securityContext"]
        assert security["runAsNonRoot"] and security["seccompProfile"] == {"type": "RuntimeDefault"}
        assert f"\nUSER {security['runAsUser']}:{security['runAsGroup']}\n" in DOCKERFILE
    # KubeRay adds the autoscaler's container to the head.
    for container in manifests.cluster["autoscalerOptions"], *(group.container for group in manifests.groups):
        assert container["securityContext"] == {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def test_only_the_api_is_open_to_everyone(manifests):
    policy = manifests.objects["NetworkPolicy"]["spec"]
    for group in manifests.groups:
        assert policy["podSelector"]["matchLabels"].items() <= group.labels.items()
    everyone, peers, operator = policy["ingress"]
    assert everyone == {"ports": [{"port": manifests.ports["serve"]}, {"port": manifests.ports["serve-grpc"]}]}
    assert peers == {"from": [{"podSelector": policy["podSelector"]}]}
    assert operator["ports"] == [{"port": manifests.ports["dashboard"]}]
    # As two entries, the selectors would each admit pods on their own.
    (source,) = operator["from"]
    assert source["namespaceSelector"]["matchLabels"] and source["podSelector"]["matchLabels"]


def test_the_image_has_what_kuberay_and_triton_run():
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2]
    assert {"bash", "wget", "gcc", "libc6-dev"} <= set(re.search(r"apt-get install (.*)", last_stage)[1].split())
