"""Replicas that come and go, and a server's beginning and end, through the launcher that `make serve` runs."""

import json
import shutil
import signal

import httpx

from specdec import Client
from tests.checkpoints import edit_json
from tests.servers import LAUNCHER, SPECDEC_SERVE, descendants, metric, serve_run, started
from tests.streams import Stream, check_all
from tests.waiting import eventually

ONE_CORE = {"device": "cpu", "threads": 1}
ENDLESS = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 90_000}


def test_verifiers_scale_up_and_down_whether_busy_or_idle(tmp_path, roomy):
    def wait_for(verifiers, model):
        eventually(lambda: metric(http, "verifiers", model=model) == verifiers, 200)

    def scale_by_hand(count):
        server.deploy({"name": "verifier-1-fixed", "num_replicas": count})
        wait_for(count, "fixed")

    replicas = {"max": 2, "target_sequences": 2, "upscale_seconds": 1, "downscale_seconds": 1}
    models = [
        {"name": "elastic", "verifier": {"model": roomy, "replicas": replicas, **ONE_CORE}},
        {"name": "fixed", "verifier": {"model": roomy, **ONE_CORE}},
    ]
    with (
        serve_run(tmp_path, {"models": models, "ingress": {"replicas": 2}}, command=LAUNCHER) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
        Client(server.address, timeout=400) as client,
    ):
        assert len(descendants(server.process, ":ingress")) == 2
        first_streams = [Stream(client, seed) for seed in range(3)]
        wait_for(2, "elastic")
        on_the_new_replica = Stream(client, 3)
        for stream in first_streams[1:]:
            stream.finish()
        wait_for(1, "elastic")
        assert metric(http, "moved_sequences_total") == 1
        check_all([first_streams[0], on_the_new_replica])

        scale_by_hand(2)
        scale_by_hand(1)
        check_all([Stream(client, seed, model="fixed") for seed in range(3)])
        assert metric(http, "moved_sequences_total", model="fixed") == 0


def test_a_signal_lets_streams_finish_and_a_second_ends_them_with_an_error(tmp_path, roomy):
    def open_stream(**fields):
        reply = http.send(http.build_request("POST", "/v1/completions", json=ENDLESS | fields), stream=True)
        lines = filter(None, reply.iter_lines())
        next(lines)
        return lines

    args = {"models": [{"name": "tiny", "verifier": {"model": roomy, **ONE_CORE}}]}
    with (
        serve_run(tmp_path, args, command=LAUNCHER, has_grpc=False) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        assert "gRPC is off" in server.log.read_text()
        endless = open_stream()
        finite = open_stream(max_tokens=3000)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: http.get("/health").status_code == 503)
        assert metric(http, "running_sequences") == 2
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        assert list(finite)[-1] == "data: [DONE]"

        server.process.send_signal(signal.SIGTERM)
        *_, last = endless
        assert json.loads(last.removeprefix("data: "))["error"]["message"] == "the server is shutting down"
        assert server.process.wait(300) == 0  # on a busy disk, a process that Ray has killed may linger


def test_a_model_that_cannot_load_ends_the_server_with_the_reason(tmp_path, verifier):
    folder = shutil.copytree(verifier, tmp_path / "model")
    edit_json(folder / "config.json", {"num_hidden_layers": 3})
    with started(tmp_path, None, command=[*SPECDEC_SERVE, folder]) as server:
        assert server.process.wait(300) == 1
    lines = server.log.read_text().splitlines()
    assert "is missing" in lines[-1]
    assert all(line.startswith("specdec: ") for line in lines)


def test_a_proxy_that_starts_too_slowly_ends_the_server_with_one_line(tmp_path, verifier, monkeypatch):
    monkeypatch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "0.001")
    monkeypatch.setenv("RAY_SERVE_PROXY_GRACEFUL_SHUTDOWN_TIMEOUT_S", "0.001")
    monkeypatch.setenv("RAY_SERVE_CONTROL_LOOP_INTERVAL_S", "0.01")  # or the proxy is up before its third check
    with started(tmp_path, None, command=[*SPECDEC_SERVE, verifier]) as server:
        assert server.process.wait(300) == 1
    lines = server.log.read_text().splitlines()
    assert "proxy did not start" in lines[-1]
    assert all(line.startswith("specdec: ") for line in lines)
