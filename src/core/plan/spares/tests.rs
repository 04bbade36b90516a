use super::{
    review::{Facts, LONGEST_SETUP, Review, review},
    *,
};
use crate::{
    api::{fixtures::decode, names::tag},
    plan::instance::{Instance, State},
};

fn instance(id: &str, state: State, reason: &str) -> Instance {
    let (tags, state_reason) =
        ([(tag::WARM.to_owned(), "set".to_owned())].into(), Some((reason.into(), String::new())));
    Instance { id: id.to_owned(), state, state_reason, tags, ..Instance::default() }
}

fn reviewed(snapshot: &Snapshot, known: &[&str], listed: &[Instance], now: Time) -> Review {
    let instances = known.iter().map(|id| Spare { id: (*id).to_owned(), ..Spare::default() }).collect();
    let facts = Facts { owner: "uid", listed, wanted: 9, is_current: &|spare| spare.id != "i-outdated", now };
    review(snapshot, Spares { instances, ..Spares::default() }, &facts)
}

fn ids(spares: &[Spare]) -> Vec<&str> {
    spares.iter().map(|spare| spare.id.as_str()).collect()
}

#[test]
fn only_an_instance_that_stopped_itself_is_ready() {
    let listed = [
        instance("i-done", State::Stopped, "Client.InstanceInitiatedShutdown"),
        instance("i-interrupted", State::Stopped, "Client.UserInitiatedShutdown"),
        instance("i-outdated", State::Stopped, "Client.InstanceInitiatedShutdown"),
        instance("i-busy", State::Running, ""),
    ];
    let known = ["i-done", "i-interrupted", "i-outdated", "i-busy", "i-invisible"];
    let early = reviewed(&Snapshot::default(), &known, &listed, Time(60));
    assert_eq!(ids(&early.kept.instances), ["i-done", "i-busy", "i-invisible"]);
    assert_eq!(Vec::from_iter(early.kept.instances.iter().map(|it| it.is_ready)), [true, false, false]);
    assert_eq!((ids(&early.discarded), early.failed), (vec!["i-interrupted", "i-outdated"], None));

    let late = reviewed(&Snapshot::default(), &known, &listed, Time(0) + LONGEST_SETUP);
    assert_eq!((ids(&late.kept.instances), late.failed.unwrap().id.as_str()), (vec!["i-done"], "i-busy"));
}

#[test]
fn a_node_is_neither_a_spare_nor_discarded_whatever_a_stale_read_says() {
    let mut snapshot = Snapshot::default();
    for id in ["i-listed", "i-unlisted"] {
        snapshot
            .nodes
            .replace(decode(&json!({"metadata": {"name": id}, "spec": {"providerID": format!("aws:///z/{id}")}})));
    }
    let listed = ["i-listed", "i-unlisted", "i-stray"]
        .map(|id| instance(id, State::Stopped, "Client.InstanceInitiatedShutdown"));
    let review = reviewed(&snapshot, &["i-listed"], &listed, Time(60));
    assert_eq!((ids(&review.kept.instances), ids(&review.discarded)), (vec![], vec!["i-stray"]));
}

#[test]
fn a_launch_stays_stored_until_each_of_its_instances_has_been_seen() {
    let launch = SpareLaunch { client_token: String::new(), count: 2, seen: Vec::new(), spare: Spare::default() };
    let (mut stored, listed) =
        (Spares { launch: Some(launch), ..Spares::default() }, [instance("i-1", State::Running, "")]);
    for _ in 0..2 {
        let facts = Facts { owner: "uid", listed: &listed, wanted: 0, is_current: &|_| true, now: Time(60) };
        stored = review(&Snapshot::default(), stored, &facts).kept;
    }
    assert!(stored.instances.is_empty() && stored.launch.is_some());
}

#[test]
fn a_copy_of_a_set_has_no_spares_and_a_problem_goes_with_the_finalizer() {
    let mut meta = Meta { uid: "original".into(), ..Meta::default() };
    let problem = Some((Reason::AWSRefused, String::new()));
    Spares { instances: vec![Spare::default()], problem, ..Spares::of(&meta) }.store(&mut meta, true);
    assert_eq!(Spares::of(&meta).instances.len(), 1);
    assert!(Spares::of(&Meta { uid: "copy".into(), ..meta.clone() }).instances.is_empty());
    Spares { instances: Vec::new(), ..Spares::of(&meta) }.store(&mut meta, false);
    assert!(meta.annotations.is_empty() && meta.finalizers.is_empty());
}
