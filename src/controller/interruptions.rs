//! Marks the Machines that EC2 has given notice for. Their pools then replace them.

use std::sync::Arc;

use super::{Shared, error::Error};
use crate::{
    api::{machine::Machine, names::annotation, reason::Reason, status::Cause},
    aws::queue::Queue,
    kube::http::ApiError,
    plan::{
        Event,
        interruption::{self, Notice},
        write,
    },
    process::retry::Retry,
};

pub async fn listen(shared: Arc<Shared>, url: String) {
    let queue = Queue::connect(&url).await;
    let mut retry = Retry::default();
    loop {
        match receive(&shared, &queue).await {
            Ok(()) => retry = Retry::default(),
            Err(error) => {
                tracing::warn!(queue = url, %error, "cannot handle interruption notices");
                tokio::time::sleep(retry.next_delay()).await;
            }
        }
    }
}

/// A message leaves the queue only once it has been acted on.
async fn receive(shared: &Shared, queue: &Queue) -> Result<(), Error> {
    for message in queue.receive().await? {
        match interruption::read(&message.body) {
            Some(Notice::Interruption { instances, why }) => {
                for id in &instances {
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
                if let Some(account) = machine_with(shared, &id).and_then(|it| shared.accounts.of_machine(&it.meta.key))
                {
                    account.request(|inventory| inventory.refresh(&id));
                }
            }
            None => {}
        }
        queue.acknowledge(message).await?;
    }
    Ok(())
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
