//! Takes one open launch to its end: every instance bound to a Machine or terminated, or proof that there is none.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::record::{Claim, Launch, Record};
use crate::{
    api::{
        config_var::SourceKind,
        machine::Machine,
        names::tag,
        status::Cause,
        time::{Time, seconds},
    },
    plan::{
        Context, doubling,
        failure::{AwsFailure, Class},
        instance::Instance,
        inventory::VISIBILITY_LAG,
        machine::binding,
        snapshot::Snapshot,
        token::Token,
        write::{self, Write},
    },
};

pub enum Step {
    /// Read the launch's Machines from the API server into the snapshot, then call [`Progress::verified`].
    Verify,
    /// Make this write, then call [`Progress::announced`].
    Announce(Write),
    /// Call RunInstances, then [`Progress::sent`].
    Send,
    /// List the instances with the client token, then call [`Progress::looked_up`].
    LookUp,
    /// Make these writes, in any order.
    Write(Vec<Write>),
    /// Terminate these instances, then call [`Progress::terminated`].
    Terminate(Vec<Instance>),
    /// Make these writes, in order. The launch is then over.
    Close(Vec<Write>),
    Wait(Time),
}

/// What this process knows about a launch. After a restart it knows nothing, and assumes the worst.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// The record's count of sends that this knowledge covers.
    sends: u32,
    /// Every send so far was ours and was refused, so no instance exists.
    is_certain: bool,
    /// The record already counts the send that we are about to make.
    is_announced: bool,
    is_verified: bool,
    has_looked: bool,
    may_not_resend: bool,
    unanswered: u32,
    /// By id.
    found: BTreeMap<String, Instance>,
    /// `found` has every instance that the launch made.
    is_complete: bool,
    terminated: BTreeSet<String>,
    /// The first and last look-ups since the last send that may have launched anything.
    looked: Option<(Time, Time)>,
    failures: u32,
    next_try: Time,
    /// The refusal that ended the launch for certain.
    pub refusal: Option<AwsFailure>,
    /// Why the launch is still open.
    pub cause: Option<Cause>,
}

impl Progress {
    /// For a launch that this process has just written down.
    pub fn authored(launch: &Launch) -> Self {
        Self { sends: launch.sends, is_certain: true, is_announced: true, ..Self::default() }
    }

    pub fn instances(&self) -> impl Iterator<Item = &Instance> {
        self.found.values()
    }

    pub fn next(&mut self, snapshot: &Snapshot, record: &Arc<Record>, launch: &Launch, context: &Context) -> Step {
        let close = || Step::Close(Vec::from_iter(record.close(&launch.client_token)));
        // Restored from another cluster's backup: those instances are not ours to bind or terminate.
        if launch.request.tags.get(tag::CLUSTER_UID) != Some(&context.cluster_uid) {
            return close();
        }
        if launch.sends != self.sends {
            (self.sends, self.is_certain, self.is_announced) = (launch.sends, false, false);
            (self.looked, self.refusal) = (None, None);
        }
        if let Some(step) = self.place_instances(snapshot, launch, context.now) {
            return step;
        }
        let is_quiet = self.looked.is_some_and(|(first, last)| last.since(first) >= VISIBILITY_LAG);
        if self.is_complete || is_quiet {
            return close();
        }
        let token = snapshot.tokens.get(&Token::key(&launch.token_id));
        let own_token = token.filter(|token| token.secret == launch.token_secret);
        let is_unwanted = || !launch.machines.iter().all(|claim| still_waits(snapshot, record, claim));
        if self.is_certain && (self.refusal.is_some() || token != own_token || is_unwanted()) {
            return Step::Close(
                record.close(&launch.client_token).into_iter().chain(own_token.map(write::delete)).collect(),
            );
        }
        if context.now < self.next_try {
            return Step::Wait(self.next_try);
        }
        if !self.is_certain && !self.has_looked {
            return Step::LookUp;
        }
        // A cache may be behind another leader, who may have bound these Machines and closed that launch.
        if !self.is_verified {
            return Step::Verify;
        }
        // A repeat is the quickest way to learn the outcome, but one that goes unanswered starts the doubt afresh.
        let is_wanted = launch.is_wanted(snapshot);
        if self.may_not_resend
            || (!is_wanted && self.unanswered > 1)
            || launch.machines.iter().any(|claim| may_have_had_other_instance(snapshot, launch, claim))
        {
            self.pause(context.now);
            return Step::Wait(self.next_try);
        }
        if token.is_none() && is_wanted {
            return Step::Write(vec![write::create(Token::for_launch(launch, context.now))]);
        }
        match record.announce_send(&launch.client_token).filter(|_| !self.is_announced) {
            Some(write) => Step::Announce(write),
            None => Step::Send,
        }
    }

