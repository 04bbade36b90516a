//! One controller process: its caches, its queues, and requests that it can crash before and after.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Poll, Waker},
};

use crate::{
    api::{
        machine::Machine,
        object::Key,
        status::Cause,
        time::{Time, minutes, seconds},
    },
    cluster::{Modelled, News},
    plan::{
        Context, Recheck,
        inventory::Inventory,
        launch::Launcher,
        snapshot::Snapshot,
        wake::Task,
        write::{Change, Write},
    },
    promises::Belief,
    world::World,
};

pub const CLUSTER_UID: &str = "cluster";
pub const JOIN_TIMEOUT: std::time::Duration = minutes(10);

/// What a process loses in a crash.
pub struct Memory {
    pub cache: Snapshot,
    pub inventory: Inventory,
    pub launchers: BTreeMap<String, Launcher>,
    pub problems: BTreeMap<String, BTreeMap<String, Cause>>,
    pub in_doubt: BTreeSet<Key>,
    pub due: BTreeMap<Task, Time>,
    pub watching_since: Time,
}

impl Memory {
    pub fn wake_at(&mut self, task: Task, time: Time) {
        self.due.entry(task).and_modify(|due| *due = time.min(*due)).or_insert(time);
    }

    pub fn wake(&mut self, tasks: impl IntoIterator<Item = Task>) {
        tasks.into_iter().for_each(|task| self.wake_at(task, Time::default()));
    }

    pub fn hear(&mut self, news: &News, now: Time) {
        let tasks = (news.deliver)(&mut self.cache, now);
        self.wake(tasks);
    }
}

/// The request failed, or its reply was lost.
pub struct Failed;

/// A reconciler's view of its process and of the world.
#[derive(Clone)]
pub struct Io {
    pub id: usize,
    pub world: Rc<RefCell<World>>,
    pub memory: Rc<RefCell<Memory>>,
}

