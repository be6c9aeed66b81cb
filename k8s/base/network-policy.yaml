# Ray's own ports run whatever code they are sent, and the API key does not cover them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: specdec
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: specdec}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
        - port: 9000
    # Ray's processes, the router and the workers' ranks pick their ports at random.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: specdec}
    # The operator submits the Serve config to the dashboard.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
