//! What EC2 says about instances beforehand: spot warnings, scheduled events and status checks.

use std::collections::{BTreeMap, BTreeSet};

use super::FakeInstance;
use crate::{
    api::time::{minutes, seconds},
    aws::{
        api::{Filter, Reply},
        errors::error_response,
    },
    plan::{instance::State, interruption::InstanceHealth},
    process::now,
    simulation::world::World,
};

pub const OPEN_EVENT: &str = "The instance is running on degraded hardware";

/// All by instance id.
#[derive(Default)]
pub struct Notices {
    /// The status codes of the spot requests that are not simply fulfilled.
    pub spot_statuses: BTreeMap<String, &'static str>,
    /// The descriptions of scheduled events.
    pub events: BTreeMap<String, String>,
    pub impaired: BTreeSet<String>,
}

impl World {
    /// EC2 terminates the instance two minutes from now.
    pub fn warn_spot_instance(&mut self, id: &str) {
        if self.ec2.notices.spot_statuses.insert(id.to_owned(), "instance-terminated-no-capacity").is_none() {
            let end = now() + minutes(2);
            let states = &mut self.ec2.instances.get_mut(id).unwrap().states;
            states.extend([(end, State::ShuttingDown), (end + seconds(8), State::Terminated)]);
            self.exempt_machine_of(id);
        }
    }

    /// `code` says who stopped it.
    pub fn stop_instance(&mut self, id: &str, code: &str) {
        let instance = self.ec2.instances.get_mut(id).unwrap();
        instance.described.state_reason = Some((code.to_owned(), code.to_owned()));
        instance.enter(State::Stopped);
    }

    fn authorize(&mut self, action: &'static str) -> Reply<()> {
        *self.counts.entry(action).or_default() += 1;
        match self.faults.denied_action == Some(action) {
            true => Err(error_response(action, 403, "UnauthorizedOperation", "not authorized")),
            false => Ok(()),
        }
    }

    pub(super) fn describe_spot_requests(&mut self, account: &str, filter: &Filter) -> Reply<Vec<String>> {
        self.authorize("DescribeSpotInstanceRequests")?;
        assert_eq!(filter.name, "status-code");
        let matching =
            self.ec2.notices.spot_statuses.iter().filter(|(_, code)| filter.values.iter().any(|it| it == *code));
        Ok(matching.map(|(id, _)| id.clone()).filter(|id| self.ec2.instances[id].account == account).collect())
    }

    pub(super) fn describe_instance_status(&mut self, account: &str) -> Reply<Vec<(String, InstanceHealth)>> {
        self.authorize("DescribeInstanceStatus")?;
        let notices = &self.ec2.notices;
        let describe = |(id, _): (&String, &FakeInstance)| {
            let events = notices.events.get(id).cloned().into_iter().collect();
            (id.clone(), InstanceHealth { events, is_impaired: notices.impaired.contains(id) })
        };
        let running = self.ec2.instances.iter().filter(|(_, it)| it.account == account && it.state() == State::Running);
        Ok(running.map(describe).collect())
    }
}
