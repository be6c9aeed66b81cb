- op: replace
  path: /spec/serveConfigV2
  value: |
    # KubeRay deploys only a text that has changed. Raise this after replacing a model's files.
    config_id: "1"
    # A stream that came in through a worker's proxy would die with that worker.
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - deployments.proxy.add_grpc_service
    applications:
      - name: specdec
        import_path: deployments.app:build
        deployments:
          # On the head, which is never scaled away. Ingress is pinned there already.
          - name: router
            ray_actor_options: {num_cpus: 0, label_selector: {specdec-role: router}}
        args:
          cluster_autoscales: true
          models:
            - name: llava-onevision-72b
              verifier:
                model: llava-hf/llava-onevision-qwen2-72b-ov-hf
                device: cuda
                tensor_parallel: 4
                cpus: 1
                replicas: {min: 1, max: 4, target_sequences: 32}
              drafter:
                model: llava-hf/llava-onevision-qwen2-7b-ov-hf
                precision: w8a8
                placement: replica
                device: cuda
                # More than a verifier pod offers: a drafter there would leave too few GPUs for a verifier.
                cpus: 6
                replicas: {min: 1, max: 2, target_sequences: 64}
              video: {max_frames: 128, keep_ratio: 0.1}
          limits:
            # 16 GiB. A clip of 128 frames counts for 162 MiB, so about 100 run at once.
            max_buffered_bytes: 17179869184

# The head: ingress decodes the videos there. It holds up to 1.5 times `max_buffered_bytes`, beside Ray's own needs.
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 32Gi}
    limits: {memory: 32Gi}
- op: replace
  path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes
  value: &volumes
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: 16Gi} # NCCL uses it too
    - name: models
      persistentVolumeClaim: {claimName: specdec-models}

# What the two groups of workers have in common.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes
  value: *volumes
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
- {op: copy, from: /spec/rayClusterConfig/workerGroupSpecs/0, path: /spec/rayClusterConfig/workerGroupSpecs/-}

# A pod for each verifier replica, and one to replace a pod that is draining.
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/groupName, value: verifier}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 5}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/num-cpus, value: "4"}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "16", memory: 192Gi}
    limits: {memory: 192Gi, nvidia.com/gpu: 4}

# The same for the drafters.
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName, value: drafter}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/maxReplicas, value: 3}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/rayStartParams/num-cpus, value: "6"}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    requests: {cpu: "6", memory: 48Gi}
    limits: {memory: 48Gi, nvidia.com/gpu: 1}
