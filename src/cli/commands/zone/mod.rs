//! `drover zone`: sets or removes a zone in every pool's annotation `drover/evacuate-zones`.

mod plan;

use anyhow::{Context, ensure};
use serde_json::json;

use self::plan::Plan;
use super::{
    output::{CAUTION, GOOD, PLAIN, confirm, paint, say, say_list},
    target::{Cluster, block_on, explained},
};
use crate::{
    api::{builtin::VOLUME, instance_spec::zone_name, names::annotation},
    kube::{admin::Admin, read},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Replace every pool's nodes in the zone with nodes in its other zones, and launch none there
    Evacuate(Change),
    /// Let every pool launch into the zone again. This replaces no node
    Restore(Change),
}

#[derive(clap::Args)]
struct Change {
    /// The zone's name, such as eu-central-1a
    #[arg(value_parser = |text: &str| zone_name(text).map_err(|why| format!("it {why}")))]
    zone: String,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before making the changes
    #[arg(short, long)]
    yes: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let admin = Admin(args.cluster.connect().await?);
        let snapshot = read::pools(&admin.0, "").await.map_err(explained)?;
        match &args.action {
            Action::Evacuate(change) => {
                let zone = &change.zone;
                ensure!(
                    plan::has_pool_in_region(&snapshot, zone),
                    "no pool is in the region of {zone}; check the name"
                );
                let mut plan = plan::evacuate(&snapshot, zone);
                // An admin who may not list volumes must still be able to leave a zone.
                match admin.list(VOLUME, "", "").await {
                    Ok(volumes) => plan.stranded.extend(plan::volumes_in(&volumes, zone)),
                    Err(error) => plan.stranded.push(format!("the zone's volumes are unknown: {error:#}")),
                }
                let done = format!("The pools are leaving {zone}. `drover status -A --watch` shows how far they are.");
                apply(&admin, plan, change, &done).await
            }
            Action::Restore(change) => {
                let done = format!("New nodes may launch into {} again. No node is replaced.", change.zone);
                apply(&admin, plan::restore(&snapshot, &change.zone), change, &done).await
            }
        }
    })
}

async fn apply(admin: &Admin, plan: Plan, change: &Change, done: &str) -> anyhow::Result<()> {
    say_list("Steps:", PLAIN, plan.edits.iter().map(|edit| &edit.description));
    say_list("Cannot leave the zone:", CAUTION, &plan.stranded);
    if plan.edits.is_empty() {
        say("No pool needs a change.");
    } else if change.dry_run {
        say("This was a dry run: nothing was changed.");
    } else {
        if !change.yes {
            confirm("Go ahead?")?;
        }
        for edit in plan.edits {
            let zones = Some(edit.zones.join(",")).filter(|zones| !zones.is_empty());
            let patch = json!({"metadata": {"annotations": {annotation::EVACUATE_ZONES: zones}}});
            let failure = || format!("cannot annotate {}; run the same command again to continue", edit.key);
            admin.patch(edit.kind, &edit.key, &patch).await.with_context(failure)?;
        }
        say(paint(GOOD, done));
    }
    Ok(())
}
