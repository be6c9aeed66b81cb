"""Replicas that come and go, and a server's beginning and end, through the launcher that `make serve` runs."""

import shutil

import httpx

from specdec import Client
from specdec.api.access import is_loopback
from tests.servers import LAUNCHER, SPECDEC_SERVE, descendants, metric, serve_run, started
from tests.streams import Stream, check_all
from tests.tiny_models import edit_json
from tests.waiting import eventually

ONE_CORE = {"device": "cpu", "threads": 1}


def test_verifiers_scale_up_and_down_whether_busy_or_idle_and_the_server_ends_with_its_raylet(tmp_path, roomy):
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
        with server.slowed():
            wait_for(2, "elastic")
        on_the_new_replica = Stream(client, 3)
        for stream in first_streams[1:]:
            stream.finish()
        with server.slowed():
            wait_for(1, "elastic")
        assert metric(http, "moved_sequences_total") == 1
        check_all([first_streams[0], on_the_new_replica])

        scale_by_hand(2)
        scale_by_hand(1)
        check_all([Stream(client, seed, model="fixed") for seed in range(3)])
        assert metric(http, "moved_sequences_total", model="fixed") == 0

        assert "files have changed" not in server.log.read_text()
        assert all(map(is_loopback, server.listening_hosts().values()))
        check_that_it_ends_with_its_raylet(server)


def check_that_it_ends_with_its_raylet(server):
    family = server.process.children(recursive=True)
    server.raylet().kill()
    assert server.process.wait(60) == 1
    assert "specdec: Ray's raylet has ended" in server.log.read_text()
    assert not any(process.is_running() for process in family)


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
