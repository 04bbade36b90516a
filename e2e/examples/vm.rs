//! What `hack/test --vm` runs: one node under QEMU, with a real kernel, cgroup v2, NVMe disks and cloud-init's EC2
//! datasource. It is too slow for CI.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{Object, PODS};
use drover_e2e::nodes::Image;
use serde_json::json;

const PATIENCE: Duration = Duration::from_secs(1200);

/// Each line fails unless the disks are as the pool asks.
const DISKS_ARE_MOUNTED: &str = r#"set -x
    test "$(lsblk -dno TYPE "$(findmnt -no SOURCE /var/lib/instance-store)")" = raid0
    for folder in /var/lib/kubelet /var/lib/containerd /var/log/pods; do findmnt -no SOURCE $folder | grep ^/dev/md; done
    test "$(findmnt -no FSTYPE /data)" = xfs
    test "$(cat /srv/earlier/earlier-data)" = kept"#;

/// QEMU has no ENA device, so the rule is tried with the driver that it has.
const ONLY_THE_PRIMARY_INTERFACE_IS_MANAGED: &str = r#"set -x
    sed -i 's/^Driver=.*/Driver=virtio_net/' /run/systemd/network/00-drover.network
    networkctl reload
    networkctl list enp0s3 | grep unmanaged
    networkctl list enp0s2 | grep 'routable.*configured'"#;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (lab, start) = (Lab::builder().real_nodes().start().await?, Instant::now());
    let passed = |step: &str| println!("{:4} s  {step}", start.elapsed().as_secs());
    let _drover = lab.drover().flag("--join-cluster-timeout=30m").start().await?;
    lab.real_nodes().use_image(&Image::named("vm")?);
    let volumes = json!([
        {"deviceName": "/dev/sdf", "diskSize": 4, "mountPath": "/data", "fileSystem": "xfs"},
        {"deviceName": "/dev/sdg", "diskSize": 4, "mountPath": "/srv/earlier", "fileSystem": "xfs"},
    ]);
    let pool = lab.real_pool("vm", 1).aws(json!({"extraVolumes": volumes}));
    lab.create(&pool.provider_spec(json!({"operatingSystemSpec": {"instanceStorePolicy": "RAID0"}}))).await?;
    let machine =
        lab.until_within("the node has joined", PATIENCE, async || lab.running("vm", 1).await).await?.remove(0);
    let run = async |script: &str| lab.real_nodes().run(machine.instance_id(), script).await;
    run("grep DataSourceEc2 /var/lib/cloud/instance/datasource; test -e /sys/fs/cgroup/cgroup.controllers").await?;
    passed("the node has joined, with the EC2 datasource and cgroup v2");
    run(DISKS_ARE_MOUNTED).await?;
    passed("the instance store is RAID0, the blank volume is formatted, and the other has its data");
    lab.until("the interfaces have settled", async || run(ONLY_THE_PRIMARY_INTERFACE_IS_MANAGED).await).await?;
    passed("systemd-networkd manages only the primary interface");

    let node = machine.text("/status/nodeRef/name");
    run_pod(&lab, node, "before").await?;
    passed("a pod runs");
    let first_boot = run("touch /var/lib/kubelet/before-reboot; cat /proc/sys/kernel/random/boot_id").await?;
    run("systemd-run --quiet --on-active=1 systemctl reboot").await?;
    lab.until_within("the node is back", PATIENCE, async || {
        let boot = lab.nodes("vm").await?[0].text("/status/nodeInfo/bootID").to_owned();
        ensure!(boot != first_boot.trim(), "it has not rebooted");
        lab.running("vm", 1).await
    })
    .await?;
    // Only the kubelet runs a preStop hook, so this file shows that it stopped the pod and systemd did not.
    run("test -e /data/before-stopped; test -e /var/lib/kubelet/before-reboot").await?;
    run(DISKS_ARE_MOUNTED).await?;
    passed("the pod was shut down gracefully, and the node is back with its disks");
    run_pod(&lab, node, "after").await?;
    passed("a pod runs again");
    lab.finish()
}

async fn run_pod(lab: &Lab, node: &str, name: &str) -> Result<()> {
    let container = json!({
        "name": "app",
        "image": "registry.invalid/app:1",
        "command": ["sh", "-c", "trap exit TERM; echo serving; sleep 100000 & wait"],
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", format!("sleep 3; echo >/data/{name}-stopped")]}}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let volume = json!({"name": "data", "hostPath": {"path": "/data"}});
    let spec = json!({"nodeName": node, "containers": [container], "volumes": [volume]});
    lab.cluster.create(PODS, &json!({"metadata": {"name": name}, "spec": spec})).await?;
    lab.until_within("the pod has logged", PATIENCE, async || {
        ensure!(lab.cluster.kubectl(&format!("logs --namespace=default {name}")).await? == "serving\n");
        Ok(())
    })
    .await
}
