//! The loops of `src/controller`, with the model in place of the clients. They hold no decision.

use std::sync::Arc;

use crate::{
    api::{machine::Machine, node::Node, object::Key, status::Cause, time::Time},
    cluster::Modelled,
    plan::{
        Context, Recheck,
        inventory::Interest,
        launch::record::Record,
        machine::{self, Outside, Step},
        pool::{self, Obstacle, PoolPlan},
        snapshot::Snapshot,
        token,
        wake::Task,
    },
    process::{Failed, Io, Memory},
    promises::Belief,
};

type Planner<K> = fn(&Snapshot, &Arc<K>, Option<&Obstacle>, &Context) -> PoolPlan;

impl Memory {
    pub fn has_ec2_work(&self, now: Time) -> bool {
        self.inventory.next_poll(now).is_ok() || !self.inventory.wanted_terminations(1).is_empty()
    }
}

impl Io {
    pub async fn reconcile(self, task: Option<Task>) -> Result<Recheck, Failed> {
        match task {
            None => self.inventory().await,
            Some(Task::Deployment(key)) => self.pool(&key, pool::deployment::plan).await,
            Some(Task::LoneSet(key)) => self.pool(&key, pool::lone_set::plan).await,
            Some(Task::Machine(key)) => self.machine(&key).await,
            Some(Task::Launcher(owner)) => self.launcher(&owner).await,
            Some(Task::Token(key)) => self.token(&key).await,
            Some(Task::Request(_) | Task::ServingRequest(_) | Task::Capacity(_)) => Ok(Recheck::default()),
        }
    }

    async fn pool<K: Modelled>(&self, key: &Key, planner: Planner<K>) -> Result<Recheck, Failed> {
        let in_doubt = self.memory.borrow().in_doubt.clone();
        for key in in_doubt {
            self.refresh::<Machine>(&key).await?;
            self.memory.borrow_mut().in_doubt.remove(&key);
        }
        let decide = || {
            let (context, cache) = (self.context(), &self.memory.borrow().cache);
            let pool = K::store(cache).get(key)?;
            Some((Arc::clone(pool), planner(cache, pool, None, &context), Belief::of(cache, context.now)))
        };
        let Some((mut pool, mut plan, mut belief)) = decide() else { return Ok(Recheck::default()) };
        if plan.needs_live_marks.is_some() {
            self.learn_marks().await?;
            let again = decide().filter(|(same, ..)| same.meta().generation == pool.meta().generation);
            let Some(again) = again else { return Ok(Recheck(Some(self.now()))) };
            (pool, plan, belief) = again;
        }
        if plan.needs_live_pool {
            self.refresh::<K>(key).await?;
            if K::store(&self.memory.borrow().cache).get(key) != Some(&pool) {
                return Ok(Recheck::default());
            }
        }
        for stage in plan.stages {
            self.apply_all(stage, &belief).await?;
        }
        Ok(plan.recheck)
    }

    async fn learn_marks(&self) -> Result<(), Failed> {
        let listed: Vec<_> = self.api(|world| world.cluster.objects.machines.all().cloned().collect()).await?;
        for machine in listed {
            if pool::has_unseen_mark(&self.memory.borrow().cache, &machine.meta) {
                self.refresh::<Machine>(&machine.meta.key).await?;
            }
        }
        Ok(())
    }

    async fn machine(&self, key: &Key) -> Result<Recheck, Failed> {
        let (mut report, mut has_read_node) = (None, false);
        loop {
            let plan = {
                let (context, memory) = (self.context(), &mut *self.memory.borrow_mut());
                let machine = memory.cache.machines.get(key);
                let interest = machine.map_or_else(Interest::default, |it| machine::interest(&memory.cache, it));
                memory.inventory.watch(key, interest, context.now);
                let Some(machine) = machine else { return Ok(Recheck::default()) };
                let launch_problem =
                    memory.problems.get(machine.launch_owner()).and_then(|it| it.get(&machine.meta.uid));
                let outside = Outside {
                    inventory: Ok(&memory.inventory),
                    launch_problem,
                    drain: report.as_ref(),
                    has_read_node,
                    obstacle: None,
                };
                machine::decide(&memory.cache, machine, outside, &context)
            };
            let mut has_news = false;
            for step in plan.steps {
                match step {
                    Step::Write(write) => self.apply(write, &Belief::default()).await?,
                    Step::Drain { node, .. } => {
                        (report, has_news) = (Some(self.api(|world| world.nodes.drain(&node)).await?), true)
                    }
                    Step::ReadNode(key) => {
                        self.refresh::<Node>(&key).await?;
                        (has_read_node, has_news) = (true, true);
                    }
                    Step::ReadConsole(id) => {
                        let now = self.request(|world| world.now).await;
                        self.memory.borrow_mut().inventory.note_console(&id, None, now);
                        has_news = true;
                    }
                    Step::Terminate(id) => self.memory.borrow_mut().inventory.request_termination(&id),
                    Step::Refresh(id) => self.memory.borrow_mut().inventory.refresh(&id),

                    // Tags and spot requests are left to the lab.
                    Step::Adjust(..) | Step::CancelSpotRequest { .. } => {}
                }
            }
            if !has_news {
                return Ok(plan.recheck);
            }
        }
    }

    async fn token(&self, key: &Key) -> Result<Recheck, Failed> {
        let mut has_caught_up = false;
        loop {
            let (step, recheck) = {
                let cache = &self.memory.borrow().cache;
                cache.tokens.get(key).map(|it| token::decide(cache, it, has_caught_up, self.now())).unwrap_or_default()
            };
            match step {
                None => return Ok(recheck),
                Some(token::Step::Write(write)) => {
                    return self.apply(write, &Belief::default()).await.map(|()| recheck);
                }
                Some(token::Step::CatchUp) => {
                    self.catch_up::<Record>().await?;
                    self.catch_up::<Machine>().await?;
                }
            }
            has_caught_up = true;
        }
    }

    async fn inventory(&self) -> Result<Recheck, Failed> {
        let ids = self.memory.borrow().inventory.wanted_terminations(100);
        for id in ids {
            let outcome = self.request(|world| world.terminate(&id)).await;
            let mut memory = self.memory.borrow_mut();
            let woken = memory.inventory.note_termination(&id, outcome.map_err(Cause::from), self.now());
            memory.wake(woken.into_iter().map(Task::Machine));
        }
        let began = self.now();
        let due = self.memory.borrow().inventory.next_poll(began);
        if let Ok(poll) = due {
            let outcome = self.request(|world| world.read_ec2(|ec2, dice, now| ec2.poll(&poll, dice, now))).await;
            let mut memory = self.memory.borrow_mut();
            let woken = match outcome {
                Ok(instances) => memory.inventory.absorb(&poll, instances, began),
                Err(failure) => memory.inventory.poll_failed(failure.cause, self.now()),
            };
            memory.wake(woken.into_iter().map(Task::Machine));
        }
        Ok(Recheck::default())
    }
}
