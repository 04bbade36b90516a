//! `drover uninstall`

use std::time::Duration;

use anyhow::bail;

use super::{
    install::{connect, say},
    run,
    target::{Cluster, block_on},
};
use crate::{
    api::{
        builtin::{DEPLOYMENT, LEASE, SECRET},
        names::{self, SYSTEM_NAMESPACE},
        object::{Key, Kind},
    },
    cluster::admin::{Admin, wait_until},
    plan::install,
};

#[derive(clap::Args)]
pub struct Uninstall {
    /// Go on though Machines exist. They, their instances and the CRDs stay, with no controller
    #[arg(long)]
    leave_machines: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for drover's pods to end
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = run::duration)]
    timeout: Duration,
    #[command(flatten)]
    cluster: Cluster,
}

impl Uninstall {
    pub fn execute(&self) -> anyhow::Result<()> {
        block_on(self.uninstall())
    }

    async fn uninstall(&self) -> anyhow::Result<()> {
        let admin = connect(&self.cluster).await?;
        if let Some(dependants) = install::dependants(&admin.snapshot().await?).filter(|_| !self.leave_machines) {
            bail!(
                "drover still manages {dependants}; delete the MachineDeployments and wait for their Machines to go, \
                 or pass --leave-machines to keep the instances running"
            );
        }
        let controllers = admin.controllers().await?;
        self.delete(&admin, DEPLOYMENT, &Key::new(SYSTEM_NAMESPACE, names::DEPLOYMENT)).await?;
        // It needs its permissions to finish what it has begun.
        if let Some(drover) = controllers.drover.as_ref().filter(|_| !self.dry_run) {
            wait_until("drover has not stopped", self.timeout, async || {
                let is_running = admin.pods_of(drover).await?.iter().any(|pod| drover.runs(pod));
                Ok(is_running.then(|| "a pod is still there; check its Node, then uninstall again".to_owned()))
            })
            .await?;
        }
        // Read again: a Machine may have been made meanwhile, and must not go with its CRD.
        let (snapshot, has_upstream) = (admin.snapshot().await?, controllers.machine_controller.is_some());
        let parts = install::parts().map_err(anyhow::Error::msg)?;
        for part in parts.iter().rev().filter(|part| part.kind.name != DEPLOYMENT.name) {
            match part.reason_to_keep(&snapshot, has_upstream) {
                Some(_) if admin.find(part.kind, &part.key).await?.is_none() => {}
                Some(why) => say(format!("kept {} {}: {why}", part.kind.name, part.key)),
                None => self.delete(&admin, part.kind, &part.key).await?,
            }
        }
        self.delete(&admin, SECRET, &Key::new(SYSTEM_NAMESPACE, names::MIGRATED_SECRET)).await?;
        if !has_upstream && install::dependants(&snapshot).is_none() {
            self.delete(&admin, LEASE, &Key::new(SYSTEM_NAMESPACE, names::LEASE)).await?;
        }
        say(if self.dry_run { "dry run: nothing was changed" } else { "drover is uninstalled" });
        Ok(())
    }

    async fn delete(&self, admin: &Admin, kind: Kind, key: &Key) -> anyhow::Result<()> {
        if admin.delete(kind, key, self.dry_run).await? {
            say(format!("{} {} {key}", if self.dry_run { "would delete" } else { "deleted" }, kind.name));
        }
        Ok(())
    }
}
