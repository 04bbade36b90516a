//! One inventory for each region and credential, with the tasks that poll, terminate and adjust for it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::Settings;
use crate::{
    api::{
        instance_spec::{AccountSpec, Identity},
        object::Key,
    },
    aws::{Ec2, api::Connector},
    plan::inventory::{Inventory, Subscription},
    process::{fence::Fence, now, until},
};

/// How long terminations are collected, so that those which come in a burst share a call.
const GATHER: Duration = Duration::from_millis(200);
/// How long look-ups are collected. Machines get their instances one by one, and each would otherwise cause its own
/// call.
const GATHER_POLLS: Duration = Duration::from_millis(700);
const TERMINATION_BATCH: usize = 250;
const PARALLEL_ADJUSTMENTS: usize = 3;

type Wake = Arc<dyn Fn(Key) + Send + Sync>;

pub struct Account {
    pub ec2: Ec2,
    pub inventory: Mutex<Inventory>,
    wake: Wake,
    to_poll: Notify,
    to_terminate: Notify,
    to_adjust: Notify,
    retired: CancellationToken,
}

impl Account {
    /// Changes the inventory, and lets the tasks look for new work in it.
    pub fn request(&self, change: impl FnOnce(&mut Inventory)) {
        change(&mut self.inventory.lock());
        for task in [&self.to_poll, &self.to_terminate, &self.to_adjust] {
            task.notify_one();
        }
    }

    /// Changes the inventory, and wakes the Machines that `change` returns.
    pub fn update(&self, change: impl FnOnce(&mut Inventory) -> BTreeSet<Key>) {
        let woken = change(&mut self.inventory.lock());
        woken.into_iter().for_each(|machine| (self.wake)(machine));
    }

    async fn poll_forever(&self, cluster_uid: &str) {
        loop {
            let began = now();
            let due = self.inventory.lock().next_poll(began);
            match due {
                Ok(poll) => {
                    match self.ec2.poll(&poll, cluster_uid, |instance| self.inventory.lock().shared(instance)).await {
                        Ok(instances) => self.update(|inventory| inventory.absorb(&poll, instances, began)),
                        Err(failure) => {
                            tracing::warn!(region = self.ec2.region, error = %failure.cause, "cannot list instances");
                            self.update(|inventory| inventory.poll_failed(&poll, failure.cause, now()));
                        }
                    }
                }
                Err(time) => {
                    if timeout(until(time), self.to_poll.notified()).await.is_ok() {
                        sleep(GATHER_POLLS).await;
                    }
                }
            }
        }
    }

    /// Each MachineSet has its own calls for each zone, so that one which hangs or is refused holds up no other.
    async fn terminate_forever(&self) {
        let (mut calls, mut busy_owners) = (FuturesUnordered::new(), BTreeSet::new());
        let requested = || async {
            self.to_terminate.notified().await;
            sleep(GATHER).await;
        };
        let mut next_requests = Box::pin(requested());
        loop {
            tokio::select! {
                biased;
                Some(owner) = calls.next() => {
                    busy_owners.remove(&owner);
                    self.request(|_| {});
                }
                () = &mut next_requests => {
                    next_requests.set(requested());
                    let wanted = self.inventory.lock().wanted_terminations();
                    let new = wanted.into_iter().filter(|(owner, _)| busy_owners.insert(owner.clone()));
                    calls.extend(new.map(|(owner, ids)| self.terminate(ids).map(move |()| owner)));
                }
            }
        }
    }

    async fn terminate(&self, mut ids: Vec<String>) {
        ids.truncate(TERMINATION_BATCH);
        for (id, outcome) in self.ec2.terminate(&ids).await {
            match &outcome {
                Ok(_) => tracing::info!(instance = id, "terminating"),
                Err(failure) => tracing::warn!(instance = id, error = %failure.cause, "cannot terminate the instance"),
            }
            self.update(|inventory| inventory.record_termination(&id, outcome.map_err(Into::into), now()));
        }
    }

    async fn adjust_forever(&self) {
        loop {
            let next = self.inventory.lock().take_adjustment(now());
            let Some((instance, adjustment)) = next else {
                self.to_adjust.notified().await;
                continue;
            };
            self.to_adjust.notify_one();
            let outcome = self.ec2.adjust(&instance, &adjustment).await;
            if let Err(failure) = &outcome {
                tracing::warn!(instance = instance.id, error = %failure.cause, "cannot tag or adjust the instance yet");
            }
            self.update(|inventory| inventory.record_adjustment(&instance.id, outcome.map(|()| &adjustment), now()));
        }
    }
}

pub struct Accounts {
    connector: Arc<dyn Connector>,
    by_identity: tokio::sync::Mutex<BTreeMap<Identity, Arc<Account>>>,
    by_machine: Mutex<HashMap<Key, Arc<Account>>>,
    /// For each spec that refers to a Secret or ConfigMap, the credentials from there that EC2 last accepted.
    last_working: Mutex<Vec<(AccountSpec, Identity)>>,
    cluster_uid: String,
    launch_rate: u16,
    fence: Fence,
    wake: Wake,
    stop: CancellationToken,
}

