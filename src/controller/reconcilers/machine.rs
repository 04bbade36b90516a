//! The reconciler for Machines.
//!
//! One reconcile asks `plan::machine` for a decision and takes its steps, until a decision needs nothing more. Between
//! two decisions it is in one of these states:
//!
//! | State | What the steps bring | Next |
//! |---|---|---|
//! | `Acting` | Nothing | The reconcile ends |
//! | `Acting` | A live read, a console or the answer to a request | `Acting`, to decide again with it |
//! | `Acting` | A failed AWS call, or a lasting refusal from the API server | `Reporting` |
//! | `Acting` | Any other API error | The reconcile fails, and the queue retries it |
//! | `Reporting` | The status is written | The reconcile fails with the refusal, or is repeated soon after an AWS failure |
//! | `Reporting` | An API error | The reconcile fails |

use std::{sync::Arc, time::Duration};

use super::{Shared, account::Account, drain_events, error::Error, queue::Outcome, updates};
use crate::{
    api::{
        machine::Machine,
        names::tag,
        object::Key,
        reason::Reason,
        status::Cause,
        time::{Time, minutes, seconds},
    },
    kube::http::ApiError,
    plan::{
        Context, RequeueAt,
        inventory::Subscription,
        live_read::LiveRead,
        machine::{
            self, MachineInputs, MachinePlan, MachineStep,
            requests::{Answers, Request},
        },
    },
    process::{metrics::METRICS, now},
    userdata::diagnosis::diagnose,
};

/// Referenced Secrets are not watched, so a Machine is reconciled this often to notice changed keys.
const RESYNC: Duration = minutes(5);
/// The wait after a failed AWS call, or while the Machine's credentials cannot be had.
const RETRY_BLOCKED: Duration = seconds(10);

enum State {
    /// The next decision may take any step.
    Acting,
    /// A step has failed, and the next decision only writes the cause to the Machine's status.
    Reporting { cause: Cause, refusal: Option<ApiError> },
}

/// What the steps of one decision have brought.
enum StepResult {
    Done,
    /// The console's diagnosis is now in the inventory, or the answer to a request is among the answers.
    Answered,
    LiveRead(LiveRead),
    AwsFailed(Cause),
}

/// What stays the same for every decision of one reconcile.
struct Reconcile<'a> {
    shared: &'a Shared,
    /// The Machine as it was when the reconcile began.
    first_seen: Arc<Machine>,
    subscription: Subscription,
    /// The Machine's account, or why it cannot be had. The cause is empty if the Machine needs no account.
    account: Result<Arc<Account>, Cause>,
    launch_problem: Option<Cause>,
}

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let found = shared
        .cache
        .read(|snapshot| snapshot.machines.get(key).map(|it| (Arc::clone(it), machine::subscription(snapshot, it))));
    let Some((first_seen, subscription)) = found else {
        shared.accounts.watch(key, None);
        return Ok(RequeueAt::default());
    };
    let account = if subscription == Subscription::default() {
        Err(Cause::default())
    } else {
        let is_deletion = first_seen.is_deleting_or_retired();
        match shared.account_for(&first_seen.spec.provider.account, first_seen.zone(), is_deletion).await {
            Ok(account) => Ok(account),
            Err(Error::Blocked(cause)) => Err(cause),
            Err(Error::Api(error)) => return Err(error),
        }
    };
    shared.accounts.watch(key, account.as_ref().ok().map(|account| (account, subscription.clone())));
    let launch_problem = shared.launchers.problem(&first_seen);
    Reconcile { shared, first_seen, subscription, account, launch_problem }.run().await
}

