# A pool that cluster-autoscaler sizes: see docs/autoscaler.md. The minimum may be 0.
# It has no replicas, so that applying it again does not undo the autoscaler's work.
# The ids are the lab's: put your own in to use it on AWS.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: autoscaled
  namespace: kube-system
  annotations:
    cluster.k8s.io/cluster-api-autoscaler-node-group-min-size: "2"
    cluster.k8s.io/cluster-api-autoscaler-node-group-max-size: "20"
spec:
  selector:
    matchLabels:
      pool: autoscaled
  template:
    metadata:
      labels:
        pool: autoscaled
    spec:
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            subnetId: subnet-2bff4f43
            securityGroupIDs: [sg-0aaaaaaaaaaaaaaaa]
            instanceProfile: workers
            instanceType: c6i.xlarge
          operatingSystem: ubuntu
      versions:
        kubelet: 1.34.3
