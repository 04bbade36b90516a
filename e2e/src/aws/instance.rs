//! One instance as the front knows it. moto has no time, so the states are kept here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::wire::{Params, Tags, tag_set};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending = 0,
    Running = 16,
    ShuttingDown = 32,
    Terminated = 48,
    Stopping = 64,
    Stopped = 80,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::ShuttingDown => "shutting-down",
            Self::Terminated => "terminated",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
        }
    }

    pub(super) fn describe(self) -> Value {
        json!({"code": self as u8, "name": self.name()})
    }
}

#[derive(Clone, Debug)]
pub struct SpotRequest {
    pub id: String,
    pub persistent: bool,
    pub cancelled: bool,
    pub tags: Tags,
}

#[derive(Clone)]
pub struct Instance {
    pub id: String,
    pub region: String,
    pub zone: String,
    pub private_address: String,
    pub private_dns_name: String,
    pub tags: Tags,
    /// The tags of its volumes and its network interface, by id.
    pub parts: BTreeMap<String, Tags>,
    pub user_data: Arc<[u8]>,
    /// The parameters of the RunInstances call, as they were sent.
    pub request: Arc<Params>,
    pub spot_request: Option<SpotRequest>,
    /// moto's description, which has every field that is not above.
    pub details: Arc<Value>,
    pub(super) reservation: String,
    pub(super) state_reason: Option<String>,
    /// Each state and when it starts, which may be in the future.
    pub(super) history: Vec<(Instant, State)>,
}

impl Instance {
    pub fn state(&self) -> State {
        self.state_at(Instant::now()).unwrap_or(State::Pending)
    }

    /// Nobody has asked for its termination.
    pub fn is_live(&self) -> bool {
        !matches!(self.state(), State::ShuttingDown | State::Terminated)
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.get(key).map(String::as_str)
    }

    /// The tags of the instance, of its spot request, or of a volume or interface that it still has.
    pub(super) fn tags_of(&self, id: &str) -> Option<&Tags> {
        match &self.spot_request {
            _ if id == self.id => Some(&self.tags),
            Some(request) if id == request.id => Some(&request.tags),
            _ => self.parts.get(id).filter(|_| self.state() != State::Terminated),
        }
    }

    pub fn provider_id(&self) -> String {
        format!("aws:///{}/{}", self.zone, self.id)
    }

    /// When it last leaves `pending`, if it ever runs.
    pub(crate) fn boots_at(&self) -> Option<Instant> {
        self.history.iter().rfind(|(_, state)| *state == State::Running).map(|(start, _)| *start)
    }

    /// `None` before its launch.
    pub(super) fn state_at(&self, time: Instant) -> Option<State> {
        self.history.iter().rfind(|(start, _)| *start <= time).map(|(_, state)| *state)
    }

    /// Begins its transition to `Stopped` or `Terminated`. Returns false if there is nothing to do.
    pub(super) fn end(&mut self, last: State, reason: &str, takes: Duration) -> bool {
        if !self.is_live() || self.history.last().is_some_and(|(_, state)| *state == last) {
            return false;
        }
        let now = Instant::now();
        let passing = if last == State::Stopped { State::Stopping } else { State::ShuttingDown };
        self.history.retain(|(start, _)| *start <= now);
        self.history.extend([(now, passing), (now + takes, last)]);
        self.state_reason = Some(reason.into());
        true
    }

    pub(super) fn describe(&self, state: State) -> Value {
        let mut description = Value::clone(&self.details);
        description["instanceState"] = state.describe();
        description["tagSet"] = tag_set(&self.tags);
        description["privateDnsName"] = self.private_dns_name.as_str().into();
        description["spotInstanceRequestId"] = self.spot_request.as_ref().map(|spot| spot.id.as_str()).into();
        description["stateReason"] = match &self.state_reason {
            Some(reason) if !matches!(state, State::Pending | State::Running) => {
                json!({"code": reason.split(':').next(), "message": reason})
            }
            _ => Value::Null,
        };
        if state == State::Terminated {
            for released in ["privateIpAddress", "ipAddress", "subnetId", "vpcId"] {
                description[released] = Value::Null;
            }
            for emptied in ["privateDnsName", "dnsName", "groupSet", "networkInterfaceSet", "blockDeviceMapping"] {
                description[emptied] = "".into();
            }
        }
        description
    }
}

impl std::fmt::Debug for Instance {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} ({}, {})", self.id, self.tag("Name").unwrap_or("unnamed"), self.state().name())
    }
}
