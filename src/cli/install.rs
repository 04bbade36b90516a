//! `drover install`

use std::{io::Write, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};

use super::{
    run,
    target::{Cluster, block_on, object_name},
};
use crate::{
    api::{
        builtin::CRD,
        config_var::SourceKind,
        names::SYSTEM_NAMESPACE,
        object::{Key, Kind},
        system::registry,
    },
    cluster::{
        admin::{Admin, Outcome, wait_until},
        http::Http,
    },
    plan::{
        install::{self, Choices, Credentials, Part},
        workload::items,
    },
    process::fence::Fence,
};

#[derive(clap::Args)]
pub struct Install {
    /// The image to run, as hack/image builds it; needed the first time
    #[arg(long, value_parser = registry::image)]
    image: Option<String>,
    /// The id in the tag kubernetes.io/cluster/<id> [default: from each spec's tags, else the subnet's or VPC's]
    #[arg(long, value_name = "ID", value_parser = run::cluster_id)]
    cluster_id: Option<String>,
    /// Take AWS keys from this Secret in kube-system: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "NAME", group = "credentials", value_parser = object_name)]
    credentials_secret: Option<String>,
    /// Assume this IAM role with the ServiceAccount's token
    #[arg(long, value_name = "ARN", group = "credentials", value_parser = role_arn)]
    role_arn: Option<String>,
    /// Use the control plane's instance profile, as a first install does by default
    #[arg(long, group = "credentials")]
    instance_profile: bool,
    /// Have the API server check everything, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    waiting: Waiting,
    /// Flags for `drover run`
    #[arg(last = true, value_name = "RUN FLAGS")]
    run_flags: Vec<String>,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Args)]
pub struct Waiting {
    /// Do not wait for drover's pods to be ready
    #[arg(long)]
    no_wait: bool,
    /// How long each wait may take
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = run::duration)]
    pub timeout: Duration,
}

impl Waiting {
    pub async fn for_drover(&self, admin: &Admin) -> anyhow::Result<()> {
        if !self.no_wait {
            say("waiting for drover's pods");
            admin.await_drover(self.timeout).await?;
            say("drover is ready");
        }
        Ok(())
    }
}

/// Prints a line. A closed pipe must not end a change half way.
pub fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub async fn connect(cluster: &Cluster) -> anyhow::Result<Admin> {
    Ok(Admin(Http::new(cluster.client().await?, Fence::unlimited())))
}

fn role_arn(text: &str) -> Result<String, String> {
    let is_valid = text.starts_with("arn:") && text.contains(":role/");
    is_valid.then(|| text.to_owned()).ok_or_else(|| "give an ARN such as arn:aws:iam::123456789012:role/drover".into())
}

impl Install {
    pub fn execute(&self) -> anyhow::Result<()> {
        run::check_flags(&self.run_flags)?;
        block_on(self.install())
    }

    async fn install(&self) -> anyhow::Result<()> {
        let admin = connect(&self.cluster).await?;
        let lacking = check_server(&admin).await?;
        let controllers = admin.controllers().await?;
        let is_first = controllers.drover.is_none();
        ensure!(self.image.is_some() || !is_first, "--image is needed for a first install; hack/image builds one");
        let cluster_flag = self.cluster_id.iter().map(|id| format!("--cluster-id={id}"));
        let choices = Choices {
            image: self.image.clone(),
            credentials: self.credentials(&admin).await?,
            flags: cluster_flag.chain(self.run_flags.iter().cloned()).collect(),
            start_stopped: controllers.upstream_is_running(),
        };
        for part in install::parts().map_err(anyhow::Error::msg)? {
            if lacking.iter().any(|kind| kind.name == part.kind.name) {
                let (kind, key) = (part.kind.name, &part.key);
                say(format!("skipped {kind} {key}: the server lacks the kind, so drover/protect has no effect"));
            } else {
                let written = self.write(&admin, &part, &choices).await;
                written.with_context(|| format!("cannot install {} {}", part.kind.name, part.key))?;
            }
        }
        if self.dry_run {
            say("dry run: nothing was changed");
        } else if controllers.drover.map_or(choices.start_stopped, |drover| drover.replicas() == 0) {
            say("drover is installed and stopped; `drover migrate` hands machine-controller's nodes over to it");
        } else {
            if is_first && choices.credentials.is_none() {
                say("drover will use the control plane's instance profile, which needs a metadata hop limit over 1");
            }
            self.waiting.for_drover(&admin).await?;
        }
        Ok(())
    }

