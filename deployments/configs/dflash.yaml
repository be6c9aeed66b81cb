# A DFlash head drafts. These published weights have never run here; see docs/heads.md.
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
        - name: qwen3-4b
          verifier: {model: Qwen/Qwen3-4B}
          drafter: {model: z-lab/Qwen3-4B-DFlash-b16, precision: w8a8}
