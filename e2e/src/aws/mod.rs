//! AWS: moto behind a front that adds the behaviour of EC2 that moto lacks.

mod account;
mod auto_scaling;
mod change;
mod describe;
mod ec2;
mod eks;
mod faults;
mod front;
pub mod iam;
mod instance;
mod invented;
mod launch;
mod limits;
mod moto;
mod placement;
mod prices;
mod role_token;
mod sts;
#[cfg(test)]
mod tests;
mod wire;

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use axum::Router;
use futures::FutureExt;
use serde_json::Value;

pub use self::account::*;
pub use self::auto_scaling::Group;
use self::ec2::Ec2;
pub use self::ec2::{Change, Settings, Timing};
pub use self::eks::{CLUSTER_SECURITY_GROUP, EksCluster, EksImage};
use self::faults::Script;
pub use self::faults::{Fault, Offering, Rule, Shortage};
pub use self::front::Call;
use self::front::Front;
pub use self::instance::{Instance, SpotRequest, State};
pub use self::limits::{Rate, Unit};
use self::moto::Moto;
pub use self::placement::CapacityReservation;
pub use self::wire::{AwsError, Params, Tags, tags_of};
use crate::http::Server;
use crate::sandbox::{Sandbox, append_to};

#[derive(Clone)]
pub struct Aws {
    front: Arc<Front>,
    server: Arc<Server>,
}

impl Aws {
    pub(crate) async fn start(sandbox: &Sandbox) -> Result<Self> {
        let ec2 = Ec2::new(Moto::start(sandbox).await?, sandbox.logs());
        let (calls, limits, policies, eks, groups) = Default::default();
        let front = Arc::new(Front { ec2, calls, limits, policies, eks, groups, faults: Script::new() });
        let router = Router::new().fallback(front::serve).with_state(front.clone());
        Ok(Self { front, server: Arc::new(Server::start((Ipv4Addr::LOCALHOST, 0), router).await?) })
    }

    pub fn url(&self) -> &str {
        &self.server.url
    }

    /// Calls EC2 as the account's owner: uncounted, unthrottled and untouched by faults.
    pub async fn ec2(&self, action: &str, params: &[(&str, &str)]) -> Result<Value, AwsError> {
        self.ec2_in(REGION, action, params).await
    }

    pub async fn ec2_in(&self, region: &str, action: &str, params: &[(&str, &str)]) -> Result<Value, AwsError> {
        self.front.ec2.answer(region, action, &Params::new(params)).await
    }

    /// Calls a service that speaks JSON. `target` is as in `AWSEvents.DescribeRule`.
    pub async fn json(&self, service: &str, region: &str, target: &str, body: Value) -> Result<Value> {
        let request = Moto::request(service, region).header("x-amz-target", target);
        let request = request.header("content-type", "application/x-amz-json-1.0").body(body.to_string().into())?;
        let reply = self.front.ec2.moto.forward(request).await?;
        anyhow::ensure!(reply.status().is_success(), "{target}: {:?}", reply.body());
        Ok(serde_json::from_slice(reply.body())?)
    }

    /// Calls moto's EC2 past the front, to see what somebody else's parser made of drover's requests.
    pub async fn moto(&self, action: &str, params: &[(&str, &str)]) -> Result<Value, AwsError> {
        self.front.ec2.moto.ec2(REGION, action, &Params::new(params)).await
    }

    /// Calls another service, such as `iam` or `sqs`, by the query protocol. `params` must have its `Version`.
    pub async fn other(&self, service: &str, action: &str, params: &[(&str, &str)]) -> Result<Value> {
        let reply = self.front.ec2.moto.query(service, REGION, action, &Params::new(params)).await?;
        Ok(wire::parse_reply(&String::from_utf8_lossy(reply.body()))?)
    }

    /// Every instance that was ever launched, oldest first, with no read lag.
    pub fn instances(&self) -> Vec<Instance> {
        self.front.ec2.instances.lock().clone()
    }

    pub fn count_instances(&self, wanted: impl Fn(&Instance) -> bool) -> usize {
        self.front.ec2.instances.lock().iter().filter(|instance| wanted(instance)).count()
    }