    /// Binds each found instance to its Machine, and terminates those that no Machine takes.
    fn place_instances(&self, snapshot: &Snapshot, launch: &Launch, now: Time) -> Option<Step> {
        let mut binds = Vec::new();
        let mut strays = Vec::new();
        let is_free = |machine: &&Arc<Machine>| machine.provider_id.is_none() && machine.instance_id().is_none();
        let mut free: Vec<_> = launch.machines.iter().map(|claim| claimed(snapshot, claim).filter(is_free)).collect();
        // EC2 numbers a launch's instances. Should it ever repeat a number, any free Machine will do.
        let indexes: BTreeSet<_> = self.instances().map(|instance| instance.launch_index).collect();
        let is_numbered = indexes.len() == self.found.len();
        for instance in self.instances() {
            if snapshot.machines_with_instance(&instance.id).next().is_some() {
                continue;
            }
            let taker = if is_numbered {
                free.get_mut(instance.launch_index).and_then(Option::take)
            } else {
                free.iter_mut().find_map(Option::take)
            };
            match taker {
                Some(machine) => {
                    binds.extend(write::update(machine, binding::launched(machine, instance, launch, now)))
                }
                None if instance.state.is_ending() || self.terminated.contains(&instance.id) => {}
                // It has joined, so its Machine was lost, as in a restore. The orphan check reports it.
                None if snapshot.nodes_with_instance(&instance.id).next().is_some() => {}
                None => strays.push(instance.clone()),
            }
        }
        match (binds.is_empty(), strays.is_empty()) {
            (false, _) => Some(Step::Write(binds)),
            (_, true) => None,
            _ if now < self.next_try => Some(Step::Wait(self.next_try)),
            _ if !self.is_verified => Some(Step::Verify),
            _ => Some(Step::Terminate(strays)),
        }
    }

    pub fn verified(&mut self) {
        self.is_verified = true;
    }

    pub fn announced(&mut self) {
        self.sends = self.sends.wrapping_add(1);
        self.is_announced = true;
    }

    pub fn sent(&mut self, outcome: Result<Vec<Instance>, AwsFailure>, now: Time) {
        (self.is_announced, self.is_verified) = (false, false);
        let failure = match outcome {
            Ok(instances) => {
                (self.is_certain, self.is_complete, self.cause) = (false, true, None);
                return self.found.extend(instances.into_iter().map(|instance| (instance.id.clone(), instance)));
            }
            Err(failure) => failure,
        };
        self.cause = Some(failure.cause.clone());
        match failure.class {
            Class::Unknown => (self.is_certain, self.looked, self.unanswered) = (false, None, self.unanswered + 1),
            Class::TokenUsed => (self.is_certain, self.may_not_resend) = (false, true),
            Class::Throttled => self.cause = self.cause.take().filter(|_| self.failures >= 3),
            _ if self.is_certain => return self.refusal = Some(failure),
            _ => {
                let doubt =
                    "an earlier attempt went unanswered, so drover looks for its instances for up to ten minutes";
                self.cause = Some(Cause::new(failure.cause.reason.clone(), format!("{}; {doubt}", failure.cause)));
            }
        }
        self.pause(now);
    }

    /// `began` is when the look-up was sent.
    pub fn looked_up(&mut self, outcome: Result<Vec<Instance>, AwsFailure>, wanted: usize, began: Time) {
        match outcome {
            Ok(instances) => {
                self.found.extend(instances.into_iter().map(|instance| (instance.id.clone(), instance)));
                // Reads lag, so fewer instances than were asked for may not be all there are.
                self.is_complete = self.found.len() >= wanted;
                self.looked = Some((self.looked.map_or(began, |(first, _)| first), began));
                self.has_looked = true;
            }
            Err(failure) => self.failed(failure.cause, began),
        }
    }

    pub fn terminated(&mut self, id: String) {
        self.terminated.insert(id);
    }

    /// A step failed in a way that changes nothing about the launch.
    pub fn failed(&mut self, cause: Cause, now: Time) {
        self.cause = Some(cause);
        self.pause(now);
    }

    fn pause(&mut self, now: Time) {
        self.failures += 1;
        self.next_try = now + doubling(seconds(1), seconds(30), self.failures);
        (self.has_looked, self.is_verified) = (false, false);
    }
}

impl Launch {
    /// EC2 quotes a value that it refuses, and a spec may have taken that value from a Secret.
    pub fn without_secrets(&self, snapshot: &Snapshot, mut failure: AwsFailure) -> AwsFailure {
        let machines = self.machines.iter().filter_map(|claim| claimed(snapshot, claim));
        if machines.flat_map(|machine| &machine.spec.references).any(|it| it.kind == SourceKind::Secret) {
            for text in self.request.free_text().filter(|text| !text.is_empty()) {
                failure.cause.message = failure.cause.message.replace(text, "<hidden>");
            }
        }
        failure
    }

    /// Whether any of its Machines would still use an instance.
    pub fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        self.machines
            .iter()
            .filter_map(|claim| claimed(snapshot, claim))
            .any(|it| it.awaits_launch() || it.awaits_join())
    }
}

fn claimed<'a>(snapshot: &'a Snapshot, claim: &Claim) -> Option<&'a Arc<Machine>> {
    snapshot.machines.get(&claim.key).filter(|machine| machine.meta.uid == claim.uid)
}

fn still_waits(snapshot: &Snapshot, record: &Record, claim: &Claim) -> bool {
    claimed(snapshot, claim)
        .is_some_and(|machine| machine.awaits_launch() && machine.launch_owner() == record.owner_uid())
}

/// A Machine that has gone may have had one.
fn may_have_had_other_instance(snapshot: &Snapshot, launch: &Launch, claim: &Claim) -> bool {
    claimed(snapshot, claim).is_none_or(|machine| {
        let bound_by = machine.status.instance.as_ref().and_then(|instance| instance.launch.as_ref());
        machine.instance_id().is_some() && bound_by != Some(&launch.client_token)
    })
}
