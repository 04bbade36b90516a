//! Prometheus metrics. Their names and labels are part of drover's interface.

use std::sync::LazyLock;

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
    pub machines: Family<Labels, Gauge>,
    pub deployment_replicas: Family<Labels, Gauge>,
    pub deployment_stuck: Family<Labels, Gauge>,
    pub open_launches: Gauge,
    pub orphans: Gauge,
    pub upstream: Upstream,
    registry: Registry,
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

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn long_times() -> Histogram {
    Histogram::new(exponential_buckets(10.0, 2.0, 8))
}

impl Upstream {
    fn register(registry: &mut Registry, leader: &Gauge, join_seconds: &Histogram) -> Self {
        let replicas = ["replicas", "available_replicas", "ready_replicas", "updated_replicas"]
            .map(|count| add(registry, &format!("machine_deployment_{count}"), "From the status", Family::default()));
        let r = registry.sub_registry_with_prefix("machine_controller");
        add(r, "workers", "The same as drover_leader", leader.clone());
        add(r, "provisioning_time_seconds", "The same as drover_machine_join_seconds", join_seconds.clone());
        Self {
            errors: add(r, "errors", "Failed reconciles and AWS calls", Counter::default()),
            leave_seconds: add(r, "deprovisioning_time_seconds", "Time to delete a Machine", long_times()),
            machines_total: add(r, "machines_total", "Machines", Gauge::default()),
            machines: add(r, "machines", "Machines by what they run and where", Family::default()),
            created: add(r, "machine_created", "When a Machine was created", Family::default()),
            deleted: add(r, "machine_deleted", "When a Machine's deletion began", Family::default()),
            instances: add(r, "aws_instances_for_machine", "1 if a Machine has an instance", Family::default()),
            replicas,
        }
    }
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let mut registry = Registry::default();
    let (leader, long) = (Gauge::default(), long_times());
    let upstream = Upstream::register(&mut registry, &leader, &long);
    let r = registry.sub_registry_with_prefix("drover");
    let short: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 9));
    Metrics {
        leader: add(r, "leader", "1 while this process is the one that acts", leader),
        reconciles: add(r, "reconciles", "Reconciles by controller and result", Family::default()),
        reconcile_seconds: add(
            r,
            "reconcile_duration_seconds",
            "Time per reconcile",
            Family::new_with_constructor(short),
        ),
        aws_calls: add(r, "aws_calls", "AWS calls by action and result", Family::default()),
        api_writes: add(r, "api_writes", "Writes to the API server by kind and method", Family::default()),
        certificates: add(r, "certificate_requests", "Certificate requests by verdict", Family::default()),
        join_seconds: add(r, "machine_join_seconds", "Time from a Machine's creation to its Node", long),
        machines: add(r, "machines", "Machines by phase", Family::default()),
        deployment_replicas: add(
            r,
            "deployment_replicas",
            "A MachineDeployment's Machines by state",
            Family::default(),
        ),
        deployment_stuck: add(r, "deployment_stuck", "1 while a MachineDeployment needs an admin", Family::default()),
        open_launches: add(r, "open_launches", "Launches whose outcome is not yet settled", Gauge::default()),
        orphans: add(r, "orphaned_instances", "This cluster's instances that no Machine claims", Gauge::default()),
        upstream,
        registry,
    }
});

impl Metrics {
    pub fn render(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode(&mut text, &self.registry)?;
        Ok(text)
    }
}
