//! Prometheus metrics. Their names and labels are part of drover's interface.

use std::sync::{LazyLock, atomic::AtomicU64};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

pub type Labels = Vec<(&'static str, String)>;

pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
}

pub struct Metrics {
    pub leader: Gauge,
    pub reconciles: Family<Labels, Counter>,
    pub reconcile_seconds: Family<Labels, Histogram, fn() -> Histogram>,
    pub aws_calls: Family<Labels, Counter>,
    pub api_writes: Family<Labels, Counter>,
    pub certificates: Family<Labels, Counter>,
    pub join_seconds: Histogram,
    pub launch_to_node_seconds: Histogram,
    pub node_to_available_seconds: Histogram,
    pub machines: Family<Labels, Gauge>,
    pub deployment_replicas: Family<Labels, Gauge>,
    pub deployment_stuck: Family<Labels, Gauge>,
    pub deployment_fallbacks: Family<Labels, Gauge>,
    pub deployment_cost: Family<Labels, Gauge<f64, AtomicU64>>,
    pub deployment_machines: Family<Labels, Gauge>,
    pub rollout_machines: Family<Labels, Gauge>,
    pub rollout_started: Family<Labels, Gauge>,
    pub nodes_removed: Family<Labels, Counter>,
    pub machine_launched: Family<Labels, Gauge>,
    pub image_created: Family<Labels, Gauge>,
    pub open_launches: Gauge,
    pub orphans: Gauge,
    pub upstream: Upstream,
    catalogue: Catalogue,
}

/// machine-controller's metrics, so that alerts written for it keep working.
pub struct Upstream {
    pub errors: Counter,
    pub leave_seconds: Histogram,
    pub machines_total: Gauge,
    pub machines: Family<Labels, Gauge>,
    pub created: Family<Labels, Gauge>,
    pub deleted: Family<Labels, Gauge>,
    pub instances: Family<Labels, Gauge>,
    /// In all, available, ready and updated.
    pub replicas: [Family<Labels, Gauge>; 4],
}

#[derive(Default)]
struct Catalogue {
    registry: Registry,
    /// Name, type and help. The registry itself shows no family until that has a value.
    entries: Vec<[String; 3]>,
}

impl Catalogue {
    /// The help names the labels. A counter's name gets `_total`.
    fn add<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.entries.push([name, metric.metric_type().as_str(), help].map(str::to_owned));
        self.registry.register(name, help, metric.clone());
        metric
    }

    fn plain<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.add(name, help, M::default())
    }
}

fn long_times() -> Histogram {
    Histogram::new(exponential_buckets(10.0, 2.0, 8))
}

fn startup_times() -> Histogram {
    Histogram::new([2.0, 5.0, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 90.0, 120.0, 180.0, 300.0, 600.0])
}

impl Upstream {
    fn register(all: &mut Catalogue, leader: &Gauge, join_seconds: &Histogram) -> Self {
        all.add("machine_controller_workers", "The same as drover_leader", leader.clone());
        all.add(
            "machine_controller_provisioning_time_seconds",
            "The same as drover_machine_join_seconds",
            join_seconds.clone(),
        );
        Self {
            leave_seconds: all.add(
                "machine_controller_deprovisioning_time_seconds",
                "Time to delete a Machine",
                long_times(),
            ),
            errors: all.plain("machine_controller_errors", "Failed reconciles and AWS calls"),
            machines_total: all.plain("machine_controller_machines_total", "All Machines"),
            machines: all.plain(
                "machine_controller_machines",
                "Machines, by kubelet_version, provider, os, size, region, az and ami",
            ),
            created: all.plain("machine_controller_machine_created", "When a Machine was created, by machine"),
            deleted: all.plain("machine_controller_machine_deleted", "When a Machine's deletion began, by machine"),
            instances: all
                .plain("machine_controller_aws_instances_for_machine", "1 if a Machine has an instance, by machine"),
            replicas: ["replicas", "available_replicas", "ready_replicas", "updated_replicas"].map(|count| {
                all.plain(
                    &format!("machine_deployment_{count}"),
                    "The count of this name in a MachineDeployment's status, by namespace and name",
                )
            }),
        }
    }
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let mut all = Catalogue::default();
    let leader = all.plain("drover_leader", "1 in the leader. Only the leader reports on Machines and pools");
    let join_seconds =
        all.add("drover_machine_join_seconds", "Time from a Machine's creation until its Node registers", long_times());
    let short_times: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 9));
    Metrics {
        machines: all.plain("drover_machines", "Machines, by phase"),
        deployment_replicas: all.plain(
            "drover_deployment_replicas",
            "A MachineDeployment's Machines, by namespace, name and state (desired, current, updated, ready or \
             available)",
        ),
        deployment_stuck: all.plain(
            "drover_deployment_stuck",
            "1 while a MachineDeployment's Progressing condition is False, by namespace, name and reason",
        ),
        deployment_cost: all.plain(
            "drover_deployment_hourly_cost_dollars",
            "The list price of a MachineDeployment's nodes, by namespace and name. It is absent while it is unknown",
        ),
        deployment_fallbacks: all.plain(
            "drover_deployment_fallback_replicas",
            "A MachineDeployment's Machines that fell back to on demand or to another type, by namespace and name",
        ),
        deployment_machines: all.plain(
            "drover_deployment_machines",
            "A MachineDeployment's Machines that have an instance, by namespace, name, zone and capacity_type",
        ),
        rollout_machines: all.plain(
            "drover_deployment_rollout_machines",
            "The Machines that the current rollout replaces, by namespace, name and state (total or remaining)",
        ),
        rollout_started: all.plain(
            "drover_deployment_rollout_start_time_seconds",
            "When the current rollout began, by namespace and name",
        ),
        nodes_removed: all.plain("drover_nodes_removed", "Removed nodes, by cause, as `drover node history` gives it"),
        machine_launched: all.plain(
            "drover_machine_launch_time_seconds",
            "When a Machine's instance was launched, by namespace, name, deployment, image, instance_type and capacity_type",
        ),
        image_created: all.plain("drover_image_creation_time_seconds", "When an image that is in use was created, by image"),
        launch_to_node_seconds: all.add(
            "drover_machine_launch_to_node_seconds",
            "Time from an instance's launch until its Node registers",
            startup_times(),
        ),
        node_to_available_seconds: all.add(
            "drover_machine_node_to_available_seconds",
            "Time from a Node's creation until it is first available",
            startup_times(),
        ),
        open_launches: all.plain("drover_open_launches", "Launches that drover has begun and not yet finished"),
        orphans: all.plain("drover_orphaned_instances", "This cluster's instances that no Machine claims"),
        aws_calls: all
            .plain("drover_aws_calls", "AWS calls, by action and result (success, refused, throttled or unanswered)"),
        api_writes: all.plain("drover_api_writes", "Writes to the API server, by kind and method"),
        certificates: all.plain("drover_certificate_requests", "Certificate requests, by verdict (approved or denied)"),
        reconciles: all.plain("drover_reconciles", "Reconciles, by controller and result (success, conflict or error)"),
        reconcile_seconds: all.add(
            "drover_reconcile_duration_seconds",
            "Time per reconcile, by controller",
            Family::new_with_constructor(short_times),
        ),
        upstream: Upstream::register(&mut all, &leader, &join_seconds),
        leader,
        join_seconds,
        catalogue: all,
    }
});

impl Metrics {
    pub fn render(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode(&mut text, &self.catalogue.registry)?;
        Ok(text)
    }

    pub fn entries(&self) -> &[[String; 3]] {
        &self.catalogue.entries
    }
}
