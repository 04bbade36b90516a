//! Rollouts beside the autoscaler and behind the health gate.

use super::*;
use crate::api::status::Failure;

#[test]
fn replicas_is_restored_for_each_write_of_one_removal_and_not_for_a_later_one() {
    let mut cluster =
        Cluster::settled(overlaid(autoscaled(), json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 2}}}})));
    cluster.upgrade("1.34.3");
    for surge in cluster.machines(|machine| !machine.has_joined()) {
        cluster.edit(&surge, |it| it.meta.annotate(annotation::DELETE_MACHINE, "now"));
    }
    let lower_to = |cluster: &mut Cluster, replicas| {
        let mut pool = MachineDeployment::clone(cluster.pool());
        pool.spec.replicas = Some(replicas);
        cluster.snapshot.deployments.replace(pool);
        cluster.reconcile();
        cluster.pool().spec.replicas.unwrap()
    };
    assert_eq!([2, 1].map(|replicas| lower_to(&mut cluster, replicas)), [3, 3]);

    // Their reconciler deletes the marked Machines at once.
    let now = cluster.context.now;
    for retired in cluster.machines(Machine::is_deleting_or_retired) {
        cluster.edit(&retired, |it| it.meta.deleted = Some(now));
    }
    cluster.context.now = cluster.context.now + minutes(1);
    cluster.reconcile();
    assert!(cluster.staying().len() == 3 && cluster.staying().iter().all(|machine| machine.has_joined()));
    assert_eq!(lower_to(&mut cluster, 2), 2);
}

#[test]
fn the_plan_that_begins_a_replacement_does_not_report_the_pool_as_complete() {
    let mut cluster = Cluster::settled(json!({}));
    let machine = cluster.staying().remove(0);
    cluster.edit(&machine, |it| it.meta.annotate(annotation::REPLACE, "true"));
    for write in
        deployment::plan(&cluster.snapshot, cluster.pool(), PoolInputs::default(), &cluster.context).stages.concat()
    {
        if let Write::Deployment(change) = write {
            cluster.make(change);
        }
    }
    assert_eq!(cluster.progress().reason, Reason::Scaling);
}

#[test]
fn waiting_for_min_ready_seconds_does_not_run_down_the_progress_deadline() {
    let mut cluster = Cluster::settled(json!({"spec": {"minReadySeconds": 900, "progressDeadlineSeconds": 60}}));
    cluster.upgrade("1.34.3");
    assert!(cluster.progress().message.starts_with("0 of 3 updated"), "its Machine has no Node yet");
    let new = cluster.machines(|machine| !machine.has_joined()).remove(0);
    cluster.register(&new);
    cluster.edit(&new, |it| it.status.node_ref = serde_json::from_value(json!({"name": it.meta.uid})).unwrap());
    cluster.edit(&new, |it| it.status.conditions.0.clear());
    let node = Node::clone(cluster.snapshot.node_named(&new.meta.uid).unwrap());
    cluster.snapshot.nodes.replace(Node { since: cluster.context.now, ..node });
    cluster.context.now = cluster.context.now + minutes(10);
    cluster.reconcile();
    assert_eq!(cluster.progress().reason, Reason::WaitingForMinReady);
}

impl Cluster {
    /// Stores a halt as the health gate would, and lets the pool act on it.
    fn fail_health_gate(&mut self) {
        let mut set = MachineSet::clone(self.snapshot.sets.all().max_by_key(|set| set.revision()).unwrap());
        set.meta.annotate(annotation::HALTED, "{}");
        self.snapshot.sets.replace(set);
        self.reconcile();
    }

    fn cordoned(&self) -> Vec<Arc<Machine>> {
        self.machines(|machine| machine.status.pool.cordoned)
    }
}

#[test]
fn the_repair_of_an_outdated_node_is_stored_before_its_replacement_is_created() {
    let mut cluster = Cluster::settled(json!({}));
    cluster.upgrade("1.34.3");
    let (dead, now) = (cluster.machines(Machine::has_joined).remove(0), cluster.context.now);
    let node = Node::clone(cluster.snapshot.node_of(&dead).unwrap());
    cluster.snapshot.nodes.replace(Node { readiness: Readiness::Unreachable, ..node });
    cluster.edit(&dead, |it| {
        it.status.conditions.set(condition::READY, false, Cause::new(Reason::NodeUnreachable, ""), now);
        it.status.conditions.set(condition::REPLACEABLE, true, Cause::new(Reason::NothingToKeep, ""), now);
    });
    cluster.reconcile();
    cluster.context.now = now + minutes(15);
    let stages = deployment::plan(&cluster.snapshot, cluster.pool(), PoolInputs::default(), &cluster.context).stages;
    let [Write::Machine(Change::Update { after, .. })] = stages[0].as_slice() else { panic!("{stages:?}") };
    assert_eq!(after.status.disruption.as_ref().unwrap().cause, "Repair");
}

