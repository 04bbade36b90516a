//! The steps that go through the installed controller: a node joins, runs a pod, and is replaced.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{
    objects::{self, GREETING, NAME},
    proof,
    report::Report,
};
use crate::{
    api::{
        builtin::POD,
        deployment::MachineDeployment,
        joining::Joining,
        machine::Machine,
        names::{annotation, label},
        object::{Key, Object},
    },
    aws::Ec2,
    commands::{
        json::{items, key_of, text},
        pool::Pool,
        progress,
    },
    kube::{
        admin::{Admin, wait_until},
        http::path,
    },
};

pub struct TestPool<'a> {
    pub admin: &'a Admin,
    /// The admin's MachineDeployment as it was written, and as it was read.
    pub source: &'a Value,
    pub deployment: &'a MachineDeployment,
    pub pod_image: &'a str,
}

impl TestPool<'_> {
    fn key(&self) -> Key {
        Key::new(&self.deployment.meta.key.namespace, NAME)
    }

    pub async fn check(&self, ec2: &Ec2, joining: &Joining, report: &mut Report, timeout: Duration) {
        let Some(()) = report.step("a node joins", self.create(timeout)).await else { return };
        // An admin's template may join in its own way.
        if joining.uses_tokens() && !self.deployment.spec.template.spec.provider.has_userdata_template {
            proof::check(self.admin, ec2, report).await;
        }
        if report.step("a pod runs on it", self.run_pod(timeout)).await.is_some() {
            report.step("the pod's log can be read", self.read_log(timeout)).await;
        }
        report.step("a rollout replaces the node", self.roll(timeout)).await;
    }

    async fn create(&self, timeout: Duration) -> anyhow::Result<()> {
        let manifest = objects::pool(self.source, self.deployment);
        self.admin.put(MachineDeployment::KIND, &self.key(), None, &manifest, false).await?;
        self.follow(timeout).await
    }

    async fn follow(&self, timeout: Duration) -> anyhow::Result<()> {
        progress::follow(&Pool { http: self.admin.0.clone(), key: self.key() }, Some(timeout)).await
    }

    async fn run_pod(&self, timeout: Duration) -> anyhow::Result<()> {
        self.admin.put(POD, &self.key(), None, &objects::pod(self.deployment, self.pod_image), false).await?;
        wait_until("the pod is not running", timeout, async || {
            let pod = self.admin.find(POD, &self.key()).await?.context("somebody has deleted the pod")?;
            Ok((pod["status"]["phase"] != "Running").then(|| why_pending(&pod["status"])))
        })
        .await
    }

    /// This needs the kubelet's serving certificate, and a route from the API server to the node.
    async fn read_log(&self, timeout: Duration) -> anyhow::Result<()> {
        wait_until("the log cannot be read", timeout, async || {
            Ok(match self.admin.0.get_text(&(path(POD, &self.key()) + "/log")).await {
                Ok(log) if log.contains(GREETING) => None,
                Ok(_) => Some("the log lacks the line that the pod writes".to_owned()),
                Err(error) => Some(format!("{error}; check that the control plane reaches the node's port 10250")),
            })
        })
        .await
    }

    async fn roll(&self, timeout: Duration) -> anyhow::Result<()> {
        let before = self.instances().await?;
        let patch = json!({"spec": {"template": {"metadata": {"annotations": {annotation::FORCE_RESTART: NAME}}}}});
        self.admin.patch(MachineDeployment::KIND, &self.key(), &patch).await?;
        self.follow(timeout).await?;
        ensure!(self.instances().await?.iter().all(|id| !before.contains(id)), "the pool still has its first instance");
        Ok(())
    }

    async fn instances(&self) -> anyhow::Result<Vec<String>> {
        let machines = self.admin.list(Machine::KIND, &self.key().namespace, label::SELFTEST).await?;
        Ok(machines.iter().map(|machine| text(&machine["spec"]["providerID"]).to_owned()).collect())
    }

    /// Deletes the pool and the pod of any run, in any namespace, and waits until their instances have gone.
    pub async fn remove(&self, timeout: Duration) -> anyhow::Result<()> {
        wait_until("the test pool is still there", timeout, async || {
            let mut left = None;
            for kind in [POD, MachineDeployment::KIND, Machine::KIND] {
                for object in self.admin.list(kind, "", label::SELFTEST).await? {
                    let key = key_of(&object);
                    if key.name == NAME && object["metadata"]["deletionTimestamp"].is_null() {
                        self.admin.delete(kind, &key, false).await?;
                    }
                    left = Some(format!("{} {key} has not gone; `drover status -A` says why", kind.name));
                }
            }
            Ok(left)
        })
        .await
    }
}

fn why_pending(status: &Value) -> String {
    let waiting = items(&status["containerStatuses"]).iter().map(|container| &container["state"]["waiting"]);
    let unmet = items(&status["conditions"]).iter().filter(|condition| condition["status"] == "False");
    let cause = waiting.chain(unmet).find(|it| it["reason"].is_string());
    cause.map_or_else(|| "it is pending".to_owned(), |it| format!("{} {}", text(&it["reason"]), text(&it["message"])))
}
