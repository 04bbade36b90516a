//! What the controller makes of a pool's settings for its nodes, and what it reports about their start.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{DEPLOYMENTS, Object};
use drover_e2e::nodes::UserData;
use drover_e2e::pool::Pool;
use serde_json::json;

use crate::common::{annotate, no_capacity, of_type};

#[tokio::test]
async fn auto_follows_the_type_of_each_launch_and_the_autoscaler_is_told_the_same() -> Result<()> {
    let lab = Lab::start().await?;
    let _drover = lab.drover().start().await?;
    let settings = json!({"operatingSystemSpec": {"maxPods": "auto", "reservedResources": "auto"}});
    let bounds = json!({"cluster.k8s.io/cluster-api-autoscaler-node-group-max-size": "5"});
    let pool = Pool::new("web", 1).aws(json!({"fallbackInstanceTypes": ["m5.2xlarge"]})).provider_spec(settings);
    lab.create(&pool.with(json!({"metadata": {"annotations": bounds}}))).await?;
    lab.settled("web").await?;
    lab.aws.run_short(of_type("t3.medium"), no_capacity());
    lab.scale("web", 2).await?;
    lab.settled("web").await?;

    let mut configs = Vec::new();
    for instance in lab.instances("web") {
        let config = UserData::parse(&instance.user_data)?.kubelet_config()?;
        let (kind, reserved) = (instance.details.text("/instanceType"), &config["kubeReserved"]);
        configs.push(format!("{kind} {} {} {}", config["maxPods"], reserved.text("/cpu"), reserved.text("/memory")));
    }
    configs.sort();
    assert_eq!(configs, ["m5.2xlarge 58 90m 893Mi", "t3.medium 17 70m 442Mi"]);
    lab.until("the autoscaler knows the preferred type", async || {
        let annotations = &lab.cluster.get(DEPLOYMENTS, "web").await?["metadata"]["annotations"];
        let capacity = |name| &annotations[format!("capacity.cluster-autoscaler.kubernetes.io/{name}")];
        ensure!(["maxPods", "cpu", "memory"].map(capacity) == ["17", "1930m", "3246Mi"], "{annotations}");
        Ok(())
    })
    .await?;
    lab.finish()
}

#[tokio::test]
async fn a_pool_reports_its_start_up_times_and_the_settings_that_drover_ignores() -> Result<()> {
    let lab = Lab::start().await?;
    let drover = lab.drover().start().await?;
    let flatcar = json!({"operatingSystem": "flatcar", "operatingSystemSpec": {"disableAutoUpdate": false}});
    lab.create(&Pool::new("web", 2).provider_spec(flatcar).spec(json!({"minReadySeconds": 3}))).await?;
    lab.settled("web").await?;
    lab.until("the times are recorded", async || {
        for machine in lab.machines("web").await? {
            let startup = &machine["status"]["startup"];
            ensure!(
                startup["launchToNodeSeconds"].is_u64() && startup.count("/nodeToAvailableSeconds") >= 3,
                "{startup}"
            );
        }
        for name in ["drover_machine_launch_to_node_seconds", "drover_machine_node_to_available_seconds"] {
            ensure!(drover.metric(&format!("{name}_count"), "").await? == 2.0);
        }
        Ok(())
    })
    .await?;

    annotate(&lab, DEPLOYMENTS, "web", "k8c.io/operating-system-profile", "hardened").await?;
    lab.explains("web", &["ProfileIgnored", "hardened"]).await?;
    let validate = "kubectl get md web -o yaml | drover validate -f -";
    let shell = lab.shell()?;
    shell.expect(validate, 0, &["hardened", "disableAutoUpdate", "unattendedUpgrades"]).await?;
    shell.expect("drover migrate --apply", 1, &["in kube-system/web, disableAutoUpdate", "unattendedUpgrades"]).await?;
    lab.finish()
}
