//! The front's EC2: its state, and which actions it answers itself.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::json;

use super::faults::{Offering, Script, Shortage};
use super::instance::{Instance, State};
use super::launch::TokenUse;
use super::moto::Moto;
use super::placement::CapacityReservation;
use super::wire::{AwsError, Params, Reply};

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub pending: Duration,
    pub shutting_down: Duration,
    /// How old the states are that reads show. A younger instance is unknown to every call that names it.
    pub read_lag: Duration,
}

/// The ways in which accounts and regions differ, and the ways in which EC2's documents leave its behaviour open.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Instances show their tags in their metadata unless the launch says otherwise, which limits the tags' keys.
    pub tags_in_metadata_by_default: bool,
    pub spot_instances_lack_client_token: bool,
    /// A repeated launch makes new instances. This and the next two break what EC2 documents.
    pub ignores_client_tokens: bool,
    pub instances_lack_client_token: bool,
    pub launch_indexes_are_zero: bool,
    pub capacity_reservations: Vec<CapacityReservation>,
    /// Pairs of a name and a strategy.
    pub placement_groups: Vec<(&'static str, &'static str)>,
    /// Pairs of a zone and an instance type that it lacks.
    pub not_offered: Vec<(&'static str, &'static str)>,
    pub full_subnets: Vec<String>,
    /// Every call that might concern an instance in this zone fails.
    pub failed_zone: Option<&'static str>,
    /// By instance id, the status code of its spot request if that is not `fulfilled`.
    pub spot_statuses: HashMap<String, &'static str>,
    /// By instance id, the description of its scheduled event.
    pub scheduled_events: HashMap<String, &'static str>,
    /// The instances whose system status check fails.
    pub impaired: HashSet<String>,
}

#[derive(Clone, Debug)]
pub enum Change {
    /// They are about to boot, for the first time or after a stop.
    Launched(Vec<Instance>),
    /// They have begun to stop or to terminate.
    Ended(Vec<Instance>),
}

pub(super) type Hook = Arc<dyn Fn(Change) -> BoxFuture<'static, ()> + Send + Sync>;

pub(super) struct Ec2 {
    pub moto: Moto,
    /// In order of launch, the terminated ones too.
    pub instances: Mutex<Vec<Instance>>,
    /// By zone and client token. Held for a whole launch, so that a repeat waits for the original.
    pub tokens: tokio::sync::Mutex<HashMap<(String, String), TokenUse>>,
    pub timing: Mutex<Timing>,
    pub settings: Mutex<Settings>,
    /// The role in each instance profile that a launch has named.
    pub roles: Mutex<HashMap<String, String>>,
    pub shortages: Script<Offering, Shortage>,
    pub next_images_published: AtomicBool,
    /// Whether instances are made in moto too.
    pub in_moto: AtomicBool,
    pub hooks: Mutex<Vec<Hook>>,
    pub logs: PathBuf,
}

impl Ec2 {
    pub fn new(moto: Moto, logs: PathBuf) -> Self {
        let moment = Duration::from_millis(500);
        Self {
            moto,
            instances: Mutex::default(),
            tokens: tokio::sync::Mutex::default(),
            timing: Mutex::new(Timing { pending: moment, shutting_down: moment, read_lag: Duration::ZERO }),
            settings: Mutex::default(),
            roles: Mutex::default(),
            shortages: Script::new(),
            next_images_published: AtomicBool::new(false),
            in_moto: AtomicBool::new(true),
            hooks: Mutex::default(),
            logs,
        }
    }

    pub async fn answer(&self, region: &str, action: &str, params: &Params) -> Reply {
        const BY_USER: &str = "Client.UserInitiatedShutdown: User initiated shutdown";
        let ids = params.list("InstanceId");
        match action {
            _ if params.get("DryRun") == Some("true") => {
                Err(AwsError::new("DryRunOperation", "The request would have succeeded, but DryRun is set."))
            }
            "RunInstances" => self.run_instances(region, params).await,
            "DescribeInstances" | "TerminateInstances" if self.may_concern_failed_zone(&ids) => {
                Err(AwsError::new("Unavailable", "An Availability Zone does not answer."))
            }
            "DescribeInstances" => self.describe_instances(region, params),
            "DescribeImages" => self.describe_images(region, params).await,
            "DescribeInstanceTypeOfferings" => self.describe_offerings(region, params).await,
            "DescribeCapacityReservations" => self.describe_capacity_reservation(params),
            "DescribePlacementGroups" => Ok(self.describe_placement_groups(params)),
            "DescribeSpotPriceHistory" => Ok(super::prices::describe_spot_price_history(params)),
            "DescribeSubnets" => self.describe_subnets(region, params).await,
            "DescribeSpotInstanceRequests" => self.describe_spot_requests(params),
            "DescribeInstanceStatus" => Ok(self.describe_instance_status(region)),
            "GetConsoleOutput" => self.console_output(region, params),
            "TerminateInstances" | "StopInstances" => {
                self.require_visible(region, &ids)?;
                let last = if action == "StopInstances" { State::Stopped } else { State::Terminated };
                self.end_instances(region, &ids, last, BY_USER).await
            }
            "StartInstances" => self.start_instances(region, &ids).await,
            "CreateTags" | "DeleteTags" => self.change_tags(region, action, params).await,
            "ModifyInstanceAttribute" => self.modify_attribute(region, params).await,
            "ModifyInstanceMetadataOptions" => self.modify_metadata_options(region, params).await,
            "CancelSpotInstanceRequests" => self.cancel_spot_requests(params),
            _ => self.moto.ec2(region, action, params).await,
        }
    }

    /// A call without instance ids, such as a listing with filters, concerns every zone.
    fn may_concern_failed_zone(&self, ids: &[&str]) -> bool {
        let Some(zone) = self.settings.lock().failed_zone else { return false };
        ids.is_empty() || self.instances.lock().iter().any(|it| it.zone == zone && ids.contains(&it.id.as_str()))
    }

    /// Passes a change to instances on to moto, if it knows of them.
    pub async fn tell_moto(&self, region: &str, action: &str, params: &Params) -> Reply {
        if self.in_moto.load(Ordering::Relaxed) {
            self.moto.ec2(region, action, params).await
        } else {
            Ok(json!({"return": true}))
        }
    }

    pub async fn announce(&self, change: Change) {
        let hooks = self.hooks.lock().clone();
        for hook in hooks {
            hook(change.clone()).await;
        }
    }

    /// The past time whose state a read returns, which models EC2's eventual consistency.
    pub fn read_time(&self) -> Instant {
        Instant::now() - self.timing.lock().read_lag
    }

    pub fn require_visible(&self, region: &str, ids: &[&str]) -> Result<(), AwsError> {
        let (time, instances) = (self.read_time(), self.instances.lock());
        let visible =
            instances.iter().filter(|instance| instance.region == region && instance.state_at(time).is_some());
        let visible: HashSet<_> = visible.map(|instance| instance.id.as_str()).collect();
        match ids.iter().find(|id| !visible.contains(*id)) {
            Some(id) => {
                Err(AwsError::new("InvalidInstanceID.NotFound", format!("The instance ID '{id}' does not exist")))
            }
            None => Ok(()),
        }
    }

    pub fn console_file(&self, instance: &str) -> PathBuf {
        self.logs.join(format!("console-{instance}.log"))
    }
}
