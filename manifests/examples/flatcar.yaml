# Flatcar on Graviton. The image follows the instance type's architecture.
# Flatcar's own updates are off: `drover rollout restart flatcar -n kube-system` moves to its newest release.
# The ids are the lab's: put your own in to use it on AWS.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: flatcar
  namespace: kube-system
spec:
  replicas: 1
  selector:
    matchLabels:
      pool: flatcar
  template:
    metadata:
      labels:
        pool: flatcar
    spec:
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            subnetId: subnet-2bff4f43
            securityGroupIDs: [sg-0aaaaaaaaaaaaaaaa]
            instanceProfile: workers
            instanceType: m6g.large
          operatingSystem: flatcar
      versions:
        kubelet: 1.34.3
