apiVersion: v2
name: drover
description: Kubernetes worker nodes on AWS. Reconciles MachineDeployments into EC2 instances.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
keywords: [aws, ec2, nodes, machine-controller]