impl Reconcile<'_> {
    async fn run(&self) -> Outcome {
        let mut state = State::Acting;
        let (mut live_reads, mut answers) = (Vec::new(), Answers::default());
        loop {
            let context = self.shared.context();
            let Some((current, plan)) = self.decide(&state, &live_reads, &answers, &context) else {
                return Ok(RequeueAt(Some(now())));
            };
            let MachinePlan { steps, events, node_change, mut requeue } = plan;
            // The future is large, and most decisions have no step, so it is boxed and made only when needed.
            let result =
                if steps.is_empty() { Ok(StepResult::Done) } else { Box::pin(self.take(steps, &mut answers)).await };
            if !matches!(result, Err(_) | Ok(StepResult::AwsFailed(_))) {
                self.shared.events.record(&*current, events);
                if let Some(change) = node_change {
                    self.shared.events.record_node_change(&current, *change);
                }
            }
            state = match (state, result) {
                (State::Reporting { .. }, Err(error)) | (State::Reporting { refusal: Some(error), .. }, Ok(_)) => {
                    return Err(error);
                }
                (State::Acting, Err(error)) => match error.persistent_cause() {
                    Some(cause) => State::Reporting { cause, refusal: Some(error) },
                    None => return Err(error),
                },
                (_, Ok(StepResult::AwsFailed(cause))) => State::Reporting { cause, refusal: None },
                (_, Ok(StepResult::Answered)) => State::Acting,
                (_, Ok(StepResult::LiveRead(read))) => {
                    live_reads.push(read);
                    State::Acting
                }
                (state, Ok(StepResult::Done)) => {
                    self.observe_durations(&current, context.now);
                    let lacks_account = self.subscription != Subscription::default() && self.account.is_err();
                    let is_blocked = lacks_account || matches!(state, State::Reporting { .. });
                    requeue.at(context.now + if is_blocked { RETRY_BLOCKED } else { RESYNC });
                    return Ok(requeue);
                }
            };
        }
    }

    /// `None` if the Machine is gone, or now needs other instances from the inventory. The reconcile must then restart.
    fn decide(
        &self,
        state: &State,
        live_reads: &[LiveRead],
        answers: &Answers,
        context: &Context,
    ) -> Option<(Arc<Machine>, MachinePlan)> {
        let blocked_by = match state {
            State::Acting => None,
            State::Reporting { cause, .. } => Some(cause),
        };
        self.shared.cache.read(|snapshot| {
            let current = snapshot.machines.get(&self.first_seen.meta.key)?;
            if current.meta.uid != self.first_seen.meta.uid
                || machine::subscription(snapshot, current) != self.subscription
            {
                return None;
            }
            let inventory = self.account.as_ref().map(|account| account.inventory.lock());
            let inputs = MachineInputs {
                inventory: inventory.as_deref().map_err(|cause| *cause),
                launch_problem: self.launch_problem.as_ref(),
                live_reads,
                answers,
                blocked_by,
            };
            Some((Arc::clone(current), machine::decide(snapshot, current, inputs, context)))
        })
    }

    /// Takes the steps in order, up to the first that fails.
    async fn take(&self, steps: Vec<MachineStep>, answers: &mut Answers) -> Result<StepResult, ApiError> {
        let (cache, owner) = (&self.shared.cache, self.first_seen.launch_owner());
        let mut result = StepResult::Done;
        for step in steps {
            match (step, &self.account) {
                (MachineStep::Write(write), _) => {
                    let cordon = drain_events::of_write(&self.first_seen, &write);
                    cache.apply(write).await?;
                    cordon.into_iter().for_each(|(node, event)| self.shared.events.record_on(node, event));
                }
                (MachineStep::Ask(Request::RunUpdate(pod)), _) => match updates::run(self.shared, &pod).await {
                    Ok(state) => (answers.update_pod, result) = (Some((pod.phase, state)), StepResult::Answered),
                    Err(Error::Blocked(cause)) => return Ok(StepResult::AwsFailed(cause)),
                    Err(Error::Api(error)) => return Err(error),
                },
                (MachineStep::Ask(request), _) => {
                    let removals =
                        if let Request::RemovePods(removals) = &request { removals.clone() } else { Vec::new() };
                    self.shared.answerer.answer(&cache.http, owner, request, answers).await?;
                    for (pod, event) in drain_events::of_drain(&self.first_seen, removals, answers) {
                        self.shared.events.record_on(pod, event);
                    }
                    result = StepResult::Answered;
                }
                (MachineStep::CheckDeletion(check), _) => {
                    answers.accident = Some(self.shared.deletion_guard.check(cache, &check).await?);
                    result = StepResult::Answered;
                }
                (MachineStep::ReadLive(read), _) => {
                    cache.read_live(&read).await?;
                    result = StepResult::LiveRead(read);
                }
                (MachineStep::TagAsAbandoned(id), Ok(account)) => {
                    // An instance is often abandoned because EC2 cannot be reached, so this must not hold it up.
                    let tags = [(tag::ABANDONED.to_owned(), "true".to_owned())].into();
                    if let Err(failure) = account.ec2.tag_instance(&id, &tags).await {
                        tracing::warn!(instance = id, error = %failure.cause, "cannot tag the instance as abandoned");
                    }
                }
                // The remaining steps go to EC2, and a decision asks for none of them without an account.
                (_, Err(_)) => break,
                (MachineStep::CancelSpotRequest { request, instance, launched_at }, Ok(account)) => {
                    if let Err(failure) = account.ec2.cancel_spot_request(&request, &instance, launched_at).await {
                        return Ok(StepResult::AwsFailed(failure.cause));
                    }
                }
                (MachineStep::ReadConsole(id), Ok(account)) => {
                    let diagnosis = diagnose_console(account, &id).await;
                    account.inventory.lock().record_console(&id, diagnosis, now());
                    result = StepResult::Answered;
                }
                (MachineStep::Terminate(id), Ok(account)) => account.request(|it| it.request_termination(&id, owner)),
                (MachineStep::Adjust(id, change), Ok(account)) => {
                    account.request(|it| it.request_adjustment(&id, change))
                }
                (MachineStep::Refresh(id), Ok(account)) => account.request(|it| it.refresh(&id)),
            }
        }
        Ok(result)
    }

    /// Records how long the Machine took to join, to become available or to be deleted, if that happened in this reconcile.
    fn observe_durations(&self, current: &Machine, now: Time) {
        let latest = self.shared.cache.get::<Machine>(&current.meta.key);
        let was_joining = !self.first_seen.has_joined() && self.first_seen.has_own_launch();
        if was_joining && latest.as_ref().is_some_and(|machine| machine.has_joined()) {
            METRICS.join_seconds.observe(now.since(self.first_seen.meta.created).as_secs_f64());
        }
        if let Some(startup) = latest.as_ref().and_then(|machine| machine.status.startup) {
            let before = self.first_seen.status.startup;
            if before.is_none() {
                METRICS.launch_to_node_seconds.observe(startup.launch_to_node_seconds.into());
            }
            let was_available = before.is_some_and(|before| before.node_to_available_seconds.is_some());
            if let Some(seconds) = startup.node_to_available_seconds.filter(|_| !was_available) {
                METRICS.node_to_available_seconds.observe(seconds.into());
            }
        }
        if let Some(deleted) = current.meta.deleted.filter(|_| latest.is_none()) {
            METRICS.upstream.leave_seconds.observe(now.since(deleted).as_secs_f64());
        }
    }
}

/// `None` if the console is empty.
pub async fn diagnose_console(account: &Account, instance: &str) -> Option<Cause> {
    match account.ec2.console(instance).await {
        Ok(text) => diagnose(&text).map(|found| Cause::new(found.reason, found.message)),
        Err(failure) => Some(Cause::new(Reason::NodeLate, format!("cannot read its console: {}", failure.cause))),
    }
}
