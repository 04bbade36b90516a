# Nodes that reach the outside through a proxy, with a registry mirror and settings of their own.
# The ids are the lab's: put your own in to use it on AWS.
apiVersion: v1
kind: Secret
metadata:
  name: node-proxy
  namespace: kube-system
stringData:
  url: http://nodes:change-me@proxy.example.com:3128
---
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: proxied
  namespace: kube-system
  annotations:
    v1.kubelet-config.machine-controller.kubermatic.io/MaxPods: "60"
    v1.kubelet-config.machine-controller.kubermatic.io/KubeReserved: cpu=300m,memory=1Gi
spec:
  replicas: 1
  selector:
    matchLabels:
      pool: proxied
  template:
    metadata:
      labels:
        pool: proxied
    spec:
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            subnetId: subnet-2bff4f43
            securityGroupIDs: [sg-0aaaaaaaaaaaaaaaa]
            instanceProfile: workers
            assignPublicIP: false
            instanceType: m6i.large
          operatingSystem: debian
          operatingSystemSpec:
            httpProxy:
              secretKeyRef: {name: node-proxy, key: url}
            # Add the ranges of your VPC, pods and Services.
            noProxy: .example.com,10.0.0.0/8
            registryMirrors:
              - https://hub.example.com
              - quay.io=https://harbor.example.com/v2/quay
            preJoinCommands:
              - |
                echo 'vm.max_map_count = 262144' >/etc/sysctl.d/90-search.conf
                sysctl -p /etc/sysctl.d/90-search.conf
      versions:
        kubelet: 1.34.3
