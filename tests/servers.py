"""Starts the real `serve run` on loopback."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deployments.ray_setup import QUIET_SETTINGS, START_DEADLINES

_FAILURE = re.compile("DEPLOY_FAILED|failed to start|Deploying app .* failed")
_ports = iter(random.Random().sample(range(20_000, 32_000), 1000))  # above Ray's, and below the ephemeral ones
BIN = Path(sys.executable).parent
KEY = "open sesame"
FURTHER_KEYS = ["second", "third"]
MAX_REQUEST_BYTES = 20 << 20
MAX_BUFFERED_BYTES = 200 << 20
SERVICER = "deployments.proxy.add_grpc_service"
SHIPPED_CONFIG = Path(__file__).parents[1] / "serve_config.yaml"
SERVE_RUN = [BIN / "serve", "run"]
SPECDEC_SERVE = [BIN / "specdec", "serve"]
LAUNCHER = [sys.executable, "-m", "deployments.launch"]


@dataclass
class Server:
    url: str
    address: str
    process: psutil.Process
    log: Path
    config: Path

    def decoders(self):
        """The server of its processes that decode clips, and then those."""
        return descendants(self.process, "specdec.sandbox MediaDecoder")

    @contextmanager
    def slowed(self):
        """Its present ranks run a tenth of the time. Endless streams would take a core, and as long again to check."""
        ranks, is_over = descendants(self.process, "ray::Rank"), threading.Event()

        def signal_all(kind):
            for rank in ranks:
                with suppress(psutil.NoSuchProcess):
                    rank.send_signal(kind)

        def stutter():
            while not is_over.wait(0.03):
                signal_all(signal.SIGSTOP)
                is_over.wait(0.27)
                signal_all(signal.SIGCONT)

        thread = threading.Thread(target=stutter)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def private_bytes(self):
        """Of all its processes."""
        total = 0
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - memory.shared
        return total

    def listening_hosts(self):
        """By port."""
        hosts = {}
        for process in self.process, *self.process.children(recursive=True):
            with suppress(psutil.Error):
                hosts |= {c.laddr.port: c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        return hosts

    def raylet(self):
        [raylet] = [child for child in self.process.children() if child.name() == "raylet"]
        return raylet

    def dashboard(self):
        return "http://" + re.search(r"--webui=(\S+)", " ".join(self.raylet().cmdline()))[1]

    def wait_until_ready(self):
        deadline = time.monotonic() + 400
        while "specdec: ready" not in (text := self.log.read_text()):
            assert self.process.poll() is None and time.monotonic() < deadline and not _FAILURE.search(text), text
            time.sleep(0.2)

    def deploy(self, *deployments):
        """Its config again, with these options for its deployments."""
        config = yaml.safe_load(self.config.read_text())
        config["applications"][0]["deployments"] = list(deployments)
        self.config.write_text(yaml.safe_dump(config))
        command = [BIN / "serve", "deploy", self.config, "--address", self.dashboard()]
        subprocess.run(command, env=os.environ | {"RAY_AUTH_MODE": "token"}, check=True, capture_output=True)


def descendants(process, title):
    """Those whose command line holds `title`."""
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(child.cmdline()):
                found.append(child)
    return found


def free_ports():
    """Two that the system gives to no outgoing connection before their server has started."""
    return tuple(islice(filter(_is_free, _ports), 2))


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def metric(http, name, **labels):
    samples = [s for family in text_string_to_metric_families(http.get("/metrics").text) for s in family.samples]
    return sum(s.value for s in samples if s.name == f"specdec_{name}" and labels.items() <= s.labels.items())


def write_config(folder, args, http_port=8000, grpc_port=9000, base=SHIPPED_CONFIG):
    """A config with other ports and `args`. With no `grpc_port` it has no `grpc_options`."""
    config = yaml.safe_load(base.read_text())
    config["http_options"]["port"] = http_port
    config["grpc_options"]["port"] = grpc_port
    if not grpc_port:
        del config["grpc_options"]
    config.pop("controller_options", None)  # `started` sets those, which is quicker
    config["applications"][0]["args"] = args
    path = folder / "serve_config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


@contextmanager
def started(folder, args, api_key="", *, command=SERVE_RUN, has_grpc=True, base=SHIPPED_CONFIG):
    """A server that may not be ready yet. With no `args`, the command names its model."""
    http_port, grpc_port = free_ports()
    config = write_config(folder, args, http_port, grpc_port if has_grpc else None, base)
    environment = os.environ | {"SPECDEC_API_KEY": api_key, "RAY_USAGE_STATS_ENABLED": "0"}
    environment["SPECDEC_API_KEYS"] = ", ".join(FURTHER_KEYS) if api_key else ""
    if command is SERVE_RUN:  # the launcher sets these itself
        environment |= QUIET_SETTINGS | START_DEADLINES
        environment["RAY_AUTH_MODE"] = "token"
    log = folder / "serve.log"
    with log.open("w") as output:
        target = [config] if args else [f"--port={http_port}", f"--grpc-port={grpc_port}"]
        arguments = [*command, "--address", "local", *target]
        process = psutil.Popen(arguments, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield Server(f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}", process, log, config)
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGTERM)
            for survivor in psutil.wait_procs(family, timeout=8)[1]:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


@contextmanager
def serve_run(*arguments, **options):
    with started(*arguments, **options) as server:
        server.wait_until_ready()
        yield server
