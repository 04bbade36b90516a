//! The CRDs as kubectl shows them, and what becomes of a spec that is wrong.

use anyhow::Result;
use drover_e2e::Lab;
use drover_e2e::cluster::{DEPLOYMENTS, MACHINES, Object};
use drover_e2e::pool::Pool;
use serde_json::json;

use crate::common::{NEW, names};

#[tokio::test]
async fn the_crds_explain_themselves_and_a_bad_pool_says_what_is_wrong() -> Result<()> {
    let lab = Lab::start().await?;
    kubectl_explains_the_fields(&lab).await?;
    the_api_server_refuses_what_can_never_work(&lab).await?;

    let _drover = lab.drover().start().await?;
    bad_pools_name_their_fault_and_disturb_no_other(&lab).await?;
    kubectl_shows_useful_columns(&lab).await?;
    a_launched_machine_keeps_its_instance(&lab).await?;
    lab.delete_everything().await?;
    lab.finish()
}

async fn kubectl_explains_the_fields(lab: &Lab) -> Result<()> {
    for field in [
        "md.spec.strategy.rollingUpdate.maxSurge",
        "md.spec.template.spec.providerSpec.value.cloudProviderSpec",
        "md.spec.template.spec.providerSpec.value.operatingSystemSpec.httpProxy",
        "ms.spec.deletePolicy",
        "ma.status.phase",
    ] {
        let explain = async || lab.cluster.kubectl(&format!("explain {field}")).await;
        let text = lab.until("the API server publishes the schema", explain).await?;
        let description = text.split("DESCRIPTION:").nth(1).and_then(|rest| rest.trim_start().lines().next());
        assert!(description.is_some_and(|line| line.contains(' ')), "{field} has no description:\n{text}");
    }
    Ok(())
}

async fn the_api_server_refuses_what_can_never_work(lab: &Lab) -> Result<()> {
    let pool = || Pool::new("refused", 1);
    for (manifest, complaint) in [
        (pool().spec(json!({"replicas": -1})), "spec.replicas"),
        (pool().spec(json!({"selector": {"matchLabels": {"pool": "other"}}})), "must match"),
        (pool().spec(json!({"selector": {"matchLabels": null}})), "must not be empty"),
        (pool().spec(json!({"strategy": {"type": "Recreate"}})), "RollingUpdate"),
        (pool().rolling_update(0, "0%"), "both 0"),
        (pool().rolling_update("many", 0), "percentage"),
        (pool().rolling_update(1, "101%"), "at most 100%"),
        (pool().kubelet("latest"), "Kubernetes version"),
        (pool().machine_spec(json!({"providerSpec": null})), "providerSpec is required"),
    ] {
        let refusal = lab.create(&manifest).await.expect_err(complaint).to_string();
        assert!(refusal.contains(complaint), "{refusal}");
    }
    Ok(())
}

async fn bad_pools_name_their_fault_and_disturb_no_other(lab: &Lab) -> Result<()> {
    let absent_secret = json!({"secretKeyRef": {"name": "absent", "key": "type"}});
    let faults = [
        ("subnet", json!({"subnetId": "subnet-0123456789abcdef0"}), vec!["subnet-0123456789abcdef0"]),
        ("image", json!({"ami": "ami-0123456789abcdef0"}), vec!["ami-0123456789abcdef0"]),
        ("profile", json!({"instanceProfile": "nobody"}), vec!["nobody"]),
        ("typo", json!({"diskSzie": 20}), vec!["diskSzie", "diskSize"]),
        ("reference", json!({"instanceType": absent_secret}), vec!["kube-system/absent"]),
    ];
    for (name, fault, _) in &faults {
        lab.create(&Pool::new(name, 2).aws(fault.clone())).await?;
    }
    lab.create(&Pool::new("system", 1).provider_spec(json!({"operatingSystem": "centos"}))).await?;
    lab.create(&Pool::new("good", 2)).await?;

    let good = lab.settled("good").await?;
    lab.explains("system", &["rockylinux"]).await?;
    for (name, _, phrases) in &faults {
        lab.explains(name, phrases).await?;
        assert!(!lab.cluster.get(DEPLOYMENTS, name).await?.is("Available"));
    }
    assert_eq!(lab.aws.instances().len(), 2);

    let corrected = Pool::new("subnet", 2).deployment()["spec"].take();
    lab.edit("subnet", corrected).await?;
    lab.settled("subnet").await?;
    assert_eq!(names(&lab.settled("good").await?), names(&good));
    Ok(())
}

async fn kubectl_shows_useful_columns(lab: &Lab) -> Result<()> {
    let pool = lab.cluster.kubectl("get md good --no-headers").await?;
    assert_eq!(pool.split_whitespace().take(6).collect::<Vec<_>>(), ["good", "2", "2", "2", "1.33.4", "Complete"]);
    let machines = lab.cluster.kubectl("get ma --selector pool=good").await?;
    for instance in lab.instances("good") {
        assert!(machines.contains(&instance.id) && machines.contains(&instance.private_dns_name), "{machines}");
    }
    Ok(())
}

async fn a_launched_machine_keeps_its_instance(lab: &Lab) -> Result<()> {
    let machine = lab.machines("good").await?.remove(0);
    for spec in [json!({"providerID": "aws:///eu-central-1a/i-0123"}), json!({"versions": {"kubelet": NEW}})] {
        let refusal = lab.cluster.patch(MACHINES, machine.name(), json!({"spec": spec})).await.unwrap_err();
        assert!(refusal.to_string().contains("cannot change"), "{refusal}");
    }
    Ok(())
}
