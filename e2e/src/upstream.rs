//! What kubermatic/machine-controller leaves behind: its objects, instances and Nodes. It does not run here.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::api::{Patch, PatchParams};
use kube::core::Request;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::aws::{AMI, Instance, SECURITY_GROUP, SUBNETS, VPC};
use crate::cluster::{DEPLOYMENTS, Kind, LEASES, MACHINES, NODES, Object, SETS};
use crate::pool::{POOL, Pool};
use crate::ports::Port;
use crate::process::Process;
use crate::{Lab, tools};

/// Where the provider ids are, which depends on how upstream and the kubelet were configured.
#[derive(Clone, Copy, PartialEq)]
pub enum Ids {
    /// With an external cloud provider: none on the Machine, AWS's on the Node.
    External,
    /// Upstream's own form on the Machine, AWS's on the Node.
    Mixed,
    /// Upstream's own form on both.
    Own,
}

pub struct Upstream<'a> {
    lab: &'a Lab,
    heartbeats: Mutex<Vec<AbortOnDropHandle<()>>>,
}

/// Upstream's fail-closed webhook for MachineDeployments and Machines. Until it serves, it fails every write.
pub struct Webhook<'a> {
    lab: &'a Lab,
    port: Port,
    server: Option<Arc<Process>>,
}

impl<'a> Webhook<'a> {
    /// Returns once it refuses writes to `pool`.
    pub async fn register(lab: &'a Lab, pool: &str) -> Result<Self> {
        let (cluster, port) = (&lab.cluster, Port::reserve()?);
        let name = "machinedeployments.machine-controller.kubermatic.io";
        let (url, ca) = (format!("https://{}", port.address()), BASE64_STANDARD.encode(&cluster.endpoint.ca));
        let webhook = json!({
            "name": name, "failurePolicy": "Fail", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "timeoutSeconds": 30, "clientConfig": {"url": url, "caBundle": ca},
            "rules": [{
                "apiGroups": ["cluster.k8s.io"], "apiVersions": ["v1alpha1"], "operations": ["CREATE", "UPDATE"],
                "resources": ["machinedeployments", "machines"],
            }],
        });
        let configurations = Kind("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations");
        cluster.create(configurations, &json!({"metadata": {"name": name}, "webhooks": [webhook]})).await?;
        let write = format!("annotate md {pool} --dry-run=server touched=yes");
        let refuses = async || cluster.kubectl(&write).await.err().context("it lets a write through");
        lab.until("the webhook is in force", refuses).await?;
        Ok(Self { lab, port, server: None })
    }

    pub async fn serve(&mut self) -> Result<()> {
        let sandbox = &self.lab.sandbox;
        let mut python = sandbox.command(tools::cached("moto/bin/python", "hack/tools")?);
        python.arg(sandbox.write("webhook.py", include_str!("upstream_webhook.py"))?);
        python.args([&self.port.number.to_string(), VPC]);
        self.server = Some(sandbox.spawn("webhook", &mut python)?);
        self.lab.until("the webhook listens", async || Ok(TcpStream::connect(self.port.address())?)).await.map(drop)
    }
}

/// The pool as upstream's webhook rewrites it.
pub fn defaulted(pool: &Pool) -> Pool {
    let mut pool = pool.clone().rolling_update(1, 0).spec(json!({"minReadySeconds": 0, "revisionHistoryLimit": 1}));
    pool = pool.provider_spec(json!({"caPublicKey": "", "operatingSystemSpec": {"distUpgradeOnBoot": false}}));
    pool.aws(json!({"accessKeyId": "", "secretAccessKey": "", "assumeRoleARN": "", "assignPublicIP": true}))
}

fn controlled_by(owner: &Value) -> Value {
    json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(),
        "uid": owner["metadata"]["uid"], "controller": true, "blockOwnerDeletion": true,
    }])
}

fn own_id(machine: &Value) -> String {
    format!("kubermatic://aws/{}", machine.text("/metadata/uid"))
}

