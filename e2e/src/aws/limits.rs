//! EC2's published rate limits: a token bucket for each action, and one for the instances of some.

use std::collections::HashMap;
use std::time::Instant;

use super::wire::{AwsError, Params};

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub burst: f64,
    pub per_second: f64,
}

/// Which bucket of an action.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Calls,
    Instances,
}

fn published(action: &str, unit: Unit) -> Rate {
    let (burst, per_second) = match (action, unit) {
        ("RunInstances" | "StartInstances", Unit::Calls) => (5.0, 2.0),
        ("RunInstances", Unit::Instances) => (1000.0, 2.0),
        ("TerminateInstances", Unit::Calls) => (100.0, 5.0),
        (_, Unit::Instances) => (1000.0, 20.0),
        ("CreateTags" | "DeleteTags", _) => (100.0, 10.0),
        (UNFILTERED, _) => (50.0, 10.0),
        _ if action.starts_with("Describe") || action.starts_with("Get") => (100.0, 20.0),
        _ => (50.0, 5.0),
    };
    Rate { burst, per_second }
}

const UNFILTERED: &str = "DescribeInstances, with no filter and no paging";

#[derive(Default)]
pub(super) struct Limits {
    overrides: HashMap<(String, Unit), Rate>,
    /// How far below full each bucket was, and when.
    spent: HashMap<(String, Unit), (f64, Instant)>,
}

impl Limits {
    pub fn set(&mut self, action: &str, unit: Unit, rate: Rate) {
        self.overrides.insert((action.into(), unit), rate);
    }

    pub fn refill(&mut self) {
        self.spent.clear();
    }

    pub fn admit(&mut self, action: &str, params: &Params, now: Instant) -> Result<(), AwsError> {
        let narrowed = ["Filter.1.Name", "InstanceId.1", "MaxResults"].iter().any(|name| params.get(name).is_some());
        let action = if action == "DescribeInstances" && !narrowed { UNFILTERED } else { action };
        let instances = match action {
            "RunInstances" => params.get("MaxCount").and_then(|count| count.parse().ok()).unwrap_or(1),
            "TerminateInstances" => params.list("InstanceId").len(),
            _ => 0,
        };
        let mut charges = vec![];
        for (unit, cost) in [(Unit::Calls, 1.0), (Unit::Instances, instances as f64)] {
            let bucket = (action.to_owned(), unit);
            let rate = self.overrides.get(&bucket).copied().unwrap_or_else(|| published(action, unit));
            let (spent, then) = self.spent.get(&bucket).copied().unwrap_or((0.0, now));
            let spent = (spent - (now - then).as_secs_f64() * rate.per_second).max(0.0) + cost;
            if spent > rate.burst {
                return Err(AwsError::new("RequestLimitExceeded", "Request limit exceeded."));
            }
            charges.push((bucket, (spent, now)));
        }
        self.spent.extend(charges);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn five_launches_pass_at_once_and_then_two_a_second() {
        let (mut limits, start) = (Limits::default(), Instant::now());
        let one = Params::new(&[("MaxCount", "1")]);
        let mut admitted = |time| (0..10).filter(|_| limits.admit("RunInstances", &one, time).is_ok()).count();
        assert_eq!(admitted(start), 5);
        assert_eq!(admitted(start + Duration::from_secs(1)), 2);
        assert_eq!(admitted(start + Duration::from_secs(60)), 5);
    }

    #[test]
    fn instances_have_a_bucket_of_their_own() {
        let (mut limits, now) = (Limits::default(), Instant::now());
        let mut launch = |count| limits.admit("RunInstances", &Params::new(&[("MaxCount", count)]), now).is_ok();
        assert_eq!([launch("900"), launch("101"), launch("100")], [true, false, true]);
    }
}
