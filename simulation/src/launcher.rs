//! The loop of `src/controller/launcher`, with the model in place of the clients.

use crate::{
    api::{config_var::Sensitive, host::HostnameType, machine::Machine, object::Key},
    plan::{
        Recheck,
        launch::{
            Launcher, Secrets, Supply,
            record::{Launch, Record},
            settle::{Progress, Step},
        },
        placement::Batch,
        request::{LaunchRequest, identity_tags},
        site::Subnet,
        wake::Task,
        write::Write,
    },
    process::{CLUSTER_UID, Failed, Io, pause},
    promises::Belief,
};

const BATCH_SIZE: usize = 3;

impl Io {
    pub async fn launcher(&self, owner: &str) -> Result<Recheck, Failed> {
        let mut launcher = self.memory.borrow_mut().launchers.remove(owner).unwrap_or_default();
        let mut recheck = Recheck::default();
        let mut outcome = self.settle_all(owner, &mut launcher, &mut recheck).await;
        if outcome.is_ok() {
            outcome = self.open(owner, &mut launcher, &mut recheck).await;
        }
        let memory = &mut *self.memory.borrow_mut();
        launcher.tidy(&memory.cache, owner);
        let causes = launcher.causes(&memory.cache, owner);
        if memory.problems.insert(owner.to_owned(), causes.clone()).unwrap_or_default() != causes {
            let machines: Vec<_> =
                memory.cache.machines_owned_by(owner).map(|it| Task::Machine(it.meta.key.clone())).collect();
            memory.wake(machines);
        }
        memory.launchers.insert(owner.to_owned(), launcher);
        outcome.map(|()| recheck)
    }

    async fn settle_all(&self, owner: &str, launcher: &mut Launcher, recheck: &mut Recheck) -> Result<(), Failed> {
        let record = self.memory.borrow().cache.records.get(&Record::key(owner)).cloned();
        for launch in record.iter().flat_map(|record| &record.launches).rev() {
            let progress = launcher.progress.entry(launch.client_token.clone()).or_default();
            if self.settle(owner, &launch.client_token, progress, recheck).await? {
                let memory = &mut *self.memory.borrow_mut();
                launcher.closed(&memory.cache, launch, &mut memory.inventory.avoided, self.now());
            }
        }
        Ok(())
    }

    fn next_step(&self, owner: &str, token: &str, progress: &mut Progress) -> Option<(Step, Launch)> {
        let cache = &self.memory.borrow().cache;
        let record = cache.records.get(&Record::key(owner))?;
        let launch = record.launches.iter().find(|launch| launch.client_token == token)?;
        Some((progress.next(cache, record, launch, &self.context()), launch.clone()))
    }

    async fn settle(
        &self,
        owner: &str,
        token: &str,
        progress: &mut Progress,
        recheck: &mut Recheck,
    ) -> Result<bool, Failed> {
        let belief = &Belief::default();
        while let Some((step, launch)) = self.next_step(owner, token, progress) {
            match step {
                Step::Verify => {
                    for claim in &launch.machines {
                        self.refresh::<Machine>(&claim.key).await?;
                    }
                    progress.verified();
                }
                Step::Announce(write) => self.apply(write, belief).await.map(|()| progress.announced())?,
                Step::Send => {
                    let outcome = self.request(|world| world.run_instances(&launch)).await;
                    for instance in outcome.iter().flatten() {
                        let mut memory = self.memory.borrow_mut();
                        let woken = memory.inventory.record(instance.clone(), self.now());
                        memory.wake(woken.into_iter().map(Task::Machine));
                    }
                    progress.sent(outcome, self.now());
                }
                Step::LookUp => {
                    let began = self.now();
                    let found = self.request(|world| {
                        world.read_ec2(|ec2, dice, now| {
                            ec2.describe(dice, now, |life| life.instance.client_token == token)
                        })
                    });
                    progress.looked_up(found.await, launch.machines.len(), began);
                }
                Step::Write(writes) => self.apply_all(writes, belief).await?,
                Step::Terminate(strays) => {
                    for id in strays.into_iter().map(|instance| instance.id) {
                        match self.request(|world| world.terminate(&id)).await {
                            Ok(_) => progress.terminated(id),
                            Err(failure) => progress.failed(failure.cause, self.now()),
                        }
                    }
                }
                Step::Close(writes) => {
                    for write in writes {
                        self.apply(write, belief).await?;
                    }
                    break;
                }
                Step::Wait(time) => {
                    recheck.at(time);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    async fn open(&self, owner: &str, launcher: &mut Launcher, recheck: &mut Recheck) -> Result<(), Failed> {
        let waiting = launcher.next_group(&self.memory.borrow().cache, owner, &self.context(), recheck);
        if waiting.is_empty() {
            return Ok(());
        }
        recheck.at(self.now());
        // The look-ups.
        pause().await;
        let Some((write, launch)) = self.write_down(owner, waiting, launcher) else { return Ok(()) };
        self.apply(write, &Belief::default()).await?;
        launcher.progress.insert(launch.client_token.clone(), Progress::authored(&launch));
        Ok(())
    }

    fn write_down(
        &self,
        owner: &str,
        waiting: Vec<std::sync::Arc<Machine>>,
        launcher: &mut Launcher,
    ) -> Option<(Write, Launch)> {
        let (memory, now) = (self.memory.borrow(), self.now());
        let sample = waiting.first()?;
        let spec = &sample.spec.provider.instance;
        let subnet = |id: &String| Subnet { id: id.clone(), zone: id.replace("subnet-", ""), ..Subnet::default() };
        let subnets: Vec<_> = spec.subnets.iter().map(subnet).collect();
        let supply = Supply { spec, subnets: &subnets, avoided: &memory.inventory.avoided, batch_size: BATCH_SIZE };
        let batch = launcher.next_batch(&memory.cache, &waiting, &supply, now)?;
        let mut secrets = Secrets::draw(|below| self.world.borrow_mut().dice.below(below));
        secrets.client_token = format!("launch-{}", secrets.token_id);
        let launch = secrets.into_launch(&batch, request(&batch, sample), now);
        Some((Record::open(memory.cache.records.get(&Record::key(owner)), owner, launch.clone())?, launch))
    }
}

/// The userdata is just the kubelet's version.
fn request(batch: &Batch, sample: &Machine) -> LaunchRequest {
    let spec = &sample.spec.provider.instance;
    LaunchRequest {
        region: spec.region.clone(),
        image: "ami-1".to_owned(),
        instance_type: batch.offering.instance_type.clone(),
        zone: batch.subnet.zone.clone(),
        subnet: batch.subnet.id.clone(),
        security_groups: Vec::new(),
        profile: None,
        key_name: None,
        volumes: Vec::new(),
        public_ip: None,
        ipv6: false,
        hostname_type: HostnameType::IpName,
        spot: spec.spot.clone().filter(|_| batch.offering.spot),
        require_imdsv2: true,
        metadata_hop_limit: 3,
        tags: identity_tags(CLUSTER_UID, &Key::default()),
        userdata: Sensitive::new(sample.spec.kubelet.as_ref().map(ToString::to_string).unwrap_or_default()),
    }
}
