//! Every label, annotation, finalizer and tag name. All are part of drover's interface.
//!
//! `docs/reference.md` is made from the modules below: a plain comment is a heading there, and a constant a row.

pub const GROUP: &str = "cluster.k8s.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "cluster.k8s.io/v1alpha1";

/// Holds bootstrap tokens, which Kubernetes accepts nowhere else, and launch records.
pub const SYSTEM_NAMESPACE: &str = "kube-system";
/// Upstream's Lease, so that the two controllers never act together.
pub const LEASE: &str = "machine-controller";
/// The start of the Lease's holder identity while drover holds it.
pub const LEASE_HOLDER_PREFIX: &str = "drover_";
pub const DEPLOYMENT: &str = "drover";
/// Holds the files and passwords that `drover migrate` has carried over.
pub const MIGRATED_SECRET: &str = "drover-migrated";
/// Holds the AWS keys that `drover migrate` has copied.
pub const MIGRATED_KEYS_SECRET: &str = "drover-migrated-keys";
/// Holds the record that `drover node history` prints.
pub const HISTORY_SECRET: &str = "drover-node-history";
pub const BOOTSTRAP_GROUP: &str = "system:bootstrappers:drover";

pub const KUBELET_CONFIG_PREFIX: &str = "v1.kubelet-config.machine-controller.kubermatic.io/";
pub const KUBELET_FEATURE_GATE_PREFIX: &str = "v1.kubelet-featuregates.machine-controller.kubermatic.io/";

pub mod annotation {
    pub const PREFIX: &str = "drover/";

    // Annotations for a pool
    /// Which healthy Machines a scale-down removes first: `Random` (the default), `Newest` or `Oldest`.
    pub const DELETE_POLICY: &str = "drover/delete-policy";
    /// How long a drain may take before the instance is terminated anyway. Default: `--skip-eviction-after`, else
    /// never. You can also set this on a Machine.
    pub const DRAIN_TIMEOUT: &str = "drover/drain-timeout";
    /// `"true"` keeps the pool's nodes running if its namespace is deleted. From Kubernetes 1.30, the admission policy
    /// in `manifests/protect.yaml` also refuses to delete the pool. That policy does not cover the pool's MachineSets
    /// or Machines.
    pub const PROTECT: &str = "drover/protect";
    /// `"true"` applies changes of Node labels, annotations, taints and EC2 tags to the running nodes, instead of
    /// replacing them.
    pub const IN_PLACE: &str = "drover/in-place";
    /// `EnsureExists` (the default) keeps your edits of a Node's labels, annotations and taints; `Reconcile` undoes
    /// them. You can also set this on a Machine.
    pub const NODE_METADATA: &str = "drover/node-metadata";
    /// How long a node may be unhealthy before it is replaced, or `never`. Default: 15m. With a written duration, an
    /// instance that somebody stopped is replaced too. A node that holds a bound local PersistentVolume is always kept.
    pub const REPAIR_AFTER: &str = "drover/repair-after";
    /// Node conditions that also make a node unhealthy for `drover/repair-after`, separated by commas. Write
    /// `TYPE=STATUS`, or `TYPE` for `TYPE=True`: `KernelDeadlock,StorageReady=False`.
    pub const REPAIR_CONDITIONS: &str = "drover/repair-conditions";
    /// How old a node may get before it is replaced. Default: never.
    pub const MAX_AGE: &str = "drover/max-age";
    /// When `drover/max-age` may start replacements: `Sat,Sun 02:00-06:00`, `Mon-Fri 22:00-04:00 Europe/Berlin`. With no
    /// time zone it is UTC. Default: always.
    pub const MAINTENANCE_WINDOW: &str = "drover/maintenance-window";
    /// How long a rollout waits for the workloads of a drained node to recover. If they do not, the rollout moves the
    /// pods back to the old nodes and halts. `never` turns the gate off. Default: `--health-gate`, else off.
    pub const HEALTH_GATE: &str = "drover/health-gate";
    /// A rollout replaces one node first, and watches that node's workloads for this long before it continues. With
    /// `manual`, it waits for `drover rollout resume`.
    pub const CANARY: &str = "drover/canary";
    /// When a rollout may start to replace a node, written like `drover/maintenance-window`. Default: always.
    pub const ROLLOUT_WINDOW: &str = "drover/rollout-window";
    /// The pools in the same namespace whose rollouts must finish before this pool's starts, separated by commas.
    pub const ROLL_AFTER: &str = "drover/roll-after";
    /// `"true"` makes a rollout restart a Deployment whose only Ready pod is on the node, instead of evicting that pod.
    pub const SURGE_WORKLOADS: &str = "drover/surge-workloads";
    /// Taint keys, separated by commas. A node does not count as available while it has one of these taints, or one
    /// whose key ends in `/agent-not-ready`. You can also set this on a Machine.
    pub const STARTUP_TAINTS: &str = "drover/startup-taints";
    /// How long drover waits between excluding a node from load balancers and terminating it. Default: 30s if the
    /// cluster has a LoadBalancer or NodePort Service, else 0. You can also set this on a Machine.
    pub const TERMINATION_DELAY: &str = "drover/termination-delay";
    /// Zones, separated by commas. The pool replaces its nodes in these zones, and launches none there. `drover zone`
    /// sets it.
    pub const EVACUATE_ZONES: &str = "drover/evacuate-zones";
    /// How long a spot pool keeps a node that fell back to on demand or to another type, before it tries to replace
    /// that node with a spot instance of the preferred type. Default: never.
    pub const RETURN_TO_SPOT: &str = "drover/return-to-spot";
    /// `"true"` allows a kubelet newer than the API server. You can also set this on a Machine.
    pub const ALLOW_NEWER_KUBELET: &str = "drover/allow-newer-kubelet";
    /// The pool's minimum size for cluster-autoscaler. A new pool without `replicas` starts at this size.
    pub const AUTOSCALER_MIN_SIZE: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size";
    /// The pool's maximum size for cluster-autoscaler. If it is above 0, the pool counts as autoscaled.
    pub const AUTOSCALER_MAX_SIZE: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size";
    /// In `spec.template.metadata`: a new value replaces every node.
    pub const FORCE_RESTART: &str = "forceRestart";

