# Check this file with `drover doctor -f FILE`, then apply it with kubectl.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: {{ name }}
  namespace: {{ namespace }}
  annotations:
    # The pool cannot be deleted until you remove this.
    drover/protect: "true"
spec:
  replicas: {{ replicas }}
  selector:
    matchLabels:
      pool: {{ name }}
  template:
    metadata:
      labels:
        pool: {{ name }}
    spec:
      versions:
        kubelet: {{ kubelet }}
      providerSpec:
        value:
          cloudProvider: aws
          operatingSystem: ubuntu
          cloudProviderSpec:
            region: {{ region }}
            instanceType: {{ instance_type }}
{%- if subnets %}
            # The nodes are spread evenly over the zones of these subnets.
            subnetIds: {{ subnets }}
{%- else %}
            # The nodes are spread evenly over the zones of the subnets that have this tag.
            subnetSelector:
              tags:
                {{ cluster_tag }}: "*"
{%- endif %}
{%- if security_groups %}
            securityGroupIDs: {{ security_groups }}
{%- else %}
            # Without securityGroupIDs, the nodes get the groups of the cluster's other workers.
{%- endif %}
            instanceProfile: {{ instance_profile }}
