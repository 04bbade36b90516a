# Check this file with `drover doctor -f FILE`, then apply it with kubectl.
apiVersion: cluster.k8s.io/v1alpha1
kind: MachineDeployment
metadata:
  name: {{ name }}
  namespace: {{ namespace }}
  annotations:
    # The pool cannot be deleted until you remove this.
    drover/protect: "true"
{%- if replicas %}
spec:
  replicas: {{ replicas }}
{%- else %}
    # The pool starts empty. The file has no replicas, so that applying it keeps the nodes that `drover adopt` adds.
    cluster.k8s.io/cluster-api-autoscaler-node-group-min-size: "0"
spec:
{%- endif %}
  selector:
    matchLabels:
      pool: {{ name }}
  template:
    metadata:
      labels:
        pool: {{ name }}
    spec:
{%- if labels %}
      metadata:
        labels:
          {{ labels | indent(10) }}
{%- endif %}
{%- if taints %}
      taints:
        {{ taints | indent(8) }}
{%- endif %}
      versions:
        kubelet: {{ kubelet }}
      providerSpec:
        value:
          cloudProvider: aws
          operatingSystem: {{ system }}
          cloudProviderSpec:
            region: {{ region }}
            instanceType: {{ instance_type }}
{%- if image %}
            # Without this, each rollout takes the system's newest image.
            ami: {{ image }}
{%- endif %}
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
{%- elif eks_cluster %}
            # Without securityGroupIDs, the nodes get the cluster's security group.
{%- else %}
            # Without securityGroupIDs, the nodes get the groups of the cluster's other workers.
{%- endif %}
            instanceProfile: {{ instance_profile }}
{%- if cloud_spec %}
            {{ cloud_spec | indent(12) }}
{%- endif %}
