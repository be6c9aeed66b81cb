"""`serve run` with a beginning and an end: it checks the config, exits if that cannot deploy, and drains on a signal.

`specdec serve` runs it as `python -m deployments.launch CONFIG`.
"""

import logging
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import typer
import yaml

from deployments.quiet import only_our_lines
from deployments.ray_setup import check_ports, set_variables, without_cloud_probes, without_dashboard_pages
from specdec.errors import ConfigError
from specdec.plan.config_file import check_config_file
from specdec.progress import show_log

logger = logging.getLogger("specdec")

DRAIN_SECONDS = 600
_FLUSH_SECONDS = 0.5  # for the proxy to write the last events
_EXCEPTION_NAME = re.compile(r"^[\w.]+(Error|Exception)(\(\w+\))?: ")


def main(config: Path, address: str | None = None, quiet: bool = False) -> None:
    """Serve CONFIG. --address is that of `serve run`. --quiet hides Ray's log and web pages."""
    show_log()
    try:
        check_config_file(config)
        document = yaml.safe_load(config.read_bytes())
        if address == "local":
            check_ports(document)
    except ConfigError as error:
        sys.exit(f"specdec: {error}")
    set_variables(address)
    with only_our_lines() if quiet else nullcontext():
        failure = _serve(config, document["applications"][0].get("name", "default"), address, quiet)
    if failure:
        sys.exit(f"specdec: {_last_line(failure) if quiet else failure}")


def _serve(config: Path, application: str, address: str | None, quiet: bool) -> str | None:
    """Returns why the config did not deploy."""
    signals: list[int] = []
    with ExitStack() as resources:
        # The models are checked while Ray starts.
        with subprocess.Popen([sys.executable, "-m", "specdec.cli", "plan", config]) as plan:
            logger.info("starting Ray")
            import ray
            from ray import serve
            from ray.serve.scripts import run

            resources.enter_context(without_cloud_probes())
            if quiet:
                resources.enter_context(without_dashboard_pages())
            try:
                ray.init(address, namespace="serve")
            except Exception as error:  # Ray raises the bare class for a node that starts too slowly
                return f"Ray did not start: {' '.join(str(error).split())}"
            resources.callback(ray.shutdown)
        if plan.returncode:
            sys.exit(plan.returncode)

        for kind in signal.SIGINT, signal.SIGTERM:
            signal.signal(kind, lambda number, _: signals.append(number))
        try:
            run.main([str(config), "--non-blocking"], standalone_mode=False)
        except SystemExit:  # with the status 0, after it has logged why
            return "Serve could not take the config; --verbose shows why"
        except (ray.exceptions.RayActorError, TimeoutError):
            return "Serve's proxy did not start, as when the machine is very busy; --verbose shows why"
        failure = _wait_for_signal_or_failure(application, signals)
        if not failure:
            _drain(application, signals)
        # Not `serve.shutdown`: a cluster that was joined may serve other applications.
        serve.delete(application)
    return failure


def _last_line(failure: str) -> str:
    """Serve's account of a failure ends with a traceback, and that with the reason."""
    return _EXCEPTION_NAME.sub("", failure.strip().splitlines()[-1])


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
