//! Decides what `drover restore` creates. The plan follows from the cluster as it is, so the command is safe to rerun.

pub mod backup;
pub mod instances;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};

use self::{
    backup::{Backup, Saved},
    instances::{Fleet, Unclaimed, named_after},
};
use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        names::{annotation, finalizer, tag},
        object::{Key, Kind, Meta, Object, merge_patch, object_name},
        policy::Policy,
        status::MachinePoolStatus,
        time::Time,
    },
    plan::{
        counted, listed,
        pool::{children, deployment::is_current},
        snapshot::Snapshot,
        takeover::{self, Effect, Plan},
    },
};

pub struct Observation {
    pub fleet: Fleet,
    pub snapshot: Snapshot,
    /// The cluster's copies of the files' deployments, as they are stored.
    pub stored_deployments: BTreeMap<Key, Value>,
    pub now: Time,
}

/// A set as it will be.
struct RestoredSet<'a> {
    set: MachineSet,
    /// What creates it, unless the cluster has it.
    manifest: Option<Value>,
    /// The Machines that it has in the cluster and keeps.
    kept: usize,
    restored: Vec<(Machine, Unclaimed<'a>)>,
}

impl<'a> RestoredSet<'a> {
    fn instances(&self) -> impl Iterator<Item = &'a str> {
        self.restored.iter().map(|(_, found)| found.instance.id.as_str())
    }

    fn size(&self) -> usize {
        self.kept + self.restored.len()
    }
}

struct Planner<'a> {
    backup: &'a Backup,
    observed: &'a Observation,
    /// The instances that have not been given a Machine yet, by id.
    unclaimed: BTreeMap<&'a str, Unclaimed<'a>>,
    /// The files' Machines that get their instances back, by their set. Lone Machines have none.
    saved_machines: BTreeMap<Option<Key>, Vec<(Machine, Unclaimed<'a>)>>,
    names_used: BTreeSet<Key>,
    plan: Plan,
}

pub fn plan(backup: &Backup, observed: &Observation) -> Result<Plan, String> {
    // Such a Machine still claims its instance, which the plan would therefore leave out.
    let mut live = backup.machines.iter().filter_map(|saved| observed.snapshot.machines.get(&saved.object.meta.key));
    if let Some(machine) = live.find(|machine| observed.snapshot.has_lost_its_set(machine)) {
        return Err(format!(
            "Machine {} has no MachineSet and is being deleted; run the command again when the controller has let it go",
            machine.meta.key
        ));
    }
    // A quarantined Machine comes back quarantined, so that it can still be released.
    let quarantined = backup.machines.iter().map(|saved| &saved.object).filter(|machine| machine.is_quarantined());
    let quarantined: BTreeSet<_> = quarantined.filter_map(Machine::instance_id).collect();
    let unclaimed = observed.fleet.unclaimed(&observed.snapshot).into_iter();
    let (spares, unclaimed): (Vec<_>, Vec<_>) =
        unclaimed.partition(|(_, it)| it.instance.tag(crate::api::names::tag::WARM).is_some());
    let unclaimed = unclaimed.into_iter();
    let (abandoned, unclaimed): (BTreeMap<_, _>, _) =
        unclaimed.partition(|(id, it)| it.is_abandoned() && !quarantined.contains(id));
    let names_used = observed.snapshot.machines.all().map(|machine| machine.meta.key.clone()).collect();
    let mut planner =
        Planner { backup, observed, unclaimed, saved_machines: BTreeMap::new(), names_used, plan: Plan::default() };
    planner.note(abandoned.keys(), "were abandoned or quarantined, so they are left alone");
    let fate = "are spares, and get no Machine; terminate those that `drover status` does not show afterwards";
    planner.note(spares.iter().map(|(id, _)| id), fate);
    planner.match_saved_machines();
    for (machine, found) in planner.saved_machines.remove(&None).unwrap_or_default() {
        planner.create_machine(machine, found);
    }
    for saved in backup.sets.iter().filter(|saved| saved.object.deployment_key().is_none()) {
        planner.restore_lone_set(saved)?;
    }
    for saved in &backup.deployments {
        planner.restore_deployment(saved)?;
    }
    let without_set = planner.saved_machines.values().flatten().map(|(_, found)| found.instance.id.as_str());
    let left: Vec<_> = planner.unclaimed.keys().copied().chain(without_set).collect();
    planner.note(left, "belong to this cluster and to no pool in the files, so they are left alone");
    Ok(planner.plan)
}

