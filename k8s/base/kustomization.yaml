apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: specdec
resources:
  - namespace.yaml
  - network-policy.yaml
  - ray-service.yaml
  - ray-settings.yaml
images:
  - name: specdec
    newName: specdec # where you pushed it
    newTag: local
