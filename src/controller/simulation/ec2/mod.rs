//! EC2 in memory: accounts, client tokens, partial launches, capacity, and reads that lag.

mod client;
pub mod notices;
mod spares;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{rng::Rng, world::World};
use crate::{
    api::{
        config_var::Sensitive,
        names::{label, tag},
        status::Address,
        time::{Time, minutes, seconds},
    },
    aws::{
        api::{Filter, Reply},
        errors::error_response,
    },
    plan::{
        failure::AwsFailure,
        instance::{Instance, State},
        launch::record::Launch,
        reservation::Reservation,
    },
    process::now,
};

pub const ZONES: [&str; 3] = ["eu-central-1a", "eu-central-1b", "eu-central-1c"];
/// The cheapest as spot comes first.
pub const TYPES: [&str; 7] = ["t3.large", "m5.large", "m6a.large", "m6i.large", "m7a.large", "m7i.large", "m5a.large"];

pub struct FakeInstance {
    pub described: Instance,
    pub account: String,
    /// Its states and when each begins. Some may be in the future.
    states: Vec<(Time, State)>,
    /// The Machine that it was launched for.
    pub machine_uid: String,
    /// What a stopped instance has been given for its next boot.
    userdata: Option<Sensitive>,
    /// How it was described as a spare, if it has been started since.
    pub as_spare: Option<Instance>,
}

impl FakeInstance {
    pub fn running(described: Instance, account: &str, machine_uid: &str) -> Self {
        let states = vec![(described.launched_at, State::Running)];
        Self {
            described,
            account: account.to_owned(),
            states,
            machine_uid: machine_uid.to_owned(),
            userdata: None,
            as_spare: None,
        }
    }

    /// `None` before its launch, and from an hour after its end.
    fn state_at(&self, time: Time) -> Option<State> {
        let (since, state) = self.states.iter().rfind(|(since, _)| *since <= time)?;
        (*state != State::Terminated || time < *since + minutes(60)).then_some(*state)
    }

    pub fn state(&self) -> State {
        self.state_at(now()).unwrap_or(State::Terminated)
    }

    pub fn is_alive(&self) -> bool {
        !self.state().is_ending()
    }

    pub fn enter(&mut self, state: State) {
        let now = now();
        if self.is_alive() {
            self.states.retain(|(since, _)| *since <= now);
            self.states.push((now, state));
            self.states.extend((state == State::ShuttingDown).then_some((now + seconds(8), State::Terminated)));
        }
    }

    fn matches(&self, filter: &Filter) -> bool {
        let has_value = |value: &String| filter.values.contains(value);
        // A terminated instance loses its tags.
        let has_tags = || self.state() != State::Terminated;
        match (filter.name.as_str(), filter.name.strip_prefix("tag:")) {
            (_, Some(key)) => self.described.tags.get(key).is_some_and(has_value) && has_tags(),
            ("tag-key", _) => self.described.tags.keys().any(has_value) && has_tags(),
            ("instance-id", _) => has_value(&self.described.id),
            ("client-token", _) => has_value(&self.described.client_token),
            (other, _) => panic!("the simulation does not know the filter {other}"),
        }
    }
}

#[derive(Default)]
pub struct Ec2 {
    pub newest_image: Option<&'static str>,
    pub reservation: Option<Reservation>,
    /// A zone in which EC2 ends every instance at its launch.
    pub deadly_zone: Option<&'static str>,
    /// By id.
    pub instances: BTreeMap<String, FakeInstance>,
    pub revoked_keys: BTreeSet<String>,
    /// Launches whose callers have given up, each with its account and the time at which it arrives all the same.
    pub late_launches: Vec<(Time, String, Launch)>,
    /// Every launch as it was first sent, by client token.
    pub first_sent: BTreeMap<String, Launch>,
    pub notices: notices::Notices,
}

