"""Starts Ray as a server needs it: closed to others, and silent towards the outside."""

import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from specdec.errors import ConfigError

_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",  # keeps others off the ports that Ray itself opens
    # These two bound what its proxy holds for a client.
    "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(256 << 20),
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.http_middleware",
    # Serve kills a proxy that is not up after three of these. A busy machine needs more than the default's 15 s.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    "RAY_DEDUP_LOGS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # Ray may report once even so
}
# Ray's own timers suit a large cluster. Each tick takes a core from the kernels, whose other threads then wait for it.
QUIET_SETTINGS = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any other program would starve the ranks and the proxy
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_task_events_report_interval_ms": "0",  # off: the dashboard's list of calls
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "METRICS_RECORD_INTERVAL_S": "60",
}
_ON_ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too, it keeps Ray on loopback


def set_variables(address: str | None) -> None:
    """Ray reads them when it is imported."""
    for name, value in (_ENVIRONMENT | QUIET_SETTINGS | (_ON_ONE_MACHINE if address == "local" else {})).items():
        os.environ.setdefault(name, value)


def check_ports(document: dict[str, Any]) -> None:
    """Serve would retry a taken port for minutes, and gRPC would silently share one."""
    http = document.get("http_options") or {}
    grpc = document.get("grpc_options") or {}
    wanted = [("HTTP", "--port", http.get("host", "0.0.0.0"), http.get("port", 8000))]
    if grpc.get("grpc_servicer_functions"):
        wanted.append(("gRPC", "--grpc-port", "0.0.0.0", grpc.get("port", 9000)))
    with ExitStack() as sockets:
        for protocol, option, host, port in wanted:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                sockets.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
                raise ConfigError(f"{protocol} cannot listen on {host}:{port}: {cause}; see {option}") from None


@contextmanager
def without_cloud_probes() -> Iterator[None]:
    """Ray's dashboard asks three clouds' metadata services where it runs, unless its home has a cluster's config.

    Ray has no switch for that, so the dashboard, and no other process, gets a home of ours for as long as this lasts.
    """
    from ray._private import services

    start_dashboard = services.start_api_server
    token = os.environ.get("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray" / "auth_token"))

    def start_with_other_home(*arguments: Any, **options: Any) -> Any:
        variables = {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
        if Path(token).is_file():
            variables["RAY_AUTH_TOKEN_PATH"] = token
        with patch.dict(os.environ, variables):
            return start_dashboard(*arguments, **options)

    with tempfile.TemporaryDirectory(prefix="specdec-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with patch.object(services, "start_api_server", start_with_other_home):
            yield


@contextmanager
def without_dashboard_pages() -> Iterator[None]:
    """Keeps the API that `serve deploy` and `serve status` call. Each other part is a process that polls."""
    from ray._private import services

    start_process = services.start_ray_process

    def start_with_fewer_modules(command: list[str], kind: str, **options: Any) -> Any:
        if kind == "dashboard":
            command = [*command, "--modules-to-load=ServeHead,JobHead"]  # --disable-frontend would end the API too
        return start_process(command, kind, **options)

    with patch.object(services, "start_ray_process", start_with_fewer_modules):
        yield
