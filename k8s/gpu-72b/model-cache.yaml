# Shared, so that a new replica does not download 146 GB again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: specdec-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 250Gi}
