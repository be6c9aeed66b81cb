# QSpec as published: chains of 3 drafted in w4a4 on the verifier's own weights and KV cache, verified in w4a16.
# Both read the same bytes, so this is slower than plain decoding; qspec.yaml has the form that pays.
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
          verifier: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, precision: w4a16}
          drafter: {model: self, precision: w4a4}
          speculation: drafter
          draft_tokens: 3
