//! The controllers of Deployments, StatefulSets, DaemonSets and Jobs, an operator, and what their users do.

use std::{cmp::Reverse, collections::BTreeSet};

use serde_json::{Value, json};

use super::{App, Pod, Revision, Stage};
use crate::{
    api::{names::annotation, object::Key},
    simulation::{
        api_server::Resource,
        clusters::generator::{Kind, NAMESPACE, Sickness, Workload},
        object::KubeObject,
        world::World,
    },
};

fn resource(kind: Kind) -> Option<Resource> {
    match kind {
        Kind::Deployment => Some(Resource::Deployment),
        Kind::StatefulSet => Some(Resource::StatefulSet),
        Kind::DaemonSet => Some(Resource::DaemonSet),
        Kind::Job | Kind::Operator => None,
    }
}

impl App {
    fn key(&self) -> Key {
        Key::new(NAMESPACE, &self.spec.name)
    }

    fn latest(&self) -> usize {
        self.revisions.len() - 1
    }

    fn revision_name(&self, revision: usize) -> String {
        format!("{}-r{revision}", self.spec.name)
    }

    fn template(&self, revision: usize) -> Value {
        let mut template = self.spec.pod_template();
        template["spec"]["containers"][0]["image"] =
            format!("registry.invalid/app:{}", self.revisions[revision].image).into();
        template
    }
}

impl World {
    pub fn start_app(&mut self, spec: Workload) {
        self.apps.all.push(App {
            first_replicas: spec.replicas,
            spec,
            revisions: Vec::new(),
            pods: Vec::new(),
            evicted_from: BTreeSet::new(),
            broken_since: None,
            restarted_for: String::new(),
        });
        let index = self.apps.all.len() - 1;
        let spec = &self.apps.all[index].spec;
        if let Some(resource) = resource(spec.kind) {
            self.api.create(resource, spec.manifest()).unwrap();
        }
        self.scale_app(index, self.apps.all[index].spec.replicas);
        self.deploy(index, false);
    }

    pub fn scale_app(&mut self, index: usize, replicas: usize) {
        let app = &mut self.apps.all[index];
        app.spec.replicas = replicas;
        if let Some(resource) = resource(app.spec.kind).filter(|_| app.is_replicated()) {
            self.api.patch(resource, &app.key(), "", &json!({"spec": {"replicas": replicas}})).unwrap();
        }
        self.set_budget(index, replicas);
    }

    pub fn set_budget(&mut self, index: usize, healthy: usize) {
        let spec = &self.apps.all[index].spec;
        if spec.has_budget {
            self.apply(Resource::DisruptionBudget, spec.budget(healthy));
        }
    }

    pub fn deploy(&mut self, index: usize, is_broken: bool) {
        let image = self.apps.all[index].revisions.len();
        self.add_revision(index, Revision { image, is_broken, size: 0 });
    }

    pub fn restart_app(&mut self, index: usize) {
        let latest = *self.apps.all[index].revisions.last().unwrap();
        self.add_revision(index, Revision { size: 0, ..latest });
    }

    fn add_revision(&mut self, index: usize, revision: Revision) {
        let app = &mut self.apps.all[index];
        app.revisions.push(revision);
        let Some(resource) = resource(app.spec.kind) else { return };
        let mut template = app.template(app.latest());
        template["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"] = app.latest().to_string().into();
        let parent = self.api.patch(resource, &app.key(), "", &json!({"spec": {"template": template}})).unwrap();
        if app.spec.kind == Kind::Deployment {
            let mut template = parent["spec"]["template"].clone();
            template["metadata"]["labels"]["pod-template-hash"] = format!("r{}", app.latest()).into();
            let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": app.spec.name, "uid": parent.uid(), "controller": true});
            let metadata =
                json!({"namespace": NAMESPACE, "name": app.revision_name(app.latest()), "ownerReferences": [owner]});
            self.api
                .create(Resource::ReplicaSet, json!({"metadata": metadata, "spec": {"template": template}}))
                .unwrap();
        }
    }

