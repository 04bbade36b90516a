//! Everything outside the controller, and the requests by which the controller acts on it.

use std::collections::BTreeMap;

use crate::{
    admin::Admin,
    api::time::{Time, seconds},
    cluster::Cluster,
    dice::Dice,
    ec2::{self, Ec2},
    nodes::Nodes,
    plan::{
        failure::{AwsFailure, Class},
        instance::{Instance, State},
        launch::record::Launch,
    },
    promises::Ledger,
};

pub struct World {
    pub now: Time,
    pub dice: Dice,
    pub cluster: Cluster,
    pub ec2: Ec2,
    pub nodes: Nodes,
    pub admin: Admin,
    pub ledger: Ledger,
    /// Of a hundred requests, how many are lost on the way there and how many on the way back.
    pub loss: usize,
    pub api_away_until: Time,
    pub trace: Vec<(Time, String)>,
    pub counts: BTreeMap<&'static str, u64>,
    pub broken: Option<String>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        Self {
            now: Time(1_800_000_000),
            admin: Admin::new(&mut dice),
            dice,
            cluster: Cluster::default(),
            ec2: Ec2::default(),
            nodes: Nodes::default(),
            ledger: Ledger::default(),
            loss: 0,
            api_away_until: Time::default(),
            trace: Vec::new(),
            counts: BTreeMap::new(),
            broken: None,
        }
    }

    /// Adds to the trace, and counts `what` so that a test can tell that it happens at all.
    pub fn log(&mut self, what: &'static str, detail: impl std::fmt::Display) {
        *self.counts.entry(what).or_default() += 1;
        self.trace.push((self.now, format!("{what} {detail}")));
    }

    pub fn require(&mut self, holds: bool, promise: impl FnOnce() -> String) {
        if !holds && self.broken.is_none() {
            self.broken = Some(promise());
        }
    }

    pub fn loses_message(&mut self) -> bool {
        self.loss > 0 && self.dice.percent(self.loss)
    }

    pub fn is_api_away(&self) -> bool {
        self.now < self.api_away_until
    }

    pub fn run_instances(&mut self, launch: &Launch) -> Result<Vec<Instance>, AwsFailure> {
        self.ec2.check(self.now)?;
        // Launches are rare among requests, and theirs are the losses that matter most.
        if self.loss > 0 && self.dice.percent(10) {
            self.log("launch delayed on its way", &launch.client_token);
            self.ec2.late_requests.push((self.now + seconds(self.dice.up_to(90)), launch.clone()));
            return Err(ec2::failure(Class::Unknown));
        }
        let outcome = self.arrive(launch);
        if self.loss > 0 && self.dice.percent(20) {
            self.log("launch reply lost", &launch.client_token);
            return Err(ec2::failure(Class::Unknown));
        }
        outcome
    }

    pub fn arrive(&mut self, launch: &Launch) -> Result<Vec<Instance>, AwsFailure> {
        let outcome = self.ec2.run(launch, &mut self.dice, self.now);
        match &outcome {
            Ok((instances, true)) => {
                for (instance, claim) in instances.iter().zip(&launch.machines) {
                    let Instance { id, zone, private_dns_name, .. } = instance;
                    self.log(
                        "launched",
                        format!("{id} ({private_dns_name}, {zone}) for {} by {}", claim.key.name, launch.client_token),
                    );
                    self.nodes.boot(instance, launch, &mut self.dice);
                }
                if instances.len() < launch.machines.len() {
                    self.log("partial launch", &launch.client_token);
                }
                self.check_launch(&launch.machines[..instances.len()]);
            }
            Ok((_, false)) => self.log("launch repeated", &launch.client_token),
            Err(failure) => self.log("launch refused", format!("{}: {}", launch.client_token, failure.code)),
        }
        outcome.map(|(instances, _)| instances)
    }

    pub fn terminate(&mut self, id: &str) -> Result<State, AwsFailure> {
        self.ec2.check(self.now)?;
        self.check_termination(id);
        let outcome = self.ec2.terminate(id, &mut self.dice, self.now);
        self.log("terminate", format!("{id}: {:?}", outcome.as_ref().map_err(|failure| failure.class)));
        if self.loses_message() { Err(ec2::failure(Class::Unknown)) } else { outcome }
    }

    pub fn read_ec2(
        &mut self,
        read: impl FnOnce(&Ec2, &mut Dice, Time) -> Vec<Instance>,
    ) -> Result<Vec<Instance>, AwsFailure> {
        self.ec2.check(self.now)?;
        if self.loses_message() {
            Err(ec2::failure(Class::Unknown))
        } else {
            Ok(read(&self.ec2, &mut self.dice, self.now))
        }
    }
}
