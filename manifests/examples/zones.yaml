# A pool for production: private nodes in three zones, repaired when they fail and renewed at weekends.
# The ids are the lab's: put your own in to use it on AWS.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: zones
  namespace: kube-system
  annotations:
    drover/protect: "true"
    drover/in-place: "true"
    drover/max-age: 30d
    drover/maintenance-window: Sat,Sun 02:00-06:00
spec:
  replicas: 3
  strategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  selector:
    matchLabels:
      pool: zones
  template:
    metadata:
      labels:
        pool: zones
    spec:
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            subnetIds: [subnet-2bff4f43, subnet-0bbbbbbbbbbbbbbbb, subnet-0cccccccccccccccc]
            securityGroupIDs: [sg-0aaaaaaaaaaaaaaaa]
            instanceProfile: workers
            instanceType: m6i.large
            diskSize: 100
            tags:
              team: platform
          operatingSystem: ubuntu
      versions:
        kubelet: 1.34.3