    pub(super) fn control(&mut self, index: usize) {
        match self.apps.all[index].spec.kind {
            Kind::Deployment => self.control_deployment(index),
            Kind::DaemonSet => self.control_daemon_set(index),
            Kind::StatefulSet | Kind::Operator => self.control_ordinals(index),
            Kind::Job if self.apps.all[index].pods.is_empty() => self.create_pod(index, 0, 0, None),
            Kind::Job => {}
        }
    }

    fn control_deployment(&mut self, index: usize) {
        let stored = self.api.get(Resource::Deployment, &self.apps.all[index].key()).unwrap();
        let restarted_for =
            stored["spec"]["template"].annotation(annotation::RESTARTED_FOR).unwrap_or_default().to_owned();
        if std::mem::replace(&mut self.apps.all[index].restarted_for, restarted_for.clone()) != restarted_for {
            self.log("drover restarts a Deployment", index);
            self.restart_app(index);
        }
        size_replica_sets(&mut self.apps.all[index]);
        for revision in 0..self.apps.all[index].revisions.len() {
            let app = &self.apps.all[index];
            let mut pods: Vec<_> = app.live().filter(|pod| pod.revision == revision).cloned().collect();
            pods.sort_by_key(|pod| (Reverse(pod.is_serving()), pod.place.is_none()));
            let size = app.revisions[revision].size;
            pods.iter().skip(size).for_each(|pod| self.delete_pod(pod));
            (pods.len()..size).for_each(|_| self.create_pod(index, revision, 0, None));
        }
    }

    /// A StatefulSet makes a pod only when those before it are Ready, and an operator makes all at once. Both update one
    /// pod at a time, from the last. A pod of a broken revision is deleted once that is no longer the latest.
    fn control_ordinals(&mut self, index: usize) {
        for ordinal in 0..self.apps.all[index].spec.replicas {
            let app = &self.apps.all[index];
            let is_ordered = app.spec.kind == Kind::StatefulSet;
            let pod = app.pods.iter().find(|pod| pod.ordinal == ordinal).cloned();
            match &pod {
                None => self.create_pod(index, app.latest(), ordinal, None),
                Some(pod) if pod.revision != app.latest() && app.revisions[pod.revision].is_broken => {
                    self.delete_pod(pod)
                }
                Some(_) => {}
            }
            if is_ordered && pod.is_none_or(|pod| !pod.is_serving()) {
                return;
            }
        }
        let app = &self.apps.all[index];
        let surplus = app.pods.iter().filter(|pod| pod.ordinal >= app.spec.replicas);
        let outdated = app.pods.iter().filter(|pod| pod.revision != app.latest() && app.serving() == app.spec.replicas);
        if let Some(pod) = surplus.chain(outdated).max_by_key(|pod| pod.ordinal).cloned() {
            self.delete_pod(&pod);
        }
    }

    fn control_daemon_set(&mut self, index: usize) {
        let app = &self.apps.all[index];
        let lacks_pod = |name: &&String| app.pods.iter().all(|pod| pod.meant_for.as_ref() != Some(name));
        let suited = self.apps.hosts.iter().filter(|(_, host)| host.is_ready && host.suits(&app.spec));
        let lacking: Vec<_> = suited.map(|(name, _)| name).filter(lacks_pod).cloned().collect();
        let is_whole = lacking.is_empty() && app.pods.iter().all(Pod::is_serving);
        let outdated = app.live().find(|pod| pod.revision != app.latest() && (is_whole || !pod.is_serving())).cloned();
        let latest = app.latest();
        outdated.iter().for_each(|pod| self.delete_pod(pod));
        lacking.into_iter().for_each(|node| self.create_pod(index, latest, 0, Some(node)));
    }

    fn delete_pod(&mut self, pod: &Pod) {
        self.api.delete(Resource::Pod, &pod.key(), &Value::Null).unwrap();
    }

