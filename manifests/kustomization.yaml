# What `drover install` applies. An overlay names the image: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds.yaml
  - rbac.yaml
  - authors.yaml
  - protect.yaml
  - warnings.yaml
  - deployment.yaml