impl Ec2 {
    /// An instance gets the lowest free address, so that Node names are reused as often as they can be.
    pub fn next_host(&self) -> usize {
        let holders = self.instances.values().filter(|instance| instance.state() != State::Terminated);
        let taken: BTreeSet<_> = holders.map(|instance| &instance.described.private_dns_name).collect();
        (0..).find(|host| !taken.contains(&format!("ip-{host}"))).unwrap()
    }
}

/// A read shows each instance as it was at its own moment within the last `lag`.
fn lagging(lag: Duration, rng: &mut Rng) -> Time {
    now() - rng.seconds(0, lag.as_secs())
}

impl World {
    pub fn run_instances(&mut self, account: &str, launch: &Launch) -> Reply<Vec<Instance>> {
        let refuse = |status, code| Err(error_response("RunInstances", status, code, "EC2 refuses the launch"));
        let first = self.ec2.first_sent.entry(launch.client_token.clone()).or_insert_with(|| launch.clone());
        let is_identical = first.request == launch.request && first.machines == launch.machines;
        self.require(is_identical, || format!("launch {} was repeated with other parameters", launch.client_token));

        let is_earlier = |it: &&FakeInstance| it.described.client_token == launch.client_token && it.account == account;
        let earlier = self.ec2.instances.values().filter(is_earlier);
        let earlier: Vec<_> = earlier.map(|it| Instance { state: it.state(), ..it.described.clone() }).collect();
        if !earlier.is_empty() {
            self.log("launch repeated", &launch.client_token);
            let is_refused = earlier.iter().any(|instance| instance.state.is_ending()) && self.rng.percent(50);
            return if is_refused { refuse(400, "IdempotentInstanceTerminated") } else { Ok(earlier) };
        }
        let mut count = launch.machines.len();
        let request = &launch.request;
        let names = [&request.zone, &request.instance_type, label::capacity_type(request.spot.is_some())];
        if self.faults.refused_offering.get().is_some_and(|refused| names.contains(&refused.as_str())) {
            self.log("offering refused", &launch.client_token);
            return refuse(400, "VolumeTypeNotAvailableInZone");
        }
        let running =
            self.ec2.instances.values().filter(|it| it.account == account && it.is_alive() && !it.is_spare()).count();
        if self.faults.quota.get().is_some_and(|quota| running + count > *quota) {
            self.log("quota exceeded", &launch.client_token);
            return refuse(400, "VcpuLimitExceeded");
        }
        if let Some(left) = self.faults.capacity.get_mut(launch.request.zone.as_str()) {
            count = count.min(*left);
            *left -= count;
        }
        if let Some(reservation) =
            self.ec2.reservation.as_ref().filter(|_| request.placement.capacity_reservation.is_some())
        {
            let taken = self.ec2.instances.values().filter(|it| it.is_alive() && it.described.capacity_block.is_some());
            count = count.min(reservation.available.saturating_sub(taken.count()));
            let is_valid = reservation.state == "active" && request.market_type.as_deref() == reservation.market_type();
            self.require(is_valid, || format!("launch {} does not suit its reservation", launch.client_token));
        }
        if count == 0 {
            self.log("launch refused", &launch.client_token);
            return refuse(500, "InsufficientInstanceCapacity");
        }
        if count < launch.machines.len() {
            self.log("partial launch", &launch.client_token);
        }
        let launched: Vec<_> = (0..count).map(|index| self.start_instance(account, launch, index)).collect();
        if !request.tags.contains_key(tag::WARM) {
            self.check_launch(&launch.machines[..count], &launched);
        }
        Ok(launched)
    }

