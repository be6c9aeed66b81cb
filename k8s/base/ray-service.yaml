apiVersion: ray.io/v1
kind: RayService
metadata:
  name: specdec
spec:
  serveConfigV2: |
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
          # `threads` would default to the node's cores, and `cache_tokens` to half of the pod's free memory.
          models:
            - name: smollm2-1.7b
              verifier:
                model: HuggingFaceTB/SmolLM2-1.7B-Instruct
                precision: bf16
                device: cpu
                cpus: 3
                threads: 3
                cache_tokens: 16384
                replicas: {min: 1, max: 4, target_sequences: 8}
              drafter:
                model: HuggingFaceTB/SmolLM2-135M-Instruct
                precision: w8a8
                placement: replica
                device: cpu
                cpus: 1
                threads: 1
                cache_tokens: 32768
                replicas: {min: 1, max: 2, target_sequences: 16}
            - name: smolvlm2-500m
              verifier:
                model: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
                device: cpu
                cpus: 3
                threads: 3
                cache_tokens: 65536
                replicas: {min: 1, max: 2, target_sequences: 8}
              drafter: {model: self, precision: w4a8}
              video: {keep_ratio: 0.1}

  # After an upgrade, the old cluster stays whole for as long as ingress would drain.
  rayClusterDeletionDelaySeconds: 600

  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: specdec # its key `auth_token`
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    headGroupSpec:
      labels: {specdec-role: router}
      rayStartParams:
        num-cpus: "0" # keeps the models off the head
        object-store-memory: "1000000000"
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: specdec}
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          terminationGracePeriodSeconds: &grace-period 660
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: specdec
              securityContext: *container-security
              # KubeRay's Service publishes the ports named `serve` and `serve-*`.
              ports:
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              envFrom: &ray-settings
                - configMapRef: {name: specdec-ray}
              env:
                - name: SPECDEC_API_KEY
                  valueFrom:
                    secretKeyRef: {name: specdec, key: api_key}
                # Without it there are no routes that change weights or adapters.
                - name: SPECDEC_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: specdec, key: admin_key, optional: true}
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: specdec, key: hub_token, optional: true}
                # How long Ray drains after SIGTERM: past ingress's 600 s, within the grace period.
                - &drain-timeout
                  name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                  value: "630"
                # As large as `max_request_bytes`.
                - name: RAY_SERVE_GRPC_MAX_MESSAGE_SIZE
                  value: "268435456"
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              startupProbe: &startup-probe
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &ray-probe
                httpGet: *ray-health
                periodSeconds: 10
                timeoutSeconds: 10
                failureThreshold: 12
              # Follows /health. But the operator deploys only to a ready head, so a failure counts only within five
              # minutes of a success: otherwise neither the first config nor a corrected one would ever arrive.
              readinessProbe:
                exec:
                  command:
                    - bash
                    - -c
                    - |
                      ask() { wget --quiet --no-proxy --tries=1 --timeout=4 --output-document=/dev/null "$1"; }
                      ask http://127.0.0.1:52365/api/healthz || exit
                      ask http://127.0.0.1:8000/health && exec touch /tmp/specdec-was-healthy
                      test -z "$(find /tmp/specdec-was-healthy -mmin -5 2>/dev/null)"
                periodSeconds: 5
                timeoutSeconds: 10
                failureThreshold: 3
              volumeMounts: &mounts
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: models, mountPath: /models}
          volumes: &volumes
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
            - name: models
              emptyDir: {sizeLimit: 20Gi}

    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          num-cpus: "4"
          object-store-memory: "1000000000"
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: specdec}
          spec:
            terminationGracePeriodSeconds: *grace-period
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: ray
                image: specdec
                securityContext: *container-security
                envFrom: *ray-settings
                env: [*hub-token, *drain-timeout]
                resources:
                  requests: {cpu: "4", memory: 12Gi}
                  limits: {memory: 12Gi}
                startupProbe: *startup-probe
                livenessProbe: *ray-probe
                # Never passes, on purpose: KubeRay's Service sends requests to any ready worker, and none has a proxy.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  periodSeconds: 300
                volumeMounts: *mounts
            volumes: *volumes
