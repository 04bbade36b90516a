//! drover started over what upstream left, with upstream's flags.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::aws::{CLUSTER_TAG, Fault};
use drover_e2e::cluster::{MACHINES, NODES, Object, SETS};
use drover_e2e::drover::Drover;
use drover_e2e::nodes::UserData;
use drover_e2e::pool::Pool;
use drover_e2e::upstream::{Ids, Upstream, defaulted};
use drover_e2e::wait::throughout;
use serde_json::json;

use crate::common::{A_WHILE, NEW, names, observed};

const POOLS: [&str; 4] = ["plain", "external", "own", "rolling"];

#[tokio::test]
async fn every_instance_is_adopted_and_then_scaled_and_rolled() -> Result<()> {
    let lab = Lab::start().await?;
    let upstream = Upstream::new(&lab);
    let [plain, external, own, old] =
        [("plain", 3), ("external", 1), ("own", 1), ("rolling", 2)].map(|(n, r)| Pool::new(n, r));
    upstream.pool(&defaulted(&plain), &defaulted(&plain), Ids::Mixed).await?;
    upstream.pool(&defaulted(&own), &own, Ids::Own).await?;
    let set = upstream.pool(&external, &defaulted(&external), Ids::External).await?;
    let (leaving, leaving_instance) = upstream.worker(&set, Ids::External).await?;
    lab.cluster.delete(MACHINES, leaving.name()).await?;

    let rolling = upstream.deployment(&old.clone().kubelet(NEW)).await?;
    let old_set = upstream.set(&rolling, &old, 1).await?;
    upstream.worker(&old_set, Ids::External).await?;
    upstream.worker(&old_set, Ids::Mixed).await?;
    let new_set = upstream.set(&rolling, &Pool::new("rolling", 1).kubelet(NEW), 2).await?;
    let (booting, booting_instance) = upstream.launch(&new_set).await?;
    let (sets, machines) = (lab.cluster.list(SETS, "").await?, lab.cluster.list(MACHINES, "").await?);

    // The policy reaches only instances with the cluster tag. Without `drover migrate`, the admin adds it.
    for instance in lab.aws.instances() {
        let tag = [("ResourceId.1", instance.id.as_str()), ("Tag.1.Key", CLUSTER_TAG), ("Tag.1.Value", "owned")];
        lab.aws.ec2("CreateTags", &tag).await?;
    }
    // Until EC2 answers, drover knows no Machine's instance, and must not treat the Machines as unhealthy.
    let silence = lab.aws.inject("DescribeInstances", Fault::HoldRequest);
    let flags = ["-worker-count=5", "-join-cluster-timeout=25m", "-node-csr-approver", "-cluster-dns=10.10.10.10"];
    let drover = flags.into_iter().fold(lab.drover(), |drover, flag| drover.flag(flag)).start().await?;
    for pool in POOLS {
        let pool = observed(&lab, pool).await?;
        assert_eq!(pool["status"]["availableReplicas"], pool["spec"]["replicas"], "{}", pool["status"]);
    }
    assert!(drover.metric("machine_controller_machine_deleted", leaving.name()).await? > 1e9);
    silence.lift();

    lab.until("every instance is adopted, and the deletion is finished", async || {
        let machines = lab.cluster.list(MACHINES, "").await?;
        ensure!(machines.len() == 8, "{:?}", names(&machines));
        for machine in machines {
            let instance = lab.aws.instance(machine.text("/status/instance/id"))?;
            ensure!(instance.tag("Machine-UID") == Some(machine.text("/metadata/uid")), "{instance:?} is another's");
            ensure!(machine.is("Ready") || machine.name() == booting.name(), "{}", machine["status"]);
        }
        Ok(())
    })
    .await?;
    throughout("nothing else is launched, terminated or replaced", A_WHILE, async || {
        let ended: Vec<_> = lab.aws.instances().into_iter().filter(|it| !it.is_live()).map(|it| it.id).collect();
        ensure!(ended == [leaving_instance.id.clone()] && lab.aws.count("RunInstances") == 0, "{ended:?}");
        ensure!(names(&lab.cluster.list(SETS, "").await?) == names(&sets));
        let now = lab.cluster.list(MACHINES, "").await?;
        ensure!(names(&now).is_subset(&names(&machines)) && !now.iter().any(Object::is_deleting));
        Ok(())
    })
    .await?;
    assert!(lab.cluster.get(NODES, &leaving_instance.private_dns_name).await.is_err());
    upstreams_metrics_describe_the_fleet(&drover, booting.name()).await?;
    let log = drover.log();
    assert!(log.contains("-worker-count has no effect") && log.contains("-cluster-dns has no effect"), "{log}");
    assert!(!log.contains("node-csr-approver"), "{log}");

    upstream.boot(&booting, &booting_instance, Ids::External).await?;
    lab.scale("external", 2).await?;
    lab.edit("plain", json!({"strategy": {"rollingUpdate": {"maxSurge": 3}}})).await?;
    for pool in ["plain", "own"] {
        lab.set_kubelet(pool, NEW).await?;
    }
    assert!(names(&lab.settled("rolling").await?).contains(booting.name()));
    for pool in POOLS {
        lab.settled(pool).await?;
    }
    assert_eq!(lab.cluster.list(NODES, "").await?.len(), 8, "an inherited Node is left");
    let config = UserData::parse(&lab.instances("own")[0].user_data)?.kubelet_config()?;
    assert_eq!(config["clusterDNS"], json!([drover_e2e::cluster::DNS_ADDRESS]));
    assert!(drover.metric("machine_controller_provisioning_time_seconds_count", "").await? >= 1.0);
    drop(upstream);
    lab.finish()
}

async fn upstreams_metrics_describe_the_fleet(drover: &Drover, machine: &str) -> Result<()> {
    let rolling = r#"name="rolling",namespace="kube-system""#;
    let kind = r#"kubelet_version="1.33.4",provider="aws",os="ubuntu",size="t3.medium",region="eu-central-1""#;
    for (name, label, value) in [
        ("machine_controller_workers", "", 1.0),
        ("machine_controller_machines_total", "", 8.0),
        ("machine_controller_machines", kind, 7.0),
        ("machine_controller_aws_instances_for_machine", &format!(r#"machine="kube-system/{machine}""#), 1.0),
        ("machine_controller_deprovisioning_time_seconds_count", "", 1.0),
        ("machine_deployment_replicas", rolling, 3.0),
        ("machine_deployment_available_replicas", rolling, 2.0),
        ("machine_deployment_ready_replicas", rolling, 2.0),
        ("machine_deployment_updated_replicas", rolling, 1.0),
    ] {
        assert_eq!(drover.metric(name, label).await?, value, "{name}");
    }
    assert!(drover.metric("machine_controller_machine_created", &format!(r#"machine="{machine}""#)).await? > 1e9);
    drover.metric("machine_controller_errors_total", "").await.map(drop)
}
