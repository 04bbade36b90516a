//! `drover migrate`

mod plan;

use std::{collections::HashMap, time::Duration};

use anyhow::{anyhow, bail, ensure};
use tokio::time::{Instant, sleep};

use self::plan::{
    Effect, Obstacle, Plan, Step, Survey, back, forward,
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
        time::spelled,
    },
    aws::Ec2,
    cluster::{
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
        let mut hands = Hands { admin: Admin(self.cluster.connect().await?), accounts: HashMap::new() };
        let plan = self.plan(&mut hands).await?;
        self.report(&plan);
        self.check(&plan, "nothing was changed")?;
        if !self.apply {
            let next = "Nothing is in the way. Run again with --apply to take these steps.";
            say(if plan.steps.is_empty() { "Nothing is left to do." } else { next });
            return Ok(());
        }
        self.carry_out(plan, &mut hands).await?;
        if self.back {
            say(paint(GOOD, "drover is stopped, and the Machines are machine-controller's again."));
            return Ok(());
        }
        let waited = self.waiting.for_drover(&hands.admin).await;
        waited.map_err(|error| anyhow!("{error:#}; mend that, or go back with `drover migrate --back --apply`"))?;
        say(paint(GOOD, "The Machines are drover's. `drover migrate --back --apply` undoes this."));
        Ok(())
    }

    /// Takes the first step and plans again, until none is left.
    async fn carry_out(&self, mut plan: Plan, hands: &mut Hands) -> anyhow::Result<()> {
        let (mut current, mut since, mut setback) = (String::new(), Instant::now(), None);
        while let Some(step) = plan.steps.first() {
            let state = half_done(&plan);
            if step.says == current {
                let patience = spelled(self.waiting.timeout);
                let why = setback.map(|error| format!(" ({error})")).unwrap_or_default();
                let is_in_time = since.elapsed() < self.waiting.timeout;
                ensure!(is_in_time, "{patience} was not enough to {current}{why}; {state}");
                sleep(LOOK_EVERY).await;
            } else {
                (current, since) = (step.says.clone(), Instant::now());
                say(format!("{} {}", paint(FAINT, "->"), paint(PLAIN, &current)));
            }
            setback = hands.take(step).await.map_err(|error| anyhow!("cannot {current}: {error:#}; {state}"))?;
            plan = self.plan(hands).await.map_err(|error| anyhow!("{error:#}; {state}"))?;
            if self.blocking(&plan).next().is_some() {
                say("");
                self.report(&plan);
            }
            self.check(&plan, half_done(&plan))?;
        }
        say(if current.is_empty() { "Nothing is left to do." } else { "" });
        Ok(())
    }

    async fn plan(&self, hands: &mut Hands) -> anyhow::Result<Plan> {
        let mut survey = hands.survey().await?;
        if !self.back {
            return Ok(forward::plan(&survey));
        }
        if !survey.controllers.upstream_is_running() {
            survey.documents = hands.documents().await?;
        }
        Ok(back::plan(&survey))
    }

    fn accepts(&self, obstacle: &Obstacle) -> bool {
        obstacle.name.as_ref().is_some_and(|name| self.accept.contains(name))
    }

    fn blocking<'a>(&self, plan: &'a Plan) -> impl Iterator<Item = &'a Obstacle> {
        plan.obstacles.iter().filter(|obstacle| !self.accepts(obstacle))
    }

    fn check(&self, plan: &Plan, state: &str) -> anyhow::Result<()> {
        match self.blocking(plan).count() {
            0 => Ok(()),
            count => bail!("{} in the way; {state}", counted(count, "obstacle")),
        }
    }

    fn report(&self, plan: &Plan) {
        let item = |style, text: &str| format!("  - {}", paint(style, text));
        let obstacle = |obstacle: &Obstacle| {
            let way_past = obstacle.name.as_ref().map(|name| paint(PLAIN, format!("To go on: --accept {name}")));
            item(BAD, &obstacle.says) + &way_past.map(|text| format!("\n    {text}")).unwrap_or_default()
        };
        let accepted = plan.obstacles.iter().filter(|obstacle| self.accepts(obstacle));
        let sections: [(_, Vec<_>); 4] = [
            ("Found:", plan.findings.iter().map(|finding| item(PLAIN, finding)).collect()),
            ("Accepted:", accepted.map(|obstacle| item(FAINT, &obstacle.says)).collect()),
            ("In the way:", self.blocking(plan).map(obstacle).collect()),
            ("Steps:", plan.steps.iter().map(|step| item(PLAIN, &step.says)).collect()),
        ];
        for (title, lines) in sections.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            say(format!("{}\n{}\n", paint(BOLD, title), lines.join("\n")));
        }
    }
}

fn half_done(plan: &Plan) -> &'static str {
    if plan.is_attended {
        "the same command goes on from here"
    } else {
        "no controller runs now, and the same command goes on from here"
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
            self.accounts.insert(identity.clone(), Ec2::connect(identity).await);
        }
        &self.accounts[identity]
    }

    async fn survey(&mut self) -> anyhow::Result<Survey> {
        let admin = &self.admin;
        let mut survey = Survey::default();
        // Who is running is read first: what a controller wrote before it ended is then in the snapshot.
        survey.controllers = admin.controllers().await?;
        for deployment in survey.controllers.upstream().chain(&survey.controllers.drover) {
            survey.pods.extend(admin.pods_of(deployment).await?);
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

    async fn documents(&self) -> anyhow::Result<Documents> {
        let mut deployments = Vec::new();
        for stored in self.admin.list(MachineDeployment::KIND, "", "").await? {
            let admitted = self.admin.rehearse(MachineDeployment::KIND, &key_of(&stored), &templates::probe()).await;
            deployments.push((stored, admitted.map_err(|error| error.to_string())));
        }
        Ok(Documents { deployments, sets: self.admin.list(MachineSet::KIND, "", "").await? })
    }

    async fn ask_ec2(&mut self, survey: &mut Survey) -> anyhow::Result<()> {
        let references = References::new(Reader::User);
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
    async fn take(&mut self, step: &Step) -> anyhow::Result<Option<String>> {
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
                Err(error) if error.is_stale() || error.code() == Some(500) => return Ok(Some(error.to_string())),
                other => other?,
            }
        }
        Ok(None)
    }
}
