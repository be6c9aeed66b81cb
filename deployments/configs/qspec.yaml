# QSpec on shared bytes: an 8-bit verifier drafts for itself with the high four bits of its weights, on its own KV cache.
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
        - name: smollm2-1.7b
          verifier: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, precision: w8a8}
          drafter: {model: self}
