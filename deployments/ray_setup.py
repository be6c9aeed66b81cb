"""What a server needs before Ray starts: the variables that keep it closed, silent and patient, and free ports."""

import os
import socket
from contextlib import ExitStack
from typing import Any

from specdec.errors import ConfigError

DRAIN_SECONDS = 600
START_SECONDS = 600  # for any one step of a start. Ray's 5 to 60 are too few on a busy machine.

NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # Ray may report once even so
}
START_DEADLINES = {
    "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
    "RAY_py_gcs_connect_timeout_s": str(START_SECONDS),
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(START_SECONDS),
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(START_SECONDS),
    "RAY_agent_register_timeout_ms": str(START_SECONDS * 1000),
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(START_SECONDS),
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
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # it then looks for new logs twice a second, not ten times
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "METRICS_RECORD_INTERVAL_S": "60",
}
# The launcher sees its own processes die, so one that does not answer is only slow.
_WITHOUT_A_NETWORK = {
    "RAY_gcs_rpc_server_connect_timeout_s": str(START_SECONDS),
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(START_SECONDS),
    "RAY_gcs_server_request_timeout_seconds": str(START_SECONDS),
    "RAY_health_check_timeout_ms": str(START_SECONDS * 1000 // 5),  # five in a row must fail
}
_CLOSED = {
    "RAY_AUTH_MODE": "token",  # Ray's ports run whatever they are sent
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it keeps Ray on loopback
}


def set_variables(address: str) -> None:
    """Ray reads them when it is imported. The shell may tune a Ray of our own, but not open it."""
    defaults = {"RAY_AUTH_MODE": "token", "RAY_DEDUP_LOGS": "0"} | QUIET_SETTINGS
    os.environ.update(NO_REPORTS, PYTHONSAFEPATH="1")  # or Ray's `python -c` would import from the current folder
    if address == "local":
        os.environ.update(_CLOSED)
        defaults |= START_DEADLINES | _WITHOUT_A_NETWORK
    for name, value in defaults.items():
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