    fn create_pod(&mut self, index: usize, revision: usize, ordinal: usize, meant_for: Option<String>) {
        self.apps.pods_created += 1;
        let app = &self.apps.all[index];
        let (spec, mut pod) = (&app.spec, app.template(revision));
        let has_ordinals = [Kind::StatefulSet, Kind::Operator].contains(&spec.kind);
        let name = format!("{}-{}", spec.name, if has_ordinals { ordinal } else { self.apps.pods_created });
        let (api_version, kind, owner) = match spec.kind {
            Kind::Deployment => ("apps/v1", "ReplicaSet", app.revision_name(revision)),
            Kind::StatefulSet => ("apps/v1", "StatefulSet", spec.name.clone()),
            Kind::DaemonSet => ("apps/v1", "DaemonSet", spec.name.clone()),
            Kind::Job => ("batch/v1", "Job", spec.name.clone()),
            Kind::Operator => ("example.com/v1", "PodSet", spec.name.clone()),
        };
        let claim = spec.volume.map(|_| format!("data-{}-{ordinal}", spec.name));
        let metadata = &mut pod["metadata"];
        (metadata["namespace"], metadata["name"]) = (NAMESPACE.into(), name.as_str().into());
        metadata["ownerReferences"] =
            json!([{"apiVersion": api_version, "kind": kind, "name": owner, "uid": owner, "controller": true}]);
        match spec.kind {
            Kind::Deployment => metadata["labels"]["pod-template-hash"] = format!("r{revision}").into(),
            Kind::StatefulSet | Kind::DaemonSet => {
                metadata["labels"]["controller-revision-hash"] = format!("r{revision}").into()
            }
            Kind::Job | Kind::Operator => {}
        }
        pod["spec"]["nodeName"] = "".into();
        pod["spec"]["volumes"] =
            claim.iter().map(|claim| json!({"name": "data", "persistentVolumeClaim": {"claimName": claim}})).collect();
        if let Some(node) = &meant_for {
            let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
            pod["spec"]["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        }
        self.api.create(Resource::Pod, pod).unwrap();
        // A sick pod's successor is sick too, unless it is a DaemonSet's, whose sickness belongs to its node.
        let is_sick = spec.sickness == Some(Sickness::OnePod)
            && match spec.kind {
                _ if has_ordinals => ordinal + 1 == app.spec.replicas && app.pods.iter().all(|pod| !pod.is_sick),
                Kind::DaemonSet => app.pods.is_empty() && !self.counts.contains_key("rollout begins"),
                _ => app.live().all(|pod| !pod.is_sick),
            };
        let (stage, place, started, deleted) = (Stage::Created, None, None, None);
        self.apps.all[index].pods.push(Pod {
            name,
            ordinal,
            revision,
            place,
            meant_for,
            claim,
            is_sick,
            stage,
            started,
            deleted,
        });
    }
}

/// A rolling update with a `maxSurge` of 25%.
fn size_replica_sets(app: &mut App) {
    let (replicas, latest) = (app.spec.replicas, app.latest());
    let least = replicas.saturating_sub(if app.spec.may_lack_a_pod { 1 } else { replicas / 4 });
    let serving: Vec<_> = (0..=latest)
        .map(|revision| app.live().filter(|pod| pod.revision == revision && pod.is_serving()).count())
        .collect();
    let total = |app: &App| app.revisions.iter().map(|revision| revision.size).sum::<usize>();
    let room = (replicas + replicas.div_ceil(4)).saturating_sub(total(app));
    app.revisions[latest].size = (app.revisions[latest].size + room).min(replicas);

    let not_yet_serving = app.revisions[latest].size.saturating_sub(serving[latest]);
    let mut may_go = total(app).saturating_sub(least + not_yet_serving);
    let mut spare = serving.iter().sum::<usize>().saturating_sub(least);
    for (revision, serving) in app.revisions[..latest].iter_mut().zip(serving) {
        let unready = revision.size.saturating_sub(serving).min(may_go);
        let ready = (revision.size - unready).min(spare).min(may_go - unready);
        (revision.size, may_go, spare) = (revision.size - unready - ready, may_go - unready - ready, spare - ready);
    }
}