    // Annotations that you set on a Machine, Node or pod
    /// On a Machine: the next scale-down removes this Machine first.
    pub const DELETE_MACHINE: &str = "cluster.k8s.io/delete-machine";
    /// On a Machine: with any value but `false`, the pool launches a replacement and then removes this Machine.
    /// Automatic repair sets this too.
    pub const REPLACE: &str = "drover/replace";
    /// On a Machine: `"true"` lets the Machine's deletion finish without terminating its instance or deleting its Node.
    pub const ABANDON_INSTANCE: &str = "drover/abandon-instance";
    /// On a Machine: its deletion waits before the drain, until you remove this annotation.
    pub const PRE_DRAIN_HOOKS: [&str; 2] =
        ["pre-drain.hook.drover/", "pre-drain.delete.hook.machine.cluster.x-k8s.io/"];
    /// On a Machine: its deletion waits after the drain, until you remove this annotation.
    pub const PRE_TERMINATE_HOOKS: [&str; 2] =
        ["pre-terminate.hook.drover/", "pre-terminate.delete.hook.machine.cluster.x-k8s.io/"];
    /// On a Machine: the pre-terminate hook that `drover node quarantine` sets. The value is the reason for the
    /// quarantine.
    pub const QUARANTINE: &str = "pre-terminate.hook.drover/quarantine";
    /// On a Machine: drover ignores the Machine while this annotation has a value.
    pub const INITIALIZERS: &str = "machine-controller.kubermatic.io/initializers";
    /// On a Node or one of its pods: `"true"` keeps a rollout or a scale-down from draining that Node.
    pub const DO_NOT_DISRUPT: [&str; 2] = ["drover/do-not-disrupt", "karpenter.sh/do-not-disrupt"];
    /// On a Node: drover does not drain the Node before it terminates the instance.
    pub const SKIP_EVICTION: &str = "kubermatic.io/skip-eviction";

