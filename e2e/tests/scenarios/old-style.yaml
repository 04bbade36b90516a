# As pools were written in 2018: providerConfig, and no tags, security groups, instance profile or strategy.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: veterans
  namespace: kube-system
spec:
  replicas: 5
  selector:
    matchLabels: {generation: first}
  template:
    metadata:
      namespace: kube-system
      labels: {generation: first}
    spec:
      versions: {kubelet: 1.12.2}
      providerConfig:
        value:
          cloudProvider: aws
          operatingSystem: ubuntu
          operatingSystemSpec: {distUpgradeOnBoot: false}
          cloudProviderSpec:
            region: eu-central-1
            availabilityZone: eu-central-1a
            vpcId: vpc-819f62e9
            subnetId: subnet-2bff4f43
            instanceType: t2.medium
            ami: ami-5970c436
            diskType: gp2
            diskSize: 30
