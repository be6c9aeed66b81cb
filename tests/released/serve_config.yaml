# Every key of the first release. The test fills in the ports and the models' folders.
http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:
  port: 9000
  grpc_servicer_functions:
    - deployments.proxy.add_grpc_service

applications:
  - name: specdec
    import_path: deployments.app:build
    args:
      models:
        - name: tiny
          verifier:
            model: VERIFIER
            precision: bf16
            device: cpu
            threads: 1
            instruction_set: portable
            cache_tokens: 2048
            tensor_parallel: 1
            spans_nodes: false
            replicas: {min: 1, max: 2, target_sequences: 32, upscale_seconds: 30, downscale_seconds: 600}
            cpus: 0.05
          drafter: {model: DRAFTER, precision: w8a8, placement: colocated}
          speculation: drafter
          draft_tokens: 3
          draft_shape: tree
          alignment_sampling: false
          conditional_threshold: {alpha: 0.1, beta: 0.1}
          video: {fps: 1, max_frames: 8, keep_ratio: 0.1, guided: true}
          prefix_cache: true
          context_length: 200
          max_sequences: 8
          max_rows: 64
      limits:
        max_request_bytes: 100000
        max_queued_requests: 16
        max_choices: 8
        max_unread_tokens: 1000
        max_frame_pixels: 1000000
        max_video_seconds: 60
        max_video_frames: 64
        max_decode_seconds: 30
        max_step_seconds: 120
        max_failover_seconds: 900
      allow_remote_clients_without_api_key: false
      cluster_autoscales: false
    deployments:
      - name: router
        user_config:
          models: {tiny: {draft_tokens: 2}}
          limits: {max_choices: 3}
