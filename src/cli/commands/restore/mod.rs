//! `drover restore`

mod backup;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use super::{
    controller_deployment::Installation,
    json::{key_of, text},
    manifest::{self, Manifest},
    node_template,
    output::{CAUTION, GOOD, PLAIN, confirm, paint, say, say_list, short_aws_message},
    target::{Target, block_on},
};
use crate::{
    api::{
        crd,
        deployment::MachineDeployment,
        instance_spec::AccountSpec,
        object::{Key, Kind, Object},
    },
    kube::{admin::Admin, discovery, read},
    plan::{
        failure::AwsFailure,
        listed,
        restore::{
            self, Effect, Observation, Plan,
            backup::Backup,
            instances::{Fleet, Listing},
        },
        snapshot::Snapshot,
    },
    process::now,
};

#[derive(clap::Args)]
pub struct Args {
    /// A backup from `kubectl get md,ms,ma -o yaml` or `-o json`, or the pools' manifests; - is standard input
    #[arg(short, long, value_name = "FILE", required = true, num_args = 1..)]
    filename: Vec<PathBuf>,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before making the changes
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut manifests =
        manifest::files(&args.filename)?.iter().map(|it| Manifest::read(it)).collect::<Result<Vec<_>, _>>()?;
    block_on(async {
        let (http, namespace) = args.target.connect().await?;
        manifests.iter_mut().for_each(|manifest| manifest.default_to(&namespace));
        let backup = backup::read(&manifests)?;
        if backup.is_empty() {
            bail!(listed(manifests.iter().map(|manifest| manifest.lacks(node_template::KINDS))));
        }
        let admin = Admin(http);
        let observed = observe(&admin, &backup).await.context("nothing was changed")?;
        let plan = restore::plan(&backup, &observed).map_err(|why| anyhow!("nothing was changed: {why}"))?;
        say_list("Steps:", PLAIN, plan.steps.iter().map(|step| &step.description));
        say_list("Note:", CAUTION, &plan.notes);
        if plan.steps.is_empty() {
            say("There is nothing to restore.");
        } else if args.dry_run {
            say("This was a dry run: nothing was changed.");
        } else {
            if !args.yes {
                confirm("Go ahead?")?;
            }
            apply(&admin, plan).await?;
            say(paint(GOOD, "Restored. `drover status -A` shows the pools."));
        }
        Ok(())
    })
}

async fn observe(admin: &Admin, backup: &Backup) -> anyhow::Result<Observation> {
    for kind in crd::KINDS {
        let is_served = read::accepts_new(&admin.0, kind).await?;
        ensure!(is_served, "the CRD {} is missing or being deleted; run `drover install` first", crd::name(kind));
    }
    let cluster_uid = discovery::cluster_uid(&admin.0).await.context("cannot read namespace kube-system")?;
    let (before, installation) = (admin.snapshot().await?, Installation::find(&admin.0).await);
    let mut listings = Vec::new();
    for (account, key) in backup.accounts(&before) {
        let listing = list_instances(admin, &installation, account, &before).await;
        listings.push(listing.with_context(|| format!("cannot list the instances of {key}"))?);
    }
    let mut stored_deployments = BTreeMap::new();
    for key in backup.deployment_keys() {
        stored_deployments.extend(admin.find(MachineDeployment::KIND, key).await?.map(|it| (key.clone(), it)));
    }
    // The cluster is read again, or an instance that a running drover has launched meanwhile would look unclaimed.
    let snapshot = admin.snapshot().await?;
    Ok(Observation { fleet: Fleet { cluster_uid, listings }, snapshot, stored_deployments, now: now() })
}

async fn list_instances(
    admin: &Admin,
    installation: &Installation,
    account: AccountSpec,
    snapshot: &Snapshot,
) -> anyhow::Result<Listing> {
    let ec2 = installation.connect_to_ec2(&admin.0, &account).await?;
    let explain = |failure: AwsFailure| anyhow!("{}", short_aws_message(&failure.cause));
    let mut instances = ec2.machine_instances().await.map_err(explain)?;

    // An instance that has ended loses its tags, so it is found only by its id.
    let tagged: BTreeSet<_> = instances.iter().map(|instance| instance.id.as_str()).collect();
    let machines = snapshot.machines.all().filter(|machine| machine.spec.provider.account == account);
    let ids = machines.filter_map(|machine| machine.instance_id()).filter(|id| !tagged.contains(id));
    let ids: Vec<_> = ids.map(str::to_owned).collect();
    instances.extend(ec2.instances_by_id(&ids).await.map_err(explain)?);
    Ok(Listing::new(account, instances))
}

async fn apply(admin: &Admin, plan: Plan) -> anyhow::Result<()> {
    let mut uids = BTreeMap::new();
    for step in plan.steps {
        let outcome = match step.effect {
            Effect::Create(kind, object) => create(admin, kind, object, &mut uids).await,
            Effect::Patch(kind, key, patch) => admin.patch(kind, &key, &patch).await.map_err(Into::into),
            Effect::Delete(kind, key) => admin.delete(kind, &key, false).await.map(drop),
        };
        outcome.map_err(|error| {
            anyhow!("cannot {}: {error:#}; run the same command again to continue", step.description)
        })?;
    }
    Ok(())
}

/// Fills in the UID of an owner that did not exist when the plan was made. `uids` holds those that have been read.
async fn create(
    admin: &Admin,
    kind: Kind,
    mut object: Value,
    uids: &mut BTreeMap<(&'static str, Key), Value>,
) -> anyhow::Result<()> {
    let key = key_of(&object);
    if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0").filter(|owner| owner["uid"] == "") {
        let owner_kind = crd::KINDS.into_iter().find(|it| owner["kind"] == it.name).context("unknown owner")?;
        let owner_id = (owner_kind.name, Key::new(&key.namespace, text(&owner["name"])));
        if !uids.contains_key(&owner_id) {
            let mut found = admin.find(owner_kind, &owner_id.1).await?.context("its owner has been deleted")?;
            uids.insert(owner_id.clone(), found["metadata"]["uid"].take());
        }
        owner["uid"] = uids[&owner_id].clone();
    }
    Ok(admin.put(kind, &key, None, &object, false).await.map(drop)?)
}
