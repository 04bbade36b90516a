//! Finds the Deployments of drover and of upstream's controllers, and waits for drover's.

use std::time::Duration;

use anyhow::Context;
use serde_json::Value;

use super::{controller_deployment::Workload, json::text};
use crate::{
    api::{
        builtin::{DEPLOYMENT, POD},
        names::{self, SYSTEM_NAMESPACE},
        object::Key,
    },
    cluster::admin::{Admin, wait_until},
};

/// The controllers' Deployments in `kube-system`.
#[derive(Clone, Default)]
pub struct Controllers {
    pub drover: Option<Workload>,
    pub machine_controller: Option<Workload>,
    pub system_manager: Option<Workload>,
}

impl Controllers {
    pub fn among(deployments: Vec<Value>) -> Self {
        let workloads: Vec<_> = deployments.into_iter().map(Workload).collect();
        let find = |name: &str, program: &str| {
            let runs_it = |it: &&Workload| text(&it.container()["command"][0]).rsplit('/').next() == Some(program);
            workloads.iter().find(|it| it.name() == name).or_else(|| workloads.iter().find(runs_it)).cloned()
        };
        Self {
            drover: workloads.iter().find(|it| it.name() == names::DEPLOYMENT).cloned(),
            machine_controller: find("machine-controller", "machine-controller"),
            system_manager: find("operating-system-manager", "osm-controller"),
        }
    }

    pub fn upstream(&self) -> impl Iterator<Item = &Workload> {
        self.machine_controller.iter().chain(&self.system_manager)
    }

    pub fn upstream_is_running(&self) -> bool {
        self.machine_controller.as_ref().is_some_and(|controller| controller.replicas() > 0)
    }

    pub fn drover_is_running(&self) -> bool {
        self.drover.as_ref().is_some_and(|drover| drover.replicas() > 0)
    }

    /// Restarting drover would hand the Lease to an upstream that runs beside it, with nothing prepared.
    pub fn check_upgrade(&self) -> Result<(), String> {
        if self.upstream_is_running() && self.drover_is_running() {
            let cure = "run `drover migrate --apply`, or scale one of them to zero";
            return Err(format!("machine-controller runs beside drover, and could take over at a restart; {cure}"));
        }
        Ok(())
    }
}

impl Admin {
    pub async fn controllers(&self) -> anyhow::Result<Controllers> {
        Ok(Controllers::among(self.list(DEPLOYMENT, SYSTEM_NAMESPACE, "").await?))
    }

    /// The pods that the Deployment's selector may match.
    pub async fn pods_of(&self, workload: &Workload) -> anyhow::Result<Vec<Value>> {
        let labels = workload.0["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let pairs: Vec<_> = labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
        self.list(POD, SYSTEM_NAMESPACE, &pairs.join(",")).await
    }

    /// Waits until every replica of drover's Deployment is ready.
    pub async fn await_drover(&self, patience: Duration) -> anyhow::Result<()> {
        wait_until("drover is not ready", patience, async || {
            let found = self.find(DEPLOYMENT, &Key::new(SYSTEM_NAMESPACE, names::DEPLOYMENT)).await?;
            let drover = Workload(found.context("drover's Deployment has been deleted")?);
            let hint = |why| format!("{why}; see `kubectl -n kube-system logs deployment/drover`");
            Ok(drover.unreadiness(&self.pods_of(&drover).await?).map(hint))
        })
        .await
    }
}
