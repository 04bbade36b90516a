# GPU nodes from your own image, which has the NVIDIA driver and the NVIDIA Container Toolkit.
# Pods also need NVIDIA's device plugin. The ids are the lab's: put your own in to use it on AWS.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: gpu
  namespace: kube-system
spec:
  replicas: 1
  selector:
    matchLabels:
      pool: gpu
  template:
    metadata:
      labels:
        pool: gpu
    spec:
      taints:
        - {key: nvidia.com/gpu, effect: NoSchedule}
      providerSpec:
        value:
          cloudProvider: aws
          cloudProviderSpec:
            region: eu-central-1
            subnetId: subnet-2bff4f43
            securityGroupIDs: [sg-0aaaaaaaaaaaaaaaa]
            instanceProfile: workers
            instanceType: g5.xlarge
            ami: ami-5970c436
            extraVolumes:
              - {deviceName: /dev/sdf, diskSize: 500, mountPath: /models, fileSystem: xfs}
          operatingSystem: ubuntu
          operatingSystemSpec:
            # Images and the pods' ephemeral storage go on the instance's NVMe disk.
            instanceStorePolicy: RAID0
            reservedResources: auto
            kubeletConfig:
              maxParallelImagePulls: 3
            containerdConfig: |
              [plugins."io.containerd.grpc.v1.cri".containerd]
              default_runtime_name = "nvidia"

              [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
              runtime_type = "io.containerd.runc.v2"
              options = {BinaryName = "/usr/bin/nvidia-container-runtime", SystemdCgroup = true}
      versions:
        kubelet: 1.34.3
