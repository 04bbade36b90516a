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
    registry: Registry,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
        registry.register(name, help, metric.clone());
        metric
    }
    let mut registry = Registry::with_prefix("drover");
    let r = &mut registry;
    let short: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 9));
    let long = Histogram::new(exponential_buckets(10.0, 2.0, 8));
    Metrics {
        leader: add(r, "leader", "1 while this process is the one that acts", Gauge::default()),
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
