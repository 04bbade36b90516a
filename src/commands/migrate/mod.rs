//! `drover migrate`

mod plan;

use std::{collections::HashMap, time::Duration};

use anyhow::{anyhow, bail, ensure};
use tokio::time::{Instant, sleep};

use self::plan::{
    Blocker, Effect, MigrationStep, Observation, Plan, back, forward,
    templates::{self, Documents},
};
use super::{
    install::Waiting,
    json::key_of,
    output::{BAD, BOLD, FAINT, GOOD, PLAIN, paint, say},
    target::{Cluster, block_on},
};
use crate::{
    api::{
        builtin::{LEASE, MUTATING_WEBHOOKS},
        deployment::MachineDeployment,
        instance_spec::Identity,
        machine_set::MachineSet,
        names::{self, SYSTEM_NAMESPACE},
        object::{Key, Object},
        time::format_duration,
    },
    aws::Ec2,
    kube::{
        admin::Admin,
        references::{Reader, References},
    },
    plan::{counted, failure::Class},
    process::now,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Take the steps; without this, only report
    #[arg(long)]
    apply: bool,
    /// Hand the cluster back to machine-controller
    #[arg(long)]
    back: bool,
    /// Go on despite the obstacles with these names, which the report gives
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    accept: Vec<String>,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    cluster: Cluster,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(args.migrate())
}

impl Args {
    async fn migrate(&self) -> anyhow::Result<()> {
        let mut clients = Clients { admin: Admin(self.cluster.connect().await?), accounts: HashMap::new() };
        let plan = self.plan(&mut clients).await?;
        self.report(&plan);
        self.check(&plan, "nothing was changed")?;
        if !self.apply {
            let next = "Nothing is in the way. Run again with --apply to take these steps.";
            say(if plan.steps.is_empty() { "Nothing is left to do." } else { next });
            return Ok(());
        }
        self.apply_steps(plan, &mut clients).await?;
        if self.back {
            say(paint(GOOD, "drover is stopped, and the Machines are machine-controller's again."));
            return Ok(());
        }
        let waited = self.waiting.for_drover(&clients.admin).await;
        waited.map_err(|error| anyhow!("{error:#}; correct that, or go back with `drover migrate --back --apply`"))?;
        say(paint(GOOD, "The Machines are drover's. `drover migrate --back --apply` undoes this."));
        Ok(())
    }

    /// Applies the plan's first step and plans again, until no step is left.
    async fn apply_steps(&self, mut plan: Plan, clients: &mut Clients) -> anyhow::Result<()> {
        let (mut current, mut since, mut last_error) = (String::new(), Instant::now(), None);
        while let Some(step) = plan.steps.first() {
            let state = how_to_resume(&plan);
            if step.description == current {
                let timeout = format_duration(self.waiting.timeout);
                let why = last_error.map(|error| format!(" ({error})")).unwrap_or_default();
                let is_in_time = since.elapsed() < self.waiting.timeout;
                ensure!(is_in_time, "{timeout} was not enough to {current}{why}; {state}");
                sleep(LOOK_EVERY).await;
            } else {
                (current, since) = (step.description.clone(), Instant::now());
                say(format!("{} {}", paint(FAINT, "->"), paint(PLAIN, &current)));
            }
            last_error = clients.apply(step).await.map_err(|error| anyhow!("cannot {current}: {error:#}; {state}"))?;
            plan = self.plan(clients).await.map_err(|error| anyhow!("{error:#}; {state}"))?;
            if self.blocking(&plan).next().is_some() {
                say("");
                self.report(&plan);
            }
            self.check(&plan, how_to_resume(&plan))?;
        }
        say(if current.is_empty() { "Nothing is left to do." } else { "" });
        Ok(())
    }

    async fn plan(&self, clients: &mut Clients) -> anyhow::Result<Plan> {
        let mut observed = clients.observe().await?;
        if !self.back {
            return Ok(forward::plan(&observed));
        }
        if !observed.controllers.upstream_is_running() {
            observed.documents = clients.documents().await?;
        }
        Ok(back::plan(&observed))
    }

    fn accepts(&self, blocker: &Blocker) -> bool {
        blocker.name.as_ref().is_some_and(|name| self.accept.contains(name))
    }

    fn blocking<'a>(&self, plan: &'a Plan) -> impl Iterator<Item = &'a Blocker> {
        plan.blockers.iter().filter(|blocker| !self.accepts(blocker))
    }

    fn check(&self, plan: &Plan, state: &str) -> anyhow::Result<()> {
        match self.blocking(plan).count() {
            0 => Ok(()),
            count => bail!("{} in the way; {state}", counted(count, "obstacle")),
        }
    }

    fn report(&self, plan: &Plan) {
        let item = |style, text: &str| format!("  - {}", paint(style, text));
        let blocker = |blocker: &Blocker| {
            let how_to_accept = blocker.name.as_ref().map(|name| paint(PLAIN, format!("To go on: --accept {name}")));
            item(BAD, &blocker.description) + &how_to_accept.map(|text| format!("\n    {text}")).unwrap_or_default()
        };
        let accepted = plan.blockers.iter().filter(|blocker| self.accepts(blocker));
        let sections: [(_, Vec<_>); 4] = [
            ("Found:", plan.findings.iter().map(|finding| item(PLAIN, finding)).collect()),
            ("Accepted:", accepted.map(|blocker| item(FAINT, &blocker.description)).collect()),
            ("In the way:", self.blocking(plan).map(blocker).collect()),
            ("Steps:", plan.steps.iter().map(|step| item(PLAIN, &step.description)).collect()),
        ];
        for (title, lines) in sections.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            say(format!("{}\n{}\n", paint(BOLD, title), lines.join("\n")));
        }
    }
}

