//! Decides what `drover adopt` does. The plan follows from the cluster and the account as they are, so the command is
//! safe to kill and to run again.
//!
//! The first step raises `replicas` and names the instances in `drover/restoring`, in one write. A later run therefore
//! knows which instances have been counted, whatever its selector.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::json;

use super::{auto_scaling, karpenter, obstacles};
use crate::{
    api::{
        deployment::MachineDeployment,
        limits,
        machine_set::MachineSet,
        names::{annotation, tag},
        node::Node,
        object::{Object, StringMap},
        policy::Policy,
        status::{Cause, MachinePoolStatus},
        time::Time,
    },
    aws::admin::Group,
    plan::{
        counted,
        instance::Instance,
        launch_config::{ResolvedLaunchConfig, cluster_ids, is_tagged_for},
        listed,
        pool::children,
        snapshot::Snapshot,
        takeover::{self, Effect, Plan},
    },
};

/// EC2 takes 1,000 resources in a call, and an instance brings its volumes and its interface.
pub const MOST_INSTANCES_TO_TAG: usize = 30;

pub struct Observation {
    pub pool: Arc<MachineDeployment>,
    pub snapshot: Snapshot,
    /// The names of the Nodes that the selector matches.
    pub selected: BTreeSet<String>,
    /// By id.
    pub instances: BTreeMap<String, Instance>,
    pub groups: Vec<Group>,
    /// What the pool's next launch would find.
    pub launch_config: Result<ResolvedLaunchConfig, Cause>,
    pub karpenter: karpenter::Karpenter,
    pub cluster_uid: String,
    pub cluster_id: Option<String>,
    pub region: String,
    pub now: Time,
}

pub enum Action {
    Write(Effect),
    Retag { resources: Vec<String>, remove: Vec<String>, set: StringMap },
    SuspendRebalancing(String),
    SetMinimum(String, i32),
    Detach(String, Vec<String>),
    ReleaseNode(String),
    DeleteClaim(String),
}

#[derive(Clone, Copy)]
pub struct Worker<'a> {
    pub instance: &'a Instance,
    /// `None` if the Node has gone since an interrupted run.
    pub node: Option<&'a Node>,
}

impl Worker<'_> {
    pub fn name(&self) -> &str {
        self.node.map_or(&self.instance.id, |node| node.meta.name())
    }
}

pub fn plan(observed: &Observation) -> Result<Plan<Action>, String> {
    let mut plan = Plan::default();
    let (begun, new) = (observed.begun(&mut plan.notes)?, observed.newly_selected(&mut plan.notes)?);
    let set = observed.snapshot.latest_set_of(&observed.pool).ok_or("the pool has no MachineSet")?;
    if !new.is_empty() {
        obstacles::of_pool(observed, set, &new, &begun)?;
    }
    let workers: Vec<_> = begun.iter().chain(&new).copied().collect();
    observed.hold(&mut plan, &workers, new.len())?;
    // The tags come before the release, so that a missing permission shows while the former owner still has the node.
    observed.tag(&mut plan, &workers);
    auto_scaling::release(&mut plan, &observed.groups, &workers)?;
    karpenter::release(&mut plan, &observed.karpenter, &workers)?;
    for worker in &workers {
        observed.create_machine(&mut plan, set, worker);
    }
    observed.note_differences(&mut plan.notes, &new);
    Ok(plan)
}

impl Observation {
    fn awaited(&self) -> BTreeSet<&str> {
        takeover::awaited_instances(&self.pool.meta).unwrap_or_default()
    }

    fn has_machine(&self, id: &str) -> bool {
        self.snapshot.machines_with_instance(id).next().is_some()
    }

