//! EC2: client tokens, partial launches, capacity, throttling, and reads that lag.

use std::collections::BTreeMap;

use crate::{
    api::{
        names::tag,
        status::Cause,
        time::{Time, minutes, seconds},
    },
    dice::Dice,
    plan::{
        failure::{AwsFailure, Class},
        instance::{Instance, State},
        inventory::Poll,
        launch::record::Launch,
    },
};

pub const ZONES: [&str; 3] = ["eu-central-1a", "eu-central-1b", "eu-central-1c"];

pub fn failure(class: Class) -> AwsFailure {
    AwsFailure {
        class,
        code: format!("{class:?}"),
        cause: Cause::new(format!("{class:?}").as_str().into(), "EC2 said no"),
    }
}

pub struct Life {
    pub instance: Instance,
    /// Its states and when each begins. Some may be in the future.
    states: Vec<(Time, State)>,
    /// The bootstrap token in its userdata, and the Machine that it was launched for.
    pub token_id: String,
    pub machine_uid: String,
}

impl Life {
    /// `None` before its launch, and an hour after its end.
    pub fn state_at(&self, time: Time) -> Option<State> {
        let (since, state) = self.states.iter().rfind(|(since, _)| *since <= time)?;
        (*state != State::Terminated || time < *since + minutes(60)).then_some(*state)
    }

    pub fn is_alive(&self, now: Time) -> bool {
        self.state_at(now).is_some_and(|state| !state.is_ending())
    }

    pub fn next_change(&self, now: Time) -> Option<Time> {
        self.states.iter().map(|(since, _)| *since).find(|since| *since > now)
    }

    pub fn enter(&mut self, state: State, now: Time) {
        if self.is_alive(now) {
            self.states.retain(|(since, _)| *since <= now);
            self.states.push((now, state));
            self.states.extend((state == State::ShuttingDown).then_some((now + seconds(8), State::Terminated)));
        }
    }

    fn seen_at(&self, time: Time) -> Option<Instance> {
        Some(Instance { state: self.state_at(time)?, ..self.instance.clone() })
    }
}

#[derive(Default)]
pub struct Ec2 {
    pub lives: BTreeMap<String, Life>,
    /// The longest that a read may be behind, in seconds.
    pub lag: u64,
    /// Zones that have only so many instances left.
    pub capacity: BTreeMap<String, usize>,
    /// Until when every call fails, and how.
    pub outage: Option<(Time, Class)>,
    /// Launches whose callers have given up, and when each arrives all the same.
    pub late_requests: Vec<(Time, Launch)>,
}

impl Ec2 {
    pub fn check(&self, now: Time) -> Result<(), AwsFailure> {
        self.outage.filter(|(until, _)| now < *until).map_or(Ok(()), |(_, class)| Err(failure(class)))
    }

    /// The launch's instances, and whether they are new.
    pub fn run(&mut self, launch: &Launch, dice: &mut Dice, now: Time) -> Result<(Vec<Instance>, bool), AwsFailure> {
        let request = &launch.request;
        let is_repeat =
            |life: &&Life| life.instance.client_token == launch.client_token && life.instance.zone == request.zone;
        let earlier: Vec<_> = self.lives.values().filter(is_repeat).collect();
        if earlier.iter().any(|life| !life.is_alive(now)) && dice.percent(50) {
            return Err(failure(Class::TokenUsed));
        }
        if !earlier.is_empty() {
            let instance = |life: &&Life| {
                life.seen_at(now).unwrap_or(Instance { state: State::Terminated, ..life.instance.clone() })
            };
            return Ok((earlier.iter().map(instance).collect(), false));
        }
        let mut count = launch.machines.len();
        if let Some(left) = self.capacity.get_mut(&request.zone) {
            count = count.min(*left);
            *left -= count;
        }
        if count == 0 {
            return Err(failure(Class::Capacity));
        }
        let launched =
            (0..count).map(|index| self.start(launch, index, now + seconds(1 + dice.up_to(4)), now)).collect();
        Ok((launched, true))
    }

    fn start(&mut self, launch: &Launch, index: usize, running_at: Time, now: Time) -> Instance {
        let request = &launch.request;
        // The lowest free address, so that Node names are reused as often as they can be.
        let is_taken = |name: &String| {
            self.lives.values().any(|it| {
                it.instance.private_dns_name == *name && it.state_at(now).is_some_and(|s| s != State::Terminated)
            })
        };
        let instance = Instance {
            id: format!("i-{:03}", self.lives.len()),
            launched_at: now,
            client_token: launch.client_token.clone(),
            launch_index: index,
            zone: request.zone.clone(),
            subnet: request.subnet.clone(),
            instance_type: request.instance_type.clone(),
            is_spot: request.spot.is_some(),
            private_dns_name: (0..).map(|host| format!("ip-{host}")).find(|name| !is_taken(name)).unwrap_or_default(),
            source_dest_check: true,
            tags: request.tags.clone(),
            ..Instance::default()
        };
        let life = Life {
            instance: instance.clone(),
            states: vec![(now, State::Pending), (running_at, State::Running)],
            token_id: launch.token_id.clone(),
            machine_uid: launch.machines[index].uid.clone(),
        };
        self.lives.insert(instance.id.clone(), life);
        instance
    }

    /// Each instance is seen as it was at its own moment in the recent past.
    pub fn describe(&self, dice: &mut Dice, now: Time, filter: impl Fn(&Life) -> bool) -> Vec<Instance> {
        let mut moment = || Time(now.0.saturating_sub_unsigned(dice.up_to(self.lag)));
        self.lives.values().filter(|life| filter(life)).filter_map(|life| life.seen_at(moment())).collect()
    }

    pub fn poll(&self, poll: &Poll, dice: &mut Dice, now: Time) -> Vec<Instance> {
        self.describe(dice, now, |life| match poll {
            Poll::Ids(ids) => ids.contains(&life.instance.id),
            // A terminated instance loses its tags.
            Poll::Listing { .. } => {
                life.instance.tag(tag::CLUSTER_UID).is_some() && life.state_at(now) != Some(State::Terminated)
            }
        })
    }

    pub fn terminate(&mut self, id: &str, dice: &mut Dice, now: Time) -> Result<State, AwsFailure> {
        let moment = Time(now.0.saturating_sub_unsigned(dice.up_to(self.lag)));
        let life =
            self.lives.get_mut(id).filter(|life| life.state_at(moment).is_some()).ok_or(failure(Class::NotFound))?;
        life.enter(State::ShuttingDown, now);
        Ok(life.state_at(now).unwrap_or(State::Terminated))
    }
}
