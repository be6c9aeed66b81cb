# Qwen2.5-VL 32B, drafted by the 7B: three GPUs of 80 GB.
# It has been rehearsed on narrow random weights, but has never run on GPUs.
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
        - name: qwen2.5-vl-32b
          verifier: {model: Qwen/Qwen2.5-VL-32B-Instruct, device: cuda, tensor_parallel: 2}
          drafter: {model: Qwen/Qwen2.5-VL-7B-Instruct, device: cuda, precision: w8a8, placement: replica}
          video: {max_frames: 128, keep_ratio: 0.1}
      limits:
        # 16 GiB of the host's memory. A clip that fills the default budget counts for 330 MiB, so about 50 fit.
        max_buffered_bytes: 17179869184