    /// The workers that an interrupted run has counted, and that have no Machine yet.
    fn begun(&self, notes: &mut Vec<String>) -> Result<Vec<Worker<'_>>, String> {
        if self.pool.meta.annotation(annotation::RESTORING).is_some() && self.awaited().is_empty() {
            return Err(format!(
                "{} is held by the annotation {}; finish `drover restore`",
                self.pool.meta.key,
                annotation::RESTORING
            ));
        }
        let (mut workers, mut ended) = (Vec::new(), Vec::new());
        for id in self.awaited().into_iter().filter(|id| !self.has_machine(id)) {
            let node = self.snapshot.nodes_with_instance(id).next().map(AsRef::as_ref);
            match self.instances.get(id) {
                Some(instance) if !instance.state.is_ending() => workers.push(Worker { instance, node }),
                None if node.is_some_and(Node::is_ready) => return Err(obstacles::not_listed(id, &self.region)),
                _ => ended.push(id),
            }
        }
        if !ended.is_empty() {
            notes.push(format!(
                "These instances have ended since the last run, so the pool replaces them: {}",
                listed(ended)
            ));
        }
        Ok(workers)
    }

    /// Fails unless every selected Node can be adopted or already has a Machine.
    fn newly_selected(&self, notes: &mut Vec<String>) -> Result<Vec<Worker<'_>>, String> {
        let (awaited, snapshot) = (self.awaited(), &self.snapshot);
        let (mut workers, mut managed, mut refused) = (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for node in self.selected.iter().filter_map(|name| snapshot.node_named(name)) {
            if snapshot.machines_related_to(node).next().is_some() {
                managed.push(node.meta.name());
            } else if node.instance_id().is_none_or(|id| !awaited.contains(id)) {
                match obstacles::of_node(self, node) {
                    Ok(instance) => workers.push(Worker { instance, node: Some(node) }),
                    Err(why) => refused.entry(why).or_default().push(node.meta.name()),
                }
            }
        }
        if !refused.is_empty() {
            let lines: String =
                refused.into_iter().map(|(why, names)| format!("\n  {}: {why}", listed(names))).collect();
            return Err(format!("some of the selected Nodes cannot be adopted:{lines}"));
        }
        notes.extend((!managed.is_empty()).then(|| format!("These Nodes already have Machines: {}", listed(managed))));
        Ok(workers)
    }

    fn hold(&self, plan: &mut Plan<Action>, workers: &[Worker], added: usize) -> Result<(), String> {
        let (meta, ids) = (&self.pool.meta, BTreeSet::from_iter(workers.iter().map(|it| it.instance.id.as_str())));
        if ids.iter().copied().eq(self.awaited().into_iter().filter(|id| !self.has_machine(id))) {
            return Ok(());
        }
        let before = self.pool.spec.replicas.unwrap_or(0);
        let after =
            i32::try_from(added).ok().and_then(|added| before.checked_add(added)).filter(|it| *it <= limits::REPLICAS);
        let after =
            after.ok_or_else(|| format!("a pool has at most {} replicas; select fewer Nodes", limits::REPLICAS))?;
        // The version makes the write fail if an autoscaler or another run has changed `replicas` meanwhile.
        let annotations = json!({annotation::RESTORING: takeover::hold(ids)});
        let metadata = json!({"resourceVersion": meta.version.0.to_string(), "annotations": annotations});
        let patch = json!({"metadata": metadata, "spec": {"replicas": after}});
        let description = match added {
            0 => format!("stop {} from waiting for the instances that have ended", meta.key),
            _ => format!(
                "raise the replicas of {} from {before} to {after}, and hold it until it has the Machines",
                meta.key
            ),
        };
        plan.step(description, Action::Write(Effect::Patch(MachineDeployment::KIND, meta.key.clone(), patch)));
        Ok(())
    }

    /// The tags that the instance lacks. The controller's policy needs the two that name the cluster.
    pub fn missing_tags(&self, instance: &Instance) -> StringMap {
        let mut tags = self.pool.spec.template.spec.provider.instance.tags.clone();
        tags.insert(tag::CLUSTER_UID.to_owned(), self.cluster_uid.clone());
        if let Some(id) = &self.cluster_id {
            let key = format!("{}{id}", tag::CLUSTER_PREFIX);
            let value = instance.tag(&key).unwrap_or("owned").to_owned();
            tags.entry(key).or_insert(value);
        }
        tags.retain(|key, value| instance.tags.get(key) != Some(value));
        tags
    }

    pub fn is_tagged_for_another_cluster(&self, instance: &Instance) -> bool {
        let has_any = cluster_ids(&instance.tags).next().is_some();
        instance.cluster_uid().is_some_and(|uid| uid != self.cluster_uid)
            || self.cluster_id.as_ref().is_some_and(|id| has_any && !is_tagged_for(&instance.tags, id))
    }

    fn tag(&self, plan: &mut Plan<Action>, workers: &[Worker]) {
        let mut by_tags = BTreeMap::<_, Vec<_>>::new();
        for Worker { instance, .. } in workers {
            by_tags.entry(self.missing_tags(instance)).or_default().push(*instance);
        }
        for (set, instances) in by_tags.iter().filter(|(tags, _)| !tags.is_empty()) {
            for instances in instances.chunks(MOST_INSTANCES_TO_TAG) {
                let description =
                    format!("tag {} with {}", listed(instances.iter().map(|it| &it.id)), listed(set.keys()));
                let resources = instances.iter().flat_map(|it| it.parts_and_request().chain([it.id.clone()])).collect();
                plan.step(description, Action::Retag { resources, remove: Vec::new(), set: set.clone() });
            }
        }
    }

    fn create_machine(&self, plan: &mut Plan<Action>, set: &MachineSet, Worker { instance, node }: &Worker) {
        let (key, of_pool) = (takeover::machine_key(set, instance), &self.pool.meta.annotations);
        let status =
            MachinePoolStatus { policy: Policy::inherited_by_machines(of_pool), ..MachinePoolStatus::default() };
        let machine = children::new_machine(key, set, of_pool, status, self.now);
        let step = takeover::create_machine(machine, instance, *node, self.now);
        plan.step(step.description, Action::Write(step.effect));
    }

    fn note_differences(&self, notes: &mut Vec<String>, workers: &[Worker]) {
        let (meta, spec) = (&self.pool.meta, &self.pool.spec.template.spec);
        let Ok(config) = &self.launch_config else { return };
        let mut note = |what: &str, differs: &dyn Fn(&Worker) -> bool| {
            let names = listed(workers.iter().filter(|it| differs(it)).map(Worker::name));
            let text = format!("These Nodes have {what} than the pool asks for, and keep it until a rollout: {names}");
            notes.extend((!names.is_empty()).then_some(text));
        };
        note("another kubelet", &|it| it.node.is_some_and(|node| spec.asks_for_other_kubelet_than(node)));
        note("another instance type", &|it| !config.market.instance_types.contains(&it.instance.instance_type));
        note("another zone", &|it| config.subnets.iter().all(|subnet| subnet.zone != it.instance.zone));
        let nodes = || workers.iter().filter_map(|it| it.node);
        for (key, value) in &spec.labels {
            let has_other = |node: &Node| node.meta.labels.get(key).is_some_and(|own| own != value);
            note(&format!("another value of the label {key}"), &|it| it.node.is_some_and(has_other));
        }
        let mut note_addition = |what: String, has: &dyn Fn(&Node) -> bool| {
            let names = listed(nodes().filter(|node| !has(node)).map(|node| node.meta.name()));
            notes.extend((!names.is_empty()).then(|| format!("These Nodes get the pool's {what}: {names}")));
        };
        for (key, value) in &spec.labels {
            note_addition(format!("label {key}={value}"), &|node| node.meta.labels.contains_key(key));
        }
        for taint in &spec.taints {
            let has = |node: &Node| node.taints.iter().any(|it| it.key == taint.key && it.effect == taint.effect);
            note_addition(format!("taint {taint}"), &has);
        }
        let size = usize::try_from(self.pool.spec.replicas.unwrap_or(0)).unwrap_or(0) + workers.len();
        let most = meta.annotation(annotation::AUTOSCALER_MAX_SIZE).and_then(|text| text.parse::<usize>().ok());
        if let Some(most) = most.filter(|most| (1..size).contains(most)) {
            notes
                .push(format!("The pool will have {size} nodes, and cluster-autoscaler's maximum is {most}; raise it"));
        }
        if !workers.is_empty() {
            let count = counted(workers.len(), "replica");
            notes.push(format!(
                "If the manifest of {} sets replicas, add {count} there too, or an apply removes nodes",
                meta.key
            ));
        }
    }
}