impl<'a> Planner<'a> {
    fn note(&mut self, ids: impl IntoIterator<Item = impl AsRef<str>>, what: &str) {
        let ids = listed(ids);
        self.plan.notes.extend((!ids.is_empty()).then(|| format!("These instances {what}: {ids}")));
    }

    /// Gives each of the files' Machines the instance that it had, or for a manifest the one that was launched for it.
    fn match_saved_machines(&mut self) {
        let mut by_uid = BTreeMap::new();
        let mut by_key = BTreeMap::new();
        for (id, found) in &self.unclaimed {
            by_uid.extend(found.instance.tag(tag::MACHINE_UID).map(|uid| (uid, *id)));
            by_key.extend(found.former_machine().or(found.launched_for()).map(|key| (key, *id)));
        }
        let mut unmatched = Vec::new();
        for Saved { object: saved, .. } in &self.backup.machines {
            let by_name = || by_key.get(&saved.meta.key).filter(|_| saved.meta.uid.is_empty());
            let id = saved.instance_id().or_else(|| by_uid.get(saved.meta.uid.as_str()).or_else(by_name).copied());
            let is_abandoned =
                saved.meta.annotation(annotation::ABANDON_INSTANCE) == Some("true") && saved.meta.deleted.is_some();
            let is_free = !self.names_used.contains(&saved.meta.key);
            match id.filter(|_| is_free || is_abandoned).and_then(|id| self.unclaimed.remove(id)) {
                Some(found) if !is_abandoned => {
                    self.names_used.insert(saved.meta.key.clone());
                    self.saved_machines.entry(saved.set_key()).or_default().push((saved.clone(), found));
                }
                _ if is_free => unmatched.push(saved.meta.name()),
                _ => {}
            }
        }
        if !unmatched.is_empty() {
            let why = "their instances have ended, were abandoned, are another cluster's, or have other Machines";
            self.plan.notes.push(format!("These Machines are not restored, because {why}: {}", listed(unmatched)));
        }
    }

