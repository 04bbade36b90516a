use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{settle::LaunchStep, *};
use crate::{
    api::{
        fixtures::{decode, machine_spec},
        names::finalizer,
        reason::Reason,
    },
    plan::{
        failure::AwsFailure,
        instance::Instance,
        store::Changed,
        token::Token,
        wake::{Task, Wakes},
        write::{Change, Write},
    },
};

/// Never edit this file: it stands for what earlier versions have stored.
const FORMAT_1: &str = include_str!("format-1.json");

fn record(format: &str) -> Arc<Record> {
    let data = json!({"format": STANDARD.encode(format), "launches": STANDARD.encode(FORMAT_1)});
    Arc::new(decode(&json!({"metadata": Record::key("one"), "data": data})))
}

fn waiting_machines() -> Snapshot {
    let mut snapshot = Snapshot::default();
    for name in ["one", "two"] {
        let annotations = json!({annotation::MANAGED: "true"});
        let metadata = json!({"namespace": "pools", "name": name, "uid": name, "finalizers": [finalizer::INSTANCE], "annotations": annotations});
        let spec = machine_spec(json!({"instanceProfile": {"secretKeyRef": {"name": "aws", "key": "profile"}}}));
        snapshot.machines.replace(decode(&json!({"metadata": metadata, "spec": spec})));
    }
    snapshot
}

fn context() -> Context {
    let server = "1.34.0".parse().unwrap();
    Context {
        now: Time(0),
        watching_since: Time(0),
        server,
        cluster_uid: "c".into(),
        join_timeout: None,
        drain_timeout: None,
        health_gate: None,
        node_defaults: Default::default(),
    }
}

fn refusal(class: Class) -> AwsFailure {
    AwsFailure { class, code: String::new(), cause: Cause::new(Reason::AWSRefused, "Value (from-a-secret) is invalid") }
}

#[test]
fn a_stored_record_opens_whole() {
    assert_eq!(json!(record("1").launches), serde_json::from_str::<Value>(FORMAT_1).unwrap());
}

#[test]
fn a_record_of_a_later_format_stops_its_owners_launches() {
    let mut snapshot = waiting_machines();
    let next = |snapshot: &Snapshot| {
        Launcher::default().next_group(snapshot, "one", &context(), &mut RequeueAt::default()).len()
    };
    assert_eq!(next(&snapshot), 1);
    snapshot.records.replace(Record::clone(&record("2")));
    assert_eq!(next(&snapshot), 0);
    assert_eq!(Launcher::default().causes(&snapshot, "one")["one"].reason, Reason::LaunchRecordUnreadable);
}

#[test]
fn instances_with_one_launch_index_still_get_a_machine_each() {
    let (record, mut progress) = (record("1"), Progress::default());
    progress.sent(Ok(["i-1", "i-2"].map(|id| Instance { id: id.into(), ..Instance::default() }).into()), 2, Time(0));
    let LaunchStep::Write(binds) = progress.next(&waiting_machines(), &record, &record.launches[0], &context()) else {
        panic!("no binds")
    };
    let bound = binds.iter().map(|bind| match bind {
        Write::Machine(Change::Update { after, .. }) => (after.meta.name(), after.instance_id().unwrap()),
        other => panic!("{other:?}"),
    });
    assert_eq!(bound.collect::<Vec<_>>(), [("one", "i-1"), ("two", "i-2")]);
}

#[test]
fn a_large_launch_is_bound_once_the_next_have_gone_or_it_has_waited_enough() {
    let mut snapshot = waiting_machines();
    let mut record = Record::clone(&record("1"));
    let sample = Machine::clone(snapshot.machines.all().next().unwrap());
    let launch = &mut record.launches[0];
    launch.machines.clear();
    for name in (0..20).map(|number| format!("member-{number}")) {
        let mut machine = sample.clone();
        (machine.meta.key.name, machine.meta.uid) = (name.clone(), name);
        launch.machines.push(Claim { key: machine.meta.key.clone(), uid: machine.meta.uid.clone() });
        snapshot.machines.replace(machine);
    }
    let record = Arc::new(record);
    let binds = |snapshot: &Snapshot, launched: usize, now| {
        let instance = |launch_index| Instance { id: format!("i-{launch_index}"), launch_index, ..Instance::default() };
        let mut progress = Progress::default();
        progress.sent(Ok((0..launched).map(instance).collect()), 20, Time(0));
        matches!(
            progress.next(snapshot, &record, &record.launches[0], &Context { now, ..context() }),
            LaunchStep::Write(_)
        )
    };
    assert!(!binds(&snapshot, 20, Time(1)), "Machine one still waits for its launch");
    assert!(binds(&snapshot, 19, Time(1)) && binds(&snapshot, 20, Time(8)));
    snapshot.machines.remove(&sample.meta.key, &sample.meta.uid, Time(0));
    assert!(binds(&snapshot, 20, Time(1)));
}

