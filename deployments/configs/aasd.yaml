# AASD: no draft model. Drafts come from the prompt and the reply so far, with alignment sampling.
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
          verifier: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, precision: bf16}
          alignment_sampling: true
          # Only for requests that send `verification: conditional`.
          conditional_threshold: {alpha: 0.1, beta: 0.1}
