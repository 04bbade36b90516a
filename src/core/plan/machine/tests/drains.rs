//! The deletion of a Machine whose Node has pods, one reconcile at a time.

use super::*;
use crate::{
    api::{
        disruption::{Disruption, Method, Step},
        names::{label, taint},
    },
    plan::machine::requests::{Refusal, RefusalKind, Removal},
};

struct Drain {
    case: Case,
    pods: Vec<Pod>,
    /// The names of the pods that a budget protects.
    protected: Vec<&'static str>,
    has_node_ports: bool,
    has_attachments: bool,
    events: Vec<Event>,
    is_terminating: bool,
}

fn pod(name: &str) -> Pod {
    Pod { key: Key::new("shop", name), uid: name.to_owned(), ..Pod::default() }
}

impl Drain {
    fn of(pods: Vec<Pod>) -> Self {
        let mut case = Case::new();
        case.poll(Some(State::Running));
        let node: Node =
            decode(&json!({"metadata": {"name": "ip-1"}, "spec": {"providerID": "aws:///eu-central-1a/i-1"}}));
        case.snapshot.nodes.replace(Node { readiness: Readiness::Ready, ..node });
        let machine = Arc::make_mut(&mut case.machine);
        machine.meta.deleted = Some(case.context.now);
        machine.status.node_ref = serde_json::from_value(json!({"name": "ip-1"})).unwrap();
        let (protected, events) = (Vec::new(), Vec::new());
        Self { case, pods, protected, has_node_ports: false, has_attachments: false, events, is_terminating: false }
    }

    /// Lets the time pass and reconciles once. Returns the names of the pods that are left.
    fn after(&mut self, wait: u64) -> Vec<&str> {
        self.case.context.now = self.case.context.now + seconds(wait);
        let mut answers = Answers { accident: Some(None), ..Answers::default() };
        let (mut has_asked, mut live_reads) = (true, Vec::new());
        while std::mem::take(&mut has_asked) {
            let Case { snapshot, inventory, context, machine } = &self.case;
            let inputs = MachineInputs {
                inventory: Ok(inventory),
                launch_problem: None,
                answers: &answers,
                live_reads: &live_reads,
                blocked_by: None,
            };
            let plan = decide(snapshot, machine, inputs, context);
            self.events.extend(plan.events);
            for step in plan.steps {
                match step {
                    MachineStep::Ask(request) => {
                        self.answer(request, &mut answers);
                        has_asked = true;
                    }
                    MachineStep::Write(Write::Machine(Change::Update { after, .. })) => {
                        self.case.machine = after.into()
                    }
                    MachineStep::Write(Write::Node(Change::Update { after, .. })) => {
                        _ = self.case.snapshot.nodes.replace(*after)
                    }
                    MachineStep::Write(Write::Node(Change::Delete(_))) => self.case.snapshot.nodes = Default::default(),
                    MachineStep::ReadLive(read) => {
                        live_reads.push(read);
                        has_asked = true;
                    }
                    MachineStep::Terminate(_) => self.is_terminating = true,
                    other => panic!("{other:?}"),
                }
            }
        }
        self.pods.iter().map(|pod| pod.key.name.as_str()).collect()
    }

    fn answer(&mut self, request: Request, answers: &mut Answers) {
        match request {
            Request::PodsOn(node) => _ = answers.pods.insert(node, self.pods.clone()),
            Request::NodePorts => answers.has_node_ports = Some(self.has_node_ports),
            Request::Attachments { .. } => answers.has_attachments = Some(self.has_attachments),
            Request::Volumes => answers.volumes = Some(Arc::default()),
            Request::RemovePods(removals) => {
                for (pod, removal) in removals {
                    let is_allowed = removal == Removal::Delete || !self.protected.contains(&pod.uid.as_str());
                    self.pods.retain(|other| other.uid != pod.uid || !is_allowed || removal < Removal::Evict);
                    let outcome = is_allowed
                        .then_some(())
                        .ok_or(Refusal { kind: RefusalKind::NotNow, why: "a budget".to_owned() });
                    answers.removals.insert((pod.uid, removal), outcome);
                }
            }
            other => panic!("{other:?}"),
        }
    }

    fn reason(&self) -> Reason {
        waiting_for(&self.case.machine).unwrap().reason
    }

    fn node(&self) -> Option<&Arc<Node>> {
        self.case.snapshot.node_named("ip-1")
    }

    fn is_in_load_balancers(&self) -> bool {
        !self.node().unwrap().meta.labels.contains_key(label::EXCLUDE_FROM_LOAD_BALANCERS)
    }
}

