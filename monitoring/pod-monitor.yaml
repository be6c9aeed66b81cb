# For the Prometheus Operator. It is applied by itself, since a cluster without that operator would refuse it.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: specdec
  namespace: specdec
spec:
  # Only the head answers HTTP.
  selector:
    matchLabels:
      app.kubernetes.io/part-of: specdec
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      authorization:
        credentials: {name: specdec, key: api_key}
      # The name that alerts.yaml looks for.
      relabelings:
        - {action: replace, targetLabel: job, replacement: specdec}
