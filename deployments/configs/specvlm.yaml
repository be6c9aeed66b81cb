# SpecVLM as published: a smaller video model drafts on its own replica, and sees a tenth of the video tokens.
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
        - name: smolvlm2-500m
          verifier: {model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct, precision: bf16}
          drafter: {model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct, precision: w8a8, placement: replica}
          video: {keep_ratio: 0.1}
