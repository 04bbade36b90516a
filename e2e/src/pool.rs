//! Manifests for tests, and what becomes of them.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::Lab;
use crate::aws::{AMI, INSTANCE_PROFILE, Instance, REGION, SECURITY_GROUP, SUBNETS, VPC, ZONES};
use crate::cluster::{DEPLOYMENTS, MACHINES, NODES, Object, SECRETS, SETS};
use crate::nodes::Image;
use crate::sandbox::output;

/// The label on a pool's Machines, and the tag on its instances, that holds its name.
pub const POOL: &str = "pool";

/// The one Secret that drover keeps when its pools have gone.
pub const HISTORY_SECRET: &str = "drover-node-history";

/// A valid pool in the lab's account. Each change is a JSON merge patch, so `null` removes a field.
#[derive(Clone)]
pub struct Pool(Value);

impl Pool {
    pub fn new(name: &str, replicas: u32) -> Self {
        let aws = json!({
            "region": REGION, "availabilityZone": ZONES[0], "vpcId": VPC, "subnetId": SUBNETS[0],
            "securityGroupIDs": [SECURITY_GROUP], "instanceProfile": INSTANCE_PROFILE,
            "instanceType": "t3.medium", "ami": AMI, "diskSize": 50, "diskType": "gp3", "tags": {POOL: name},
        });
        let provider = json!({"cloudProvider": "aws", "cloudProviderSpec": aws, "operatingSystem": "ubuntu"});
        let machine = json!({"versions": {"kubelet": "1.33.4"}, "providerSpec": {"value": provider}});
        Self(json!({
            "apiVersion": "cluster.k8s.io/v1alpha1",
            "kind": "MachineDeployment",
            "metadata": {"name": name, "namespace": "kube-system"},
            "spec": {
                "replicas": replicas,
                "selector": {"matchLabels": {POOL: name}},
                "template": {"metadata": {"labels": {POOL: name}}, "spec": machine},
            },
        }))
    }

