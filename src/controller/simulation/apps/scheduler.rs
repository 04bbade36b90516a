//! The scheduler's filters and its main scores, and the binding of volumes at a pod's first node.

use std::collections::BTreeMap;

use serde_json::json;

use super::{App, Apps, Host, Pod};
use crate::{
    process::now,
    simulation::{
        api_server::Resource,
        clusters::generator::{HOSTNAME, Kind, NAMESPACE, NODE_MILLICORES, Spreading, Volume, Workload, ZONE},
        world::World,
    },
};

impl Host {
    pub fn is_selected_by(&self, workload: &Workload) -> bool {
        workload.pool.is_none_or(|pool| self.pool == Some(pool)) && (self.has_label || !workload.needs_label)
    }

    /// Whether a pod of the workload could run here if the node were empty and in service.
    pub fn suits(&self, workload: &Workload) -> bool {
        self.is_selected_by(workload)
            && (workload.tolerates_everything || !self.refuses_pods)
            && (self.gpus > 0 || !workload.needs_gpu)
    }

    fn domain<'a>(&'a self, name: &'a str, key: &str) -> &'a str {
        if key == ZONE { &self.zone } else { name }
    }
}

impl Apps {
    fn millicores_on(&self, node: &str) -> u64 {
        let of_app =
            |app: &App| app.pods.iter().filter(|pod| pod.node() == Some(node)).count() as u64 * app.spec.millicores;
        self.all.iter().map(of_app).sum()
    }

    /// The Nodes that can take the pod, in a cluster that has only those for which `exists` holds.
    pub fn feasible_nodes(&self, app: &App, pod: &Pod, exists: impl Fn(&Host) -> bool) -> Vec<&str> {
        let spec = &app.spec;
        let hosts = || self.hosts.iter().filter(|(_, host)| exists(host));
        // By default a Node counts as a domain whatever its taints are.
        let mut spread = BTreeMap::new();
        if let Some(Spreading::Over(key)) = spec.spreading {
            for (name, host) in hosts().filter(|(_, host)| host.is_selected_by(spec)) {
                *spread.entry(host.domain(name, key)).or_insert(0) +=
                    app.live().filter(|pod| pod.node() == Some(name)).count();
            }
        }
        let volume = pod.claim.as_ref().and_then(|claim| self.volumes.get(claim));
        let is_feasible = |(name, host): &(&String, &Host)| {
            host.is_ready
                && host.suits(spec)
                && (!host.is_cordoned || spec.tolerates_everything || spec.kind == Kind::DaemonSet)
                && pod.meant_for.as_ref().is_none_or(|node| node == *name)
                && volume.is_none_or(|(key, value)| host.domain(name, key) == value)
                && self.millicores_on(name) + spec.millicores <= NODE_MILLICORES
                && match spec.spreading {
                    Some(Spreading::AntiAffinity) => app.pods.iter().all(|pod| pod.node() != Some(name)),
                    Some(Spreading::Over(key)) => spread.get(host.domain(name, key)) == spread.values().min(),
                    None => true,
                }
        };
        hosts().filter(is_feasible).map(|(name, _)| name.as_str()).collect()
    }
}

impl World {
    pub(super) fn schedule(&mut self, app_index: usize, index: usize) {
        let (apps, app) = (&self.apps, &self.apps.all[app_index]);
        let pod = &app.pods[index];
        if pod.place.is_some() || pod.deleted.is_some() {
            return;
        }
        let score = |node: &str| {
            let is_avoided = apps.hosts[node].is_avoided && !app.spec.tolerates_everything;
            (is_avoided, app.live().filter(|pod| pod.node() == Some(node)).count(), apps.millicores_on(node))
        };
        let feasible = apps.feasible_nodes(app, pod, |_| true);
        let best = feasible.iter().map(|node| score(node)).min();
        let Some(node) = self.rng.pick(feasible.into_iter().filter(|node| Some(score(node)) == best)) else { return };
        let node = node.to_owned();
        self.api.patch(Resource::Pod, &pod.key(), "", &json!({"spec": {"nodeName": node}})).unwrap();
        if let Some(claim) = pod.claim.clone().filter(|claim| !apps.volumes.contains_key(claim)) {
            let key = if app.spec.volume == Some(Volume::Local) { HOSTNAME } else { ZONE };
            self.bind_volume(claim, key, apps.hosts[&node].domain(&node, key).to_owned());
        }
        self.log("pod is bound", format_args!("{} to {node}", self.apps.all[app_index].pods[index].name.clone()));
        self.apps.all[app_index].pods[index].place = Some((node, now()));
    }

    fn bind_volume(&mut self, claim: String, key: &'static str, value: String) {
        let terms = json!([{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]);
        let mut spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": NAMESPACE, "name": claim},
            "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        });
        match key {
            HOSTNAME => spec["local"] = json!({"path": "/data"}),
            _ => spec["csi"] = json!({"driver": "ebs.csi.aws.com", "volumeHandle": claim}),
        }
        self.apply(Resource::Volume, json!({"metadata": {"name": claim}, "spec": spec, "status": {"phase": "Bound"}}));
        self.apps.volumes.insert(claim, (key, value));
    }
}
