"""Keys, addresses and the loss of ingress, under a `serve run` that has no variable for the proxy."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from specdec import Client, errors
from specdec.api import inference_pb2 as pb
from specdec.api.access import is_loopback
from tests.servers import FURTHER_KEYS, KEY, descendants, metric
from tests.waiting import eventually

ENDLESS = {"model": "single", "prompt": "Hi", "ignore_eos": True, "max_tokens": 90_000}
REPLACED = {"name": "ingress", "ray_actor_options": {"num_cpus": 0.01}}
MESSAGE_BYTES = 60_000_000


def peak_growth(process):
    """Returns a function that says how far its memory has peaked above what it is now."""
    before = process.memory_info().rss
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return lambda: 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) - before


@pytest.mark.parametrize("key", FURTHER_KEYS)
def test_a_further_key_gets_replies_but_not_the_metrics(server, http, key):
    headers = {"authorization": f"Bearer {key}"}
    fields = {"prompt": "Hi", "max_tokens": 4, "seed": 1}
    with Client(server.address, api_key=key) as client:
        text = client.generate(**fields).text
    assert http.post("/v1/completions", json=fields, headers=headers).json()["choices"][0]["text"] == text
    assert [http.get("/metrics", headers=headers).status_code, http.get("/metrics").status_code] == [403, 200]


def test_each_key_has_a_cache_of_its_own_on_both_protocols(server, http):
    fields = {"prompt": "Nobody but its own tenant may learn that this was asked.", "max_tokens": 1}

    def is_cached_over_grpc(key):
        with Client(server.address, api_key=key) as client:
            return client.generate(**fields).specdec.cached_tokens > 0

    def is_cached_over_http(key):
        reply = http.post("/v1/completions", json=fields, headers={"authorization": f"Bearer {key}"})
        return reply.json()["specdec"]["cached_tokens"] > 0

    second, third = FURTHER_KEYS
    assert [is_cached_over_grpc(KEY), is_cached_over_http(KEY)] == [False, True]
    assert [is_cached_over_http(second), is_cached_over_grpc(second)] == [False, True]
    assert [is_cached_over_grpc(third), is_cached_over_http(third)] == [False, True]


def test_rays_own_probes_are_answered_and_a_request_gets_its_id_back(server, http):
    assert [http.get(path).status_code for path in ("/-/healthz", "/-/routes")] == [200, 200]
    assert http.get("/health", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    with grpc.insecure_channel(server.address) as channel:
        assert b"success" in channel.unary_unary("/ray.serve.RayServeAPIService/Healthz")(b"")
        _, call = channel.unary_unary("/grpc.health.v1.Health/Check").with_call(b"", metadata=[("request_id", "mine")])
    assert dict(call.trailing_metadata()) == {"request_id": "mine"}


def test_grpc_listens_on_loopback_alone(server):
    [proxy] = descendants(server.process, "ray::ProxyActor")
    port = int(server.address.rpartition(":")[2])
    hosts = [each.laddr.ip for each in proxy.net_connections() if (each.laddr.port, each.status) == (port, "LISTEN")]
    assert set(map(is_loopback, hosts)) == {True}


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer wrong"),)])
@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "ListModels"])
def test_a_call_without_the_key_is_refused_before_its_message_is_sent(server, client, method, metadata):
    assert client.list_models()  # so this machine has been let in, with the key
    is_over = threading.Event()
    with grpc.insecure_channel(server.address) as channel:
        no_message = iter(is_over.wait, True)
        call = channel.stream_stream(f"/specdec.v1.Inference/{method}")(no_message, timeout=30, metadata=metadata)
        code = call.code()
        is_over.set()
    assert code == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("method", "message", "max_copies"),
    [
        ("specdec.v1.Inference/Generate", lambda text: pb.GenerateRequest(prompt=text), 0.5),
        ("grpc.health.v1.Health/Check", lambda text: HealthCheckRequest(service=text), 5),
        (f"{reflection.SERVICE_NAME}/ServerReflectionInfo", lambda text: ServerReflectionRequest(host=text), 5),
    ],
)
def test_large_messages_without_a_key_do_not_pile_up(server, method, message, max_copies):
    def send(_):
        with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            channel.unary_unary(f"/{method}").future(body, timeout=60).code()

    body = message("x" * MESSAGE_BYTES).SerializeToString()
    proxy, ingress = (peak_growth(*descendants(server.process, title)) for title in ("ray::ProxyActor", ":ingress"))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, range(6)))
    assert proxy() < max_copies * MESSAGE_BYTES
    assert ingress() < MESSAGE_BYTES / 2


def test_an_ingress_that_is_replaced_finishes_its_streams(server, client, start_bystander):
    def num_listeners():
        return sum(each.status == "LISTEN" for each in old.net_connections())

    [old] = descendants(server.process, ":ingress")
    bystander, before = start_bystander(), num_listeners()
    with server.slowed():
        server.deploy(REPLACED)
        eventually(lambda: num_listeners() <= before - 2, 60)  # Serve's and the tunnels', so it has retired
    assert client.list_models()  # from its successor
    assert old.is_running()
    bystander.check()
    eventually(lambda: old not in descendants(server.process, ":ingress"), 60)


def test_calls_that_lose_their_ingress_are_told_to_come_again(server, client, http):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.generate, **ENDLESS), pool.submit(list, client.stream(**ENDLESS))]
        posted = pool.submit(http.post, "/v1/completions", json=ENDLESS)
        eventually(lambda: metric(http, "running_sequences") + metric(http, "waiting_sequences") == 3)
        [ingress] = descendants(server.process, ":ingress")
        ingress.kill()
    for call in calls:
        with pytest.raises(errors.UnavailableError, match=r"unavailable: the ingress replica .* again$"):
            call.result()
    assert (posted.result().status_code, posted.result().json()["error"]["type"]) == (503, "server_error")
    with ThreadPoolExecutor() as pool:  # these wait for its successor
        posted = pool.submit(http.post, "/tokenize", json={"prompt": "Hi"})
        assert client.list_models()
    assert posted.result().status_code == 200


def test_a_further_ingress_replica_gets_the_requests_while_the_first_is_busier(server, http, start_bystander):
    def have_both_answered():
        http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}, headers={"x-request-id": "spread"})
        return len(set(re.findall(r"pid=(\d+).*id='spread'", server.log.read_text()))) == 2

    bystander = start_bystander()
    with server.slowed():
        server.deploy(REPLACED | {"num_replicas": 2})
        eventually(have_both_answered, 100)
    bystander.check()
