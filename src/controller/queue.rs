//! A work queue: each task runs at most once at a time, and wake-ups that pile up run it once.

use std::{collections::HashMap, panic::AssertUnwindSafe, pin::pin, time::Duration};

use futures::{FutureExt, StreamExt, channel::mpsc};
use kube_runtime::scheduler::{ScheduleRequest, scheduler};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::lanes::Lanes;
use crate::{
    cluster::http::ApiError,
    plan::{Recheck, wake::Task},
    process::{
        metrics::{METRICS, labels},
        retry::Retry,
        until,
    },
};

/// When to run the task again if nothing wakes it.
pub type Outcome = Result<Recheck, ApiError>;

pub struct Waker(mpsc::UnboundedSender<ScheduleRequest<Task>>);

impl Waker {
    pub fn wake(&self, task: Task) {
        self.wake_after(task, Duration::ZERO);
    }

    fn wake_after(&self, task: Task, delay: Duration) {
        // Fails only when the term is over.
        let _ = self.0.unbounded_send(ScheduleRequest { message: task, run_at: Instant::now() + delay });
    }
}

pub struct Queue {
    workers: usize,
    waker: Waker,
    requests: mpsc::UnboundedReceiver<ScheduleRequest<Task>>,
}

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
        F: Future<Output = Outcome> + Send + 'static,
    {
        let mut due = pin!(scheduler(self.requests));
        let mut jobs = JoinSet::new();
        let mut lanes = Lanes::default();
        let mut retries: HashMap<Task, Retry> = HashMap::new();
        loop {
            while lanes.running() < self.workers
                && let Some(task) = lanes.start()
            {
                // A bug that one pool triggers must not stop the others.
                let job = AssertUnwindSafe(reconcile(task.clone())).catch_unwind();
                let began = Instant::now();
                jobs.spawn(async move { (task, job.await.ok(), began.elapsed()) });
            }
            tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(Ok((task, outcome, took))) = jobs.join_next() => {
                    if lanes.finish(&task) {
                        lanes.push(task.clone(), &lane_of);
                    }
                    let delay = match note(&task, outcome, took) {
                        Some(recheck) => {
                            retries.remove(&task);
                            // The cap keeps a far-off time within what the timer takes.
                            recheck.0.map(|time| until(time).clamp(Duration::from_millis(50), Duration::from_secs(3600)))
                        }
                        None => Some(retries.entry(task.clone()).or_default().next_delay()),
                    };
                    if let Some(delay) = delay {
                        self.waker.wake_after(task, delay);
                    }
                }
                Some(task) = due.next() => lanes.push(task, &lane_of),
            }
        }
        jobs.join_all().await;
    }
}

/// Logs and counts a reconcile. `None` if it failed.
fn note(task: &Task, outcome: Option<Outcome>, took: Duration) -> Option<Recheck> {
    let result = match &outcome {
        Some(Ok(_)) => "success",
        Some(Err(error)) if error.is_stale() => {
            tracing::debug!(?task, %error, "deciding again");
            "conflict"
        }
        // The election says why, once for each renewal instead of once for each Machine.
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
        Task::Launcher(_) => "launcher",
        Task::Capacity(_) => "capacity",
        Task::Token(_) => "token",
        Task::Request(_) => "join",
        Task::ServingRequest(_) => "serving",
    }
}