impl<'a> Upstream<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, heartbeats: Mutex::default() }
    }

    /// Creates machine-controller's Deployment, with no settings.
    pub async fn install(&self) -> Result<()> {
        let (name, labels) = ("machine-controller", json!({"app": "machine-controller"}));
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": name, "image": name}]}});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        let deployments = Kind("/apis/apps/v1/namespaces/kube-system/deployments");
        self.lab.cluster.create(deployments, &json!({"metadata": {"name": name}, "spec": spec})).await.map(drop)
    }

    /// Takes or renews the Lease. Upstream never gives it up, not even when it stops.
    pub async fn renew_lease(&self) -> Result<()> {
        let now = format!("{:.6}", jiff::Timestamp::now());
        let spec = json!({"holderIdentity": "machine-controller-1", "leaseDurationSeconds": 15, "renewTime": now});
        let lease = json!({"metadata": {"name": "machine-controller"}, "spec": spec});
        if self.lab.cluster.get(LEASES, lease.name()).await.is_err() {
            return self.lab.cluster.create(LEASES, &lease).await.map(drop);
        }
        self.lab.cluster.patch(LEASES, "machine-controller", lease).await.map(drop)
    }

    pub async fn deployment(&self, pool: &Pool) -> Result<Value> {
        let mut deployment = pool.deployment();
        deployment["metadata"]["annotations"]["machinedeployment.clusters.k8s.io/revision"] = "1".into();
        let mut finalizers = deployment.items("/metadata/finalizers").to_vec();
        finalizers.push("foregroundDeletion".into());
        deployment["metadata"]["finalizers"] = finalizers.into();
        self.lab.cluster.create(DEPLOYMENTS, &deployment).await
    }

    /// A set of `deployment` with the template and replicas of `pool`.
    pub async fn set(&self, deployment: &Value, pool: &Pool, revision: u32) -> Result<Value> {
        let wanted = deployment.count("/spec/replicas");
        let labels = json!({POOL: deployment.name(), "machine-template-hash": format!("90{revision}")});
        let mut template = pool.deployment()["spec"]["template"].take();
        template["metadata"]["labels"] = labels.clone();
        // Go writes what is unset as null.
        template["metadata"]["creationTimestamp"] = Value::Null;
        template["spec"]["providerSpec"]["value"]["sshPublicKeys"] = Value::Null;
        template["spec"]["providerSpec"]["value"]["cloudProviderSpec"]["ebsVolumeEncrypted"] = Value::Null;
        let replicas = pool.deployment().count("/spec/replicas");
        let set = json!({
            "apiVersion": deployment["apiVersion"], "kind": "MachineSet",
            "metadata": {
                "name": format!("{}-{revision}", deployment.name()), "labels": labels,
                "ownerReferences": controlled_by(deployment), "finalizers": ["foregroundDeletion"],
                "annotations": {
                    "machinedeployment.clusters.k8s.io/revision": revision.to_string(),
                    "machinedeployment.clusters.k8s.io/desired-replicas": wanted.to_string(),
                    "machinedeployment.clusters.k8s.io/max-replicas": (wanted + 1).to_string(),
                },
            },
            "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
        });
        self.lab.cluster.create(SETS, &set).await
    }

    /// A Machine whose instance has just been launched. The instance has no cluster tag.
    pub async fn launch(&self, set: &Value) -> Result<(Value, Instance)> {
        let mut spec = set["spec"]["template"]["spec"].clone();
        spec["metadata"]["labels"]["v1.machine-controller.kubermatic.io/operating-system"] = "ubuntu".into();
        let machine = json!({
            "apiVersion": set["apiVersion"], "kind": "Machine", "spec": spec,
            "metadata": {
                "generateName": format!("{}-", set.name()), "labels": set["metadata"]["labels"],
                "ownerReferences": controlled_by(set),
                "finalizers": ["machine-delete-finalizer", "machine-node-delete-finalizer"],
                "annotations": {"v1.kubelet-flags.machine-controller.kubermatic.io/ExternalCloudProvider": "false"},
            },
        });
        let machine = self.lab.cluster.create(MACHINES, &machine).await?;
        let instance = self.instance_for(&machine).await?;
        Ok((machine, instance))
    }

    pub async fn instance_for(&self, machine: &Value) -> Result<Instance> {
        let request = [
            ("ImageId", AMI),
            ("InstanceType", "t3.medium"),
            ("MinCount", "1"),
            ("MaxCount", "1"),
            ("NetworkInterface.1.DeviceIndex", "0"),
            ("NetworkInterface.1.DeleteOnTermination", "true"),
            ("NetworkInterface.1.SubnetId", SUBNETS[0]),
            ("NetworkInterface.1.SecurityGroupId.1", SECURITY_GROUP),
            ("TagSpecification.1.ResourceType", "instance"),
            ("TagSpecification.1.Tag.1.Key", "Name"),
            ("TagSpecification.1.Tag.1.Value", machine.name()),
            ("TagSpecification.1.Tag.2.Key", "Machine-UID"),
            ("TagSpecification.1.Tag.2.Value", machine.text("/metadata/uid")),
            ("TagSpecification.1.Tag.3.Key", POOL),
            ("TagSpecification.1.Tag.3.Value", machine.text("/metadata/labels/pool")),
        ];
        let reply = self.lab.aws.ec2("RunInstances", &request).await?;
        self.lab.aws.instance(reply.text("/instancesSet/0/instanceId"))
    }

    /// The instance's kubelet registers, and stays Ready.
    pub async fn boot(&self, machine: &Value, instance: &Instance, ids: Ids) -> Result<Value> {
        let name = instance.private_dns_name.clone();
        let now = format!("{:.0}", jiff::Timestamp::now());
        let node = json!({
            "metadata": {"name": name},
            "spec": {"providerID": if ids == Ids::Own { own_id(machine) } else { instance.provider_id() }},
            "status": {
                "nodeInfo": {"kubeletVersion": format!("v{}", machine.text("/spec/versions/kubelet"))},
                "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now}],
            },
        });
        let node = self.lab.cluster.create(NODES, &node).await?;
        let client = self.lab.cluster.client.clone();
        let renew = move || {
            let spec = json!({"renewTime": format!("{:.6}", jiff::Timestamp::now())});
            let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec});
            let leases = Request::new("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases");
            let (client, request) =
                (client.clone(), leases.patch(&name, &PatchParams::apply("kubelet"), &Patch::Apply(lease)));
            async move { anyhow::Ok(client.request_text(request?).await?) }
        };
        renew().await?;
        let beat = async move {
            loop {
                tokio::time::sleep(Duration::from_secs(10)).await;
                renew().await.ok();
            }
        };
        self.heartbeats.lock().push(AbortOnDropHandle::new(tokio::spawn(beat)));
        Ok(node)
    }

    /// A Machine whose Node has joined.
    pub async fn worker(&self, set: &Value, ids: Ids) -> Result<(Value, Instance)> {
        let (machine, instance) = self.launch(set).await?;
        let node = self.boot(&machine, &instance, ids).await?;
        let marks = json!({
            "labels": {"machine-controller/owned-by": machine["metadata"]["uid"]},
            "annotations": {"cluster.k8s.io/machine": format!("kube-system/{}", machine.name())},
        });
        self.lab.cluster.patch(NODES, node.name(), json!({"metadata": marks})).await?;
        let provider_id = (ids != Ids::External).then(|| own_id(&machine));
        let joined = json!({
            "spec": {"providerID": provider_id, "metadata": {"name": machine.name()}},
            "status": {
                "nodeRef": {"apiVersion": "v1", "kind": "Node", "name": node.name(), "uid": node["metadata"]["uid"]},
                "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": null, "lastTransitionTime": null}],
            },
        });
        Ok((self.lab.cluster.patch(MACHINES, machine.name(), joined).await?, instance))
    }

    /// A settled pool, whose deployment is stored as `pool` and whose set as `stored`. Returns the set.
    pub async fn pool(&self, pool: &Pool, stored: &Pool, ids: Ids) -> Result<Value> {
        let set = self.set(&self.deployment(pool).await?, stored, 1).await?;
        for _ in 0..set.count("/spec/replicas") {
            self.worker(&set, ids).await?;
        }
        Ok(set)
    }
}