    // Annotations that drover sets
    /// On a Machine: drover has taken the Machine over, and need not search EC2 for an instance that another controller
    /// launched for it.
    pub const MANAGED: &str = "drover/managed";
    /// On a Machine: the provider ID of its instance, if `spec.providerID` already holds machine-controller's
    /// `kubermatic://` form.
    pub const PROVIDER_ID: &str = "drover/provider-id";
    /// On a Machine: EC2's notice that it will reclaim the instance.
    pub const INTERRUPTED: &str = "drover/interrupted";
    /// On a Machine: EC2 has scheduled maintenance for the instance, so the pool replaces the Machine as a rollout
    /// would.
    pub const SCHEDULED_MAINTENANCE: &str = "drover/scheduled-maintenance";
    /// On a Machine: why drover denied its kubelet's latest serving certificate. drover removes this annotation when it
    /// approves a later one.
    pub const CERTIFICATE_DENIED: &str = "drover/serving-certificate-denied";
    /// On a Machine: why it was quarantined. `drover node release` sets this for `drover node history`.
    pub const QUARANTINE_RELEASED: &str = "drover/was-quarantined";
    /// On a MachineSet: when and why the health gate halted its rollout. `drover rollout resume` removes it.
    pub const HALTED: &str = "drover/halted";
    /// On a MachineSet: the canary has passed, so the rollout may continue.
    pub const CANARY_PASSED: &str = "drover/canary-passed";
    /// On a pool, while `drover restore` runs: how many Machines must be restored before drover scales the pool again.
    pub const RESTORING: &str = "drover/restoring";
    /// On a Node: its instance was abandoned or quarantined, so `drover restore` leaves it alone. You may set it too.
    pub const ABANDONED: &str = "drover/abandoned";
    /// On a Node: the cordon is drover's, so drover may uncordon the Node.
    pub const CORDONED: &str = "drover/cordoned";
    /// In the pod template of a Deployment: identifies the drain during which `drover/surge-workloads` restarted the
    /// Deployment.
    pub const RESTARTED_FOR: &str = "drover/restarted-for";
    /// On a MachineDeployment and its MachineSets: the revision.
    pub const REVISION: &str = "machinedeployment.clusters.k8s.io/revision";
    /// On a MachineSet: the revision, under the name that cluster-autoscaler reads.
    pub const AUTOSCALER_REVISION: &str = "machinedeployment.clusters.x-k8s.io/revision";
    /// On a MachineSet: its earlier revisions.
    pub const REVISION_HISTORY: &str = "machinedeployment.clusters.k8s.io/revision-history";
    /// On a MachineSet: the MachineDeployment's `replicas` when the MachineSet was last scaled.
    pub const DESIRED_REPLICAS: &str = "machinedeployment.clusters.k8s.io/desired-replicas";
    /// On a MachineSet: `desired-replicas` plus `maxSurge`.
    pub const MAX_REPLICAS: &str = "machinedeployment.clusters.k8s.io/max-replicas";
    /// On a MachineSet: a hash of the template as drover wrote it, to detect changes by a webhook or an edit.
    pub const TEMPLATE_DIGEST: &str = "drover/template-digest";
    /// On a MachineSet: the counter from which its Machines' names are derived.
    pub const NAMES_USED: &str = "drover/names-used";
    /// On a MachineSet: the image, subnet, security groups and cluster id that drover looked up. Remove this annotation
    /// to have drover look them up again.
    pub const PINNED: &str = "drover/pinned";
    /// On an autoscaled MachineDeployment: describes a new node, so that cluster-autoscaler can scale the pool from
    /// zero.
    pub const CAPACITY_PREFIX: &str = "capacity.cluster-autoscaler.kubernetes.io/";
    /// On an autoscaled MachineDeployment: which of the capacity annotations were set by drover and not by you.
    pub const FILLED_CAPACITY: &str = "drover/filled-capacity";
    /// On an autoscaled MachineDeployment, briefly: when drover raised `replicas` again after a scale-down during a
    /// rollout, and which Machines cluster-autoscaler had marked for deletion.
    pub const RESTORED_REPLICAS: &str = "drover/restored-replicas";
    /// On the Nodes of an autoscaled pool, during a rollout: cluster-autoscaler must not remove them.
    pub const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
    /// On a node's first CertificateSigningRequest: the signature with which its instance proves its identity.
    pub const IDENTITY_PROOF: &str = "drover/identity-proof";
    /// On a Node: its Machine.
    pub const MACHINE: &str = "cluster.k8s.io/machine";
    /// On a Node: the labels, annotations and taints that were last applied.
    pub const APPLIED_METADATA: &str = "drover/applied-metadata";
    /// On an object that `drover install` wrote: the manifest that it last shipped. An upgrade compares the object with
    /// this to keep your edits.
    pub const INSTALLED: &str = "drover/installed";
    /// On a Deployment that drover has scaled to zero: its former replicas.
    pub const STOPPED_REPLICAS: &str = "drover/stopped-replicas";
    /// On a Machine, set by `drover migrate --back`: machine-controller's webhook allows one change of the spec, and
    /// then removes this annotation.
    pub const ALLOW_SPEC_CHANGE: &str = "kubermatic.io/bypass-no-spec-mutation-requirement";

