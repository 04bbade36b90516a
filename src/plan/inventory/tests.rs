//! How a large fleet is listed.

use super::*;

const WHOLE: Poll = Poll::Listing { inherited: false };
const SHORT: Poll = Poll::ShortListing { inherited: false };

fn machine(number: usize) -> Key {
    Key::new("pools", format!("machine-{number}"))
}

fn instance(number: usize, state: State) -> Instance {
    let tags = [(tag::CLUSTER_UID.to_owned(), "c".to_owned())].into();
    Instance { id: format!("i-{number}"), state, tags, ..Instance::default() }
}

struct Fleet {
    inventory: Inventory,
    size: usize,
    now: Time,
}

impl Fleet {
    fn running(size: usize) -> Self {
        let (mut inventory, now) = (Inventory::new("c"), Time(0) + minutes(60));
        for number in 0..size {
            let interest = Interest { instances: vec![format!("i-{number}")], machine_uids: Vec::new() };
            inventory.watch(&machine(number), interest, now);
        }
        Self { inventory, size, now }
    }

    /// Answers the poll that is due next, with the first instance in `state` and the others running.
    fn poll(&mut self, state: State) -> (Poll, BTreeSet<Key>) {
        self.now = self.inventory.next_poll(self.now).err().unwrap_or(self.now);
        let poll = self.inventory.next_poll(self.now).unwrap();
        let all = (0..self.size).map(|number| instance(number, if number == 0 { state } else { State::Running }));
        let found = all.filter(|instance| match &poll {
            Poll::Listing { .. } => true,
            Poll::ShortListing { .. } => instance.state != State::Running,
            Poll::Ids(ids) => ids.contains(&instance.id),
        });
        let woken = self.inventory.absorb(&poll, found.collect(), self.now);
        (poll, woken)
    }
}

#[test]
fn a_larger_fleet_is_listed_whole_less_often_and_at_least_every_tenth_time() {
    for (size, every) in [(1, 1), (500, 1), (501, 2), (1000, 2), (5000, 10), (6000, 10)] {
        let mut fleet = Fleet::running(size);
        let polls: Vec<_> = (0..=10).map(|_| fleet.poll(State::Running).0).collect();
        let expected: Vec<_> = (0..=10).map(|turn| if turn % every == 0 { WHOLE } else { SHORT }).collect();
        assert_eq!(polls, expected, "{size}");
        assert_eq!(fleet.now, Time(0) + minutes(60) + 10 * LISTING_INTERVAL);
    }
}

#[test]
fn short_listings_show_an_instance_that_stops_starts_and_ends() {
    let mut fleet = Fleet::running(3000);
    let news = BTreeSet::from([machine(0)]);
    fleet.poll(State::Running);
    assert_eq!(fleet.poll(State::Stopped), (SHORT, news.clone()));
    assert_eq!(fleet.poll(State::Stopped), (SHORT, BTreeSet::new()));
    assert_eq!(fleet.poll(State::Running), (SHORT, BTreeSet::new()));
    assert_eq!(fleet.poll(State::Running), (Poll::Ids(vec!["i-0".into()]), news.clone()));
    assert_eq!(fleet.poll(State::Terminated), (SHORT, news));
}

#[test]
fn a_search_for_an_inherited_instance_takes_whole_listings() {
    let mut fleet = Fleet::running(1000);
    let interest = Interest { instances: Vec::new(), machine_uids: vec!["uid".into()] };
    fleet.inventory.watch(&machine(1000), interest, fleet.now);
    assert_eq!([(); 2].map(|()| fleet.poll(State::Running).0), [true; 2].map(|inherited| Poll::Listing { inherited }));
}

#[test]
fn an_instance_in_doubt_or_with_edited_tags_is_looked_up_once_after_a_short_listing() {
    let edit = Adjustment { remove_tags: vec!["team".into()], ..Adjustment::default() };
    let mut fleet = Fleet::running(3000);
    fleet.poll(State::Running);
    fleet.inventory.doubt("i-1");
    fleet.inventory.note_adjustment("i-2", Ok(&edit), fleet.now);
    let polls = [(); 4].map(|()| fleet.poll(State::Running).0);
    assert_eq!(polls, [SHORT, Poll::Ids(vec!["i-1".into(), "i-2".into()]), SHORT, SHORT]);
}
