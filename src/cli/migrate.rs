//! `drover migrate`

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, bail, ensure};
use tokio::time::{Instant, sleep};

use super::{
    install::{Waiting, connect, say},
    target::{Cluster, block_on},
};
use crate::{
    api::{
        builtin::{LEASE, MUTATING_WEBHOOKS},
        instance_spec::Identity,
        names::{self, SYSTEM_NAMESPACE},
        object::Key,
        time::spelled,
    },
    aws::Ec2,
    cluster::{admin::Admin, http::ApiError, references::References},
    plan::{
        counted,
        migrate::{Effect, Obstacle, Plan, Step, Survey, back, forward},
        workload::key_of,
    },
    process::{fence::Fence, now},
};

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Migrate {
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

impl Migrate {
    pub fn execute(&self) -> anyhow::Result<()> {
        block_on(self.migrate())
    }

    async fn migrate(&self) -> anyhow::Result<()> {
        let mut hands = Hands { admin: connect(&self.cluster).await?, accounts: HashMap::new() };
        let mut plan = self.plan(&hands.survey().await?);
        self.report(&plan);
        self.check(&plan, "nothing was changed")?;
        if plan.steps.is_empty() {
            say("Nothing is left to do.");
            return Ok(());
        }
        if !self.apply {
            say("Nothing is in the way. Run again with --apply to take these steps.");
            return Ok(());
        }
        let (mut current, mut since, mut setback) = (String::new(), Instant::now(), None);
        while let Some(step) = plan.steps.first() {
            if step.says == current {
                let patience = self.waiting.timeout;
                let why = setback.map(|error| format!(" ({error})")).unwrap_or_default();
                ensure!(
                    since.elapsed() < patience,
                    "gave up after {}: {current}{why}; run again to go on",
                    spelled(patience)
                );
                sleep(LOOK_EVERY).await;
            } else {
                (current, since) = (step.says.clone(), Instant::now());
                say(format!("-> {current}"));
            }
            setback = hands.take(step).await.with_context(|| format!("cannot {current}; mend that and run again"))?;
            plan = self.plan(&hands.survey().await?);
            if plan.obstacles.iter().any(|obstacle| !self.accepts(obstacle)) {
                self.report(&plan);
            }
            self.check(&plan, "the migration is half done, and goes on when you run it again")?;
        }
        if self.back {
            say("drover is stopped, and the Machines are upstream's again.");
            return Ok(());
        }
        self.waiting.for_drover(&hands.admin).await?;
        say("The Machines are drover's. `drover migrate --back --apply` undoes this.");
        Ok(())
    }

    fn plan(&self, survey: &Survey) -> Plan {
        if self.back { back::plan(survey) } else { forward::plan(survey) }
    }

    fn accepts(&self, obstacle: &Obstacle) -> bool {
        obstacle.name.as_ref().is_some_and(|name| self.accept.contains(name))
    }

    fn check(&self, plan: &Plan, state: &str) -> anyhow::Result<()> {
        match plan.obstacles.iter().filter(|obstacle| !self.accepts(obstacle)).count() {
            0 => Ok(()),
            count => bail!("{} in the way; {state}", counted(count, "obstacle")),
        }
    }

    fn report(&self, plan: &Plan) {
        let obstacle = |obstacle: &Obstacle| match &obstacle.name {
            Some(_) if self.accepts(obstacle) => format!("{} (accepted)", obstacle.says),
            Some(name) => format!("{} (to go on: --accept {name})", obstacle.says),
            None => obstacle.says.clone(),
        };
        let sections = [
            ("Found", plan.findings.clone()),
            ("In the way", plan.obstacles.iter().map(obstacle).collect()),
            ("Steps", plan.steps.iter().map(|step| step.says.clone()).collect()),
        ];
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            say(format!("{title}:\n  - {}\n", lines.join("\n  - ")));
        }
    }
}

/// Reads and changes the cluster and EC2.
struct Hands {
    admin: Admin,
    accounts: HashMap<Identity, Ec2>,
}

impl Hands {
    async fn ec2(&mut self, identity: &Identity) -> &Ec2 {
        if !self.accounts.contains_key(identity) {
            self.accounts.insert(identity.clone(), Box::pin(Ec2::connect(identity, Fence::unlimited())).await);
        }
        &self.accounts[identity]
    }

    async fn survey(&mut self) -> anyhow::Result<Survey> {
        let admin = &self.admin;
        let mut survey = Survey::default();
        // Who is running is read first: what a controller wrote before it ended is then in the snapshot.
        survey.controllers = admin.controllers().await?;
        for workload in survey.controllers.upstream().chain(&survey.controllers.drover) {
            survey.pods.extend(admin.pods_of(workload).await?);
        }
        survey.lease = admin.find(LEASE, &Key::new(SYSTEM_NAMESPACE, names::LEASE)).await?.unwrap_or_default();
        survey.now = now();
        survey.webhooks = admin.list(MUTATING_WEBHOOKS, "", "").await?;
        for (kind, key) in survey.controllers.sources() {
            survey.sources.extend(admin.entries(kind, &key).await?.map(|entries| ((kind, key), entries)));
        }
        survey.snapshot = admin.snapshot().await?;
        self.ask_ec2(&mut survey).await?;
        Ok(survey)
    }

    async fn ask_ec2(&mut self, survey: &mut Survey) -> anyhow::Result<()> {
        let references = References::default();
        let mut answers: HashMap<Identity, Result<Identity, String>> = HashMap::new();
        let machines: Vec<_> = survey.snapshot.machines.all().filter(|it| !it.is_ignored()).cloned().collect();
        for machine in machines {
            let spec = &machine.spec.provider.account;
            let referenced = references.read(&self.admin.0, spec.references().cloned().collect()).await?;
            let account = match spec.resolve(&referenced) {
                Ok(mut identity) => {
                    survey.controllers.complete(&mut identity, &survey.sources);
                    if !answers.contains_key(&identity) {
                        let listed = self.ec2(&identity).await.machine_instances().await;
                        let answer = listed.map(|instances| {
                            instances.into_iter().for_each(|instance| survey.add_instance(instance));
                            identity.clone()
                        });
                        answers.insert(identity.clone(), answer.map_err(|failure| failure.cause.message));
                    }
                    answers[&identity].clone()
                }
                Err(problem) => Err(problem.to_string()),
            };
            survey.accounts.insert(machine.meta.key.clone(), account);
        }
        Ok(())
    }

    /// Stops at an error that may pass, and returns it: the next plan has what is left.
    async fn take(&mut self, step: &Step) -> anyhow::Result<Option<ApiError>> {
        for effect in &step.effects {
            let written = match effect {
                Effect::Create(kind, object) => {
                    self.admin.put(*kind, &key_of(object), None, object, false).await.map(drop)
                }
                Effect::Patch(kind, key, patch) => self.admin.patch(*kind, key, patch).await,
                Effect::Tag(identity, id, tags) => {
                    let tagged = self.ec2(identity).await.tag_instance(id, tags).await;
                    tagged.map_err(|failure| anyhow::Error::msg(failure.cause.message))?;
                    continue;
                }
            };
            match written {
                // The API server goes on calling a webhook for a moment after it is switched off.
                Err(error) if error.is_stale() || error.code() == Some(500) => return Ok(Some(error)),
                other => other?,
            }
        }
        Ok(None)
    }
}
