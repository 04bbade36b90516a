//! Workers that drover has not launched.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::Lab;
use crate::aws::{AMI, CLUSTER_TAG, Group, INSTANCE_PROFILE, Instance, SECURITY_GROUP, SUBNETS};
use crate::cluster::{NODES, Object};
use crate::pool::POOL;

impl Lab {
    /// Launches light nodes with the label and the tag `pool=NAME`, and waits until they are Ready. `node` is merged into
    /// each Node.
    pub async fn launch_workers(
        &self,
        name: &str,
        count: usize,
        tags: &[(&str, &str)],
        node: Value,
    ) -> Result<Vec<Instance>> {
        let mut patch =
            json!({"metadata": {"labels": {POOL: name}}, "status": {"nodeInfo": {"osImage": "Ubuntu 24.04.3 LTS"}}});
        json_patch::merge(&mut patch, &node);
        let (count_text, user_data) =
            (count.to_string(), BASE64_STANDARD.encode(json!({"foreignNode": patch}).to_string()));
        let tags = [(POOL, name), (CLUSTER_TAG, "owned")].into_iter().chain(tags.iter().copied());
        let tag = |(n, (key, value))| {
            [("Key", key), ("Value", value)].map(|(part, text)| (format!("TagSpecification.1.Tag.{n}.{part}"), text))
        };
        let tags: Vec<_> = (1..).zip(tags).flat_map(tag).collect();
        let mut params = vec![
            ("ImageId", AMI),
            ("InstanceType", "m5.large"),
            ("MinCount", &count_text),
            ("MaxCount", &count_text),
            ("UserData", &user_data),
            ("IamInstanceProfile.Name", INSTANCE_PROFILE),
            ("NetworkInterface.1.DeviceIndex", "0"),
            ("NetworkInterface.1.SubnetId", SUBNETS[0]),
            ("NetworkInterface.1.SecurityGroupId.1", SECURITY_GROUP),
            ("BlockDeviceMapping.1.DeviceName", "/dev/sda1"),
            ("BlockDeviceMapping.1.Ebs.VolumeSize", "80"),
            ("BlockDeviceMapping.1.Ebs.VolumeType", "gp3"),
            ("BlockDeviceMapping.1.Ebs.DeleteOnTermination", "true"),
            ("TagSpecification.1.ResourceType", "instance"),
        ];
        params.extend(tags.iter().map(|(name, text)| (name.as_str(), *text)));
        let reply = self.aws.ec2("RunInstances", &params).await?;
        let launched = reply.items("/instancesSet").iter().map(|it| self.aws.instance(it.text("/instanceId")));
        let launched = launched.collect::<Result<Vec<_>>>()?;
        self.until("the workers are Ready", async || {
            let nodes = self.cluster.list(NODES, "").await?;
            for instance in &launched {
                let node = nodes.iter().find(|node| node.instance_id() == instance.id).context("no Node")?;
                ensure!(
                    node.is("Ready")
                        && !node["spec"]["taints"].to_string().contains("not-ready")
                        && instance.state().name() == "running"
                );
            }
            Ok(())
        })
        .await?;
        Ok(launched)
    }

    /// The same in an Auto Scaling group of that name, whose minimum size is `count` too.
    pub async fn launch_group(&self, name: &str, count: usize, node: Value) -> Result<Vec<Instance>> {
        let launched = self
            .launch_workers(name, count, &[("team", "shop"), ("k8s.io/cluster-autoscaler/enabled", "true")], node)
            .await?;
        let instances = launched.iter().map(|instance| instance.id.clone()).collect();
        let group = Group { name: name.to_owned(), minimum: count, desired: count, instances, ..Group::default() };
        self.aws.change_groups(|groups| groups.push(group));
        Ok(launched)
    }
}
