//! Every label, annotation, finalizer and tag name. All are part of drover's interface.
//!
//! `docs/reference.md` lists the entries of each `names!` table under their headings.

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

pub fn is_kubelet_setting(key: &str) -> bool {
    key.starts_with(KUBELET_CONFIG_PREFIX) || key.starts_with(KUBELET_FEATURE_GATE_PREFIX)
}

/// One entry of a table below, or of the table of pool annotations.
pub struct Name {
    pub heading: &'static str,
    pub spellings: &'static [&'static str],
    /// The lines of its doc comment.
    pub about: &'static str,
}

macro_rules! names {
    (@type $one:literal) => { &str };
    (@type [$first:literal, $second:literal]) => { [&str; 2] };
    (@spellings $one:literal) => { &[$one] };
    (@spellings $both:tt) => { &$both };
    ($($heading:literal { $($(#[doc = $about:literal])+ $name:ident = $value:tt;)+ })+) => {
        $($($(#[doc = $about])+ pub const $name: names!(@type $value) = $value;)+)+

        pub const ALL: &[super::Name] = &[$($(
            super::Name { heading: $heading, spellings: names!(@spellings $value), about: concat!($($about),+) },
        )+)+];
    };
}

/// Each table, with the name of its module.
pub fn all() -> impl Iterator<Item = (&'static str, &'static Name)> {
    let of_pools = super::pool_annotations::ALL.iter().map(|annotation| ("annotation", &annotation.name));
    let tables = [
        ("annotation", annotation::ALL),
        ("label", label::ALL),
        ("taint", taint::ALL),
        ("finalizer", finalizer::ALL),
        ("tag", tag::ALL),
    ];
    of_pools.chain(tables.into_iter().flat_map(|(module, names)| names.iter().map(move |name| (module, name))))
}

pub mod annotation {
    pub use crate::api::pool_annotations::keys::*;

    pub const PREFIX: &str = "drover/";

    names! {
        "Annotations for a pool" {
            /// The pool's minimum size for cluster-autoscaler. A new pool without `replicas` starts at this size.
            AUTOSCALER_MIN_SIZE = "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size";
            /// The pool's maximum size for cluster-autoscaler. If it is above 0, the pool counts as autoscaled.
            AUTOSCALER_MAX_SIZE = "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size";
            /// In `spec.template.metadata`: a new value replaces every node.
            FORCE_RESTART = "forceRestart";
        }
        "Annotations that you set on a Machine, Node or pod" {
            /// On a Machine: the next scale-down removes this Machine first.
            DELETE_MACHINE = "cluster.k8s.io/delete-machine";
            /// On a Machine: with any value but `false`, the pool launches a replacement and then removes this Machine.
            REPLACE = "drover/replace";
            /// On a Machine: `"true"` lets the Machine's deletion finish without terminating its instance or deleting
            /// its Node.
            ABANDON_INSTANCE = "drover/abandon-instance";
            /// On a Machine: its deletion waits before the drain, until you remove this annotation.
            PRE_DRAIN_HOOKS = ["pre-drain.hook.drover/", "pre-drain.delete.hook.machine.cluster.x-k8s.io/"];
            /// On a Machine: its deletion waits after the drain, until you remove this annotation.
            PRE_TERMINATE_HOOKS = ["pre-terminate.hook.drover/", "pre-terminate.delete.hook.machine.cluster.x-k8s.io/"];
            /// On a Machine: its node leaves its pool and is drained, and its instance is kept until you remove this
            /// annotation. The value is the reason. `drover node quarantine` sets it.
            QUARANTINE = "pre-terminate.hook.drover/quarantine";
            /// On a Machine: drover ignores the Machine while this annotation has a value.
            INITIALIZERS = "machine-controller.kubermatic.io/initializers";
            /// On a Node or one of its pods: `"true"` keeps drover from draining that Node, unless the cause is forced.
            /// A duration such as `4h` does so for that long after the pod's start or the Node's creation.
            DO_NOT_DISRUPT = ["drover/do-not-disrupt", "karpenter.sh/do-not-disrupt"];
            /// On a Node: drover does not drain the Node before it terminates the instance.
            SKIP_EVICTION = "kubermatic.io/skip-eviction";
        }
        "Annotations that drover sets" {
            /// On a Machine: drover has taken the Machine over, and need not search EC2 for an instance that another
            /// controller launched for it.
            MANAGED = "drover/managed";
            /// On a Machine: the provider ID of its instance, if `spec.providerID` already holds machine-controller's
            /// `kubermatic://` form.
            PROVIDER_ID = "drover/provider-id";
            /// On a Machine: EC2's notice that it will reclaim the instance.
            INTERRUPTED = "drover/interrupted";
            /// On a Machine: EC2 has scheduled maintenance for the instance, so the pool replaces the Machine as a
            /// rollout would.
            SCHEDULED_MAINTENANCE = "drover/scheduled-maintenance";
            /// On a Machine: why drover denied its kubelet's latest serving certificate. drover removes this annotation
            /// when it approves a later one.
            CERTIFICATE_DENIED = "drover/serving-certificate-denied";
            /// On a Machine: why it was quarantined, if `drover node release` of 0.2.0 has released it. drover only
            /// reads this.
            QUARANTINE_RELEASED = "drover/was-quarantined";
            /// On a MachineSet: when and why the health gate halted its rollout. `drover rollout resume` removes it.
            HALTED = "drover/halted";
            /// On a MachineSet: the start, the end and the outcome of its latest rollout, and what the health gate has
            /// found so far.
            ROLLOUT = "drover/rollout";
            /// On a MachineSet: the canary has passed, so the rollout may continue.
            CANARY_PASSED = "drover/canary-passed";
            /// On a MachineSet: `drover upgrade --now` has asked that its rollout wait for no window and no canary.
            URGENT = "drover/urgent";
            /// On a pool, while `drover restore` or `drover adopt` runs: the instances that must have Machines before drover
            /// scales the pool again.
            RESTORING = "drover/restoring";
            /// On a Node: its instance was abandoned or quarantined, so `drover restore` leaves it alone. You may set
            /// it too.
            ABANDONED = "drover/abandoned";
            /// On a Node: the cordon is drover's, so drover may uncordon the Node.
            CORDONED = "drover/cordoned";
            /// On a Node: the version of its runc, which the node itself writes.
            RUNC_VERSION = "drover/runc-version";
            /// In the pod template of a Deployment: identifies the drain during which `drover/surge-workloads`
            /// restarted the Deployment.
            RESTARTED_FOR = "drover/restarted-for";
            /// On a MachineDeployment and its MachineSets: the revision.
            REVISION = "machinedeployment.clusters.k8s.io/revision";
            /// On a MachineSet: the revision, under the name that cluster-autoscaler reads.
            AUTOSCALER_REVISION = "machinedeployment.clusters.x-k8s.io/revision";
            /// On a MachineSet: its earlier revisions.
            REVISION_HISTORY = "machinedeployment.clusters.k8s.io/revision-history";
            /// On a MachineSet: the MachineDeployment's `replicas` when the MachineSet was last scaled.
            DESIRED_REPLICAS = "machinedeployment.clusters.k8s.io/desired-replicas";
            /// On a MachineSet: `desired-replicas` plus `maxSurge`.
            MAX_REPLICAS = "machinedeployment.clusters.k8s.io/max-replicas";
            /// On a MachineSet: a hash of the template as drover wrote it, to detect changes by a webhook or an edit.
            TEMPLATE_DIGEST = "drover/template-digest";
            /// On a MachineSet: the counter from which its Machines' names are derived.
            NAMES_USED = "drover/names-used";
            /// On a MachineSet: the image, subnet, security groups, cluster id and date of the CA that drover looked up. Remove this
            /// annotation to have drover look them up again.
            PINNED = "drover/pinned";
            /// On a MachineSet: its spares for `drover/warm-replicas`, and why it lacks any.
            SPARES = "drover/spares";
            /// On an autoscaled MachineDeployment: describes a new node, so that cluster-autoscaler can scale the pool
            /// from zero.
            CAPACITY_PREFIX = "capacity.cluster-autoscaler.kubernetes.io/";
            /// On an autoscaled MachineDeployment: which of the capacity annotations were set by drover and not by you.
            FILLED_CAPACITY = "drover/filled-capacity";
            /// On an autoscaled MachineDeployment, briefly: when drover raised `replicas` again after a scale-down
            /// during a rollout, and which Machines cluster-autoscaler had marked for deletion.
            RESTORED_REPLICAS = "drover/restored-replicas";
            /// On the Nodes of an autoscaled pool, during a rollout: cluster-autoscaler must not remove them.
            SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
            /// On a node's first CertificateSigningRequest: the signature with which its instance proves its identity.
            IDENTITY_PROOF = "drover/identity-proof";
            /// On a Node: its Machine.
            MACHINE = "cluster.k8s.io/machine";
            /// On a Node: the labels, annotations and taints that were last applied.
            APPLIED_METADATA = "drover/applied-metadata";
            /// On an object that `drover install` wrote: the manifest that it last shipped. An upgrade compares the
            /// object with this to keep your edits.
            INSTALLED = "drover/installed";
            /// On a Deployment that drover has scaled to zero: its former replicas.
            STOPPED_REPLICAS = "drover/stopped-replicas";
            /// On a Machine, set by `drover migrate --back`: machine-controller's webhook allows one change of the
            /// spec, and then removes this annotation.
            ALLOW_SPEC_CHANGE = "kubermatic.io/bypass-no-spec-mutation-requirement";
        }
        "Names that drover only reads" {
            /// Annotation on a MachineDeployment: if it names a custom profile, drover warns that it ignores the
            /// profile, and `drover migrate` reports an obstacle.
            SYSTEM_PROFILE = "k8c.io/operating-system-profile";
            /// Annotation on a Node: a sign that its kubelet uses an external cloud provider.
            PROVIDED_NODE_IP = "alpha.kubernetes.io/provided-node-ip";
            /// Annotation on a Pod: marks a mirror pod, which a drain does not evict.
            MIRROR_POD = "kubernetes.io/config.mirror";
        }
    }
}

pub mod label {
    pub const SPOT_VALUE: &str = "aws-node-termination-handler";

    names! {
        "Labels and taints that drover sets" {
            /// Label on a MachineSet and its Machines: distinguishes them from the MachineDeployment's other
            /// MachineSets and Machines.
            TEMPLATE_HASH = "machine-template-hash";
            /// Label on a MachineSet: the name of its MachineDeployment. cluster-autoscaler uses it to detect a
            /// rollout, whatever its `CAPI_GROUP`.
            DEPLOYMENT_NAME = "cluster.x-k8s.io/deployment-name";
            /// Label on a Node: its Machine's UID.
            OWNED_BY = "machine-controller/owned-by";
            /// Label on a Node: the spec's `operatingSystem`.
            OPERATING_SYSTEM = "v1.machine-controller.kubermatic.io/operating-system";
            /// Label on a spot instance's Node, with the value `aws-node-termination-handler`.
            SPOT = "k8c.io/aws-spot";
            /// Label on a Node: the name of its MachineDeployment or standalone MachineSet, if the name has at most 63
            /// characters.
            POOL = "drover/pool";
            /// Label on a Node: `spot` or `on-demand`.
            CAPACITY_TYPE = "drover/capacity-type";
            /// Label and taint on what `drover selftest` creates.
            SELFTEST = "drover/selftest";
            /// Label on a Node that has been drained.
            EXCLUDE_FROM_LOAD_BALANCERS = "node.kubernetes.io/exclude-from-external-load-balancers";
            /// Label on drover's Secrets: `launches` or `token`.
            SECRET_ROLE = "drover/secret";
            /// A label that no object has. `drover migrate` disables a webhook by making the webhook's selector require
            /// this label.
            WEBHOOK_OFF = "drover/webhook-off";
        }
        "Names that drover only reads" {
            /// Label on a Machine: the Machine belongs to another controller, and drover ignores it.
            CONTROLLER = "machine.k8s.io/controller";
            /// Label on machine-controller's and operating-system-manager's Deployments: KubeOne manages them.
            KUBEONE_ADDON = "kubeone.io/addon";
            /// Label on a control-plane Node: drover does not copy this Node's security groups to new workers.
            CONTROL_PLANE = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
            /// Label on a Node: its name, by which a pod or a volume can be tied to it.
            HOSTNAME = "kubernetes.io/hostname";
            /// Label on a Node: a cloud provider has initialized the Node.
            INSTANCE_TYPE = ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
            /// Label on a Node: the cluster has an external cloud provider.
            ZONE_ID = "topology.k8s.aws/zone-id";
            /// Label on a Node: its region, which `drover init` uses if there is no pool yet.
            REGION = "topology.kubernetes.io/region";
            /// Label on a Node: its zone. drover tells cluster-autoscaler that a new node will have this label.
            ZONE = ["topology.kubernetes.io/zone", "topology.ebs.csi.aws.com/zone"];
        }
    }

    /// The value of the label `drover/capacity-type`.
    pub fn capacity_type(is_spot: bool) -> &'static str {
        if is_spot { "spot" } else { "on-demand" }
    }
}

pub mod taint {
    names! {
        "Labels and taints that drover sets" {
            /// Taint (`PreferNoSchedule`) on a Node that is due to be replaced.
            OUTDATED = "drover/outdated";
            /// Taint on a Node whose instance was terminated with volumes attached. Kubernetes then detaches them at
            /// once.
            OUT_OF_SERVICE = "node.kubernetes.io/out-of-service";
        }
        "Names that drover only reads" {
            /// Taint that Kubernetes puts on a cordoned Node. A pod that tolerates this taint can be recreated on the
            /// Node during a drain. drover does not evict the new pod.
            UNSCHEDULABLE = "node.kubernetes.io/unschedulable";
            /// Taint on a Node that the cloud controller has not initialized yet. The Node does not count as available.
            UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized";
        }
    }
}

pub mod finalizer {
    names! {
        "Finalizers" {
            /// On a Machine, until its instance is terminated.
            INSTANCE = "machine-delete-finalizer";
            /// On a Machine, until its Node is deleted.
            NODE = "machine-node-delete-finalizer";
            /// On a MachineSet, until its spares are terminated.
            SPARES = "drover/spares";
            /// On a MachineDeployment or MachineSet, so that it stays until its Machines have gone.
            FOREGROUND = "foregroundDeletion";
            /// Set by Kubernetes on a MachineSet that is deleted with `--cascade=orphan`. The pool waits until the
            /// Machines are orphaned.
            ORPHAN = "orphan";
            /// Set by machine-controller on RHEL Machines. drover removes it, or it would block their deletion.
            RED_HAT = "kubermatic.io/red-hat-subscription";
            /// Set by operating-system-manager on MachineDeployments. `drover migrate` removes it.
            SYSTEM_MANAGER = "kubermatic.io/cleanup-operating-system-configs";
        }
    }
}

pub mod tag {
    /// Reserved: a spec cannot set a tag that starts with it.
    pub const PREFIX: &str = "drover/";

    names! {
        "EC2 tags" {
            /// The cluster tag, with the cluster's id as `NAME`. Its value is `owned`, unless the spec gives another.
            CLUSTER_PREFIX = "kubernetes.io/cluster/";
            /// The UID of the cluster's `kube-system` namespace. drover identifies its instances by this tag, since two
            /// clusters can have the same cluster id.
            CLUSTER_UID = "drover/cluster-uid";
            /// The MachineSet or standalone Machine that the instance was launched for. An adopted instance has none.
            OWNER = "drover/owner";
            /// On a spot instance that has room for another tag: the client token of its launch.
            LAUNCH = "drover/launch";
            /// On a spare, until it is started: its MachineSet.
            WARM = "drover/warm";
            /// On an instance that was abandoned or quarantined, which `drover restore` leaves alone. You may set it
            /// too.
            ABANDONED = "drover/abandoned";
            /// The Machine's UID. Only on the instance, from shortly after its launch.
            MACHINE_UID = "Machine-UID";
            /// The Machine's name, unless the spec gives a `Name`. It is added together with `Machine-UID`.
            NAME = "Name";
            /// The older cluster tag, whose value is the id. drover reads it and does not add it.
            LEGACY_CLUSTER = "KubernetesCluster";
            /// On the resources that `drover aws bootstrap` created: the cluster's id. `drover aws teardown` deletes
            /// only resources with this tag.
            MADE_FOR = "drover/bootstrap";
        }
    }

    /// The cluster id that a tag names, if it is a cluster tag.
    pub fn cluster_id<'a>(key: &'a str, value: &'a str) -> Option<&'a str> {
        if key == LEGACY_CLUSTER { Some(value) } else { key.strip_prefix(CLUSTER_PREFIX) }
    }
}
