"""A Ray of the server's own, on this machine alone. `ray.init` would start one too, but has no say in any of this."""

import ctypes
import site
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from ray._private import services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    AuthenticationTokenLoader,
    persist_port,
)

from deployments.ray_setup import START_SECONDS

_VITAL_PROCESSES = {"raylet": "raylet", "gcs_server": "GCS"}  # the raylet ends when one of its agents does
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
_PR_SET_CHILD_SUBREAPER = 36


class LocalRay(Node):
    def __init__(self, *, has_pages: bool) -> None:
        """Without pages, the dashboard keeps the API that `serve deploy` and `serve status` call."""
        self._has_pages = has_pages
        self.all_processes = {}

    def start(self) -> None:
        """Its processes end with the thread that calls this."""
        # Workers whose raylet has died become our children, where `end_descendants` finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        ensure_token_if_auth_enabled()
        # A raylet that is not told its agents' ports waits for them, and gives up after a fixed 15 s.
        self._reservations = {name: _reserve_a_port() for name in _AGENT_PORTS}
        ports: dict[str, Any] = {name: holder.getsockname()[1] for name, holder in self._reservations.items()}
        parameters = RayParams(no_monitor=True, **ports)  # the monitor is for clusters that scale
        super().__init__(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)

    def loss(self) -> str | None:
        """Any thread may ask, even during the start."""
        for kind, name in _VITAL_PROCESSES.items():
            for each in self.all_processes.get(kind, []):
                if (status := each.process.poll()) is not None:
                    return f"Ray's {name} has ended with status {status}; its log is in {self.get_logs_dir_path()}"
        return None

    def start_ray_processes(self) -> None:
        # The raylet looks for this one in a file, which the agent would write only once it is up.
        port = self._ray_params.dashboard_agent_listen_port
        persist_port(self.get_session_dir_path(), self.node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        super().start_ray_processes()
        # Ray's own wait, which follows, lasts a fixed 30 s.
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with suppress(RuntimeError):
                services.get_node(self.gcs_address, self.node_id)
                return
            time.sleep(0.1)

    def start_api_server(self, **options: Any) -> None:
        """The dashboard asks three clouds' metadata services where it runs, unless its home has a cluster's config."""
        home = Path(self.get_session_dir_path(), "dashboard_home")
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_TOKEN": AuthenticationTokenLoader.instance().get_raw_token(),
        }
        # Each other module is a process that polls. --disable-frontend would end the API too.
        modules = [] if self._has_pages else ["--modules-to-load=ServeHead,JobHead"]
        start_process = services.start_ray_process

        def start_dashboard(command: list[str], *arguments: Any, **options: Any) -> Any:
            options["env_updates"] = variables
            return start_process([*command, *modules], *arguments, **options)

        services.start_ray_process = start_dashboard
        try:
            super().start_api_server(**options)
        finally:
            services.start_ray_process = start_process


def end_descendants() -> None:
    """So that the ports and the memory are free for the next server. Nothing that they hold outlasts them anyway."""
    while living := [child for child in psutil.Process().children(recursive=True) if _kill(child)]:
        if psutil.wait_procs(living, timeout=10)[1]:  # stuck in the kernel
            return


def _kill(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        process.kill()
        return True
    return False


def _reserve_a_port() -> socket.socket:
    """Bound but not listening: a server that asks for it gets it, and the system picks it for nobody else."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