    // Names that drover only reads
    /// Annotation on a MachineDeployment: if it names a custom profile, drover warns that it ignores the profile, and
    /// `drover migrate` reports an obstacle.
    pub const SYSTEM_PROFILE: &str = "k8c.io/operating-system-profile";
    /// Annotation on a Node: a sign that its kubelet uses an external cloud provider.
    pub const PROVIDED_NODE_IP: &str = "alpha.kubernetes.io/provided-node-ip";
    /// Annotation on a Pod: marks a mirror pod, which a drain does not evict.
    pub const MIRROR_POD: &str = "kubernetes.io/config.mirror";
}

pub mod label {
    // Labels and taints that drover sets
    /// Label on a MachineSet and its Machines: distinguishes them from the MachineDeployment's other MachineSets and
    /// Machines.
    pub const TEMPLATE_HASH: &str = "machine-template-hash";
    /// Label on a MachineSet: the name of its MachineDeployment. cluster-autoscaler uses it to detect a rollout,
    /// whatever its `CAPI_GROUP`.
    pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
    /// Label on a Node: its Machine's UID.
    pub const OWNED_BY: &str = "machine-controller/owned-by";
    /// Label on a Node: the spec's `operatingSystem`.
    pub const OPERATING_SYSTEM: &str = "v1.machine-controller.kubermatic.io/operating-system";
    /// Label on a spot instance's Node, with the value `aws-node-termination-handler`.
    pub const SPOT: &str = "k8c.io/aws-spot";
    pub const SPOT_VALUE: &str = "aws-node-termination-handler";
    /// Label on a Node: the name of its MachineDeployment or standalone MachineSet, if the name has at most 63
    /// characters.
    pub const POOL: &str = "drover/pool";
    /// Label on a Node: `spot` or `on-demand`.
    pub const CAPACITY_TYPE: &str = "drover/capacity-type";
    /// Label and taint on what `drover selftest` creates.
    pub const SELFTEST: &str = "drover/selftest";
    /// Label on a Node that has been drained.
    pub const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
    /// Label on drover's Secrets: `launches` or `token`.
    pub const SECRET_ROLE: &str = "drover/secret";
    /// A label that no object has. `drover migrate` disables a webhook by making the webhook's selector require this
    /// label.
    pub const WEBHOOK_OFF: &str = "drover/webhook-off";

    // Names that drover only reads
    /// Label on a Machine: the Machine belongs to another controller, and drover ignores it.
    pub const CONTROLLER: &str = "machine.k8s.io/controller";
    /// Label on machine-controller's and operating-system-manager's Deployments: KubeOne manages them.
    pub const KUBEONE_ADDON: &str = "kubeone.io/addon";
    /// Label on a control-plane Node: drover does not copy this Node's security groups to new workers.
    pub const CONTROL_PLANE: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
    /// Label on a Node: a cloud provider has initialized the Node.
    pub const INSTANCE_TYPE: [&str; 2] = ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
    /// Label on a Node: the cluster has an external cloud provider.
    pub const ZONE_ID: &str = "topology.k8s.aws/zone-id";
    /// Label on a Node: its region, which `drover init` uses if there is no pool yet.
    pub const REGION: &str = "topology.kubernetes.io/region";
    /// Label on a Node: its zone. drover tells cluster-autoscaler that a new node will have this label.
    pub const ZONE: [&str; 2] = ["topology.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone"];

