"""Starts the real `serve run` on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

_FAILURE = re.compile("DEPLOY_FAILED|failed to start|Deploying app .* failed")
BIN = Path(sys.executable).parent
KEY = "open sesame"
MAX_REQUEST_BYTES = 20 << 20
SERVICER = "deployments.proxy.add_grpc_service"
SLOW = pytest.mark.skipif("SPECDEC_SLOW_TESTS" not in os.environ, reason="set SPECDEC_SLOW_TESTS to run it")


@dataclass
class Server:
    url: str
    address: str
    process: psutil.Process
    log: Path
    config: Path

    def decoders(self):
        """Its processes that decode clips."""
        family = {child.pid for child in self.process.children(recursive=True)}
        running = (process for process in psutil.process_iter(["cmdline"]) if process.pid in family)
        return [process for process in running if "specdec.ingress.media_process" in (process.info["cmdline"] or ())]


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def metric(http, name, **labels):
    samples = [s for family in text_string_to_metric_families(http.get("/metrics").text) for s in family.samples]
    return sum(s.value for s in samples if s.name == f"specdec_{name}" and labels.items() <= s.labels.items())


def write_config(folder, args, http_port=8000, grpc_port=9000):
    """The shipped config, with other ports and `args`."""
    config = yaml.safe_load((Path(__file__).parents[1] / "serve_config.yaml").read_text())
    config["http_options"]["port"], config["grpc_options"]["port"] = http_port, grpc_port
    config["applications"][0]["args"] = args
    (path := folder / "serve_config.yaml").write_text(yaml.safe_dump(config))
    return path


@contextmanager
def serve_run(folder, args, api_key=""):
    http_port, grpc_port = free_ports()
    command = [BIN / "serve", "run", "--address", "local", config := write_config(folder, args, http_port, grpc_port)]
    environment = os.environ | {
        "SPECDEC_API_KEY": api_key,
        "RAY_AUTH_MODE": "token",
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.http_middleware",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with (log := folder / "serve.log").open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 300
        while "specdec: ready" not in (text := log.read_text()):
            assert process.poll() is None and time.monotonic() < deadline and not _FAILURE.search(text), text
            time.sleep(0.2)
        yield Server(f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}", process, log, config)
    finally:
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGTERM)
        for survivor in psutil.wait_procs(family, timeout=20)[1]:
            survivor.kill()
