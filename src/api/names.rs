//! Every label, annotation, finalizer and tag name. All are part of drover's interface.

pub const GROUP: &str = "cluster.k8s.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "cluster.k8s.io/v1alpha1";

/// Holds bootstrap tokens, which Kubernetes accepts nowhere else, and launch records.
pub const SYSTEM_NAMESPACE: &str = "kube-system";
/// Upstream's Lease, so that the two controllers never act together.
pub const LEASE: &str = "machine-controller";
pub const DEPLOYMENT: &str = "drover";
/// Holds the files and passwords that `drover migrate` has carried over.
pub const MIGRATED_SECRET: &str = "drover-migrated";
pub const BOOTSTRAP_GROUP: &str = "system:bootstrappers:drover";

pub const KUBELET_CONFIG_PREFIX: &str = "v1.kubelet-config.machine-controller.kubermatic.io/";
pub const KUBELET_FEATURE_GATE_PREFIX: &str = "v1.kubelet-featuregates.machine-controller.kubermatic.io/";

pub mod finalizer {
    pub const INSTANCE: &str = "machine-delete-finalizer";
    pub const NODE: &str = "machine-node-delete-finalizer";
    /// Upstream's, on RHEL Machines. Nothing else would ever remove it.
    pub const SUBSCRIPTION: &str = "kubermatic.io/red-hat-subscription";
    pub const FOREGROUND: &str = "foregroundDeletion";
    pub const SYSTEM_MANAGER: &str = "kubermatic.io/cleanup-operating-system-configs";
    pub const RED_HAT: &str = "kubermatic.io/red-hat-subscription";
}

pub mod label {
    pub const TEMPLATE_HASH: &str = "machine-template-hash";
    /// Hands a Machine to another controller.
    pub const CONTROLLER: &str = "machine.k8s.io/controller";
    pub const OWNED_BY: &str = "machine-controller/owned-by";
    pub const OPERATING_SYSTEM: &str = "v1.machine-controller.kubermatic.io/operating-system";
    pub const SPOT: &str = "k8c.io/aws-spot";
    pub const SPOT_VALUE: &str = "aws-node-termination-handler";
    /// On drover's Secrets: `launches` or `token`.
    pub const SECRET_ROLE: &str = "drover/secret";
    /// Nothing has it. A webhook that selects it is switched off.
    pub const WEBHOOK_OFF: &str = "drover/webhook-off";
    pub const KUBEONE_ADDON: &str = "kubeone.io/addon";

    pub const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
    /// cluster-autoscaler finds a rollout by this and by `AUTOSCALER_REVISION`, whatever its CAPI_GROUP.
    pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";

    pub const CONTROL_PLANE: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
    pub const INSTANCE_TYPE: [&str; 2] = ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
    pub const ZONE_ID: &str = "topology.k8s.aws/zone-id";
}

pub mod taint {
    pub const OUTDATED: &str = "drover/outdated";
    pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
    pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
}

pub mod annotation {
    pub const PREFIX: &str = "drover/";

    // Pool policy, set by admins.
    pub const DELETE_POLICY: &str = "drover/delete-policy";
    pub const DRAIN_TIMEOUT: &str = "drover/drain-timeout";
    pub const PROTECT: &str = "drover/protect";
    pub const IN_PLACE: &str = "drover/in-place";
    pub const NODE_METADATA: &str = "drover/node-metadata";
    pub const REPAIR_AFTER: &str = "drover/repair-after";
    pub const MAX_AGE: &str = "drover/max-age";
    pub const MAINTENANCE_WINDOW: &str = "drover/maintenance-window";
    pub const ALLOW_NEWER_KUBELET: &str = "drover/allow-newer-kubelet";
    pub const AUTOSCALER_MAX_SIZE: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size";
    pub const AUTOSCALER_MIN_SIZE: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size";

    // On a Machine, set by admins and other controllers.
    pub const DELETE_MACHINE: &str = "cluster.k8s.io/delete-machine";
    pub const INITIALIZERS: &str = "machine-controller.kubermatic.io/initializers";
    /// Replace this Machine, the replacement first. Repair sets it too.
    pub const REPLACE: &str = "drover/replace";
    pub const ABANDON_INSTANCE: &str = "drover/abandon-instance";
    pub const PRE_DRAIN_HOOKS: [&str; 2] =
        ["pre-drain.hook.drover/", "pre-drain.delete.hook.machine.cluster.x-k8s.io/"];
    pub const PRE_TERMINATE_HOOKS: [&str; 2] =
        ["pre-terminate.hook.drover/", "pre-terminate.delete.hook.machine.cluster.x-k8s.io/"];

    // On a Machine, set by drover.
    /// No other controller has launched anything for this Machine that drover does not know of.
    pub const MANAGED: &str = "drover/managed";
    /// The instance of a Machine whose `spec.providerID` is taken by upstream's `kubermatic://` form.
    pub const PROVIDER_ID: &str = "drover/provider-id";
    pub const INTERRUPTED: &str = "drover/interrupted";

    // On a MachineDeployment or MachineSet, set by drover.
    pub const REVISION: &str = "machinedeployment.clusters.k8s.io/revision";
    pub const REVISION_HISTORY: &str = "machinedeployment.clusters.k8s.io/revision-history";
    pub const DESIRED_REPLICAS: &str = "machinedeployment.clusters.k8s.io/desired-replicas";
    pub const MAX_REPLICAS: &str = "machinedeployment.clusters.k8s.io/max-replicas";
    pub const AUTOSCALER_REVISION: &str = "machinedeployment.clusters.x-k8s.io/revision";
    pub const CAPACITY_PREFIX: &str = "capacity.cluster-autoscaler.kubernetes.io/";
    /// The capacity annotations that drover set, as opposed to the admin.
    pub const FILLED_CAPACITY: &str = "drover/filled-capacity";
    pub const NAMES_USED: &str = "drover/names-used";
    pub const PINNED: &str = "drover/pinned";

    // On a Node.
    pub const MACHINE: &str = "cluster.k8s.io/machine";
    pub const SKIP_EVICTION: &str = "kubermatic.io/skip-eviction";
    pub const APPLIED_METADATA: &str = "drover/applied-metadata";

    // On the objects of the install, and on upstream's.
    /// The object as drover last shipped it, by which an upgrade tells an admin's edits.
    pub const INSTALLED: &str = "drover/installed";
    /// The replicas of a Deployment that drover has scaled to zero.
    pub const STOPPED_REPLICAS: &str = "drover/stopped-replicas";
    pub const SYSTEM_PROFILE: &str = "k8c.io/operating-system-profile";

    pub const MIRROR_POD: &str = "kubernetes.io/config.mirror";
}

pub mod tag {
    pub const NAME: &str = "Name";
    pub const MACHINE_UID: &str = "Machine-UID";
    pub const CLUSTER_PREFIX: &str = "kubernetes.io/cluster/";
    pub const LEGACY_CLUSTER: &str = "KubernetesCluster";
    /// Reserved: a spec cannot set a tag that starts with it.
    pub const PREFIX: &str = "drover/";
    /// The UID of the cluster's `kube-system` namespace. Unlike a cluster id, two clusters cannot share it.
    pub const CLUSTER_UID: &str = "drover/cluster-uid";
    /// The MachineSet or lone Machine that the launch was for.
    pub const OWNER: &str = "drover/owner";

    /// The cluster id that a tag names, if it is a cluster tag.
    pub fn cluster_id<'a>(key: &'a str, value: &'a str) -> Option<&'a str> {
        if key == LEGACY_CLUSTER { Some(value) } else { key.strip_prefix(CLUSTER_PREFIX) }
    }
}
