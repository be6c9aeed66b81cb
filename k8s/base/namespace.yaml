apiVersion: v1
kind: Namespace
metadata:
  name: specdec
  labels:
    pod-security.kubernetes.io/enforce: restricted
