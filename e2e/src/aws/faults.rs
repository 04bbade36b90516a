//! Faults that a test injects into the mock EC2.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::wire::AwsError;

/// What happens to an EC2 call.
#[derive(Clone, Debug)]
pub enum Fault {
    /// It has no effect and gets this error.
    Refuse(AwsError),
    /// It has no effect, and the connection breaks.
    Disconnect,
    /// It takes effect, and the connection breaks.
    LoseReply,
    /// It takes effect only when the rule is lifted, even if the caller has gone by then.
    HoldRequest,
    /// It takes effect, and is answered when the rule is lifted.
    HoldReply,
}

/// What happens to a new launch. A repeat of one that succeeded is not affected.
#[derive(Clone, Debug)]
pub enum Shortage {
    Refuse(AwsError),
    /// No call launches more than this.
    AtMost(usize),
    /// A call that would bring the running instances of its type above this number is refused whole, with this code.
    Limit(usize, &'static str),
    /// The instances go from `pending` to `terminated`, with this state reason (`Code: text`).
    DieAtLaunch(String),
}

/// Selects launches. A field that is `None` matches anything.
#[derive(Clone, Debug, Default)]
pub struct Offering {
    pub zone: Option<String>,
    pub instance_type: Option<String>,
    pub spot: Option<bool>,
}

impl Offering {
    pub(super) fn covers(&self, zone: &str, instance_type: &str, spot: bool) -> bool {
        self.zone.as_ref().is_none_or(|wanted| wanted == zone)
            && self.instance_type.as_ref().is_none_or(|wanted| wanted == instance_type)
            && self.spot.is_none_or(|wanted| wanted == spot)
    }
}

/// A rule stays in force until it is lifted or used up.
#[derive(Clone)]
pub struct Rule {
    hits: Arc<AtomicUsize>,
    limit: Arc<AtomicUsize>,
    lifted: CancellationToken,
}

impl Rule {
    /// Limits it to the first `calls` calls that it matches.
    pub fn times(self, calls: usize) -> Self {
        self.limit.store(calls, Ordering::Relaxed);
        self
    }

    pub fn hits(&self) -> usize {
        self.hits.load(Ordering::Relaxed)
    }

    /// Ends it, and releases the calls that it holds.
    pub fn lift(&self) {
        self.lifted.cancel();
    }

    pub(super) async fn lifted(&self) {
        self.lifted.cancelled().await;
    }

    fn in_force(&self) -> bool {
        !self.lifted.is_cancelled() && self.hits() < self.limit.load(Ordering::Relaxed)
    }
}

pub(super) struct Script<Target, Effect>(Mutex<Vec<(Target, Effect, Rule)>>);

impl<Target, Effect: Clone> Script<Target, Effect> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn add(&self, target: Target, effect: Effect) -> Rule {
        let rule = Rule { hits: Arc::default(), limit: Arc::new(usize::MAX.into()), lifted: CancellationToken::new() };
        self.0.lock().push((target, effect, rule.clone()));
        rule
    }

    /// The oldest rule in force whose target matches.
    pub fn hit(&self, matches: impl Fn(&Target) -> bool) -> Option<(Effect, Rule)> {
        let rules = self.0.lock();
        let (_, effect, rule) = rules.iter().find(|(target, _, rule)| rule.in_force() && matches(target))?;
        rule.hits.fetch_add(1, Ordering::Relaxed);
        Some((effect.clone(), rule.clone()))
    }
}