    fn start_instance(&mut self, account: &str, launch: &Launch, index: usize) -> Instance {
        let (request, machine) = (&launch.request, &launch.machines[index]);
        let host = self.ec2.next_host();
        let described = Instance {
            id: format!("i-{:03}", self.ec2.instances.len()),
            account: account.to_owned(),
            launched_at: now(),
            client_token: launch.client_token.clone(),
            launch_index: index,
            zone: request.zone.clone(),
            subnet: request.subnet.clone(),
            instance_type: request.instance_type.clone(),
            image: request.image.clone(),
            is_spot: request.spot.is_some(),
            capacity_block: request.placement.capacity_reservation.clone().filter(|_| request.market_type.is_some()),
            private_dns_name: format!("ip-{host}"),
            addresses: vec![Address { kind: "InternalIP".to_owned(), address: format!("10.0.0.{host}") }],
            source_dest_check: true,
            metadata_hop_limit: Some(request.metadata_hop_limit),
            tags: request.tags.clone(),
            ..Instance::default()
        };
        let states = vec![(now(), State::Pending), (now() + self.rng.seconds(1, 5), State::Running)];
        let instance = FakeInstance { states, ..FakeInstance::running(described.clone(), account, &machine.uid) };
        self.ec2.instances.insert(described.id.clone(), instance);
        let (id, name) = (&described.id, &machine.key.name);
        self.log("launched", format_args!("{id} (ip-{host}, {}) for {name} by {}", request.zone, launch.client_token));
        match request.tags.contains_key(tag::WARM) {
            true => self.set_spare_up(id, launch),
            false => self.boot_kubelet(&described, launch),
        }
        if let Some(instance) = self.ec2.instances.get_mut(id).filter(|_| self.ec2.deadly_zone == Some(&request.zone)) {
            instance.described.state_reason = Some(("Server.InternalError".to_owned(), "an internal error".to_owned()));
            instance.enter(State::ShuttingDown);
        }
        described
    }

    pub fn deliver_late_launches(&mut self) {
        let due: Vec<_> = self.ec2.late_launches.extract_if(.., |(time, ..)| *time <= now()).collect();
        for (_, account, launch) in due {
            // Nobody waits for the answer any more.
            _ = self.run_instances(&account, &launch);
        }
    }

    fn describe_instances(&mut self, account: &str, filter: &Filter) -> Vec<Instance> {
        let found = self.ec2.instances.values().filter(|it| it.account == account && it.matches(filter));
        let as_seen = |instance: &FakeInstance| {
            let moment = lagging(self.faults.read_lag, &mut self.rng);
            let former = instance.as_spare.as_ref().filter(|_| moment < instance.described.launched_at);
            Some(Instance { state: instance.state_at(moment)?, ..former.unwrap_or(&instance.described).clone() })
        };
        found.filter_map(as_seen).collect()
    }

    fn zone_does_not_answer(&mut self, action: &str) -> AwsFailure {
        self.log("zone does not answer", action);
        error_response(action, 503, "Unavailable", "a zone does not answer")
    }

    /// A call that names an instance fails while that instance is not visible yet, or its zone does not answer.
    fn visible_instance(&mut self, action: &str, account: &str, id: &str) -> Reply<&mut FakeInstance> {
        let zone = self.ec2.instances.get(id).map(|instance| instance.described.zone.as_str());
        if self.faults.silent_zone.get().is_some_and(|silent| Some(*silent) == zone) {
            return Err(self.zone_does_not_answer(action));
        }
        let moment = lagging(self.faults.read_lag, &mut self.rng);
        let found = self.ec2.instances.get_mut(id).filter(|it| it.account == account && it.state_at(moment).is_some());
        found.ok_or_else(|| error_response(action, 400, "InvalidInstanceID.NotFound", "the instance does not exist"))
    }

    fn terminate_instances(&mut self, account: &str, ids: &[String]) -> Reply<BTreeMap<String, State>> {
        for id in ids {
            if self.faults.protected_instances.contains(id) {
                self.log("termination protection", id);
                let words = format!("The instance '{id}' may not be terminated");
                return Err(error_response("TerminateInstances", 400, "OperationNotPermitted", &words));
            }
            self.visible_instance("TerminateInstances", account, id)?;
        }
        let mut states = BTreeMap::new();
        for id in ids {
            self.log("terminate", id);
            self.check_termination(id);
            let instance = self.ec2.instances.get_mut(id).unwrap();
            instance.enter(State::ShuttingDown);
            states.insert(id.clone(), instance.state());
        }
        Ok(states)
    }
}