    /// The cluster's set with that name if there is one, and otherwise the saved one.
    fn restored_set(&mut self, set: &MachineSet, manifest: Option<&Value>) -> Result<RestoredSet<'a>, String> {
        let (snapshot, key) = (&self.observed.snapshot, &set.meta.key);
        let restored = self.saved_machines.remove(&Some(key.clone())).unwrap_or_default();
        let Some(live) = snapshot.sets.get(key) else {
            let mut set = set.clone();
            (set.meta.uid, set.meta.deleted) = (String::new(), None);
            return Ok(RestoredSet { set, manifest: manifest.cloned(), kept: 0, restored });
        };
        refuse_if_deleted(MachineSet::KIND, &live.meta)?;
        let present = snapshot.machines_owned_by(&live.meta.uid).filter(|machine| !machine.is_deleting_or_retired());
        let (ended, kept): (Vec<_>, Vec<_>) =
            present.partition(|it| self.observed.fleet.has_ended(it, self.observed.now));
        // After a restore of etcd these still look healthy, and the pool would keep them in place of the running ones.
        for machine in ended {
            let description = format!("delete Machine {}, whose instance has ended", machine.meta.key);
            self.plan.step(description, Effect::Delete(Machine::KIND, machine.meta.key.clone()));
        }
        Ok(RestoredSet { set: MachineSet::clone(live), manifest: None, kept: kept.len(), restored })
    }

    fn take_instances(&mut self, is_of_pool: impl Fn(&Key) -> bool) -> Vec<Unclaimed<'a>> {
        let taken = self.unclaimed.extract_if(.., |_, found| found.former_set().is_some_and(|set| is_of_pool(&set)));
        taken.map(|(_, found)| found).collect()
    }

    /// Gives an instance that no saved Machine names a new Machine in the set.
    fn add_machine(&mut self, to: &mut RestoredSet<'a>, pool: &Meta, found: Unclaimed<'a>) {
        let (set, id) = (&to.set, &found.instance.id);
        if !self.observed.fleet.is_visible_to(&set.spec.template.spec.provider.account, id) {
            return self.note(
                [id],
                &format!("cannot be reached with the credentials of {}, so they are left alone", pool.key),
            );
        }
        let is_usable = |key: &Key| {
            key.namespace == pool.key.namespace && object_name(&key.name).is_ok() && !self.names_used.contains(key)
        };
        let key =
            found.former_machine().filter(is_usable).unwrap_or_else(|| takeover::machine_key(set, found.instance));
        self.names_used.insert(key.clone());
        let machine =
            children::new_machine(key, set, &pool.annotations, MachinePoolStatus::default(), self.observed.now);
        to.restored.push((machine, found));
    }

    fn restore_lone_set(&mut self, saved: &Saved<MachineSet>) -> Result<(), String> {
        let mut set = self.restored_set(&saved.object, Some(&saved.manifest))?;
        let meta = set.set.meta.clone();
        for found in self.take_instances(|former| *former == meta.key) {
            self.add_machine(&mut set, &meta, found);
        }
        let size = PoolSize { replicas: set.set.spec.replicas, least: set.size(), restored: set.instances().collect() };
        let manifest = set.manifest.take();
        self.write_pool(MachineSet::KIND, &meta, manifest, json!({}), &size);
        self.create_children(set, &meta);
        Ok(())
    }

    fn restore_deployment(&mut self, saved: &Saved<MachineDeployment>) -> Result<(), String> {
        let (snapshot, key) = (&self.observed.snapshot, &saved.object.meta.key);
        let live = snapshot.deployments.get(key);
        live.map_or(Ok(()), |live| refuse_if_deleted(MachineDeployment::KIND, &live.meta))?;
        let mut sets = self.sets_of(key, live)?;
        let names: Vec<_> = sets.iter().map(|it| it.set.meta.key.clone()).collect();
        let found = self.take_instances(|set| names.contains(set) || named_after(set).as_ref() == Some(key));

        let (mut deployment, mut patch) = (live.map_or(&saved.object, |live| live).clone(), json!({}));
        if live.is_none() {
            deployment.meta.uid.clear();
        } else if !deployment.spec.template.means_the_same_as(&saved.object.spec.template) {
            patch = self.catch_up(&mut deployment, saved, &sets, &found);
        } else if !deployment.spec.template.is_equivalent_to(&saved.object.spec.template) {
            // The running nodes do not show which of the two is the later one.
            self.plan.notes.push(keeps_its_template(key));
        }
        for found in found {
            let former = sets.iter().position(|it| Some(&it.set.meta.key) == found.former_set().as_ref());
            let index = former.map_or_else(|| self.current_set(&deployment, &mut sets), Ok)?;
            self.add_machine(&mut sets[index], &deployment.meta, found);
        }

        let has_restored = sets.iter().any(|set| !set.restored.is_empty());
        if !has_restored && (live.is_some() || saved.object.meta.deleted.is_some()) {
            return Ok(());
        }
        let outdated: usize = sets.iter().filter(|it| !is_current(&deployment, &it.set)).map(RestoredSet::size).sum();
        if outdated > 0 {
            let count = counted(outdated, "Machine");
            self.plan.notes.push(format!("{key} was in a rollout, which goes on and has {count} to replace"));
        }
        let wanted = deployment.spec.replicas;
        let surge = if outdated > 0 { deployment.bounds(wanted.unwrap_or(0).unsigned_abs() as usize).surge } else { 0 };
        let least = sets.iter().map(RestoredSet::size).sum::<usize>().saturating_sub(surge);
        let size =
            PoolSize { replicas: wanted, least, restored: sets.iter().flat_map(RestoredSet::instances).collect() };
        let manifest = live.is_none().then(|| saved.manifest.clone());
        self.write_pool(MachineDeployment::KIND, &deployment.meta, manifest, patch, &size);
        for mut set in sets {
            if let Some(mut manifest) = set.manifest.take() {
                manifest["metadata"]["ownerReferences"] = json!([deployment.as_controller()]);
                manifest["metadata"]["finalizers"] = json!([finalizer::FOREGROUND]);
                manifest["spec"]["replicas"] = set.size().into();
                self.plan.step(
                    format!("create MachineSet {}", set.set.meta.key),
                    Effect::Create(MachineSet::KIND, manifest),
                );
            }
            self.create_children(set, &deployment.meta);
        }
        Ok(())
    }

    /// The deployment's sets in the cluster, and those in the files that the cluster lacks.
    fn sets_of(&mut self, key: &Key, live: Option<&Arc<MachineDeployment>>) -> Result<Vec<RestoredSet<'a>>, String> {
        let snapshot = &self.observed.snapshot;
        let in_cluster =
            live.into_iter().flat_map(|live| snapshot.sets_of(live)).filter(|set| set.meta.deleted.is_none());
        let mut sets = in_cluster.map(|set| self.restored_set(set, None)).collect::<Result<Vec<_>, _>>()?;
        for saved in self.backup.sets.iter().filter(|saved| saved.object.deployment_key().as_ref() == Some(key)) {
            let has_machines = self.saved_machines.contains_key(&Some(saved.object.meta.key.clone()));
            // A deployment that exists has its own history, so it gets no empty set back.
            if sets.iter().all(|it| it.set.meta.key != saved.object.meta.key) && (has_machines || live.is_none()) {
                sets.push(self.restored_set(&saved.object, Some(&saved.manifest))?);
            }
        }
        Ok(sets)
    }

    /// The patch that gives the cluster's deployment the file's template, if the running nodes all have that already. They
    /// do when etcd was restored from before an upgrade, and applying the file afterwards would replace them again.
    fn catch_up(
        &mut self,
        deployment: &mut MachineDeployment,
        saved: &Saved<MachineDeployment>,
        sets: &[RestoredSet],
        found: &[Unclaimed],
    ) -> Value {
        let key = &saved.object.meta.key;
        let set_name = children::set_keys(&saved.object).next().map(|(key, _)| key);
        let has_others = sets.iter().any(|it| it.size() > 0 && !is_current(&saved.object, &it.set));
        let has_file_template = |set: &RestoredSet| !set.restored.is_empty() && is_current(&saved.object, &set.set);
        let is_running = found.iter().any(|it| it.former_set() == set_name) || sets.iter().any(has_file_template);
        let stored = self.observed.stored_deployments.get(key).filter(|_| is_running && !has_others);
        let Some(stored) = stored else {
            self.plan.notes.push(keeps_its_template(key));
            return json!({});
        };
        deployment.spec.template = saved.object.spec.template.clone();
        json!({ "spec": { "template": merge_patch(&stored["spec"]["template"], &saved.manifest["spec"]["template"]) } })
    }

    /// An instance whose set is unknown counts as having the current template, so that no rollout replaces it.
    fn current_set(&self, deployment: &MachineDeployment, sets: &mut Vec<RestoredSet>) -> Result<usize, String> {
        if let Some(index) = sets.iter().position(|it| is_current(deployment, &it.set)) {
            return Ok(index);
        }
        let key = &deployment.meta.key;
        if !deployment.spec.has_valid_template {
            return Err(format!("{key}: {}", deployment.spec.problems));
        }
        let newest = sets.iter().map(|it| &it.set).max_by_key(|set| set.revision());
        let set = children::new_set(&self.observed.snapshot, deployment, newest, self.observed.now)
            .ok_or_else(|| format!("a MachineSet of {key} is being deleted; run the command again when it has gone"))?;
        sets.push(RestoredSet { manifest: Some(set.document()), set, kept: 0, restored: Vec::new() });
        Ok(sets.len() - 1)
    }

    /// Creates the pool from `manifest`, or else patches it. It is made large enough for all of its Machines, and is held
    /// until the controller has seen them.
    fn write_pool(&mut self, kind: Kind, meta: &Meta, manifest: Option<Value>, patch: Value, size: &PoolSize) {
        let (key, is_new, changes_template) = (&meta.key, manifest.is_some(), patch != json!({}));
        let has_restored = !size.restored.is_empty();
        if !has_restored && (!is_new || meta.deleted.is_some()) {
            return;
        }
        let mut object = manifest.unwrap_or(patch);
        let wanted = size.replicas.map(|replicas| replicas.unsigned_abs() as usize);
        let replicas = wanted.unwrap_or(0).max(size.least);
        if has_restored {
            object["metadata"]["annotations"][annotation::RESTORING] = takeover::hold(size.restored.iter().copied());
            object["spec"]["replicas"] = replicas.into();
        }
        match wanted {
            Some(wanted) if wanted < replicas => self.plan.notes.push(format!(
                "{key} gets {replicas} replicas instead of {wanted}, so that it keeps every node; scale it down afterwards"
            )),
            Some(wanted) if wanted > size.least => {
                self.plan.notes.push(format!("{key} has replicas: {wanted}, and drover launches the nodes that it lacks"));
            }
            _ => {}
        }
        let (description, effect) = match (is_new, changes_template) {
            (true, _) => (format!("create {} {key}", kind.name), Effect::Create(kind, object)),
            (_, true) => (
                format!("give {} {key} the file's template, which its running nodes have", kind.name),
                Effect::Patch(kind, key.clone(), object),
            ),
            _ => (
                format!("stop scaling {} {key} until its Machines are restored", kind.name),
                Effect::Patch(kind, key.clone(), object),
            ),
        };
        self.plan.step(description, effect);
    }

    fn create_children(&mut self, restored: RestoredSet, pool: &Meta) {
        let RestoredSet { set, restored, .. } = restored;
        let has_other_kubelet =
            |found: &Unclaimed| found.node.is_some_and(|node| set.spec.template.spec.asks_for_other_kubelet_than(node));
        let ids = restored.iter().filter(|(_, found)| has_other_kubelet(found)).map(|(_, found)| &found.instance.id);
        let advice = format!("run another kubelet than {} asks for; `drover rollout restart` replaces them", pool.key);
        self.note(ids, &advice);
        let ids = restored.iter().filter(|(_, found)| found.node.is_none()).map(|(_, found)| &found.instance.id);
        self.note(ids, "have no Node; restart their kubelets, which then register again");
        for (mut machine, found) in restored {
            machine.meta.owners = vec![set.as_controller()];
            machine.status.pool.policy = Policy::inherited_by_machines(&pool.annotations);
            self.create_machine(machine, found);
        }
    }

    fn create_machine(&mut self, machine: Machine, Unclaimed { instance, node }: Unclaimed) {
        self.plan.steps.push(takeover::create_machine(machine, instance, node, self.observed.now));
    }
}

struct PoolSize<'a> {
    /// What its spec says.
    replicas: Option<i32>,
    /// The fewest replicas with which it keeps every Machine.
    least: usize,
    /// The instances that get Machines.
    restored: Vec<&'a str>,
}

fn keeps_its_template(key: &Key) -> String {
    format!("{key} has another template in the cluster than in the file, and keeps it")
}

fn refuse_if_deleted(kind: Kind, meta: &Meta) -> Result<(), String> {
    match meta.deleted {
        Some(_) => Err(format!("{} {} is being deleted; run the command again when it has gone", kind.name, meta.key)),
        None => Ok(()),
    }
}