    async fn credentials(&self, admin: &Admin) -> anyhow::Result<Option<Credentials>> {
        let Some(name) = &self.credentials_secret else {
            let profile = self.instance_profile.then_some(Credentials::InstanceProfile);
            return Ok(self.role_arn.clone().map(Credentials::Role).or(profile));
        };
        let key = Key::new(SYSTEM_NAMESPACE, name);
        let entries = admin.entries(SourceKind::Secret, &key).await?;
        let entries =
            entries.with_context(|| format!("--credentials-secret: Secret {key} does not exist; create it"))?;
        let credentials = Credentials::in_secret(name, |key| entries.contains_key(key));
        credentials.map(Some).map_err(|why| anyhow!("--credentials-secret: Secret {key} {why}"))
    }

    async fn write(&self, admin: &Admin, part: &Part, choices: &Choices) -> anyhow::Result<()> {
        const MOST_CONFLICTS: usize = 10;
        let Part { kind, key, .. } = part;
        let mut conflicts = 0;
        let (outcome, kept) = loop {
            let live = admin.find(*kind, key).await?;
            let is_going = live.as_ref().is_some_and(|live| !live["metadata"]["deletionTimestamp"].is_null());
            ensure!(!is_going, "it is being deleted; install again once it has gone");
            let (wanted, kept) = part.wanted(live.as_ref(), choices);
            match admin.put(*kind, key, live.as_ref(), &wanted, self.dry_run).await {
                Err(error) if error.is_stale() && conflicts < MOST_CONFLICTS => conflicts += 1,
                outcome => break (outcome?, kept),
            }
        };
        if kind.name == CRD.name && !self.dry_run {
            wait_until("it is not served", self.waiting.timeout.max(Duration::from_secs(30)), async || {
                let definition = admin.find(CRD, key).await?.unwrap_or_default();
                let conditions = items(&definition["status"]["conditions"]);
                let is_served = conditions.iter().any(|it| it["type"] == "Established" && it["status"] == "True");
                Ok((!is_served).then(|| definition["status"]["conditions"].to_string()))
            })
            .await?;
        }
        let verb = match (outcome, self.dry_run) {
            (Outcome::Unchanged, _) => "unchanged",
            (Outcome::Created, false) => "created",
            (Outcome::Updated, false) => "updated",
            (Outcome::Created, true) => "would create",
            (Outcome::Updated, true) => "would update",
        };
        say(format!("{verb} {} {key}", kind.name));
        kept.iter().for_each(|field| say(format!("  kept your {field}, though this version ships another")));
        Ok(())
    }
}

/// Fails unless the server offers all that drover needs. Returns the optional kinds that it lacks.
async fn check_server(admin: &Admin) -> anyhow::Result<Vec<Kind>> {
    let mut lacking = Vec::new();
    for kind in install::kinds_in_use() {
        if !admin.offers(kind).await.context("cannot ask the API server what it offers")? {
            lacking.push(kind);
        }
    }
    let needed = lacking.iter().filter(|kind| !install::is_optional(**kind));
    let needed: Vec<_> = needed.map(|kind| format!("{} in {}", kind.name, kind.api_version)).collect();
    if !needed.is_empty() {
        let cure = "drover needs Kubernetes 1.25 or later, with none of these turned off by --runtime-config";
        bail!("the API server does not offer {}; {cure}", needed.join(", "));
    }
    say("the API server offers every API that drover needs");
    Ok(lacking)
}