/// Lets anything else happen: another task, a watch event, an edit, a crash.
pub async fn pause() {
    let mut has_paused = false;
    poll_fn(|_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

impl Io {
    pub fn now(&self) -> Time {
        self.world.borrow().now
    }

    pub fn context(&self) -> Context {
        let world = self.world.borrow();
        Context {
            now: world.now,
            watching_since: self.memory.borrow().watching_since.max(world.api_away_until.min(world.now)),
            server: "1.34.0".parse().expect("a version"),
            cluster_uid: CLUSTER_UID.to_owned(),
            join_timeout: Some(JOIN_TIMEOUT),
            drain_timeout: None,
        }
    }

    /// Acts on the world, with a pause before and after.
    pub async fn request<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        pause().await;
        let reply = act(&mut self.world.borrow_mut());
        pause().await;
        reply
    }

    pub async fn api<T>(&self, act: impl FnOnce(&mut World) -> T) -> Result<T, Failed> {
        self.request(|world| {
            let reply = (!world.is_api_away() && !world.loses_message()).then(|| act(world));
            reply.filter(|_| !world.loses_message()).ok_or(Failed)
        })
        .await
    }

    pub async fn refresh<K: Modelled>(&self, key: &Key) -> Result<(), Failed> {
        let known = K::store(&self.memory.borrow().cache).get(key).cloned();
        if let Some(news) = self.api(|world| world.cluster.read::<K>(key, known.as_ref())).await? {
            self.memory.borrow_mut().hear(&news, self.now());
        }
        Ok(())
    }

    pub async fn catch_up<K: Modelled>(&self) -> Result<(), Failed> {
        for news in self.api(|world| world.cluster.list::<K>()).await? {
            self.memory.borrow_mut().hear(&news, self.now());
        }
        Ok(())
    }

    pub async fn apply(&self, write: Write, belief: &Belief) -> Result<(), Failed> {
        let checked = write.clone();
        let check = move |world: &mut World| world.check_write(self.id, &checked, belief);
        match write {
            Write::Deployment(change) => self.make(change, check).await,
            Write::Set(change) => self.make(change, check).await,
            Write::Machine(change) => self.make(change, check).await,
            Write::Node(change) => self.make(change, check).await,
            Write::Record(change) => self.make(change, check).await,
            Write::Token(change) => self.make(change, check).await,
        }
    }

    /// In any order, and all of them even if some fail.
    pub async fn apply_all(&self, mut writes: Vec<Write>, belief: &Belief) -> Result<(), Failed> {
        let mut outcome = Ok(());
        while !writes.is_empty() {
            let index = self.world.borrow_mut().dice.below(writes.len());
            outcome = self.apply(writes.swap_remove(index), belief).await.and(outcome);
        }
        outcome
    }

    async fn make<K: Modelled>(&self, change: Change<K>, check: impl FnOnce(&mut World)) -> Result<(), Failed> {
        let key = change.subject().meta().key.clone();
        let reply = self.api(|world| {
            world.cluster.admits(&change).then(|| check(world))?;
            world.cluster.make(change, world.now)
        });
        match reply.await {
            Ok(Some(news)) => {
                self.memory.borrow_mut().hear(&news, self.now());
                Ok(())
            }
            Ok(None) => self.refresh::<K>(&key).await.and(Err(Failed)),
            Err(Failed) => {
                self.memory.borrow_mut().in_doubt.extend((K::WATCH == Machine::WATCH).then_some(key));
                Err(Failed)
            }
        }
    }
}

/// `None` is the inventory's own task.
type Job = (Option<Task>, Pin<Box<dyn Future<Output = Result<Recheck, Failed>>>>);

pub struct Process {
    pub io: Io,
    jobs: Vec<Job>,
    failures: BTreeMap<Task, u32>,
}

impl Process {
    /// Starts from a whole, fresh listing, as a new leader does.
    pub fn start(id: usize, world: &Rc<RefCell<World>>) -> Self {
        let mut outside = world.borrow_mut();
        outside.log("process starts", id);
        outside.cluster.watchers.insert(id, Default::default());
        let cache = outside.cluster.objects.clone();
        let mut tasks: Vec<_> = cache.deployments.all().map(|it| Task::Deployment(it.meta.key.clone())).collect();
        tasks.extend(cache.sets.all().map(|it| Task::LoneSet(it.meta.key.clone())));
        tasks.extend(
            cache
                .machines
                .all()
                .flat_map(|it| [Task::Machine(it.meta.key.clone()), Task::Launcher(it.launch_owner().to_owned())]),
        );
        tasks.extend(cache.records.all().map(|it| Task::Launcher(it.owner_uid().to_owned())));
        tasks.extend(cache.tokens.all().map(|it| Task::Token(it.meta.key.clone())));
        let memory = Memory {
            cache,
            inventory: Inventory::new(CLUSTER_UID),
            launchers: BTreeMap::new(),
            problems: BTreeMap::new(),
            in_doubt: BTreeSet::new(),
            due: tasks.into_iter().map(|task| (task, Time::default())).collect(),
            watching_since: outside.now,
        };
        let io = Io { id, world: Rc::clone(world), memory: Rc::new(RefCell::new(memory)) };
        Self { io, jobs: Vec::new(), failures: BTreeMap::new() }
    }

    /// The soonest time at which it has something to do.
    pub fn next_work(&self) -> Option<Time> {
        let (memory, now) = (self.io.memory.borrow(), self.io.now());
        memory.due.values().copied().chain(memory.inventory.next_poll(now).err()).min()
    }

    /// Takes one step of one job, or starts one. Returns whether there was any.
    pub fn step(&mut self) -> bool {
        let starts_first = self.jobs.is_empty() || self.io.world.borrow_mut().dice.percent(30);
        if starts_first && self.start_job() {
            return true;
        }
        if self.jobs.is_empty() {
            return false;
        }
        let index = self.io.world.borrow_mut().dice.below(self.jobs.len());
        if let Poll::Ready(outcome) =
            self.jobs[index].1.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop()))
            && let (Some(task), _) = self.jobs.swap_remove(index)
        {
            // There is no periodic resync here, so a wake-up that is missing shows as a pool that never settles.
            let again = match outcome {
                Ok(recheck) => {
                    self.failures.remove(&task);
                    recheck.0
                }
                Err(Failed) => {
                    let failures = self.failures.entry(task.clone()).or_default();
                    *failures += 1;
                    Some(self.io.now() + seconds((1 << (*failures).min(8)) / 10))
                }
            };
            again.into_iter().for_each(|time| self.io.memory.borrow_mut().wake_at(task.clone(), time));
        }
        true
    }

    fn start_job(&mut self) -> bool {
        let now = self.io.now();
        let is_idle = |task: Option<&Task>| !self.jobs.iter().any(|(running, _)| running.as_ref() == task);
        let mut memory = self.io.memory.borrow_mut();
        let ready =
            memory.due.iter().filter(|(task, due)| **due <= now && is_idle(Some(task))).map(|(task, _)| Some(task));
        let for_inventory = (is_idle(None) && memory.has_ec2_work(now)).then_some(None);
        let Some(task) = self.io.world.borrow_mut().dice.pick(ready.chain(for_inventory)) else { return false };
        let task = task.cloned();
        task.iter().for_each(|task| _ = memory.due.remove(task));
        self.jobs.push((task.clone(), Box::pin(self.io.clone().reconcile(task))));
        true
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.io.world.borrow_mut().cluster.watchers.remove(&self.io.id);
    }
}
