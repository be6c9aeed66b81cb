# LLaVA-OneVision 72B on four GPUs of one node, drafted by the 7B on a fifth. Each has 80 GB.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: specdec
resources:
  - ../base
  - model-cache.yaml
patches:
  - path: ray-service-patch.yaml
    target: {kind: RayService, name: specdec}