fn how_to_resume(plan: &Plan) -> &'static str {
    if plan.has_running_controller {
        "the same command goes on from here"
    } else {
        "no controller runs now, and the same command goes on from here"
    }
}

/// Reads and changes the cluster and EC2.
struct Clients {
    admin: Admin,
    accounts: HashMap<Identity, Ec2>,
}

impl Clients {
    async fn ec2(&mut self, identity: &Identity) -> &Ec2 {
        if !self.accounts.contains_key(identity) {
            self.accounts.insert(identity.clone(), Ec2::connect(identity).await);
        }
        &self.accounts[identity]
    }

    async fn observe(&mut self) -> anyhow::Result<Observation> {
        let admin = &self.admin;
        let mut observed = Observation::default();
        // Read the controllers before the Machines, so that the snapshot has everything that a stopped controller
        // wrote.
        observed.controllers = admin.controllers().await?;
        for deployment in observed.controllers.upstream().chain(&observed.controllers.drover) {
            observed.pods.extend(admin.pods_of(deployment).await?);
        }
        observed.lease = admin.find(LEASE, &Key::new(SYSTEM_NAMESPACE, names::LEASE)).await?.unwrap_or_default();
        observed.now = now();
        observed.webhooks = admin.list(MUTATING_WEBHOOKS, "", "").await?;
        for (kind, key) in observed.controllers.sources() {
            observed.sources.extend(admin.entries(kind, &key).await?.map(|entries| ((kind, key), entries)));
        }
        observed.snapshot = admin.snapshot().await?;
        self.ask_ec2(&mut observed).await?;
        Ok(observed)
    }

    async fn documents(&self) -> anyhow::Result<Documents> {
        let mut deployments = Vec::new();
        for stored in self.admin.list(MachineDeployment::KIND, "", "").await? {
            let admitted =
                self.admin.dry_run_patch(MachineDeployment::KIND, &key_of(&stored), &templates::probe()).await;
            deployments.push((stored, admitted.map_err(|error| error.to_string())));
        }
        Ok(Documents { deployments, sets: self.admin.list(MachineSet::KIND, "", "").await? })
    }

    async fn ask_ec2(&mut self, observed: &mut Observation) -> anyhow::Result<()> {
        let references = References::new(Reader::User);
        let mut answers: HashMap<Identity, Result<Identity, String>> = HashMap::new();
        let machines: Vec<_> = observed.snapshot.machines.all().filter(|it| !it.is_ignored()).cloned().collect();
        for machine in machines {
            let spec = &machine.spec.provider.account;
            let referenced = references.read(&self.admin.0, spec.references().cloned().collect()).await?;
            let account = match spec.resolve(&referenced) {
                Ok(mut identity) => {
                    observed.controllers.complete(&mut identity, &observed.sources);
                    if !answers.contains_key(&identity) {
                        let listed = self.ec2(&identity).await.machine_instances().await;
                        let answer = listed.map(|instances| {
                            instances.into_iter().for_each(|instance| observed.add_instance(instance));
                            identity.clone()
                        });
                        answers.insert(identity.clone(), answer.map_err(|failure| failure.cause.message));
                    }
                    answers[&identity].clone()
                }
                Err(problem) => Err(problem.to_string()),
            };
            observed.accounts.insert(machine.meta.key.clone(), account);
        }
        Ok(())
    }

    /// Applies a step's effects. It stops at a temporary error and returns that, and the next plan has the remaining
    /// effects.
    async fn apply(&mut self, step: &MigrationStep) -> anyhow::Result<Option<String>> {
        for effect in &step.effects {
            let written = match effect {
                Effect::Create(kind, object) => {
                    self.admin.put(*kind, &key_of(object), None, object, false).await.map(drop)
                }
                Effect::Patch(kind, key, patch) => self.admin.patch(*kind, key, patch).await,
                Effect::Replace(kind, object) => {
                    self.admin.put(*kind, &key_of(object), Some(object), object, false).await.map(drop)
                }
                Effect::Tag(identity, id, tags) => match self.ec2(identity).await.tag_instance(id, tags).await {
                    Ok(()) => continue,
                    Err(failure) if matches!(failure.class, Class::NotFound | Class::Throttled) => {
                        return Ok(Some(failure.cause.message));
                    }
                    Err(failure) => bail!(failure.cause.message),
                },
            };
            match written {
                // The API server goes on calling a webhook for a moment after it is switched off.
                Err(error) if error.is_conflict() || error.code() == Some(500) => return Ok(Some(error.to_string())),
                other => other?,
            }
        }
        Ok(None)
    }
}
