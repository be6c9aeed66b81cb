# What `specdec serve` sets for a Ray of its own. deployments/ray_setup.py says why.
apiVersion: v1
kind: ConfigMap
metadata:
  name: specdec-ray
data:
  # No usage reports.
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: "http://127.0.0.1:1/"
  # Time to start on a busy node.
  RAY_gcs_server_port_wait_time_s: "600"
  RAY_py_gcs_connect_timeout_s: "600"
  RAY_DASHBOARD_STARTUP_TIMEOUT_S: "600"
  RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT: "600"
  RAY_agent_register_timeout_ms: "600000"
  RAY_worker_register_timeout_seconds: "600"
  RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "600"
  # Fewer interruptions of the kernels.
  RAY_worker_niceness: "0"
  RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
  RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
  RAY_task_events_report_interval_ms: "0"
  RAY_event_stats: "0"
  RAY_raylet_report_resources_period_milliseconds: "1000"
  RAY_raylet_check_gc_period_milliseconds: "2000"
  RAY_object_manager_timer_freq_ms: "1000"
  RAY_kill_idle_workers_interval_ms: "2000"
  RAY_memory_monitor_refresh_ms: "1000"
  RAY_LOG_MONITOR_MANY_FILES_THRESHOLD: "0"
  REPORTER_UPDATE_INTERVAL_MS: "30000"
  METRICS_RECORD_INTERVAL_S: "60"