    pub fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.0, &patch);
        self
    }

    pub fn spec(self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    pub fn machine_spec(self, patch: Value) -> Self {
        self.spec(json!({"template": {"spec": patch}}))
    }

    pub fn provider_spec(self, patch: Value) -> Self {
        self.machine_spec(json!({"providerSpec": {"value": patch}}))
    }

    pub fn aws(self, patch: Value) -> Self {
        self.provider_spec(json!({"cloudProviderSpec": patch}))
    }

    pub fn kubelet(self, version: &str) -> Self {
        self.machine_spec(json!({"versions": {"kubelet": version}}))
    }

    /// The pool leaves its image and its security group to drover.
    pub fn on_eks(self, system: &str, minor: &str) -> Self {
        self.provider_spec(json!({"operatingSystem": system}))
            .aws(json!({"ami": null, "securityGroupIDs": null}))
            .kubelet(minor)
    }

    pub fn rolling_update(self, max_surge: impl Into<Value>, max_unavailable: impl Into<Value>) -> Self {
        let bounds = json!({"maxSurge": max_surge.into(), "maxUnavailable": max_unavailable.into()});
        self.spec(json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": bounds}}))
    }

    pub fn deployment(&self) -> Value {
        self.0.clone()
    }

    pub fn lone_set(&self) -> Value {
        self.clone().with(json!({"kind": "MachineSet"})).0
    }

    pub fn lone_machine(&self) -> Value {
        let mut machine = self.0["spec"]["template"].clone();
        let identity = json!({"apiVersion": self.0["apiVersion"], "kind": "Machine", "metadata": self.0["metadata"]});
        json_patch::merge(&mut machine, &identity);
        machine
    }
}

impl Lab {
    /// A pool for real nodes, which pulls every container image from the lab.
    pub fn real_pool(&self, name: &str, replicas: u32) -> Pool {
        let settings = json!({"registryMirrors": [format!("*={}", self.real_nodes().mirror_url())]});
        Pool::new(name, replicas).provider_spec(json!({"operatingSystem": "debian", "operatingSystemSpec": settings}))
    }

    /// Does what Packer would: runs the pool's `drover render --prepare` on a new instance, and makes an image of that.
    pub async fn prepare_image(&self, pool: &Pool) -> Result<Image> {
        let nodes = self.real_nodes();
        let mut render = self.sandbox.command(self.binary());
        render.args(["render", "--prepare", "--filename=-", "--node-download-mirror", nodes.mirror_url()]);
        let script = output(render, &pool.0.to_string()).await?;

        let no_setup =
            json!({"operatingSystemSpec": {"userdataTemplate": "#cloud-config\nruncmd: [[touch, /run/booted]]"}});
        self.create(&self.real_pool("builder", 1).provider_spec(no_setup)).await?;
        let has_booted = async || {
            let instance = self.instances("builder").pop().context("it is not launched")?.id;
            nodes.run(&instance, "test -e /run/booted").await.map(|_| instance)
        };
        let instance = self.until("the builder has booted", has_booted).await?;
        nodes.run(&instance, &script).await?;
        let image = nodes.create_image(&instance).await?;
        self.cluster.kubectl("delete machinedeployment builder --cascade=foreground").await?;
        Ok(image)
    }

    pub async fn create(&self, pool: &Pool) -> Result<()> {
        self.cluster.create(DEPLOYMENTS, &pool.0).await.map(drop)
    }

    pub async fn edit(&self, pool: &str, spec: Value) -> Result<()> {
        self.cluster.patch(DEPLOYMENTS, pool, json!({"spec": spec})).await.map(drop)
    }

    pub async fn scale(&self, pool: &str, replicas: u32) -> Result<()> {
        self.edit(pool, json!({"replicas": replicas})).await
    }

    pub async fn set_kubelet(&self, pool: &str, version: &str) -> Result<()> {
        self.edit(pool, json!({"template": {"spec": {"versions": {"kubelet": version}}}})).await
    }

    pub async fn machines(&self, pool: &str) -> Result<Vec<Value>> {
        self.cluster.list(MACHINES, &format!("{POOL}={pool}")).await
    }

    pub async fn sets(&self, pool: &str) -> Result<Vec<Value>> {
        let mut sets = self.cluster.list(SETS, "").await?;
        sets.retain(|set| set.text("/metadata/ownerReferences/0/name") == pool);
        Ok(sets)
    }

    /// The pool's instances that nobody has terminated.
    pub fn instances(&self, pool: &str) -> Vec<Instance> {
        self.aws.instances().into_iter().filter(|i| i.is_live() && i.tag(POOL) == Some(pool)).collect()
    }

    /// The Nodes of the pool's instances, terminated or not.
    pub async fn nodes(&self, pool: &str) -> Result<Vec<Value>> {
        let mut nodes = self.cluster.list(NODES, "").await?;
        nodes.retain(|node| self.aws.instance(node.instance_id()).is_ok_and(|i| i.tag(POOL) == Some(pool)));
        Ok(nodes)
    }

    /// The MachineDeployment, if its status says that it is complete.
    pub async fn complete(&self, pool: &str) -> Result<Value> {
        let deployment = self.cluster.get(DEPLOYMENTS, pool).await?;
        let status = &deployment["status"];
        let wanted = deployment.count("/spec/replicas");
        let counts = ["/replicas", "/updatedReplicas", "/readyReplicas", "/availableReplicas"];
        ensure!(status["observedGeneration"] == deployment["metadata"]["generation"], "the status is old: {status}");
        ensure!(counts.iter().all(|count| status.count(count) == wanted), "{wanted} are wanted: {status}");
        ensure!(deployment.condition("Progressing")?["reason"] == "Complete" && deployment.is("Available"), "{status}");
        Ok(deployment)
    }

    /// Waits until the pool is complete, and its Machines, instances and Nodes pair up. Returns the Machines.
    pub async fn settled(&self, pool: &str) -> Result<Vec<Value>> {
        self.until(&format!("{pool} has settled"), async || {
            let deployment = self.complete(pool).await?;
            let machines = self.running(pool, deployment.count("/spec/replicas")).await?;
            let version = deployment.text("/spec/template/spec/versions/kubelet").trim_start_matches('v');
            for node in self.nodes(pool).await? {
                let reported = node.text("/status/nodeInfo/kubeletVersion");
                let is_asked_for = reported == format!("v{version}") || reported.starts_with(&format!("v{version}."));
                ensure!(is_asked_for, "{} runs {reported}", node.name());
            }
            Ok(machines)
        })
        .await
    }

    /// The pool's Machines, if there are just `count`, each running with an instance and a ready Node of its own.
    pub async fn running(&self, pool: &str, count: u64) -> Result<Vec<Value>> {
        let (machines, nodes) = (self.machines(pool).await?, self.nodes(pool).await?);
        let instances = self.instances(pool);
        let counts = [machines.len(), instances.len(), nodes.len()];
        ensure!(counts == [count as usize; 3], "Machines, instances and Nodes: {counts:?}, not {count} each");
        for instance in instances {
            let machine = machines.iter().find(|machine| machine.text("/spec/providerID") == instance.provider_id());
            let Some(machine) = machine else { anyhow::bail!("no Machine has {instance:?}") };
            let up = machine.text("/status/phase") == "Running" && machine.is("Ready") && !machine.is_deleting();
            ensure!(up, "{}: {}", machine.name(), machine["status"]);
            let node = nodes.iter().find(|node| node.name() == machine.text("/status/nodeRef/name"));
            ensure!(node.is_some_and(|n| n.instance_id() == instance.id && n.is("Ready")), "{instance:?}: {node:?}");
        }
        Ok(machines)
    }

    /// Waits until the conditions of a MachineDeployment mention all of `phrases`, and returns their text.
    pub async fn explains(&self, pool: &str, phrases: &[&str]) -> Result<String> {
        self.until(&format!("{pool} mentions {phrases:?}"), async || {
            let explanation = self.cluster.get(DEPLOYMENTS, pool).await?.explanation();
            ensure!(phrases.iter().all(|phrase| explanation.contains(phrase)), "it says:\n{explanation}");
            Ok(explanation)
        })
        .await
    }

    /// Deletes every pool, set and Machine, and waits until nothing of them is left.
    pub async fn delete_everything(&self) -> Result<()> {
        self.cluster.kubectl("delete machinedeployments,machinesets,machines --all --wait=false").await?;
        self.nothing_is_left().await
    }

    /// Waits until there is no instance, volume, spot request, Node, Secret of drover's or object with a finalizer.
    pub async fn nothing_is_left(&self) -> Result<()> {
        self.until("nothing is left", async || {
            for kind in [DEPLOYMENTS, SETS, MACHINES, NODES, SECRETS] {
                let mut left = self.cluster.list(kind, "").await?;
                left.retain(|object| object.name() != HISTORY_SECRET);
                ensure!(left.is_empty(), "{}: {:?}", kind.0, left.iter().map(Object::name).collect::<Vec<_>>());
            }
            for instance in self.aws.instances() {
                ensure!(!instance.is_live(), "{instance:?} is left");
                let reopens = instance.spot_request.as_ref().is_some_and(|spot| spot.persistent && !spot.cancelled);
                ensure!(!reopens, "the spot request of {instance:?} is still open");
            }
            for (action, set) in
                [("DescribeVolumes", "/volumeSet"), ("DescribeNetworkInterfaces", "/networkInterfaceSet")]
            {
                let reply = self.aws.moto(action, &[]).await?;
                ensure!(reply.items(set).is_empty(), "moto still has {reply}");
            }
            Ok(())
        })
        .await
    }
}
