//! A work queue: each task runs at most once at a time, and wake-ups that pile up run it once.

use std::{
    collections::{HashMap, VecDeque},
    panic::AssertUnwindSafe,
    pin::pin,
    time::Duration,
};

use futures::{FutureExt, StreamExt, channel::mpsc, future::OptionFuture};
use kube_runtime::scheduler::{ScheduleRequest, scheduler};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::lanes::Lanes;
use crate::{
    kube::http::{ApiError, SLOW_AFTER},
    plan::{RequeueAt, wake::Task},
    process::{
        metrics::{METRICS, labels},
        retry::Retry,
        until,
    },
};

/// When to run the task again if nothing wakes it.
pub type Outcome = Result<RequeueAt, ApiError>;

/// What one reconcile returns to its queue.
pub struct Reconciled {
    pub outcome: Outcome,
    /// The task does not run again for this long, however often it is woken. It uses no worker meanwhile.
    pub rest: Duration,
}

impl From<Outcome> for Reconciled {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, rest: Duration::ZERO }
    }
}

pub struct Waker(mpsc::UnboundedSender<ScheduleRequest<Task>>);

impl Waker {
    pub fn wake(&self, task: Task) {
        self.wake_after(task, Duration::ZERO);
    }

    fn wake_after(&self, task: Task, delay: Duration) {
        // Sending fails only when this process has stopped leading, and the task is then not needed.
        let _ = self.0.unbounded_send(ScheduleRequest { message: task, run_at: Instant::now() + delay });
    }
}

pub struct Queue {
    workers: usize,
    waker: Waker,
    requests: mpsc::UnboundedReceiver<ScheduleRequest<Task>>,
}

/// `workers` limits both the tasks of one lane, and the tasks of all lanes that are not slow.
pub fn new(workers: usize) -> (Waker, Queue) {
    let (sender, requests) = mpsc::unbounded();
    let waker = Waker(sender.clone());
    (Waker(sender), Queue { workers, waker, requests })
}

impl Queue {
    /// Runs tasks until `shutdown`, then waits for those that have started.
    pub async fn work<F>(
        self,
        reconcile: impl Fn(Task) -> F,
        lane_of: impl Fn(&Task) -> String,
        shutdown: CancellationToken,
    ) where
        F: Future<Output = Reconciled> + Send + 'static,
    {
        let mut due = pin!(scheduler(self.requests));
        let mut jobs = JoinSet::new();
        let mut resting = JoinSet::new();
        let mut lanes = Lanes::new(self.workers);
        // The running tasks that are not slow yet, the oldest first. Only these take up a worker.
        let mut prompt: VecDeque<(Task, Instant)> = VecDeque::new();
        let mut retries: HashMap<Task, Retry> = HashMap::new();
        loop {
            while prompt.len() < self.workers
                && let Some(task) = lanes.start()
            {
                // A bug that one pool triggers must not stop the others.
                let job = AssertUnwindSafe(reconcile(task.clone())).catch_unwind();
                let began = Instant::now();
                prompt.push_back((task.clone(), began));
                jobs.spawn(async move { (task, job.await.ok(), began.elapsed()) });
            }
            let oldest_turns_slow = prompt.front().map(|(_, began)| sleep_until(*began + SLOW_AFTER));
            tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(Ok(task)) = resting.join_next() => lanes.finish(task, &lane_of),
                Some(Ok((task, reconciled, took))) = jobs.join_next() => {
                    prompt.retain(|(other, _)| *other != task);
                    match reconciled.as_ref().map(|it| it.rest).filter(|rest| !rest.is_zero()) {
                        Some(rest) => {
                            let task = task.clone();
                            resting.spawn(sleep(rest).map(|()| task));
                        }
                        None => lanes.finish(task.clone(), &lane_of),
                    }
                    let outcome = reconciled.map(|it| it.outcome);
                    let delay = match log_and_count(&task, outcome, took) {
                        Some(requeue) => {
                            retries.remove(&task);
                            // The delay is capped because the timer does not accept a time that is far in the future.
                            requeue.0.map(|time| until(time).clamp(Duration::from_millis(50), Duration::from_secs(3600)))
                        }
                        None => Some(retries.entry(task.clone()).or_default().next_delay()),
                    };
                    if let Some(delay) = delay {
                        self.waker.wake_after(task, delay);
                    }
                }
                Some(()) = OptionFuture::from(oldest_turns_slow) => drop(prompt.pop_front()),
                Some(task) = due.next() => lanes.push(task, &lane_of),
            }
        }
        jobs.join_all().await;
    }
}

/// Logs and counts a reconcile. `None` if it failed.
fn log_and_count(task: &Task, outcome: Option<Outcome>, took: Duration) -> Option<RequeueAt> {
    let result = match &outcome {
        Some(Ok(_)) => "success",
        Some(Err(error)) if error.is_conflict() => {
            tracing::debug!(?task, %error, "the object has changed meanwhile, so the reconcile is repeated");
            "conflict"
        }
        // This is only a debug line, because the election already logs each failed renewal once.
        Some(Err(error @ ApiError::NotLeader)) => {
            tracing::debug!(?task, %error, "waiting for the Lease");
            "error"
        }
        Some(Err(error)) => {
            tracing::warn!(?task, %error, "reconcile failed");
            "error"
        }
        None => {
            tracing::error!(?task, "reconcile panicked; please report this");
            "error"
        }
    };
    METRICS.reconciles.get_or_create(&labels([("controller", controller_label(task)), ("result", result)])).inc();
    METRICS.upstream.errors.inc_by((result == "error").into());
    METRICS
        .reconcile_seconds
        .get_or_create(&labels([("controller", controller_label(task))]))
        .observe(took.as_secs_f64());
    outcome?.ok()
}

/// The value of the metrics' `controller` label.
fn controller_label(task: &Task) -> &'static str {
    match task {
        Task::Deployment(_) | Task::LoneSet(_) => "pool",
        Task::Machine(_) => "machine",
        Task::Launcher(_) | Task::Spares(_) => "launcher",
        Task::Capacity(_) => "capacity",
        Task::Token(_) => "token",
        Task::Csr(_) => "join",
        Task::ServingCsr(_) => "serving",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::object::Key;

    #[tokio::test(start_paused = true)]
    async fn a_resting_task_waits_out_its_rest_and_leaves_its_worker_to_others() {
        let [large, small] = ["large", "small"].map(|name| Task::Deployment(Key::new("pools", name)));
        let ((waker, queue), (report, runs)) = (new(1), mpsc::unbounded());
        let began = Instant::now();
        let reconcile = |task: Task| {
            report.unbounded_send((task, began.elapsed().as_secs())).unwrap();
            async { Reconciled { outcome: Ok(RequeueAt::default()), rest: Duration::from_secs(4) } }
        };
        let wake_and_collect = async {
            for task in [&large, &large, &small] {
                waker.wake(task.clone());
                sleep(Duration::from_secs(1)).await;
            }
            runs.take(3).collect::<Vec<_>>().await
        };
        tokio::select! {
            biased;
            () = queue.work(reconcile, |task| format!("{task:?}"), CancellationToken::new()) => unreachable!(),
            runs = wake_and_collect => assert_eq!(runs, [(large.clone(), 0), (small.clone(), 2), (large.clone(), 4)]),
        }
    }
}
