//! The `drover/...` annotations that an admin writes on a pool. Each is one row of the table below, which gives it its
//! name, its field in [`Policy`], its parser, its schema and its entry in the reference.

mod formats;

use std::time::Duration;

pub(super) use self::formats::Timeout;
pub use self::formats::{Canary, DeletePolicy, InPlace, RepairCondition, Syntax};
use self::{Trait::*, formats::*};
use super::{names::Name, window::Window};

pub struct PoolAnnotation {
    pub key: &'static str,
    pub name: Name,
    pub syntax: Syntax,
    pub traits: &'static [Trait],
}

#[derive(PartialEq)]
pub enum Trait {
    /// Machines get a copy, because their own decisions need it, also once the pool is gone.
    Inherited,
    /// It also works on a single Machine.
    OnMachine,
    /// It slows a drain or a rollout down, so `drover migrate --back` warns that upstream ignores it.
    Safeguard,
}

pub fn keys_with(wanted: Trait) -> impl Iterator<Item = &'static str> {
    ALL.iter().filter(move |it| it.traits.contains(&wanted)).map(|it| it.key)
}

macro_rules! table {
    ($($(#[doc = $about:literal])+ $name:ident = $key:literal, $vis:vis $field:ident: $type:ty = $format:ident, $traits:expr;)+) => {
        pub mod keys { $($(#[doc = $about])+ pub const $name: &str = $key;)+ }

        pub const ALL: &[PoolAnnotation] = &[$(PoolAnnotation {
            key: $key,
            name: Name { heading: "Annotations for a pool", spellings: &[$key], about: concat!($($about),+) },
            syntax: $format.syntax,
            traits: &$traits,
        },)+];

        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Policy {
            $($vis $field: $type,)+
            /// Whether cluster-autoscaler manages the pool.
            pub is_autoscaled: bool,
        }

        impl Policy {
            /// `None` if the table lacks the key.
            pub(super) fn set(&mut self, key: &str, text: &str) -> Option<Result<(), String>> {
                match key {
                    $($key => Some($format.read(text, &mut self.$field)),)+
                    _ => None,
                }
            }
        }
    };
}

table! {
    /// Which healthy Machines a scale-down removes first: `Random`, `Newest` or `Oldest`. Default: those with the fewest pods.
    DELETE_POLICY = "drover/delete-policy", pub delete_policy: Option<DeletePolicy> = DELETE_POLICIES, [];
    /// How long do-not-disrupt may hold a drain back, and how long the drain may then take before disruption budgets are
    /// overridden. Each pod still gets its grace period. Default: `--skip-eviction-after`, else never. You can also set
    /// this on a Machine.
    DRAIN_TIMEOUT = "drover/drain-timeout", pub(super) drain_timeout: Timeout = TIMEOUT, [Inherited, OnMachine, Safeguard];
    /// `"true"` keeps the pool's nodes running if its namespace is deleted. From Kubernetes 1.30, the admission policy
    /// in `manifests/protect.yaml` also refuses to delete the pool. That policy does not cover the pool's MachineSets
    /// or Machines.
    PROTECT = "drover/protect", pub is_protected: bool = FLAG, [Inherited];
    /// `"true"` applies changes of Node labels, annotations, taints and EC2 tags to the running nodes, instead of
    /// replacing them. `all` does so for the versions and settings of the kubelet, containerd and runc too. A new
    /// `NoExecute` taint still replaces them.
    IN_PLACE = "drover/in-place", pub in_place: InPlace = IN_PLACE_MODES, [];
    /// `auto` rolls a pool that names no `ami` to each newer image, within `drover/rollout-window`, or else within
    /// `drover/maintenance-window`. Default: `manual`.
    IMAGE_UPDATES = "drover/image-updates", pub updates_image: bool = IMAGE_MODES, [];
    /// `EnsureExists` (the default) keeps your edits of a Node's labels, annotations and taints; `Reconcile` undoes
    /// them. You can also set this on a Machine.
    NODE_METADATA = "drover/node-metadata", pub reconcile_node_metadata: bool = METADATA_MODES, [Inherited, OnMachine];
    /// How long a node may be unhealthy before it is replaced, or `never`. Default: 15m. With a written duration, an
    /// instance that somebody stopped is replaced too. See also `drover/local-volumes`.
    REPAIR_AFTER = "drover/repair-after", pub(super) repair_after: Timeout = TIMEOUT, [];
    /// Node conditions that also make a node unhealthy for `drover/repair-after`, separated by commas. Write
    /// `TYPE=STATUS`, or `TYPE` for `TYPE=True`: `KernelDeadlock,StorageReady=False`.
    REPAIR_CONDITIONS = "drover/repair-conditions", pub repair_conditions: Vec<RepairCondition> = CONDITIONS, [];
    /// How old a node may get before it is replaced. Default: never.
    MAX_AGE = "drover/max-age", pub max_age: Option<Duration> = PERIOD, [];
    /// When `drover/max-age` may start replacements: `Sat,Sun 02:00-06:00`, `Mon-Fri 22:00-04:00 Europe/Berlin`. With no
    /// time zone it is UTC. Default: always.
    MAINTENANCE_WINDOW = "drover/maintenance-window", pub maintenance_window: Option<Window> = WINDOW, [];
    /// How long pods may fail on a rollout's new nodes before the rollout halts and moves them back to the old ones.
    /// `never` or `0` turns the gate off. Default: `--health-gate`, else 10m.
    HEALTH_GATE = "drover/health-gate", pub(super) health_gate: Option<Duration> = GATE, [Inherited, Safeguard];
    /// A rollout replaces one node first, and watches that node's workloads for this long before it continues. With
    /// `manual`, it waits for `drover rollout resume`.
    CANARY = "drover/canary", pub canary: Option<Canary> = CANARY_LENGTH, [Safeguard];
    /// When a rollout may start to replace a node, written like `drover/maintenance-window`. Default: always.
    ROLLOUT_WINDOW = "drover/rollout-window", pub rollout_window: Option<Window> = WINDOW, [Safeguard];
    /// The pools in the same namespace whose rollouts must finish before this pool's starts, separated by commas.
    ROLL_AFTER = "drover/roll-after", pub roll_after: Vec<String> = POOL_NAMES, [Safeguard];
    /// `"true"` makes a rollout keep a Deployment's last Ready pod until another is Ready. A Deployment with one replica
    /// is restarted for that.
    SURGE_WORKLOADS = "drover/surge-workloads", pub surge_workloads: bool = FLAG, [Inherited, OnMachine, Safeguard];
    /// `keep` (the default) stops drover from choosing to remove a node that holds a bound local PersistentVolume.
    /// `disposable` says that the data may go with the node.
    LOCAL_VOLUMES = "drover/local-volumes", pub has_disposable_volumes: bool = VOLUME_MODES, [];
    /// Taint keys, separated by commas. A node does not count as available while it has one of these taints, or one
    /// whose key ends in `/agent-not-ready`. You can also set this on a Machine.
    STARTUP_TAINTS = "drover/startup-taints", pub(super) startup_taints: Vec<String> = TAINT_KEYS, [Inherited, OnMachine];
    /// How long drover waits between excluding a node from load balancers and terminating it. Default: 30s if the
    /// cluster has a LoadBalancer or NodePort Service, else 0. You can also set this on a Machine.
    TERMINATION_DELAY = "drover/termination-delay", pub termination_delay: Option<Duration> = DURATION, [Inherited, OnMachine];
    /// Zones, separated by commas. The pool replaces its nodes in these zones, and launches none there. `drover zone`
    /// sets it.
    EVACUATE_ZONES = "drover/evacuate-zones", pub evacuated_zones: Vec<String> = ZONES, [];
    /// How long a spot pool keeps a node that fell back to on demand or to another type, before it tries to replace
    /// that node with a spot instance of the preferred type. Default: never.
    RETURN_TO_SPOT = "drover/return-to-spot", pub return_to_spot: Option<Duration> = PERIOD, [];
    /// How many stopped instances the pool keeps with its software and `prePullImages`, to start when it needs a node.
    /// From 0, the default, to 100.
    WARM_REPLICAS = "drover/warm-replicas", pub warm_replicas: usize = SPARE_COUNT, [];
    /// `"true"` allows a kubelet newer than the API server. You can also set this on a Machine.
    ALLOW_NEWER_KUBELET = "drover/allow-newer-kubelet", pub allow_newer_kubelet: bool = FLAG, [Inherited, OnMachine];
}

#[test]
fn the_parser_agrees_with_each_syntax() {
    let is_valid = |key, text| Policy::default().set(key, text) == Some(Ok(()));
    for PoolAnnotation { key, syntax, .. } in ALL {
        assert!(syntax.examples().iter().all(|example| is_valid(key, example)) && !is_valid(key, "?!"), "{key}");
    }
}
