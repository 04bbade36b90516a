//! Which instances drover treats as its own: orphans, other clusters, restored Machines and lost credentials.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{AMI, CLUSTER_TAG, SUBNETS};
use drover_e2e::cluster::{DEPLOYMENTS, MACHINES, NODES, Object, SECRETS, SETS};
use drover_e2e::drover::Drover;
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{annotate, ever_launched, names};

#[tokio::test]
async fn restored_machines_find_their_instances_and_only_true_orphans_go() -> Result<()> {
    let lab = Lab::start().await?;
    let drover = lab.drover().start().await?;
    lab.create(&Pool::new("web", 2)).await?;
    lab.settled("web").await?;
    let foreign = another_clusters_instance(&lab).await?;
    copies_of_a_machine_touch_nothing(&lab, &foreign).await?;
    let (drover, [with_node, without_node]) =
        lost_credentials_hold_a_machine_until_it_is_abandoned(&lab, drover).await?;
    lab.aws
        .end_instance(without_node.instance_id(), drover_e2e::aws::State::Stopped, "Client.UserInitiatedShutdown: off")
        .await?;
    lab.cluster.delete(NODES, without_node.text("/status/nodeRef/name")).await?;

    let drover = restore_from_backup(&lab, drover).await?;
    lab.until("both orphans are reported", async || {
        ensure!(drover.metric("drover_orphaned_instances", "").await? == 2.0);
        ensure!([&with_node, &without_node].iter().all(|machine| drover.log().contains(machine.instance_id())));
        Ok(())
    })
    .await?;
    assert_eq!(lab.aws.count("TerminateInstances"), 0);

    drover.stop().await?;
    let _drover = lab.drover().flag("--terminate-orphans").flag("--orphan-min-age=1s").start().await?;
    lab.until("the orphan without a Node is terminated", async || {
        ensure!(lab.aws.instance(without_node.instance_id())?.state() == drover_e2e::aws::State::Terminated);
        Ok(())
    })
    .await?;
    assert!(lab.aws.instance(with_node.instance_id())?.is_live() && lab.aws.instance(&foreign)?.is_live());
    assert_eq!((lab.instances("web").len(), ever_launched(&lab, "web")), (2, 2));
    lab.finish()
}

/// The other cluster even has the same cluster id.
async fn another_clusters_instance(lab: &Lab) -> Result<String> {
    let request = [
        ("ImageId", AMI),
        ("InstanceType", "t3.medium"),
        ("SubnetId", SUBNETS[0]),
        ("MinCount", "1"),
        ("MaxCount", "1"),
        ("TagSpecification.1.ResourceType", "instance"),
        ("TagSpecification.1.Tag.1.Key", CLUSTER_TAG),
        ("TagSpecification.1.Tag.1.Value", "owned"),
        ("TagSpecification.1.Tag.2.Key", "drover/cluster-uid"),
        ("TagSpecification.1.Tag.2.Value", "another-cluster"),
    ];
    Ok(lab.aws.ec2("RunInstances", &request).await?.text("/instancesSet/0/instanceId").to_owned())
}

async fn copies_of_a_machine_touch_nothing(lab: &Lab, foreign: &str) -> Result<()> {
    let original = lab.machines("web").await?.remove(0);
    for (name, id, reason) in
        [("copy", original.instance_id(), "DuplicateInstance"), ("clone", foreign, "ForeignInstance")]
    {
        let pool = Pool::new(name, 1).machine_spec(json!({"providerID": lab.aws.instance(id)?.provider_id()}));
        lab.cluster.create(MACHINES, &pool.lone_machine()).await?;
        lab.until(&format!("{name} says {reason}"), async || {
            let explanation = lab.cluster.get(MACHINES, name).await?.explanation();
            ensure!(explanation.contains(reason), "{explanation}");
            Ok(())
        })
        .await?;
        lab.cluster.kubectl(&format!("delete machine {name} --timeout=100s")).await?;
        assert!(lab.aws.instance(id)?.is_live());
    }
    Ok(())
}

async fn lost_credentials_hold_a_machine_until_it_is_abandoned(
    lab: &Lab,
    drover: Drover,
) -> Result<(Drover, [Value; 2])> {
    lab.cluster
        .create(SECRETS, &json!({"metadata": {"name": "keys"}, "stringData": {"id": "pool-key", "secret": "s"}}))
        .await?;
    let key = |key| json!({"secretKeyRef": {"name": "keys", "key": key}});
    lab.create(&Pool::new("keyed", 2).aws(json!({"accessKeyId": key("id"), "secretAccessKey": key("secret")}))).await?;
    let machines = lab.settled("keyed").await?;
    let hook = "pre-terminate.hook.drover/test";
    for machine in &machines {
        annotate(lab, MACHINES, machine.name(), hook, "").await?;
    }
    lab.cluster.delete(SECRETS, "keys").await?;
    lab.scale("keyed", 0).await?;
    // A process that has used the keys would finish the deletions with them.
    drover.stop().await?;
    let drover = lab.drover().start().await?;
    for machine in &machines {
        annotate(lab, MACHINES, machine.name(), hook, Value::Null).await?;
    }
    lab.explains("keyed", &["CredentialsMissing", "and 1 other", "Secret kube-system/keys", "drover/abandon-instance"])
        .await?;
    for machine in &machines {
        annotate(lab, MACHINES, machine.name(), "drover/abandon-instance", "true").await?;
    }
    lab.until("the Machines are gone", async || lab.complete("keyed").await).await?;
    lab.cluster.kubectl("delete md/keyed --cascade=foreground").await?;
    assert_eq!(lab.instances("keyed").len(), 2);
    Ok((drover, machines.try_into().map_err(|machines| anyhow::anyhow!("{machines:?}"))?))
}

/// As Velero does it: new UIDs, no status, no owners.
async fn restore_from_backup(lab: &Lab, drover: Drover) -> Result<Drover> {
    drover.stop().await?;
    let before = lab.machines("web").await?;
    let mut backup = Vec::new();
    for kind in [MACHINES, SETS, DEPLOYMENTS] {
        for object in lab.cluster.list(kind, "").await? {
            lab.cluster.patch(kind, object.name(), json!({"metadata": {"finalizers": null}})).await?;
            lab.cluster.delete(kind, object.name()).await?;
            let kept = ["name", "labels", "annotations", "finalizers"]
                .map(|field| (field.to_owned(), object["metadata"][field].clone()));
            let metadata: serde_json::Map<_, _> = kept.into_iter().collect();
            backup.push((kind, json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, "spec": object["spec"]})));
        }
    }
    for (kind, object) in backup {
        lab.cluster.create(kind, &object).await?;
    }
    let drover = lab.drover().start().await?;
    let after = lab.settled("web").await?;
    assert_eq!(names(&after), names(&before));
    lab.until("the instances have the new UIDs", async || {
        for machine in &after {
            ensure!(lab.aws.instance(machine.instance_id())?.tag("Machine-UID") == Some(machine.text("/metadata/uid")));
        }
        Ok(())
    })
    .await?;
    Ok(drover)
}
