# A pool with no ids, which finds its image, subnets and security groups by their names and tags.
# The tags are the lab's: put your own in to use it on AWS.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: portable
  namespace: kube-system
spec:
  replicas: 3
  selector:
    matchLabels:
      pool: portable
  template:
    metadata:
      labels:
        pool: portable
    spec:
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            amiSelector:
              # Canonical's account.
              owner: "099720109477"
              name: ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-*
            subnetSelector:
              tags:
                kubernetes.io/cluster/demo: "*"
            securityGroupSelector:
              tags:
                role: workers
            instanceProfile: workers
            instanceType: m6i.large
          operatingSystem: ubuntu
      versions:
        kubelet: 1.34.3
