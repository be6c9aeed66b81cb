"""One `specdec serve` from its beginning to its end, in an unfriendly folder and shell, on a slow machine."""

import json
import shutil
import signal

import httpx
import pytest

from specdec import Engine
from specdec.api.access import is_loopback
from tests.servers import SPECDEC_SERVE, descendants, metric, started
from tests.tiny_models import save_checkpoint
from tests.waiting import eventually

REQUEST = {"prompt": "Hi", "seed": 1, "max_tokens": 40, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 90_000}
SHADOWED = ["deployments/__init__.py", "specdec/__init__.py", "torch.py", "yaml.py", "random.py", "starlette.py"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, roomy):
    folder = tmp_path_factory.mktemp("project")
    for name in SHADOWED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"open({str(folder / 'imported')!r}, 'a').write(__file__)")
    shutil.copytree(roomy, folder / "model")
    args = {"models": [{"name": "tiny", "verifier": {"model": "model", "device": "cpu", "threads": 1}}]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "disabled")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
        with started(folder, args, command=SPECDEC_SERVE, has_grpc=False) as server:
            # As slow as a process can be on a busy machine. A raylet that waits for it gives up.
            eventually(lambda: agents(server) or server.process.poll() is not None, 400)
            assert agents(server), server.log.read_text()
            [agent] = agents(server)
            agent.suspend()
            server.wait_until_ready()
            agent.resume()
            yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http


def agents(server):
    """The raylet's command line names its agents too."""
    return [process for process in descendants(server.process, "dashboard/agent.py") if process.name() != "raylet"]


def served_text(http):
    reply = http.post("/v1/completions", json=REQUEST)
    return reply.json()["choices"][0]["text"] if reply.is_success else None


def test_it_starts_though_an_agent_is_slow_and_imports_nothing_from_its_folder(server, http):
    assert served_text(http)
    assert not (server.log.parent / "imported").exists()
    assert "gRPC is off" in server.log.read_text()


def test_the_shell_cannot_open_rays_ports(server):
    assert server.raylet().environ()["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert httpx.get(f"{server.dashboard()}/api/serve/applications/").status_code == 401
    hosts = server.listening_hosts()
    assert len(hosts) > 10
    assert {port: host for port, host in hosts.items() if not is_loopback(host)} == {}


def test_the_same_config_deployed_again_serves_the_folders_new_weights(server, http, tmp_path):
    tuned = save_checkpoint(tmp_path, jitter=0.05, max_position_embeddings=100_000)
    with Engine({"model": tuned, "device": "cpu"}) as engine:
        expected = engine.generate(**REQUEST).text
    assert served_text(http) != expected
    shutil.copytree(tuned, server.log.parent / "model", dirs_exist_ok=True)
    server.deploy()
    eventually(lambda: server.log.read_text().count("specdec: ready") == 2, 400)
    assert served_text(http) == expected
    assert server.log.read_text().count("files have changed") == 1


def test_a_signal_lets_streams_finish_and_a_second_ends_them_with_an_error(server, http):
    def open_stream(**fields):
        reply = http.send(http.build_request("POST", "/v1/completions", json=ENDLESS | fields), stream=True)
        lines = filter(None, reply.iter_lines())
        next(lines)
        return lines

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
    assert server.process.wait(300) == 0  # on a busy disk, a process that has been killed may linger