#[test]
fn only_a_true_lack_of_capacity_is_held_against_other_pools() {
    let launch = &record("1").launches[0];
    for (class, is_shared) in [(Class::Capacity, true), (Class::Configuration, false), (Class::Denied, false)] {
        let (mut launcher, mut progress, mut of_account) =
            (Launcher::default(), Progress::authored(launch), Avoided::default());
        progress.sent(Err(refusal(class)), 2, Time(0));
        launcher.progress.insert(launch.client_token.clone(), progress);
        launcher.closed(&waiting_machines(), launch, &mut of_account, Time(0));
        assert_eq!(of_account != Avoided::default(), is_shared, "{class:?}");
        assert_ne!(of_account.with(&launcher.avoided), Avoided::default());
    }
}

#[test]
fn a_refusal_does_not_quote_a_value_from_a_secret() {
    let failure = record("1").launches[0].without_secrets(&waiting_machines(), refusal(Class::Configuration));
    assert_eq!(failure.cause.message, "Value (<hidden>) is invalid");
}

#[test]
fn a_new_launch_does_not_wake_the_tokens_of_the_others() {
    let before = record("1");
    let mut after = Record::clone(&before);
    after.launches.push(Launch {
        client_token: "next".into(),
        token: Some(super::BootstrapToken { id: "nextid".into(), secret: Default::default() }),
        ..after.launches[0].clone()
    });
    let changed = Changed { before: Some(before), after: Some(Arc::new(after)) };
    let mut woken = Record::tasks_to_wake(&Snapshot::default(), &changed);
    woken.retain(|task| matches!(task, Task::Token(_)));
    assert_eq!(woken, [Task::Token(Token::key("nextid"))]);
}

/// One open launch for Machine `one`, whose token exists, against an EC2 in which look-ups find nothing.
struct OpenLaunch {
    snapshot: Snapshot,
    record: Arc<Record>,
    progress: Progress,
    now: Time,
}

impl OpenLaunch {
    fn authored() -> Self {
        let mut record = Record::clone(&record("1"));
        record.launches[0].machines.truncate(1);
        let mut snapshot = waiting_machines();
        snapshot.tokens.replace(Token::for_launch(&record.launches[0], Time(0)).unwrap());
        Self { snapshot, progress: Progress::authored(&record.launches[0]), record: Arc::new(record), now: Time(0) }
    }

    fn count_send(&mut self) {
        Arc::make_mut(&mut self.record).launches[0].sends += 1;
    }

    /// Takes the steps up to the next send or the end of the launch, and returns their names.
    fn run(&mut self) -> Vec<&'static str> {
        let mut taken = Vec::new();
        while !matches!(taken.last(), Some(&("send" | "close" | "close and delete the token"))) {
            assert!(taken.len() < 200, "{taken:?}");
            let context = Context { now: self.now, ..context() };
            let step = self.progress.next(&self.snapshot, &self.record, &self.record.launches[0], &context);
            taken.push(match step {
                LaunchStep::ReadLive(read) => {
                    self.progress.read_live(read);
                    "read"
                }
                LaunchStep::RecordSend(_) => {
                    self.count_send();
                    self.progress.send_recorded();
                    "record"
                }
                LaunchStep::LookUp => {
                    self.progress.looked_up(Ok(Vec::new()), 1, self.now);
                    "look up"
                }
                LaunchStep::Wait(until) => {
                    self.now = until;
                    "wait"
                }
                LaunchStep::Send => "send",
                LaunchStep::Close(writes) if writes.len() == 1 => "close",
                LaunchStep::Close(_) => "close and delete the token",
                LaunchStep::Write(_) | LaunchStep::Terminate(_) => panic!("there is no instance"),
            });
        }
        taken
    }

    fn after(&mut self, failure: Class) -> Vec<&'static str> {
        self.progress.sent(Err(refusal(failure)), 1, self.now);
        self.run()
    }
}

#[test]
fn a_refusal_ends_a_launch_that_was_only_throttled_before() {
    let mut launch = OpenLaunch::authored();
    assert_eq!(launch.run(), ["read", "send"]);
    assert_eq!(launch.after(Class::Throttled), ["wait", "read", "record", "send"]);
    assert_eq!(launch.after(Class::Capacity), ["close and delete the token"]);
    assert!(launch.progress.refusal().is_some());
}

#[test]
fn a_refusal_proves_nothing_after_an_unanswered_send() {
    let mut launch = OpenLaunch::authored();
    launch.run();
    for failure in [Class::Unknown, Class::Capacity] {
        assert_eq!(launch.after(failure), ["wait", "look up", "read", "record", "send"]);
    }
    assert!(launch.progress.refusal().is_none());
}

#[test]
fn a_refusal_proves_nothing_if_another_process_has_sent() {
    let mut launch = OpenLaunch::authored();
    launch.run();
    launch.count_send();
    assert_eq!(launch.after(Class::Capacity), ["look up", "read", "record", "send"]);
    assert!(launch.progress.refusal().is_none());
}

#[test]
fn a_used_client_token_is_looked_up_for_ten_minutes_and_never_sent_again() {
    let mut launch = OpenLaunch::authored();
    launch.run();
    assert!(launch.after(Class::TokenUsed).ends_with(&["look up", "close"]));
    assert!(launch.now >= Time(0) + minutes(10));
}
