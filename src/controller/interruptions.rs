//! Marks the Machines that EC2 has given notice for. Their pools then replace them.

use std::sync::Arc;

use futures::future::join_all;

use super::{Shared, error::Error};
use crate::{
    api::{machine::Machine, names::annotation, reason::Reason, status::Cause},
    aws::queue::{Message, Queue},
    kube::http::ApiError,
    plan::{
        Event,
        interruption::{self, Notice},
        write,
    },
    process::{now, retry::Retry},
};

pub async fn listen(shared: Arc<Shared>, url: String) {
    let queue = Queue::connect(&url).await;
    let mut retry = Retry::default();
    loop {
        match receive(&shared, &queue).await {
            Ok(()) => retry = Retry::default(),
            Err(error) => {
                tracing::warn!(queue = url, %error, "cannot receive interruption notices");
                tokio::time::sleep(retry.next_delay()).await;
            }
        }
    }
}

/// The messages of one reply are handled together, because a spot warning leaves only two minutes.
async fn receive(shared: &Shared, queue: &Queue) -> Result<(), Error> {
    let messages = queue.receive().await?;
    let outcomes = join_all(messages.into_iter().map(|message| handle(shared, queue, message))).await;
    // SQS delivers a failed message again by itself. Pausing here would delay the notices of every other pool.
    for error in outcomes.into_iter().filter_map(Result::err) {
        tracing::warn!(%error, "cannot handle an interruption notice");
    }
    Ok(())
}

/// A message leaves the queue only once it has been acted on.
async fn handle(shared: &Shared, queue: &Queue, message: Message) -> Result<(), Error> {
    let account_of = |id: &str| shared.accounts.of_machine(&machine_with(shared, id)?.meta.key);
    match interruption::read(&message.body) {
        Some(Notice::Interruption { instances, why }) => {
            for id in &instances {
                if let Some(account) = account_of(id) {
                    account.inventory.lock().record_interruption(id, now());
                }
                mark(shared, id, annotation::INTERRUPTED, Cause::new(Reason::Interrupted, why)).await?;
            }
        }
        Some(Notice::Maintenance(instances)) => {
            let cause = Cause::new(Reason::MaintenanceScheduled, "EC2 has scheduled maintenance for the instance");
            for id in &instances {
                mark(shared, id, annotation::SCHEDULED_MAINTENANCE, cause.clone()).await?;
            }
        }
        Some(Notice::StateChange(id)) => {
            if let Some(account) = account_of(&id) {
                account.request(|inventory| inventory.refresh(&id));
            }
        }
        None => {}
    }
    Ok(queue.acknowledge(message).await?)
}

fn machine_with(shared: &Shared, id: &str) -> Option<Arc<Machine>> {
    shared.cache.read(|snapshot| snapshot.machines_with_instance(id).find(|machine| !machine.is_ignored()).cloned())
}

async fn mark(shared: &Shared, id: &str, key: &str, cause: Cause) -> Result<(), ApiError> {
    let Some(machine) = machine_with(shared, id) else { return Ok(()) };
    let marked = shared.cache.apply_current(|snapshot| {
        let current = snapshot.machines.get(&machine.meta.key).filter(|it| it.meta.uid == machine.meta.uid)?;
        write::edit(current, |machine| machine.meta.annotate(key, &cause))
    });
    if marked.await? {
        shared.events.record(&*machine, [Event::Warning(cause)]);
    }
    Ok(())
}
