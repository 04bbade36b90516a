//! `drover upgrade`: checks a kubelet version, shows the plan, applies it and follows it.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{bail, ensure};

use super::{
    json::slot,
    output::{confirm, print, succeed_if},
    plan::Preview,
    pool::{self, Pool, decoded},
    progress,
    target::{Target, block_on},
    values::duration,
};
use crate::{
    api::{reason::Reason, version::KubeVersion},
    kube::read,
    plan::skew,
};

#[derive(clap::Args)]
pub struct Args {
    /// The MachineDeployment
    #[arg(value_parser = pool::name)]
    name: String,
    /// The new version, such as 1.34.3
    #[arg(long, value_name = "VERSION", value_parser = kubelet_version)]
    kubelet: KubeVersion,
    /// Show the plan and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first. It asks only on a terminal
    #[arg(short, long)]
    yes: bool,
    /// Stop following after this long, such as 30m; the rollout goes on [default: at the pool's progress deadline]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

pub fn kubelet_version(text: &str) -> Result<KubeVersion, String> {
    let version = text.parse().map_err(|why| format!("it {why}"))?;
    crate::userdata::versions::check(&version).map(|()| version)
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let pool = Pool::connect(&args.target, &args.name).await?;
        let live = pool.read().await?;
        if decoded(&live)?.spec.template.spec.kubelet.as_ref() == Some(&args.kubelet) {
            print([format!("{} already asks for kubelet {}", pool.key, args.kubelet)])?;
        } else {
            let mut wanted = live.clone();
            *slot(&mut wanted, &["spec", "template", "spec", "versions", "kubelet"]) = args.kubelet.to_string().into();
            check(&pool, &wanted).await?;
            let preview = Preview::of(&pool.http, Some(&live), &wanted).await?;
            print(preview.lines().iter().map(String::as_str).chain([""]))?;
            succeed_if(preview.blocked_by.is_none())?;
            if !args.dry_run {
                if !args.yes && io::stdin().is_terminal() {
                    confirm("Start the upgrade?")?;
                }
                pool.store(&live, &wanted).await?;
                print([format!(
                    "Started. Set kubelet {} in your manifest too. Ctrl-C stops only the watching.",
                    args.kubelet
                )])?;
            }
        }
        if args.dry_run { Ok(()) } else { progress::follow(&pool, args.timeout.filter(|it| !it.is_zero())).await }
    })
}

async fn check(pool: &Pool, wanted: &serde_json::Value) -> anyhow::Result<()> {
    let (deployment, server) = (decoded(wanted)?, read::server_version(&pool.http).await?);
    let spec = &deployment.spec.template.spec;
    let too_old = || skew::warnings(spec, &server).into_iter().find(|cause| cause.reason == Reason::KubeletTooOld);
    if let Some(cause) = skew::blocked_by(spec, deployment.spec.policy.allow_newer_kubelet, &server).or_else(too_old) {
        bail!("{cause}");
    }
    ensure!(!deployment.paused, "{} is paused; first run {}", pool.key, pool::resume_command(&pool.key));
    Ok(())
}
