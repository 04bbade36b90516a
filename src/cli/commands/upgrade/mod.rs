//! `drover upgrade`: checks a kubelet version, shows the plan, applies it and follows it.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{bail, ensure};
use serde_json::Value;

use super::{
    json::slot,
    output::{confirm, print, succeed_if},
    plan::Preview,
    pool::{self, Pool, decoded},
    progress,
    target::{Target, block_on, explained},
    values::{duration, kubelet_version},
};
use crate::{
    api::{object::Key, reason::Reason, version::KubeVersion},
    kube::{http::Http, read},
    plan::{pool::holds::order::earlier_pools, skew, snapshot::Snapshot},
};

#[derive(clap::Args)]
pub struct Args {
    /// The MachineDeployments. They are upgraded one at a time, in this order unless drover/roll-after gives another
    #[arg(value_name = "NAME", value_parser = pool::name, required_unless_present = "all")]
    names: Vec<String>,
    /// Upgrade every MachineDeployment of the namespace
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// The new version, such as 1.34.3
    #[arg(long, value_name = "VERSION", value_parser = kubelet_version)]
    kubelet: KubeVersion,
    /// Show the plan and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation. drover asks only on a terminal
    #[arg(short, long)]
    yes: bool,
    /// Stop following after this long, such as 30m; the rollout continues [default: at the pool's progress deadline]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let (http, namespace) = args.target.connect().await?;
        let names = in_order(&http, &namespace, args).await?;
        let pools: Vec<_> =
            names.iter().map(|name| Pool { http: http.clone(), key: Key::new(&namespace, name) }).collect();
        // Every pool is checked before the first is changed.
        let mut has_changes = false;
        for pool in &pools {
            has_changes |= preview(pool, &args.kubelet).await?;
        }
        if args.dry_run {
            return Ok(());
        }
        if has_changes && !args.yes && io::stdin().is_terminal() {
            confirm("Start the upgrade?")?;
        }
        for (index, pool) in pools.iter().enumerate() {
            match (upgrade(pool, args).await, &names[index + 1..]) {
                (Ok(()), _) => {}
                (Err(error), []) => return Err(error),
                (Err(error), rest) => bail!("{error:#}; not upgraded: {}", rest.join(", ")),
            }
        }
        Ok(())
    })
}

/// The names of the pools, each after those that it rolls after.
async fn in_order(http: &Http, namespace: &str, args: &Args) -> anyhow::Result<Vec<String>> {
    if args.names.len() == 1 {
        return Ok(args.names.clone());
    }
    let snapshot =
        Snapshot { deployments: read::store(http, namespace).await.map_err(explained)?, ..Snapshot::default() };
    let mut names = args.names.clone();
    if args.all {
        let staying = snapshot.deployments.all().filter(|pool| pool.meta.deleted.is_none());
        names = staying.map(|pool| pool.meta.name().to_owned()).collect();
        ensure!(
            !names.is_empty(),
            "namespace {namespace} has no MachineDeployment; `drover status -A` lists what there is"
        );
    }
    // A pool has more pools before it than any of those has. `preview` reports an unknown name or a cycle.
    names.sort_by_key(|name| {
        let pool = snapshot.deployments.get(&Key::new(namespace, name));
        pool.and_then(|pool| earlier_pools(&snapshot, pool).ok()).map_or(0, |earlier| earlier.len())
    });
    Ok(names)
}

/// The stored pool and the same with the new kubelet. `None` if it already asks for that.
async fn change(pool: &Pool, kubelet: &KubeVersion) -> anyhow::Result<Option<(Value, Value)>> {
    let live = pool.read().await?;
    if decoded(&live)?.spec.template.spec.kubelet.as_ref() == Some(kubelet) {
        return Ok(None);
    }
    let mut wanted = live.clone();
    *slot(&mut wanted, &["spec", "template", "spec", "versions", "kubelet"]) = kubelet.to_string().into();
    check(pool, &wanted).await?;
    Ok(Some((live, wanted)))
}

/// Shows the plan. Returns whether the pool would change.
async fn preview(pool: &Pool, kubelet: &KubeVersion) -> anyhow::Result<bool> {
    let Some((live, wanted)) = change(pool, kubelet).await? else {
        return print([format!("{} already asks for kubelet {kubelet}", pool.key)]).map(|()| false);
    };
    let preview = Preview::of(&pool.http, Some(&live), &wanted).await?;
    print(preview.lines().iter().map(String::as_str).chain([""]))?;
    succeed_if(preview.blocked_by.is_none()).map(|()| true)
}

async fn upgrade(pool: &Pool, args: &Args) -> anyhow::Result<()> {
    if let Some((live, wanted)) = change(pool, &args.kubelet).await? {
        pool.store(&live, &wanted).await?;
        let advice =
            format!("Set kubelet {} in your manifest too. Ctrl-C stops this command, not the rollout.", args.kubelet);
        print([format!("Started {}. {advice}", pool.key)])?;
    }
    progress::follow(pool, args.timeout.filter(|it| !it.is_zero())).await
}

async fn check(pool: &Pool, wanted: &Value) -> anyhow::Result<()> {
    let (deployment, server) = (decoded(wanted)?, read::server_version(&pool.http).await?);
    let spec = &deployment.spec.template.spec;
    let too_old = || skew::warnings(spec, &server).into_iter().find(|cause| cause.reason == Reason::KubeletTooOld);
    if let Some(cause) = skew::blocked_by(spec, deployment.spec.policy.allow_newer_kubelet, &server).or_else(too_old) {
        bail!("{cause}");
    }
    ensure!(!deployment.paused, "{} is paused; first run {}", pool.key, pool::resume_command(&pool.key));
    Ok(())
}
