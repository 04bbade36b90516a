//! Once the faults have ended, the fleet becomes what the admin asked for, and nothing is left over.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    api::names::{annotation, finalizer, tag},
    plan::{instance::State, spares::Spares},
    simulation::{
        admin::Credentials, api_server::Resource, ec2::notices::OPEN_EVENT, kubelets::Stage, object::KubeObject,
        updates::is_of_update, world::World,
    },
};

impl World {
    /// What still differs from the goal, if anything does.
    pub fn unconverged(&self) -> Option<String> {
        let machines = self.machine_that_is_not_up().or_else(|| self.machine_with_notice());
        machines.or_else(|| self.leak()).or_else(|| self.unfinished_pool()).or_else(|| self.missing_spares())
    }

    /// The ids that the sets list as ready spares, if EC2 agrees.
    pub fn spares(&self) -> Vec<String> {
        let lists = self.api.all(Resource::MachineSet).filter_map(|set| set.annotation(annotation::SPARES));
        let listed = lists.flat_map(|text| serde_json::from_str::<Spares>(text).unwrap().instances);
        let is_stopped =
            |id: &String| self.ec2.instances[id].is_spare() && self.ec2.instances[id].state() == State::Stopped;
        listed.filter(|spare| spare.is_ready).map(|spare| spare.id).filter(is_stopped).collect()
    }

    fn missing_spares(&self) -> Option<String> {
        let (has, wanted) = (self.spares().len(), self.pool.spares());
        let sets = self.api.all(Resource::MachineSet);
        let holders =
            sets.filter(|set| set.items("/metadata/finalizers").iter().any(|it| it == finalizer::SPARES)).count();
        ((has, holders) != (wanted, wanted.min(1)))
            .then(|| format!("{holders} sets have {has} spares, and not {wanted}"))
    }

    fn machine_with_notice(&self) -> Option<String> {
        let notices = &self.ec2.notices;
        let has_notice = |machine: &&Arc<Value>| {
            let id = machine.instance_id().unwrap_or_default();
            notices.spot_statuses.contains_key(id)
                || notices.events.get(id).is_some_and(|event| event == OPEN_EVENT)
                || ["Replaceable", "StatusChecksPassed"].iter().any(|kind| !machine.condition(kind).is_null())
        };
        let machine = self.api.all(Resource::Machine).find(has_notice)?;
        Some(format!("Machine {} is still due to go: {}", machine.name(), machine["status"]["conditions"]))
    }

    fn machine_that_is_not_up(&self) -> Option<String> {
        let is_up = |machine: &&Arc<Value>| {
            let is_serving = |id: &str| {
                self.kubelets.get(id).is_some_and(|kubelet| kubelet.stage == Stage::Running)
                    && self.ec2.instances[id].state() == State::Running
            };
            machine.instance_id().is_some_and(is_serving) && !machine.is_leaving() && machine.is_ready()
        };
        let machine = self.api.all(Resource::Machine).find(|machine| !is_up(machine))?;
        Some(format!("Machine {} is not up: {}", machine.name(), machine["status"]["conditions"]))
    }

    pub fn leak(&self) -> Option<String> {
        // Only an account that a pool uses without a Secret is certain to be searched for orphans.
        let collects_orphans =
            self.flags.terminates_orphans && self.pool.credentials == Credentials::Controller && !self.pool.is_deleted;
        let spares = self.spares();
        let may_stay = |id: &String| {
            let instance = &self.ec2.instances[id];
            let was_quarantined = instance.described.tag(tag::ABANDONED).is_some();
            self.audit.orphans.contains(id)
                && (was_quarantined || !(collects_orphans && instance.account == "controller"))
        };
        let instances =
            self.ec2.instances.iter().filter(|(id, it)| it.is_alive() && !may_stay(id) && !spares.contains(id)).count();
        let [machines, nodes] = [Resource::Machine, Resource::Node].map(|resource| self.api.all(resource).count());
        let secrets =
            self.api.all(Resource::Secret).filter(|it| it.label("drover/secret").is_some() || is_of_update(it)).count();
        let is_clean = (instances, nodes, secrets) == (machines, machines, 0) && self.ec2.late_launches.is_empty();
        (!is_clean)
            .then(|| format!("{machines} Machines have {instances} instances, {nodes} Nodes and {secrets} Secrets"))
    }

    fn unfinished_pool(&self) -> Option<String> {
        let wanted = if self.pool.is_deleted { 0 } else { self.pool.replicas };
        let is_current = |machine: &&Arc<Value>| {
            let node = machine.instance_id().and_then(|id| self.node_of(id));
            let has_metadata = |node: &Arc<Value>| {
                node.label("tier") == Some(&self.pool.tier.to_string())
                    && node.items("/spec/taints").is_empty()
                    && node["spec"]["unschedulable"] != true
                    && node.annotation(annotation::SCALE_DOWN_DISABLED).is_none()
            };
            // A restore can make the cluster forget an update.
            let kubelet =
                machine.instance_id().and_then(|id| self.kubelets.get(id)).filter(|it| !it.version.is_empty());
            let has_version =
                kubelet.is_none_or(|it| it.version == self.pool.version) || self.count("etcd restored") > 0;
            has_version
                && !self.pool.would_replace(machine)
                && machine.owner_uid().is_some()
                && node.is_some_and(has_metadata)
        };
        let counts = (self.pool_machines().count(), self.pool_machines().filter(is_current).count());
        let says_complete = self.deployment().is_none_or(|deployment| {
            deployment.condition("Progressing")["reason"] == "Complete"
                && deployment.annotation(annotation::RESTORED_REPLICAS).is_none()
                && deployment["status"]["observedGeneration"] == deployment["metadata"]["generation"]
                && !deployment.condition("Warning").text("/message").starts_with("Machine ")
        });
        let sets = self.api.all(Resource::MachineSet);
        let is_unproven = |set: &&Arc<Value>| {
            set.annotation(annotation::HALTED).is_some()
                || set.annotation(annotation::ROLLOUT).is_some_and(|it| !it.contains("Proven"))
        };
        let owned = sets.clone().filter(|set| set.owner_uid().is_some());
        let has_short_history = owned.clone().count() <= 2 + owned.filter(is_unproven).count().min(1);
        let is_lone_set_full =
            sets.filter(|set| set.owner_uid().is_none()).all(|it| it["status"]["availableReplicas"] == 2);
        let is_finished = counts == (wanted, wanted) && says_complete && has_short_history && is_lone_set_full;
        (!is_finished).then(|| {
            let conditions = self.deployment().map(|deployment| deployment["status"]["conditions"].to_string());
            format!("{wanted} Machines are wanted, (all, current) are {counts:?}, and the pool says {conditions:?}")
        })
    }
}
