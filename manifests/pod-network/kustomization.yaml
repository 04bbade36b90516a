# For a drover that has AWS keys or a role of its own: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: drover}
    path: patch.yaml
