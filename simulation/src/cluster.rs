//! The API server: versions, preconditions, finalizers, watches, and the garbage collector.

use std::{collections::VecDeque, rc::Rc, sync::Arc};

use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        names::finalizer,
        node::Node,
        object::{Key, Meta, ResourceVersion},
        time::Time,
    },
    plan::{
        launch::record::Record,
        snapshot::Snapshot,
        store::{Changed, Index, Store},
        token::Token,
        wake::{Task, Wakes},
        write::{Change, Writable},
    },
};

pub const KINDS: usize = 6;

pub trait Modelled: Wakes + Writable {
    /// Each kind has its own watch, and watches are not in step with each other.
    const WATCH: usize;
    fn meta_mut(&mut self) -> &mut Meta;
}

macro_rules! modelled {
    ($($kind:ty => $watch:literal),*) => {$(
        impl Modelled for $kind {
            const WATCH: usize = $watch;

            fn meta_mut(&mut self) -> &mut Meta {
                &mut self.meta
            }
        }
    )*};
}

modelled!(MachineDeployment => 0, MachineSet => 1, Machine => 2, Node => 3, Record => 4, Token => 5);

type Delivery = dyn Fn(&mut Snapshot, Time) -> Vec<Task>;

/// A watch event or the reply to a request. Delivering it to a cache gives the tasks that it wakes.
#[derive(Clone)]
pub struct News {
    pub uid: String,
    pub deliver: Rc<Delivery>,
}

fn present<K: Modelled>(object: K) -> News {
    told(object, Store::observe)
}

fn told<K: Modelled>(object: K, observe: fn(&mut Store<K>, K) -> Option<Changed<K>>) -> News {
    let uid = object.meta().uid.clone();
    let deliver = move |cache: &mut Snapshot, _| {
        observe(K::store_mut(cache), object.clone()).map(|changed| K::concerned(cache, &changed)).unwrap_or_default()
    };
    News { uid, deliver: Rc::new(deliver) }
}

fn absent<K: Modelled>(meta: &Meta) -> News {
    let (key, uid) = (meta.key.clone(), meta.uid.clone());
    let deliver = move |cache: &mut Snapshot, now| {
        K::store_mut(cache).remove(&key, &uid, now).map(|changed| K::concerned(cache, &changed)).unwrap_or_default()
    };
    News { uid: meta.uid.clone(), deliver: Rc::new(deliver) }
}

pub type Watches = [VecDeque<News>; KINDS];

#[derive(Default)]
pub struct Cluster {
    pub objects: Snapshot,
    /// Undelivered events, by process.
    pub watchers: std::collections::BTreeMap<usize, Watches>,
    version: u64,
}

impl Cluster {
    pub fn get<K: Modelled>(&self, key: &Key) -> Option<&Arc<K>> {
        K::store(&self.objects).get(key)
    }

    fn publish<K: Modelled>(&mut self, news: News, now: Time) -> News {
        (news.deliver)(&mut self.objects, now);
        for watches in self.watchers.values_mut() {
            watches[K::WATCH].push_back(news.clone());
        }
        news
    }

    /// Stores an object, or removes it if it is being deleted and has no finalizer left.
    pub fn put<K: Modelled>(&mut self, mut object: K, now: Time) -> News {
        self.version += 1;
        let meta = object.meta_mut();
        meta.version = ResourceVersion(self.version);
        if meta.uid.is_empty() {
            (meta.uid, meta.created, meta.generation) = (format!("u{}", self.version), now, 1);
        }
        let is_over = meta.deleted.is_some() && meta.finalizers.is_empty();
        let news = if is_over { absent::<K>(meta) } else { present(object) };
        self.publish::<K>(news, now)
    }

    pub fn edit<K: Modelled>(&mut self, key: &Key, now: Time, change: impl FnOnce(&mut K)) -> Option<News> {
        let mut object = K::clone(self.get::<K>(key)?);
        change(&mut object);
        Some(self.put(object, now))
    }

    pub fn delete<K: Modelled>(&mut self, key: &Key, now: Time) -> Option<News> {
        self.edit::<K>(key, now, |object| _ = object.meta_mut().deleted.get_or_insert(now))
    }

    /// Whether the change's preconditions hold.
    pub fn admits<K: Modelled>(&self, change: &Change<K>) -> bool {
        let stored = self.get::<K>(&change.subject().meta().key).map(|object| object.meta());
        match change {
            Change::Create(_) => stored.is_none(),
            Change::Delete(object) => stored.is_some_and(|stored| stored.uid == object.meta().uid),
            Change::Update { before, .. } | Change::DeleteIfUnchanged(before) => {
                stored.is_some_and(|stored| stored.version.0 == before.meta().version.0)
            }
        }
    }

    pub fn make<K: Modelled>(&mut self, change: Change<K>, now: Time) -> Option<News> {
        match change {
            Change::Create(object) | Change::Update { after: object, .. } => {
                let key = object.meta().key.clone();
                let event = self.put(*object, now);
                Some(self.get::<K>(&key).map_or(event, |stored| told(K::clone(stored), Store::observe_reply)))
            }
            Change::Delete(object) | Change::DeleteIfUnchanged(object) => self.delete::<K>(&object.meta().key, now),
        }
    }

    /// A live read, for a cache that has `known`.
    pub fn read<K: Modelled>(&self, key: &Key, known: Option<&Arc<K>>) -> Option<News> {
        match self.get::<K>(key) {
            Some(object) => Some(present(K::clone(object))),
            None => known.map(|known| absent::<K>(known.meta())),
        }
    }

    pub fn list<K: Modelled>(&self) -> Vec<News> {
        K::store(&self.objects).all().map(|object| present(K::clone(object))).collect()
    }

    /// One step of the garbage collector. Returns the Machine that it deleted, if it deleted one.
    pub fn collect_garbage(&mut self, now: Time) -> Option<Option<Arc<Machine>>> {
        let objects = &self.objects;
        let is_unowned = |machine: &&Arc<Machine>| {
            let has_no_set =
                machine.set_key().is_some() && objects.set_of(machine).is_none_or(|it| it.meta.deleted.is_some());
            has_no_set && machine.meta.deleted.is_none()
        };
        let machine = objects.machines.all().find(is_unowned).cloned();
        let unowned_set = objects.sets.all().find(|set| {
            let owner = set.deployment_key().map(|key| objects.deployments.get(&key));
            set.meta.deleted.is_none()
                && owner.is_some_and(|owner| {
                    owner.is_none_or(|it| Some(&it.meta.uid) != set.meta.controller().map(|c| &c.uid))
                })
        });
        let is_emptied = |set: &&Arc<MachineSet>| {
            set.meta.deleted.is_some() && objects.machines.by(&Index::Owner(set.meta.uid.clone())).next().is_none()
        };
        let (unowned_set, emptied_set) = (unowned_set.cloned(), objects.sets.all().find(is_emptied).cloned());
        if let Some(machine) = machine {
            self.delete::<Machine>(&machine.meta.key, now);
            return Some(Some(machine));
        }
        if let Some(set) = unowned_set {
            self.delete::<MachineSet>(&set.meta.key, now);
        } else {
            let release = |set: &mut MachineSet| set.meta.finalizers.retain(|name| name != finalizer::FOREGROUND);
            self.edit(&emptied_set?.meta.key, now, release);
        }
        Some(None)
    }
}
