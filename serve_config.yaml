# `make serve` runs this file. docs/configuration.md lists the settings under `args`.
http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:
  port: 9000
  grpc_servicer_functions:
    - deployments.proxy.add_grpc_service

# For `serve run`: those of Ray's settings that a config can reach. `specdec serve` makes them all by itself.
controller_options:
  runtime_env:
    env_vars:
      RAY_worker_niceness: "0"
      RAY_event_stats: "0"
      RAY_task_events_report_interval_ms: "0"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "600"

applications:
  - name: specdec
    import_path: deployments.app:build
    args:
      models:
        - name: smollm2-1.7b
          verifier: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, precision: bf16}
          drafter: {model: HuggingFaceTB/SmolLM2-135M-Instruct, precision: w8a8, placement: replica}
        - name: smolvlm2-500m
          verifier: {model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct}
          drafter: {model: self, precision: w4a8}
          video: {keep_ratio: 0.1}
