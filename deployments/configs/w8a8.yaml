# Close to bf16 in quality, in half the memory: an 8-bit verifier, with its drafter in the same process.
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
          drafter: {model: HuggingFaceTB/SmolLM2-135M-Instruct, precision: w5a8, placement: colocated}
