//! Records EC2's notices on their Machines, whether a poll or the queue brings them. The pools then act on them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{Shared, account::Account, error::Error};
use crate::{
    api::machine::Machine,
    aws::{
        api::Reply,
        queue::{self, Queue},
    },
    kube::http::ApiError,
    plan::{
        Event,
        instance::State,
        interruption::{self, Message, Notice},
        inventory::NoticePoll,
    },
    process::{now, retry::Retry},
};

/// A spot warning leaves two minutes.
const POLL_EVERY: Duration = Duration::from_secs(15);
/// A new leader has usually listed its instances by then.
const FIRST_POLL_AFTER: Duration = Duration::from_secs(3);

/// Runs with a queue too, because that covers one account and region, and drops what waits there for long.
pub async fn poll(shared: Arc<Shared>) {
    let (mut ticks, mut polls) = (interval_at(Instant::now() + FIRST_POLL_AFTER, POLL_EVERY), FuturesUnordered::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(()) = polls.next() => {}
            // No poll waits for another, so an account that does not answer holds up no other.
            _ = ticks.tick() => {
                for account in shared.accounts.all().await {
                    let due = account.inventory.lock().take_notice_polls(now());
                    polls.extend(due.into_iter().map(|poll| poll_once(&shared, Arc::clone(&account), poll)));
                }
            }
        }
    }
}

async fn poll_once(shared: &Shared, account: Arc<Account>, poll: NoticePoll) {
    let notices = match poll {
        NoticePoll::SpotRequests => spot_warnings(shared, &account).await,
        NoticePoll::InstanceStatus => health_notices(&account).await,
        NoticePoll::CapacityBlocks => ending_blocks(&account).await,
    };
    // The next poll brings the notice again.
    if let Err(error) = record_all(shared, notices).await {
        tracing::warn!(%error, "cannot record a notice from EC2");
    }
}

/// The reply to a poll, which is empty if that has failed.
fn noted<T: Default>(account: &Account, poll: NoticePoll, reply: Reply<T>) -> T {
    account.update(|inventory| inventory.record_notice_poll(poll, reply.as_ref().err()));
    reply.unwrap_or_else(|failure| {
        tracing::warn!(region = account.ec2.region, error = %failure.cause, "cannot ask EC2 for its notices");
        T::default()
    })
}

async fn spot_warnings(shared: &Shared, account: &Account) -> Vec<(String, Notice)> {
    let warned = noted(account, NoticePoll::SpotRequests, account.ec2.warned_spot_instances().await);
    let ids = account.inventory.lock().running_spot_instances().map(|it| it.id.clone()).collect::<Vec<_>>();
    let is_news = |id: &String| warned.contains(id) && machine_to_tell(shared, id, Notice::SpotInterruption).is_some();
    let ids: Vec<_> = ids.into_iter().filter(is_news).collect();
    // A request is also marked for stopping when a person stops its instance. Only after a warning does that still run.
    let instances = account.ec2.instances_by_id(&ids).await.unwrap_or_default();
    instances.into_iter().filter(|it| it.state == State::Running).map(|it| (it.id, Notice::SpotInterruption)).collect()
}

/// After a failed poll no instance counts as impaired, so that no node is replaced for an old answer.
async fn health_notices(account: &Account) -> Vec<(String, Notice)> {
    let mut listed = noted(account, NoticePoll::InstanceStatus, account.ec2.instance_health().await);
    let inventory = account.inventory.lock();
    let notices = inventory.watched().flat_map(|instance| {
        listed.remove(&instance.id).unwrap_or_default().notices().map(|notice| (instance.id.clone(), notice))
    });
    notices.collect()
}

/// A block's end is read anew each time, because it can be extended.
async fn ending_blocks(account: &Account) -> Vec<(String, Notice)> {
    let instances: Vec<_> =
        account.inventory.lock().watched().filter(|it| it.state == State::Running).cloned().collect();
    let mut notices = Vec::new();
    for id in instances.iter().filter_map(|instance| instance.capacity_block.as_ref()).collect::<BTreeSet<_>>() {
        if noted(account, NoticePoll::CapacityBlocks, account.ec2.reservation(id).await)
            .is_some_and(|it| it.is_ending(now()))
        {
            let in_block = instances.iter().filter(|instance| instance.capacity_block.as_ref() == Some(id));
            notices.extend(in_block.map(|instance| (instance.id.clone(), Notice::CapacityBlockEnd)));
        }
    }
    notices
}

pub async fn listen(shared: Arc<Shared>, queue: Arc<dyn Queue>) {
    let mut retry = Retry::default();
    loop {
        match receive(&shared, &*queue).await {
            Ok(()) => retry = Retry::default(),
            Err(error) => {
                tracing::warn!(queue = queue.url(), %error, "cannot receive interruption notices");
                tokio::time::sleep(retry.next_delay()).await;
            }
        }
    }
}

/// The messages of one reply are handled together, because a spot warning leaves only two minutes.
async fn receive(shared: &Shared, queue: &dyn Queue) -> Result<(), Error> {
    let messages = queue.receive().await?;
    let outcomes = join_all(messages.into_iter().map(|message| handle(shared, queue, message))).await;
    // SQS delivers a failed message again by itself. Pausing here would delay the notices of every other pool.
    for error in outcomes.into_iter().filter_map(Result::err) {
        tracing::warn!(%error, "cannot handle an interruption notice");
    }
    Ok(())
}

/// A message leaves the queue only once it has been acted on.
async fn handle(shared: &Shared, queue: &dyn Queue, message: queue::Message) -> Result<(), Error> {
    match interruption::read(&message.body) {
        Some(Message::Notices(notices)) => record_all(shared, notices).await?,
        Some(Message::StateChange(id)) => {
            if let Some(account) = machine_with(shared, &id).and_then(|it| shared.accounts.of_machine(&it.meta.key)) {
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

fn machine_to_tell(shared: &Shared, id: &str, notice: Notice) -> Option<Arc<Machine>> {
    machine_with(shared, id).filter(|machine| notice.is_news_to(machine))
}

/// Each notice comes with the id of its instance. One that cannot be recorded holds up no other.
async fn record_all(shared: &Shared, notices: Vec<(String, Notice)>) -> Result<(), ApiError> {
    let news = notices.into_iter().filter_map(|(id, notice)| Some((machine_to_tell(shared, &id, notice)?, notice)));
    let writes: Vec<_> = news.map(|(machine, notice)| record(shared, machine, notice)).collect();
    join_all(writes).await.into_iter().collect()
}

async fn record(shared: &Shared, machine: Arc<Machine>, notice: Notice) -> Result<(), ApiError> {
    if notice == Notice::SpotInterruption
        && let Some((account, id)) = shared.accounts.of_machine(&machine.meta.key).zip(machine.instance_id())
    {
        account.inventory.lock().record_interruption(id, now());
    }
    let recorded = shared.cache.apply_current(|snapshot| {
        let current = snapshot.machines.get(&machine.meta.key).filter(|it| it.meta.uid == machine.meta.uid)?;
        notice.record_on(current, now())
    });
    if recorded.await? {
        shared.events.record(&*machine, notice.cause().map(Event::Warning));
    }
    Ok(())
}
