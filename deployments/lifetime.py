"""A server from Ray's start to its end.

A call to a Ray that has died may never return. So the main thread makes none: it watches, and ends the server.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve._private import api
from ray.serve.schema import ServeDeploySchema

from deployments.local_ray import LocalRay, end_descendants
from deployments.ray_setup import DRAIN_SECONDS, START_SECONDS
from specdec.plan.serve_names import names_code_here

logger = logging.getLogger("specdec")

_EXIT_SECONDS = 60  # beyond the drain, for a Ray that no longer answers
_FLUSH_SECONDS = 0.5  # for the proxy to write the last events
_POLL_SECONDS = 0.5
_SILENCE_SECONDS = 30

Failure = str | None  # an empty text if the reason has been given


class Lifetime:
    def __init__(
        self, document: dict[str, Any], address: str, plan: subprocess.Popen[bytes], *, has_pages: bool
    ) -> None:
        """The config is deployed only if `plan` succeeds."""
        self._document = document
        self._application = document["applications"][0].get("name", "default")
        # Ray puts this folder first on every process's path, where any module takes the place of an installed one.
        self._code_folder = Path.cwd() if names_code_here(document) else Path(sys.executable).parent
        self._address = address
        self._plan = plan
        self._own_ray = LocalRay(has_pages=has_pages) if address == "local" else None
        self._signal_times: list[float] = []
        self._is_deploying = False
        self._endings = SimpleQueue[Failure]()

    def run(self) -> Failure:
        self._start_thread(self._live)
        try:
            return self._watch()
        finally:
            end_descendants()

    def _watch(self) -> Failure:
        while not (loss := self._loss()):
            for kind in signal.SIGINT, signal.SIGTERM:  # again and again, since `ray.init` takes them over
                signal.signal(kind, lambda *_: self._signal_times.append(time.monotonic()))
            try:
                failure = self._endings.get(timeout=_POLL_SECONDS)
                return self._loss() or failure  # which would only follow from a loss
            except Empty:
                pass
            if self._signal_times:
                first, *later = self._signal_times
                if not self._is_deploying:
                    return None
                if time.monotonic() > min([first + DRAIN_SECONDS, *later]) + _EXIT_SECONDS:
                    return "Ray does not answer, so the server was stopped without it"
        return loss

    def _loss(self) -> Failure:
        return self._own_ray.loss() if self._own_ray else None

    def _start_thread(self, work: Callable[[], Failure]) -> None:
        """The server ends when `work` does."""

        def run() -> None:
            try:
                self._endings.put(work())
            except Exception as error:  # Ray raises the bare class too
                verb = "has failed" if self._is_deploying else "did not start"
                self._endings.put(f"Ray {verb}: {' '.join(str(error).split())}")
            threading.Event().wait()  # Ray's processes would die with the thread that started them

        threading.Thread(target=run, daemon=True).start()

    def _live(self) -> Failure:
        try:
            config = ServeDeploySchema.model_validate(self._document)
        except ValidationError as error:
            problem = error.errors()[0]
            return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        if self._own_ray:
            self._own_ray.start()
        with chdir(self._code_folder):
            ray.init(self._own_ray.gcs_address if self._own_ray else self._address, namespace="serve")
        if not self._own_ray:
            self._start_thread(_wait_for_the_loss_of_our_node)
        if self._plan.wait():
            return ""

        self._is_deploying = True
        try:
            _deploy(config, has_own_ray=bool(self._own_ray))
        except (ray.exceptions.RayActorError, TimeoutError):
            return "Serve's proxy did not start; --verbose shows why"
        failure = self._wait_for_signal_or_failure()
        if not failure:
            self._drain()
        if not self._own_ray:  # not `serve.shutdown`, since the cluster may serve other applications
            serve.delete(self._application)
        return failure

    def _wait_for_signal_or_failure(self) -> Failure:
        """Only the first deployment can fail it: after a later one, what was running goes on."""
        has_run = False
        while not self._signal_times:
            time.sleep(_POLL_SECONDS)
            state = None if has_run else serve.status().applications.get(self._application)
            if state and state.status == "DEPLOY_FAILED":
                reasons = [each.message for each in state.deployments.values() if each.status == "DEPLOY_FAILED"]
                return "\n".join(reasons or [state.message])
            if state and state.status == "RUNNING":
                has_run = True
        return None

    def _drain(self) -> None:
        """Serve's own shutdown ends the proxy first, and every stream with it."""
        if not _has_running_ingress(serve.status().applications.get(self._application)):
            return
        logger.info("finishing the open requests; signal again to end them now")
        ingress = serve.get_deployment_handle("ingress", self._application)
        draining = threading.Thread(target=_ask_to_drain, args=(ingress, DRAIN_SECONDS), daemon=True)
        draining.start()
        while draining.is_alive() and len(self._signal_times) < 2:
            draining.join(0.1)
        _ask_to_drain(ingress, 0)
        time.sleep(_FLUSH_SECONDS)


def _deploy(config: ServeDeploySchema, *, has_own_ray: bool) -> None:
    """As `serve run` does."""
    controller_options = config.controller_options
    variables = ((controller_options and controller_options.runtime_env) or {}).get("env_vars", {})
    if has_own_ray and variables.items() <= os.environ.items():
        controller_options = None  # every process has them already, and would start more slowly
    api.HTTP_PROXY_TIMEOUT = START_SECONDS  # no variable sets it
    client = api.serve_start(
        http_options=config.http_options.model_dump(),
        grpc_options=config.grpc_options.model_dump(),
        proxy_location=config.proxy_location,
        global_tracing_config=config.tracing_config,
        controller_options=controller_options,
    )
    client.deploy_apps(config)


def _wait_for_the_loss_of_our_node() -> Failure:
    """In a cluster that was joined. If the GCS stays away for a minute, Ray ends this process, without a word."""
    ours = ray.get_runtime_context().get_node_id()
    while True:
        silence = threading.Timer(_SILENCE_SECONDS, logger.warning, ["the Ray cluster does not answer"])
        silence.start()
        nodes = ray.nodes()
        silence.cancel()
        if not any(node["NodeID"] == ours and node["Alive"] for node in nodes):
            return "the Ray node that this server joined has died"
        time.sleep(10 * _POLL_SECONDS)


def _has_running_ingress(state: Any) -> bool:
    ingress = state and state.deployments.get("ingress")
    return bool(ingress and ingress.replica_states.get("RUNNING"))


def _ask_to_drain(ingress: Any, seconds: float) -> None:
    ingress.broadcast("drain", seconds).results(timeout_s=seconds + 10, return_exceptions=True)
