"""Starts the real `serve run` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

BIN = Path(sys.executable).parent


@dataclass
class Server:
    url: str
    address: str
    process: psutil.Process
    log: Path


def write_config(folder, args, http_port=8000, grpc_port=9000):
    """The shipped config, with other ports and `args`."""
    config = yaml.safe_load((Path(__file__).parents[1] / "serve_config.yaml").read_text())
    config["http_options"]["port"], config["grpc_options"]["port"] = http_port, grpc_port
    config["applications"][0]["args"] = args
    (path := folder / "serve_config.yaml").write_text(yaml.safe_dump(config))
    return path


@contextmanager
def serve_run(folder, args, api_key=""):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        http_port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    command = [BIN / "serve", "run", "--address", "local", write_config(folder, args, http_port, grpc_port)]
    environment = os.environ | {"SPECDEC_API_KEY": api_key, "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
    with (log := folder / "serve.log").open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 300
        while "specdec: ready" not in (text := log.read_text()):
            assert process.poll() is None and time.monotonic() < deadline and "Traceback" not in text, text
            time.sleep(0.2)
        yield Server(f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}", process, log)
    finally:
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGTERM)
        for survivor in psutil.wait_procs(family, timeout=20)[1]:
            survivor.kill()