    pub fn instance(&self, id: &str) -> Result<Instance> {
        self.find(|instance| instance.id == id).with_context(|| format!("there is no instance {id:?}"))
    }

    pub fn find(&self, wanted: impl Fn(&Instance) -> bool) -> Option<Instance> {
        self.front.ec2.instances.lock().iter().find(|instance| wanted(instance)).cloned()
    }

    /// Has EC2 itself stop or terminate an instance, with a state reason of the form `Code: text`.
    pub async fn end_instance(&self, id: &str, last: State, reason: &str) -> Result<()> {
        self.front.ec2.end_instances(&self.instance(id)?.region, &[id], last, reason).await?;
        Ok(())
    }

    /// Reports that an instance has powered itself off.
    pub(crate) async fn note_power_off(&self, id: &str) {
        let reason = "Client.InstanceInitiatedShutdown: Instance initiated shutdown";
        self.end_instance(id, State::Stopped, reason).await.ok();
    }

    /// Keeps instances in the front alone, because moto is too slow for thousands. Call it before the first launch.
    pub fn bypass_moto(&self) {
        self.front.ec2.in_moto.store(false, Ordering::Relaxed);
    }

    /// Every system gets a newer image.
    pub fn publish_next_images(&self) {
        self.front.ec2.next_images_published.store(true, Ordering::Relaxed);
    }

    pub fn write_console(&self, id: &str, text: &str) -> Result<()> {
        Ok(append_to(&self.console_file(id))?.write_all(text.as_bytes())?)
    }

    pub fn console_file(&self, id: &str) -> PathBuf {
        self.front.ec2.console_file(id)
    }

    /// Every request that came over the network, oldest first.
    pub fn calls(&self) -> Vec<Call> {
        self.front.calls.lock().clone()
    }

    pub fn count(&self, action: &str) -> usize {
        self.front.calls.lock().iter().filter(|call| call.action == action).count()
    }

    /// Runs `hook` at each launch and ending, before the caller gets its reply.
    pub fn on_change<F>(&self, hook: impl Fn(Change) -> F + Send + Sync + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.front.ec2.hooks.lock().push(Arc::new(move |change| hook(change).boxed()));
    }

    /// Hooks hold clones of this value, which would otherwise never be freed.
    pub(crate) fn remove_hooks(&self) {
        self.front.ec2.hooks.lock().clear();
    }

    pub fn inject(&self, action: &str, fault: Fault) -> Rule {
        self.front.faults.add(Some(action.into()), fault)
    }

    pub fn outage(&self) -> Rule {
        self.front.faults.add(None, Fault::Disconnect)
    }

    pub fn expire_credentials(&self) -> Rule {
        self.front.faults.add(None, Fault::Refuse(AwsError::new("RequestExpired", "Request has expired.")))
    }

    pub fn run_short(&self, offering: Offering, shortage: Shortage) -> Rule {
        self.front.ec2.shortages.add(offering, shortage)
    }

    /// Changes the IAM policies of every caller but the administrator.
    pub fn change_policies(&self, change: impl FnOnce(&mut Vec<Value>)) {
        change(&mut self.front.policies.lock());
    }

    pub(crate) fn create_eks_cluster(&self, cluster: EksCluster) {
        *self.front.eks.lock() = Some(cluster);
    }

    pub fn change_eks_cluster<T>(&self, change: impl FnOnce(&mut EksCluster) -> T) -> T {
        change(self.front.eks.lock().as_mut().expect("this lab is not on EKS"))
    }

    pub fn change_groups<T>(&self, change: impl FnOnce(&mut Vec<Group>) -> T) -> T {
        change(&mut self.front.groups.lock())
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.front.ec2.settings.lock());
    }

    pub fn set_timing(&self, change: impl FnOnce(&mut Timing)) {
        change(&mut self.front.ec2.timing.lock());
    }

    /// Replaces one of EC2's published rate limits, which are in force from the start.
    pub fn set_rate_limit(&self, action: &str, unit: Unit, rate: Rate) {
        self.front.limits.lock().set(action, unit, rate);
    }

    pub fn refill_rate_limits(&self) {
        self.front.limits.lock().refill();
    }
}
