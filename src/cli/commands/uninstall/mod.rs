//! `drover uninstall`

mod keep;

use std::time::Duration;

use anyhow::bail;

use super::{
    output::{GOOD, paint, say},
    removal::{Removal, print_outcome},
    shipped,
    target::{Cluster, block_on},
    values::duration,
};
use crate::{
    api::{
        builtin::{BUDGET, DEPLOYMENT, LEASE, SECRET},
        names::{self, SYSTEM_NAMESPACE},
        object::{Key, Kind},
    },
    kube::{
        admin::{Admin, wait_until},
        served_namespaces,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// Uninstall even if Machines exist. The Machines, their instances and the CRDs stay, with no controller
    #[arg(long)]
    leave_machines: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for drover's pods to end
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    cluster: Cluster,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(args.uninstall())
}

impl Args {
    async fn uninstall(&self) -> anyhow::Result<()> {
        let admin = Admin(self.cluster.connect().await?);
        let controllers = admin.controllers().await?;
        controllers.check_not_from_helm("helm uninstall").map_err(anyhow::Error::msg)?;
        if let Some(dependents) = keep::dependents(&admin.snapshot().await?).filter(|_| !self.leave_machines) {
            let fix = if controllers.upstream_is_running() {
                "pass --leave-machines to leave them to machine-controller"
            } else {
                "delete the MachineDeployments and wait for their Machines to go, or pass --leave-machines to keep \
                 the instances running"
            };
            bail!("nothing was deleted, because the cluster has {dependents}; {fix}");
        }
        let own = |name| Key::new(SYSTEM_NAMESPACE, name);
        self.remove(&admin, DEPLOYMENT, &own(names::DEPLOYMENT), None).await?;
        // Wait before deleting the RBAC objects, because drover needs them to finish its work in progress.
        wait_until("drover has not stopped", self.timeout, async || {
            let is_there = !self.dry_run && admin.find(DEPLOYMENT, &own(names::DEPLOYMENT)).await?.is_some();
            Ok(is_there.then(|| "a pod is still there; check its Node, then uninstall again".to_owned()))
        })
        .await?;
        // Read again, because a Machine may have been created meanwhile, and deleting its CRD would delete it.
        let (snapshot, has_upstream) = (admin.snapshot().await?, controllers.machine_controller.is_some());
        let removal = Removal { admin: &admin, is_dry_run: self.dry_run };
        removal.delete_pool_bindings(&[], "").await?;
        let parts = shipped::parts().map_err(anyhow::Error::msg)?;
        for part in parts.iter().rev().filter(|part| part.kind.name != DEPLOYMENT.name) {
            // Outside EKS, an admin may have made a budget of this name.
            let is_like_shipped = |live: serde_json::Value| live["spec"] == part.shipped["spec"];
            if part.kind.name == BUDGET.name && !admin.find(BUDGET, &part.key).await?.is_some_and(is_like_shipped) {
                continue;
            }
            self.remove(&admin, part.kind, &part.key, part.reason_to_keep(&snapshot, has_upstream)).await?;
        }
        let is_in_use = keep::has_objects(&snapshot) && !has_upstream;
        let record = served_namespaces::key();
        self.remove(&admin, SECRET, &record, is_in_use.then_some("it lists the namespaces that drover serves")).await?;
        let is_abandoning = !controllers.upstream_is_running() && keep::dependents(&snapshot).is_some();
        let only_copy = is_abandoning.then_some("it may be the only copy of your nodes' settings");
        self.remove(&admin, SECRET, &own(names::MIGRATED_SECRET), only_copy).await?;
        let only_keys = is_abandoning.then_some("it may be the only copy of the AWS keys");
        self.remove(&admin, SECRET, &own(names::MIGRATED_KEYS_SECRET), only_keys).await?;
        self.remove(&admin, SECRET, &own(names::HISTORY_SECRET), is_abandoning.then_some("it is your nodes' history"))
            .await?;
        if !has_upstream && !is_abandoning {
            self.remove(&admin, LEASE, &own(names::LEASE), None).await?;
        }
        say(match (self.dry_run, is_abandoning) {
            (true, _) => "\nThis was a dry run: nothing was changed.".to_owned(),
            (_, true) => "\ndrover is uninstalled. Its instances go on running, and nothing manages them.".to_owned(),
            (_, false) => format!("\n{}", paint(GOOD, "drover is uninstalled.")),
        });
        Ok(())
    }

    async fn remove(&self, admin: &Admin, kind: Kind, key: &Key, reason_to_keep: Option<&str>) -> anyhow::Result<()> {
        let Some(why) = reason_to_keep else {
            return Removal { admin, is_dry_run: self.dry_run }.delete(kind, key, "").await;
        };
        if admin.find(kind, key).await?.is_some() {
            print_outcome(if self.dry_run { "would keep" } else { "kept" }, kind, key, why);
        }
        Ok(())
    }
}