    /// The value of the label `drover/capacity-type`.
    pub fn capacity_type(is_spot: bool) -> &'static str {
        if is_spot { "spot" } else { "on-demand" }
    }
}

pub mod taint {
    // Labels and taints that drover sets
    /// Taint (`PreferNoSchedule`) on a Node that is due to be replaced.
    pub const OUTDATED: &str = "drover/outdated";
    /// Taint on a Node whose instance was terminated with volumes attached. Kubernetes then detaches them at once.
    pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

    // Names that drover only reads
    /// Taint that Kubernetes puts on a cordoned Node. A pod that tolerates this taint can be recreated on the Node
    /// during a drain. drover does not evict the new pod.
    pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
    /// Taint on a Node that the cloud controller has not initialized yet. The Node does not count as available.
    pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
}

pub mod finalizer {
    // Finalizers
    /// On a Machine, until its instance is terminated.
    pub const INSTANCE: &str = "machine-delete-finalizer";
    /// On a Machine, until its Node is deleted.
    pub const NODE: &str = "machine-node-delete-finalizer";
    /// On a MachineDeployment or MachineSet, so that it stays until its Machines have gone.
    pub const FOREGROUND: &str = "foregroundDeletion";
    /// Set by Kubernetes on a MachineSet that is deleted with `--cascade=orphan`. The pool waits until the Machines are
    /// orphaned.
    pub const ORPHAN: &str = "orphan";
    /// Set by machine-controller on RHEL Machines. drover removes it, or it would block their deletion.
    pub const RED_HAT: &str = "kubermatic.io/red-hat-subscription";
    /// Set by operating-system-manager on MachineDeployments. `drover migrate` removes it.
    pub const SYSTEM_MANAGER: &str = "kubermatic.io/cleanup-operating-system-configs";
}

pub mod tag {
    /// Reserved: a spec cannot set a tag that starts with it.
    pub const PREFIX: &str = "drover/";

    // EC2 tags
    /// The cluster tag, with the cluster's id as `NAME`. Its value is `owned`, unless the spec gives another.
    pub const CLUSTER_PREFIX: &str = "kubernetes.io/cluster/";
    /// The UID of the cluster's `kube-system` namespace. drover identifies its instances by this tag, since two
    /// clusters can have the same cluster id.
    pub const CLUSTER_UID: &str = "drover/cluster-uid";
    /// The MachineSet or standalone Machine that the instance was launched for.
    pub const OWNER: &str = "drover/owner";
    /// On a spot instance that has room for another tag: the client token of its launch.
    pub const LAUNCH: &str = "drover/launch";
    /// On an instance that was abandoned or quarantined, which `drover restore` leaves alone. You may set it too.
    pub const ABANDONED: &str = "drover/abandoned";
    /// The Machine's UID. Only on the instance, from shortly after its launch.
    pub const MACHINE_UID: &str = "Machine-UID";
    /// The Machine's name, unless the spec gives a `Name`. It is added together with `Machine-UID`.
    pub const NAME: &str = "Name";
    /// The older cluster tag, whose value is the id. drover reads it and does not add it.
    pub const LEGACY_CLUSTER: &str = "KubernetesCluster";
    /// On the resources that `drover aws bootstrap` created: the cluster's id. `drover aws teardown` deletes only
    /// resources with this tag.
    pub const MADE_FOR: &str = "drover/bootstrap";

    /// The cluster id that a tag names, if it is a cluster tag.
    pub fn cluster_id<'a>(key: &'a str, value: &'a str) -> Option<&'a str> {
        if key == LEGACY_CLUSTER { Some(value) } else { key.strip_prefix(CLUSTER_PREFIX) }
    }
}
