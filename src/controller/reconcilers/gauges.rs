//! The metrics that describe the fleet. They are taken from the cache at each scrape.

use crate::{
    api::{
        machine::Machine,
        status::{condition, phase},
    },
    kube::cache::Cache,
    plan::{pool::causes::CAUSES, snapshot::Snapshot},
    process::metrics::{METRICS, labels},
};

/// `cache` is the leader's. A standby reports no fleet.
pub fn measure(cache: Option<&Cache>) {
    let upstream = &METRICS.upstream;
    let own = [
        &METRICS.machines,
        &METRICS.deployment_replicas,
        &METRICS.deployment_stuck,
        &METRICS.deployment_fallbacks,
        &METRICS.deployment_machines,
        &METRICS.rollout_machines,
        &METRICS.rollout_started,
        &METRICS.machine_launched,
        &METRICS.image_created,
    ];
    let inherited = [&upstream.machines, &upstream.created, &upstream.deleted, &upstream.instances];
    own.into_iter().chain(inherited).chain(&upstream.replicas).for_each(|family| family.clear());
    // Prometheus sees a counter's first increase only if it has seen that counter at zero.
    for (cause, _) in CAUSES {
        METRICS.nodes_removed.get_or_create(&labels([("cause", &cause.to_string())])).inc_by(0);
    }
    upstream.machines_total.set(0);
    METRICS.open_launches.set(0);
    METRICS.leader.set(cache.is_some().into());
    match cache {
        Some(cache) => cache.read(measure_fleet),
        None => {
            METRICS.orphans.set(0);
            METRICS.deployment_cost.clear();
        }
    }
}

fn measure_fleet(snapshot: &Snapshot) {
    for phase in [phase::PENDING, phase::PROVISIONING, phase::RUNNING, phase::DELETING, phase::FAILED] {
        let count = snapshot.machines.all().filter(|machine| machine.status.phase == phase).count();
        METRICS.machines.get_or_create(&labels([("phase", phase)])).set(count.try_into().unwrap_or(i64::MAX));
    }
    for machine in snapshot.machines.all() {
        measure_instance(snapshot, machine);
        measure_as_upstream(machine);
    }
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
        METRICS.deployment_fallbacks.get_or_create(&labels([namespace, name])).set(status.fallback_replicas.into());
        if let Some(rollout) = &status.rollout {
            for (state, count) in [("total", rollout.machines), ("remaining", status.outdated_replicas)] {
                METRICS.rollout_machines.get_or_create(&labels([namespace, name, ("state", state)])).set(count.into());
            }
            METRICS.rollout_started.get_or_create(&labels([namespace, name])).set(rollout.start_time.0);
        }
        let counts = [status.replicas, status.available_replicas, status.ready_replicas, status.updated_replicas];
        for (family, count) in METRICS.upstream.replicas.iter().zip(counts) {
            family.get_or_create(&labels([name, namespace])).set(count.into());
        }
        if let Some(stuck) = status.conditions.get(condition::PROGRESSING).filter(|progress| !progress.holds()) {
            METRICS
                .deployment_stuck
                .get_or_create(&labels([namespace, name, ("reason", stuck.reason.as_str())]))
                .set(1);
        }
    }
}

fn measure_instance(snapshot: &Snapshot, machine: &Machine) {
    let Some(instance) = &machine.status.instance else { return };
    let image = ("image", instance.image.as_str());
    let described = labels([
        ("namespace", &machine.meta.key.namespace),
        ("name", machine.meta.name()),
        ("deployment", snapshot.deployment_of(machine).map_or("", |deployment| deployment.meta.name())),
        image,
        ("instance_type", &instance.instance_type),
        ("capacity_type", instance.capacity_type()),
    ]);
    METRICS.machine_launched.get_or_create(&described).set(instance.launched_at.0);
    if let Some(deployment) = snapshot.deployment_of(machine) {
        let place = labels([
            ("namespace", &deployment.meta.key.namespace),
            ("name", deployment.meta.name()),
            ("zone", &instance.zone),
            ("capacity_type", instance.capacity_type()),
        ]);
        METRICS.deployment_machines.get_or_create(&place).inc();
    }
    if let Some(created) = instance.image_created_at {
        METRICS.image_created.get_or_create(&labels([image])).set(created.0);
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
