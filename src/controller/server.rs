//! The health and metrics endpoints.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use parking_lot::Mutex;

use crate::{
    api::{
        machine::Machine,
        status::{condition, phase},
    },
    cluster::{cache::Cache, contact::Contact},
    plan::snapshot::Snapshot,
    process::metrics::{METRICS, labels},
};

#[derive(Default)]
pub struct Health {
    pub(super) contact: Arc<Contact>,
    pub(super) is_standing_by: AtomicBool,
    /// The leader's cache, from the moment that it is whole.
    cache: Mutex<Weak<Cache>>,
}

/// Marks the process as leader until it is dropped.
pub(super) struct Leading<'a>(&'a Health);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        *self.0.cache.lock() = Weak::new();
    }
}

impl Health {
    pub(super) fn lead(&self, cache: &Arc<Cache>) -> Leading<'_> {
        *self.cache.lock() = Arc::downgrade(cache);
        Leading(self)
    }
}

pub fn probes(health: Arc<Health>) -> Router {
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness)).with_state(health)
}

pub fn metrics(health: Arc<Health>) -> Router {
    Router::new().route("/metrics", get(scrape)).with_state(health)
}

/// A standby is ready too, or its Deployment could never roll.
async fn readiness(State(health): State<Arc<Health>>) -> (StatusCode, &'static str) {
    if !health.contact.is_in_sight() {
        (StatusCode::SERVICE_UNAVAILABLE, "cannot reach the API server\n")
    } else if health.cache.lock().strong_count() > 0 || health.is_standing_by.load(Ordering::Relaxed) {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "starting; the log says what it waits for\n")
    }
}

async fn scrape(State(health): State<Arc<Health>>) -> Result<impl IntoResponse, StatusCode> {
    // Held throughout, so that one scrape does not clear the gauges under another.
    let leader = health.cache.lock();
    let upstream = &METRICS.upstream;
    let own = [&METRICS.machines, &METRICS.deployment_replicas, &METRICS.deployment_stuck];
    let inherited = [&upstream.machines, &upstream.created, &upstream.deleted, &upstream.instances];
    own.into_iter().chain(inherited).chain(&upstream.replicas).for_each(|family| family.clear());
    upstream.machines_total.set(0);
    METRICS.open_launches.set(0);
    let cache = leader.upgrade();
    METRICS.leader.set(cache.is_some().into());
    match cache {
        Some(cache) => cache.read(measure_fleet),
        None => drop(METRICS.orphans.set(0)),
    }
    let text = METRICS.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

fn measure_fleet(snapshot: &Snapshot) {
    for phase in [phase::PENDING, phase::PROVISIONING, phase::RUNNING, phase::DELETING, phase::FAILED] {
        let count = snapshot.machines.all().filter(|machine| machine.status.phase == phase).count();
        METRICS.machines.get_or_create(&labels([("phase", phase)])).set(count.try_into().unwrap_or(i64::MAX));
    }
    snapshot.machines.all().for_each(|machine| measure_as_upstream(machine));
    for _ in snapshot.records.all().flat_map(|record| &record.launches) {
        METRICS.open_launches.inc();
    }
    for deployment in snapshot.deployments.all() {
        let (namespace, name) =
            (("namespace", deployment.meta.key.namespace.as_str()), ("name", deployment.meta.name()));
        let status = &deployment.status;
        let counts = [
            ("desired", deployment.spec.replicas.unwrap_or(0)),
            ("current", status.replicas),
            ("updated", status.updated_replicas),
            ("ready", status.ready_replicas),
            ("available", status.available_replicas),
        ];
        for (state, count) in counts {
            METRICS.deployment_replicas.get_or_create(&labels([namespace, name, ("state", state)])).set(count.into());
        }
        let counts = [status.replicas, status.available_replicas, status.ready_replicas, status.updated_replicas];
        for (family, count) in METRICS.upstream.replicas.iter().zip(counts) {
            family.get_or_create(&labels([name, namespace])).set(count.into());
        }
        if let Some(stuck) = status.conditions.get(condition::PROGRESSING).filter(|progress| !progress.holds()) {
            METRICS.deployment_stuck.get_or_create(&labels([namespace, name, ("reason", &stuck.reason)])).set(1);
        }
    }
}

fn measure_as_upstream(machine: &Machine) {
    let (upstream, provider) = (&METRICS.upstream, &machine.spec.provider);
    let instance = &provider.instance;
    let launched_type = machine.status.instance.as_ref().map(|launched| &launched.instance_type);
    let kind = labels([
        ("kubelet_version", &machine.spec.kubelet.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("provider", "aws"),
        ("os", provider.system.map_or("", |system| system.name())),
        ("size", launched_type.or(instance.instance_types.first()).map_or("", String::as_str)),
        ("region", &instance.region),
        ("az", machine.zone().or(instance.zone.as_deref()).unwrap_or_default()),
        ("ami", instance.image.as_deref().unwrap_or_default()),
    ]);
    upstream.machines.get_or_create(&kind).inc();
    upstream.machines_total.inc();
    let name = labels([("machine", machine.meta.name())]);
    upstream.created.get_or_create(&name).set(machine.meta.created.0);
    if let Some(deleted) = machine.meta.deleted {
        upstream.deleted.get_or_create(&name).set(deleted.0);
    }
    let has_instance = machine.instance_id().is_some() && !machine.has_failed();
    upstream.instances.get_or_create(&labels([("machine", &machine.meta.key.to_string())])).set(has_instance.into());
}
