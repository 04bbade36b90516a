//! The life of one light node: what the API server sees of a kubelet, and nothing else.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use super::certificate::CertificateRequest;
use super::light::Behaviour;
use super::userdata::UserData;
use crate::aws::Instance;
use crate::cluster::{Credential, Object};
use crate::sandbox::note;

const RETRY: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_secs(10);
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub(super) struct Kubelet {
    pub instance: Instance,
    pub behaviour: watch::Receiver<Behaviour>,
    /// For the part of the cloud controller.
    pub admin: Client,
    pub log: PathBuf,
}

/// Repeats a step until it succeeds, as systemd would by restarting the kubelet.
macro_rules! persist {
    ($kubelet:expr, $step:expr) => {
        loop {
            match $step.await {
                Ok(value) => break value,
                Err(error) => $kubelet.complain(&error),
            }
            sleep(RETRY).await;
        }
    };
}

impl Kubelet {
    /// Runs until it is cancelled, unless the userdata is unusable.
    pub async fn run(self) {
        if let Err(error) = self.live().await {
            self.complain(&error);
        }
    }

    fn complain(&self, error: &anyhow::Error) {
        note(&self.log, &format!("{} {}: {error:#}", self.instance.id, self.name()));
    }

    fn name(&self) -> &str {
        &self.instance.private_dns_name
    }

    async fn live(&self) -> Result<()> {
        let Some(running) = self.instance.boots_at() else { return Ok(()) };
        let user_data = UserData::parse(&self.instance.user_data)?;
        let version = user_data.kubelet_version()?;
        let boot_time = self.behaviour.borrow().boot_time;
        tokio::time::sleep_until((running + boot_time).into()).await;
        self.behaviour.clone().wait_for(|behaviour| !behaviour.hold.covers(&version)).await?;

        let client = persist!(self, self.bootstrap(&user_data));
        let node = persist!(self, self.register(&client, &user_data));
        let serve = async { persist!(self, self.obtain_serving_certificate(&client)) };
        let initialize = async { persist!(self, self.play_cloud_controller(&node)) };
        let beat = async { persist!(self, self.keep_lease(&client, &node)) };
        let report = async { persist!(self, self.report_readiness(&client)) };
        tokio::join!(serve, initialize, beat, report);
        Ok(())
    }

    async fn bootstrap(&self, user_data: &UserData) -> Result<Client> {
        let endpoint = user_data.endpoint()?;
        let newcomer = endpoint.client(&Credential::Token(user_data.token()?)).await?;
        let credential = CertificateRequest::for_client(&newcomer, self.name()).await?.issued().await?;
        endpoint.client(&credential).await
    }

    async fn obtain_serving_certificate(&self, client: &Client) -> Result<Credential> {
        let names = vec![self.name().into(), self.instance.private_address.clone()];
        CertificateRequest::for_serving(client, self.name(), names).await?.issued().await
    }

    async fn register(&self, client: &Client, user_data: &UserData) -> Result<Node> {
        let nodes = Api::<Node>::all(client.clone());
        match nodes.create(&PostParams::default(), &serde_json::from_value(self.node(user_data)?)?).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(nodes.get(self.name()).await?),
            created => Ok(created?),
        }
    }

    fn node(&self, user_data: &UserData) -> Result<Value> {
        let (instance, config) = (&self.instance, user_data.kubelet_config()?);
        let mut taints = config.items("/registerWithTaints").to_vec();
        if user_data.setting("CLOUD_PROVIDER")? == "external" {
            taints.push(json!({"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}));
        }
        let architecture = if instance.details["architecture"] == "arm64" { "arm64" } else { "amd64" };
        let mut labels = json!({"kubernetes.io/hostname": self.name(), "kubernetes.io/os": "linux", "kubernetes.io/arch": architecture});
        // Only a cloud provider knows these.
        if user_data.setting("CLOUD_PROVIDER")? != "none" {
            labels["node.kubernetes.io/instance-type"] = instance.details["instanceType"].clone();
            labels["topology.kubernetes.io/region"] = instance.region.as_str().into();
            labels["topology.kubernetes.io/zone"] = instance.zone.as_str().into();
        }
        let pods = config["maxPods"].as_u64().unwrap_or(110).to_string();
        let resources = json!({"cpu": "2", "memory": "4Gi", "pods": pods});
        Ok(json!({
            "metadata": {"name": self.name(), "labels": labels},
            "spec": {"providerID": instance.provider_id(), "taints": taints},
            "status": {
                "capacity": resources,
                "allocatable": resources,
                "addresses": [
                    {"type": "InternalIP", "address": instance.private_address},
                    {"type": "Hostname", "address": self.name()},
                ],
                "nodeInfo": {
                    "kubeletVersion": format!("v{}", user_data.kubelet_version()?),
                    "architecture": architecture,
                    "operatingSystem": "linux",
                    "osImage": "light node",
                },
                "conditions": [readiness(self.is_ready())],
            },
        }))
    }

    fn is_ready(&self) -> bool {
        !self.behaviour.borrow().not_ready.contains(&self.instance.id)
    }

    async fn play_cloud_controller(&self, registered: &Node) -> Result<()> {
        if !registered.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|t| t.key == UNINITIALIZED) {
            return Ok(());
        }
        self.behaviour.clone().wait_for(|behaviour| behaviour.cloud_controller).await?;
        let nodes = Api::<Node>::all(self.admin.clone());
        let mut node = nodes.get(self.name()).await?;
        node.spec.get_or_insert_default().taints.get_or_insert_default().retain(|taint| taint.key != UNINITIALIZED);
        nodes.replace(self.name(), &PostParams::default(), &node).await?;
        Ok(())
    }

    async fn keep_lease(&self, client: &Client, node: &Node) -> Result<()> {
        let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": self.name(), "uid": node.uid()});
        loop {
            let now = format!("{:.6}", Timestamp::now());
            let lease = json!({
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": {"name": self.name(), "ownerReferences": [owner]},
                "spec": {"holderIdentity": self.name(), "leaseDurationSeconds": 40, "renewTime": now},
            });
            leases.patch(self.name(), &PatchParams::apply("kubelet").force(), &Patch::Apply(lease)).await?;
            sleep(HEARTBEAT).await;
        }
    }

    /// Also undoes the `Unknown` that the controller manager writes after an outage.
    async fn report_readiness(&self, client: &Client) -> Result<()> {
        let nodes = Api::<Node>::all(client.clone());
        let mut behaviour = self.behaviour.clone();
        loop {
            let ready = self.is_ready();
            let node = serde_json::to_value(nodes.get(self.name()).await?)?;
            if node.condition("Ready")?["status"] != readiness(ready)["status"] {
                let status = json!({"status": {"conditions": [readiness(ready)]}});
                nodes.patch_status(self.name(), &PatchParams::default(), &Patch::Strategic(status)).await?;
            }
            let changed = behaviour.wait_for(|behaviour| behaviour.not_ready.contains(&self.instance.id) == ready);
            tokio::time::timeout(HEARTBEAT, changed).await.ok();
        }
    }
}

fn readiness(ready: bool) -> Value {
    let (status, reason) = if ready { ("True", "KubeletReady") } else { ("False", "KubeletNotReady") };
    let now = format!("{:.0}", Timestamp::now());
    json!({"type": "Ready", "status": status, "reason": reason, "lastHeartbeatTime": now, "lastTransitionTime": now})
}