#[test]
fn a_halted_pool_grows_and_heals_from_its_old_template() {
    let mut cluster = Cluster::settled(json!({}));
    cluster.upgrade("1.34.3");
    cluster.join_all();
    cluster.fail_health_gate();
    assert_eq!((cluster.staying().len(), cluster.cordoned().len()), (4, 1));

    cluster.apply(json!({"spec": {"replicas": 4}}));
    assert_eq!(cluster.coming(), ["1.33.4"]);
    cluster.join_all();
    cluster.fail(&cluster.machines(|machine| !machine.status.pool.cordoned)[0]);
    assert_eq!((cluster.coming(), cluster.progress().reason), (vec!["1.33.4".to_owned()], Reason::WorkloadUnhealthy));
}

#[test]
fn a_renewal_that_fails_the_gate_cordons_only_its_own_new_node() {
    let mut cluster = Cluster::settled(json!({"spec": {"replicas": 1}}));
    cluster.context.health_gate = Some(minutes(10));
    cluster.context.now = cluster.context.now + minutes(50);
    cluster.apply(json!({"metadata": {"annotations": {annotation::MAX_AGE: "1h"}}, "spec": {"replicas": 3}}));
    cluster.join_all();
    cluster.context.now = cluster.context.now + minutes(20);
    cluster.reconcile();
    let replacement = cluster.machines(|machine| !machine.has_joined()).remove(0);
    cluster.join_all();
    cluster.fail_health_gate();
    let cordoned: Vec<_> = cluster.cordoned().iter().map(|machine| machine.meta.uid.clone()).collect();
    assert_eq!((cordoned, cluster.staying().len()), (vec![replacement.meta.uid.clone()], 4));
    assert_eq!(cluster.progress().reason, Reason::WorkloadUnhealthy);
}

#[test]
fn a_pool_is_not_complete_while_a_machine_awaits_a_replacement_that_cannot_be_made() {
    let mut cluster = Cluster::settled(json!({}));
    let marked = cluster.staying().remove(0);
    cluster.edit(&marked, |machine| machine.meta.annotate(annotation::REPLACE, true));
    let mut set = MachineSet::clone(cluster.snapshot.sets.all().next().unwrap());
    set.status.last_failure = Some(Failure { time: cluster.context.now, attempts: 9, ..Failure::default() });
    cluster.snapshot.sets.replace(set);
    for write in
        deployment::plan(&cluster.snapshot, cluster.pool(), PoolInputs::default(), &cluster.context).stages.concat()
    {
        match write {
            Write::Deployment(report) => cluster.make(report),
            other => assert!(!matches!(other, Write::Machine(Change::Create(_))), "the set is backing off"),
        }
    }
    assert_ne!(cluster.progress().reason, Reason::Complete);
}

#[test]
fn a_template_is_not_proven_by_a_pause_that_comes_just_after_its_set_was_created() {
    let mut cluster = Cluster::settled(json!({}));
    let upgrade = json!({"spec": {"template": {"spec": {"versions": {"kubelet": "1.34.3"}}}}});
    cluster.manifest = overlaid(cluster.manifest.take(), upgrade);
    cluster.snapshot.deployments.replace(decode(&cluster.manifest));
    let plan = deployment::plan(&cluster.snapshot, cluster.pool(), PoolInputs::default(), &cluster.context);
    for write in plan.stages.concat() {
        if let Write::Set(Change::Create(mut set)) = write {
            set.meta.uid = "new".into();
            cluster.make(Change::Create(set));
        }
    }
    cluster.apply(json!({"spec": {"paused": true}}));
    let set = cluster.snapshot.sets.all().find(|set| set.meta.uid == "new").unwrap();
    assert!(!crate::plan::gate::record::is_proven(set));
}

#[test]
fn a_machine_that_has_not_joined_is_no_canary() {
    let mut cluster = Cluster::settled(json!({"metadata": {"annotations": {annotation::CANARY: "manual"}}}));
    let late = cluster.staying().remove(0);
    cluster.upgrade("1.34.3");
    cluster.join(&cluster.machines(|machine| !machine.has_joined())[0]);
    cluster.snapshot.nodes.remove(&Key::new("", &late.meta.uid), "", Time(0));
    cluster.edit(&late, |it| it.status.node_ref = None);
    cluster.reconcile();
    let removal = cluster.snapshot.machines.get(&late.meta.key).unwrap().removal().cloned().unwrap();
    assert_eq!((removal.method, removal.canary), (Method::Roll, false));
}
