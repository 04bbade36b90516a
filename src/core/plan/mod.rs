//! The controller's decisions. A decision takes a snapshot and the time, and returns actions with reasons.
//! Nothing here has a client, a clock or a source of randomness.

mod allocatable;
pub mod capacity;
pub mod certificates;
pub mod cost;
pub mod eks;
pub mod failure;
pub mod gate;
pub mod history;
pub mod ignored_settings;
pub mod images;
pub mod instance;
pub mod instance_types;
pub mod interruption;
pub mod inventory;
pub mod launch;
pub mod launch_config;
pub mod live_read;
pub mod machine;
pub mod orphans;
pub mod owner;
pub mod placement;
pub mod pods;
pub mod pool;
pub mod prices;
pub mod proof;
pub mod request;
pub mod reservation;
pub mod restore;
pub mod routes;
pub mod saved_lookups;
pub mod skew;
pub mod snapshot;
pub mod software;
pub mod spares;
pub mod store;
pub mod takeover;
pub mod token;
pub mod wake;
pub mod write;

use std::{sync::Arc, time::Duration};

use crate::{
    api::{
        joining::Joining,
        status::Cause,
        time::{Time, seconds},
        version::KubeVersion,
    },
    userdata::NodeDefaults,
};

/// What a decision knows besides the objects.
#[derive(Clone, Debug)]
pub struct Context {
    pub now: Time,
    /// Since when this process has reached the API server without a break. A timeout that deletes something counts from
    /// no earlier than this, so that an outage cannot make it expire.
    pub watching_since: Time,
    pub server: KubeVersion,
    pub cluster_uid: String,
    pub join_timeout: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    /// The health gate of a pool that does not set its own.
    pub health_gate: Option<Duration>,
    pub node_defaults: Arc<NodeDefaults>,
}

impl Context {
    pub fn joining(&self) -> &Joining {
        &self.node_defaults.joining
    }
}

/// A Kubernetes Event to record on the object.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Normal(Cause),
    Warning(Cause),
}

/// When to reconcile again if no watch event comes first: the earliest time at which the decision could change.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequeueAt(pub Option<Time>);

impl RequeueAt {
    pub fn at(&mut self, time: Time) {
        self.0 = Some(self.0.map_or(time, |soonest| soonest.min(time)));
    }

    /// Whether `time` has come. If not, the decision is made again when it does.
    pub fn reached(&mut self, time: Time, now: Time) -> bool {
        if now < time {
            self.at(time);
        }
        now >= time
    }
}

/// The wait after the `failures`-th failure in a row: it doubles from `first` up to `longest`.
pub fn doubling(first: Duration, longest: Duration, failures: u32) -> Duration {
    seconds(first.as_secs() << failures.saturating_sub(1).min(20)).min(longest)
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Joins the first few items of a list for a message, and counts the rest.
pub fn listed<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let items: Vec<T> = items.into_iter().collect();
    let shown = items.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if items.len() > SHOWN { format!("{shown} and {} more", items.len() - SHOWN) } else { shown }
}
