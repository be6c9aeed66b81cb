"""`serve run` with a beginning and an end: it checks the config, exits if that cannot deploy, and drains on a signal.

Run as `python -m deployments.launch CONFIG`.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import typer
import yaml

from specdec.errors import ConfigError
from specdec.plan.config_file import check_config_file
from specdec.progress import show_log

logger = logging.getLogger("specdec")

DRAIN_SECONDS = 600
_FLUSH_SECONDS = 0.5  # for the proxy to write the last events
# Ray's token keeps others off the ports that Ray itself opens. The other two bound what its proxy holds for a client.
_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(256 << 20),
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.http_middleware",
}


def main(config: Path, address: str | None = None) -> None:
    """Serve CONFIG. --address is that of `serve run`."""
    show_log()
    try:
        check_config_file(config)
    except ConfigError as error:
        sys.exit(f"specdec: {error}")
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # The models are checked while Ray starts. Ray reads its variables when it is imported.
    with subprocess.Popen([sys.executable, "-m", "specdec.cli", "plan", config]) as plan:
        import ray
        from ray import serve
        from ray.serve.scripts import run

        ray.init(address, namespace="serve")
    if plan.returncode:
        sys.exit(plan.returncode)

    signals: list[int] = []
    for kind in signal.SIGINT, signal.SIGTERM:
        signal.signal(kind, lambda number, _: signals.append(number))
    run.main([str(config), "--non-blocking"], standalone_mode=False)
    application = yaml.safe_load(config.read_bytes())["applications"][0].get("name", "default")
    failure = _wait_for_signal_or_failure(application, signals)
    if not failure:
        _drain(application, signals)
    # Not `serve.shutdown`: a cluster that was joined may serve other applications.
    serve.delete(application)
    ray.shutdown()  # first, so that the reason is the last thing printed
    sys.exit(f"specdec: {failure}" if failure else 0)


def _wait_for_signal_or_failure(application: str, signals: list[int]) -> str | None:
    """Only the first deployment can fail it: after a later one, what was running goes on."""
    from ray import serve

    has_run = False
    while not signals:
        time.sleep(0.5)
        state = None if has_run else serve.status().applications.get(application)
        if state and state.status == "DEPLOY_FAILED":
            reasons = [each.message for each in state.deployments.values() if each.status == "DEPLOY_FAILED"]
            return "\n".join(reasons or [state.message])
        if state and state.status == "RUNNING":
            has_run = True
    return None


def _drain(application: str, signals: list[int]) -> None:
    """Serve's own shutdown ends the proxy first, and every stream with it."""
    from ray import serve

    if not _has_running_ingress(serve.status().applications.get(application)):
        return
    logger.info("finishing the open requests; signal again to end them now")
    ingress = serve.get_deployment_handle("ingress", application)
    draining = threading.Thread(target=_ask_to_drain, args=(ingress, DRAIN_SECONDS), daemon=True)
    draining.start()
    while draining.is_alive() and len(signals) < 2:
        draining.join(0.1)
    _ask_to_drain(ingress, 0)
    time.sleep(_FLUSH_SECONDS)


def _has_running_ingress(state: Any) -> bool:
    ingress = state and state.deployments.get("ingress")
    return bool(ingress and ingress.replica_states.get("RUNNING"))


def _ask_to_drain(ingress: Any, seconds: float) -> None:
    ingress.broadcast("drain", seconds).results(timeout_s=seconds + 10, return_exceptions=True)


if __name__ == "__main__":
    typer.run(main)
