//! A work queue: each task runs at most once at a time, and wake-ups that pile up run it once.

use std::{collections::HashMap, panic::AssertUnwindSafe, pin::pin, time::Duration};

use futures::{FutureExt, StreamExt, channel::mpsc};
use kube_runtime::scheduler::{ScheduleRequest, scheduler};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    lanes::Lanes,
    precedence::{self, Activity},
    retry::Retry,
};
use crate::{
    cluster::http::ApiError,
    plan::{Recheck, lane::Lane, wake::Task},
    process::{
        metrics::{METRICS, labels},
        until,
    },
};

/// With this many tasks running, or as many as may, a queue is busy.
const BUSY_FROM: usize = 4;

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
    name: &'static str,
    workers: usize,
    pub activity: Activity,
    /// While any of these is busy, the queue runs one task at a time, and rests after each.
    pub gives_way_to: Vec<Activity>,
    patience: Duration,
    waker: Waker,
    requests: mpsc::UnboundedReceiver<ScheduleRequest<Task>>,
}

pub fn new(name: &'static str, workers: usize) -> (Waker, Queue) {
    let (sender, requests) = mpsc::unbounded();
    let waker = Waker(sender.clone());
    let (activity, patience) = (Activity::default(), precedence::PATIENCE);
    (Waker(sender), Queue { name, workers, activity, gives_way_to: Vec::new(), patience, waker, requests })
}

impl Queue {
    /// Runs tasks until `shutdown`, then waits for those that have started.
    pub async fn work<F>(
        self,
        reconcile: impl Fn(Task) -> F,
        lane_of: impl Fn(&Task) -> Lane,
        shutdown: CancellationToken,
    ) where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let mut due = pin!(scheduler(self.requests));
        let mut jobs = JoinSet::new();
        let mut lanes = Lanes::default();
        let mut retries: HashMap<Task, Retry> = HashMap::new();
        let mut spell = None;
        let mut has_work_since: Option<Instant> = None;
        loop {
            let gives_way = has_work_since.is_none_or(|since| since.elapsed() < self.patience)
                && self.gives_way_to.iter().any(|activity| activity.is_busy(Instant::now()));
            let workers = if gives_way { 1 } else { self.workers };
            while lanes.running() < workers
                && let Some(task) = lanes.start()
            {
                // A bug that one pool triggers must not stop the others.
                let job = AssertUnwindSafe(reconcile(task.clone())).catch_unwind();
                let began = Instant::now();
                jobs.spawn(async move {
                    let (outcome, took) = (job.await.ok(), began.elapsed());
                    if gives_way {
                        tokio::time::sleep(precedence::rest_after(took)).await;
                    }
                    (task, outcome, took)
                });
            }
            has_work_since = (lanes.running() > 0).then(|| has_work_since.unwrap_or_else(Instant::now));
            let is_busy = lanes.running() >= BUSY_FROM.min(workers);
            spell = is_busy.then(|| spell.unwrap_or_else(|| self.activity.begin()));
            tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(Ok((task, outcome, took))) = jobs.join_next() => {
                    if lanes.finish(&task) {
                        lanes.push(task.clone(), &lane_of);
                    }
                    let delay = match note(self.name, &task, outcome, took) {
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
fn note(queue: &str, task: &Task, outcome: Option<Outcome>, took: Duration) -> Option<Recheck> {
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
    METRICS.reconciles.get_or_create(&labels([("controller", queue), ("result", result)])).inc();
    METRICS.upstream.errors.inc_by((result == "error").into());
    METRICS.reconcile_seconds.get_or_create(&labels([("controller", queue)])).observe(took.as_secs_f64());
    outcome?.ok()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::Semaphore;

    use super::*;
    use crate::api::object::Key;

    /// For each of six tasks of a queue that has to give way, whether no other was running when it began.
    async fn began_alone(patience: Duration) -> Vec<bool> {
        let (urgent, (waker, mut queue)) = (Activity::default(), new("patient", 4));
        let _spell = urgent.begin();
        queue.gives_way_to = vec![urgent];
        queue.patience = patience;
        (0..6).for_each(|number| waker.wake(Task::Request(Key::new("", number.to_string()))));

        let (one_at_a_time, (report, was_alone)) = (Arc::new(Semaphore::new(1)), mpsc::unbounded());
        let reconcile = |_| {
            let (one_at_a_time, report) = (Arc::clone(&one_at_a_time), report.clone());
            async move {
                let turn = one_at_a_time.try_acquire();
                tokio::time::sleep(Duration::from_millis(10)).await;
                report.unbounded_send(turn.is_ok()).unwrap();
                Ok(Recheck::default())
            }
        };
        tokio::select! {
            () = queue.work(reconcile, |_| Lane::Common, CancellationToken::new()) => unreachable!(),
            was_alone = was_alone.take(6).collect() => was_alone,
        }
    }

    #[tokio::test]
    async fn a_queue_that_gives_way_goes_on_with_one_task_at_a_time() {
        assert_eq!(began_alone(Duration::MAX).await, [true; 6]);
    }

    #[tokio::test]
    async fn a_queue_that_has_given_way_for_long_enough_uses_all_its_workers() {
        assert!(began_alone(Duration::from_millis(5)).await.contains(&false));
    }
}