#[test]
fn a_drain_is_stored_as_begun_before_its_node_is_cordoned() {
    let mut drain = Drain::of(vec![pod("web")]);
    drain.protected = vec!["web"];
    let removal = Disruption::new("Rollout", "", Method::Roll, Step::Due, drain.case.context.now);
    let machine = Arc::make_mut(&mut drain.case.machine);
    (machine.meta.deleted, machine.status.disruption) = (None, Some(Box::new(removal)));
    let state = |drain: &Drain| (drain.case.machine.removal().unwrap().step, drain.node().unwrap().unschedulable);
    drain.after(0);
    assert_eq!((drain.reason(), state(&drain)), (Reason::DrainDeferred, (Step::Held, false)));

    drain.protected.clear();
    assert_eq!(drain.after(1), ["web"]);
    assert_eq!(state(&drain), (Step::Draining, false));
    assert!(drain.after(1).is_empty());
}

#[test]
fn critical_pods_go_last() {
    let mut drain = Drain::of(vec![Pod { is_critical: true, ..pod("dns") }, pod("web")]);
    assert_eq!(drain.after(0), ["dns"]);
    assert!(drain.after(1).is_empty());
}

#[test]
fn a_budget_is_a_problem_only_after_two_minutes_without_an_eviction() {
    let mut drain = Drain { protected: vec!["one", "two"], ..Drain::of(vec![pod("one"), pod("two")]) };
    drain.after(0);
    drain.protected.pop();
    let reasons = [100, 100, 20].map(|wait| {
        drain.after(wait);
        drain.reason()
    });
    assert_eq!(reasons, [Reason::Draining, Reason::Draining, Reason::DrainBlocked]);
}

#[test]
fn a_timeout_is_shown_and_leaves_a_blocked_pod_its_grace_period() {
    let mut drain = Drain { protected: vec!["db"], ..Drain::of(vec![Pod { grace_period: minutes(2), ..pod("db") }]) };
    drain.case.context.drain_timeout = Some(minutes(10));
    let deadline = drain.case.context.now + minutes(10);
    drain.after(0);
    assert!(waiting_for(&drain.case.machine).unwrap().message.ends_with(&format!("times out at {deadline}")));
    assert_eq!(drain.after(479), ["db"]);
    assert!(drain.after(1).is_empty() && !drain.is_terminating);
}

#[test]
fn a_pod_that_comes_back_needs_its_budgets_consent_and_is_named() {
    let mut drain = Drain { protected: vec!["again"], ..Drain::of(vec![pod("first")]) };
    drain.after(0);
    drain.pods.push(Pod { tolerates_cordon: true, created: drain.case.context.now + seconds(1), ..pod("again") });
    drain.after(2);
    assert!(!drain.is_terminating);
    drain.protected.clear();
    assert_eq!(drain.after(1), ["again"]);
    let names_it = |event: &Event| matches!(event, Event::Warning(it) if it.reason == Reason::PodsLeftOnNode && it.message.contains("shop/again"));
    assert!(drain.is_terminating && drain.events.iter().any(names_it));
}

#[test]
fn a_node_leaves_the_load_balancers_after_its_pods_and_a_late_pod_is_still_evicted() {
    let mut drain = Drain { protected: vec!["web"], has_node_ports: true, ..Drain::of(vec![pod("web")]) };
    drain.after(0);
    assert!(drain.is_in_load_balancers());
    drain.pods.clear();
    drain.after(1);
    drain.after(29);
    assert!(!drain.is_in_load_balancers() && !drain.is_terminating);
    drain.pods.push(pod("late"));
    assert!(drain.after(1).is_empty() && !drain.is_terminating);
    drain.after(1);
    assert!(drain.is_terminating);
}

#[test]
fn a_volume_is_awaited_until_its_attachment_has_gone() {
    let mut drain =
        Drain { has_attachments: true, ..Drain::of(vec![Pod { claims: vec!["data".into()], ..pod("db") }]) };
    drain.after(0);
    drain.after(1);
    assert_eq!((drain.reason(), drain.is_terminating), (Reason::WaitingForVolumes, false));
    drain.has_attachments = false;
    drain.after(1);
    assert!(drain.is_terminating);
}

#[test]
fn the_volumes_of_a_terminated_instance_are_released_before_its_node_is_deleted() {
    let mut drain = Drain::of(vec![pod("db")]);
    let with_volumes = |drain: &mut Drain, has_attached_volumes| {
        drain.case.snapshot.nodes.replace(Node { has_attached_volumes, ..Node::clone(drain.node().unwrap()) });
        drain.after(1);
    };
    drain.case.poll(Some(State::Terminated));
    with_volumes(&mut drain, true);
    assert_eq!(drain.node().unwrap().taints[0].key, taint::OUT_OF_SERVICE);
    with_volumes(&mut drain, false);
    assert!(drain.node().is_none());
}
