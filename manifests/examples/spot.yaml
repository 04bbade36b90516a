# Spot instances for batch work. Without capacity, drover tries the other types, and then on-demand instances.
# To drain a node before EC2 takes it, start drover with --interruption-queue.
# The ids are the lab's: put your own in to use it on AWS.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: spot
  namespace: kube-system
  annotations:
    drover/drain-timeout: 10m
    drover/return-to-spot: 30m
spec:
  replicas: 3
  selector:
    matchLabels:
      pool: spot
  template:
    metadata:
      labels:
        pool: spot
    spec:
      metadata:
        labels:
          workload: batch
      taints:
        - {key: workload, value: batch, effect: NoSchedule}
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            subnetIds: [subnet-2bff4f43, subnet-0bbbbbbbbbbbbbbbb, subnet-0cccccccccccccccc]
            securityGroupIDs: [sg-0aaaaaaaaaaaaaaaa]
            instanceProfile: workers
            instanceType: m6i.large
            fallbackInstanceTypes: [m6a.large, m5.large]
            isSpotInstance: true
            spotInstanceConfig:
              fallbackToOnDemand: true
          operatingSystem: amzn2023
      versions:
        kubelet: 1.34.3