impl Accounts {
    /// `wake` is called for each Machine whose instance has changed. `stop` ends the tasks, and is cancelled if one
    /// panics.
    pub fn new(settings: &Settings, cluster_uid: String, fence: Fence, stop: CancellationToken, wake: Wake) -> Self {
        Self {
            connector: Arc::clone(&settings.ec2),
            launch_rate: settings.launch_rate,
            by_identity: tokio::sync::Mutex::default(),
            by_machine: Mutex::default(),
            last_working: Mutex::default(),
            cluster_uid,
            fence,
            wake,
            stop,
        }
    }

    /// The account of a spec whose references have given this identity.
    pub async fn open(&self, spec: &AccountSpec, identity: &Identity) -> Arc<Account> {
        let account = self.get(identity).await;
        if spec.references().next().is_some() && account.inventory.lock().is_answering() {
            let mut last_working = self.last_working.lock();
            last_working.retain(|(other, _)| other != spec);
            last_working.push((spec.clone(), identity.clone()));
        }
        account
    }

    pub async fn last_working(&self, spec: &AccountSpec) -> Option<Arc<Account>> {
        let identity = self.last_working.lock().iter().find(|(other, _)| other == spec)?.1.clone();
        Some(self.get(&identity).await)
    }

    pub fn forget_credentials_unless(&self, is_needed: impl Fn(&AccountSpec) -> bool) {
        self.last_working.lock().retain(|(spec, _)| is_needed(spec));
    }

    async fn get(&self, identity: &Identity) -> Arc<Account> {
        let mut accounts = self.by_identity.lock().await;
        if let Some(account) = accounts.get(identity) {
            return Arc::clone(account);
        }
        let account = Arc::new(Account {
            ec2: Ec2::new(self.connector.connect(identity).await, &identity.region, self.fence.clone())
                .with_launch_rate(self.launch_rate),
            inventory: Mutex::new(Inventory::new(&self.cluster_uid)),
            wake: Arc::clone(&self.wake),
            to_poll: Notify::new(),
            to_terminate: Notify::new(),
            to_adjust: Notify::new(),
            retired: self.stop.child_token(),
        });
        let (shared, cluster_uid) = (Arc::clone(&account), self.cluster_uid.clone());
        let tasks = tokio::spawn(account.retired.clone().run_until_cancelled_owned(async move {
            let adjusters = join_all((0..PARALLEL_ADJUSTMENTS).map(|_| shared.adjust_forever()));
            tokio::join!(shared.poll_forever(&cluster_uid), shared.terminate_forever(), adjusters)
        }));
        let stop = self.stop.clone();
        tokio::spawn(async move { tasks.await.map_err(|_| stop.cancel()) });
        accounts.insert(identity.clone(), Arc::clone(&account));
        account
    }

    /// Sets a Machine's subscription in the given account and ends it in any other. `None` ends it everywhere.
    pub fn watch(&self, machine: &Key, wanted: Option<(&Arc<Account>, Subscription)>) {
        let former = match &wanted {
            Some((account, _)) => self.by_machine.lock().insert(machine.clone(), Arc::clone(account)),
            None => self.by_machine.lock().remove(machine),
        };
        if let Some(former) =
            former.filter(|former| wanted.as_ref().is_none_or(|(account, _)| !Arc::ptr_eq(account, former)))
        {
            former.inventory.lock().watch(machine, Subscription::default(), now());
        }
        if let Some((account, subscription)) = wanted
            && account.inventory.lock().watch(machine, subscription, now())
        {
            account.to_poll.notify_one();
        }
    }

    pub fn of_machine(&self, machine: &Key) -> Option<Arc<Account>> {
        self.by_machine.lock().get(machine).cloned()
    }

    pub async fn all(&self) -> Vec<Arc<Account>> {
        self.by_identity.lock().await.values().cloned().collect()
    }

    /// Every account. One that nothing uses is dropped if it no longer works, or if it has keys or a role of its own,
    /// which the admin may be about to revoke.
    pub async fn sweep(&self) -> Vec<Arc<Account>> {
        let mut accounts = self.by_identity.lock().await;
        accounts.retain(|identity, account| {
            // This map holds one reference and the account's tasks hold another, so any more mean that it is in use.
            let is_unused = Arc::strong_count(account) <= 2;
            let has_own_credentials = identity.keys.is_some() || identity.role_arn.is_some();
            let is_useless = is_unused && (has_own_credentials || account.inventory.lock().poll_failure().is_some());
            if is_useless {
                account.retired.cancel();
            }
            !is_useless
        });
        accounts.values().cloned().collect()
    }
}
