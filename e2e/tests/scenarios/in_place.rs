//! Updates in place, on real nodes with real pods.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{NODES, Object, PODS, SECRETS};
use drover_e2e::nodes::Image;
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{NEW, OLD, ever_launched};
use crate::node_images::{boot, run_in_pod};
use crate::real_nodes::BOOT_PATIENCE;

/// The patch release before [`NEW`] that `hack/tools` installs.
const EARLIER_PATCH: &str = "1.34.0";

/// Prints what drover has put on the node, without what names the node itself.
const FILES: &str = "cd /; sha256sum opt/drover/{bin,installed}/* etc/drover/node.env etc/kubernetes/*.yaml \
    etc/systemd/system/{kubelet,containerd}.service etc/containerd/config.toml etc/containerd/certs.d/*/*";

fn in_place(pool: Pool) -> Pool {
    pool.rolling_update(0, 1).with(json!({"metadata": {"annotations": {"drover/in-place": "all"}}}))
}

fn system_spec(settings: Value) -> Value {
    json!({"template": {"spec": {"providerSpec": {"value": {"operatingSystemSpec": settings}}}}})
}

/// A StatefulSet whose pod adds a line to a local volume each time that it starts.
async fn run_broker(lab: &Lab, machine: &Value) -> Result<()> {
    lab.real_nodes().run(machine.instance_id(), "mkdir /srv/data").await?;
    let node = machine.text("/status/nodeRef/name");
    let affinity = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": {
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/srv/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [affinity]}]}},
    }});
    let container = json!({
        "name": "app", "image": "registry.invalid/app:1",
        "command": ["sh", "-c", "trap exit TERM; echo started >>/data/log; sleep 100000 & wait"],
        "readinessProbe": {"exec": {"command": ["cat", "/data/log"]}, "periodSeconds": 2},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let broker = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "broker", "namespace": "default"}, "spec": {
        "selector": {"matchLabels": {"app": "broker"}},
        "template": {"metadata": {"labels": {"app": "broker"}}, "spec": {"containers": [container]}},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }});
    lab.cluster.apply(&format!("{volume}\n---\n{broker}")).await?;
    broker_has_started(lab, machine, 1).await.map(drop)
}

/// Returns the id of its container, once that is Ready and the volume shows just this many starts.
async fn broker_has_started(lab: &Lab, machine: &Value, times: usize) -> Result<String> {
    lab.until(&format!("the broker has started {times} times"), async || {
        let pod = lab.cluster.get(PODS, "broker-0").await?;
        let log = lab.real_nodes().run(machine.instance_id(), "cat /srv/data/log").await?;
        ensure!(pod.is("Ready") && log.lines().count() == times, "{log}{}", pod["status"]);
        Ok(pod.text("/status/containerStatuses/0/containerID").to_owned())
    })
    .await
}

/// Waits until the node has booted again, with this kubelet.
async fn reboot(lab: &Lab, machine: &Value, kubelet: &str) -> Result<()> {
    lab.real_nodes().reboot(machine.instance_id()).await?;
    let check =
        "journalctl -b -u drover-bootstrap | grep -q 'drover: done'; curl -fs http://127.0.0.1:10248/healthz >/dev/null
        /proc/$(systemctl show -P MainPID kubelet)/exe --version";
    let running =
        lab.until("the node is back", async || lab.real_nodes().run(machine.instance_id(), check).await).await?;
    ensure!(running.contains(kubelet), "{running}");
    Ok(())
}

async fn updated(lab: &Lab) -> Result<()> {
    lab.until_within("the update is over", BOOT_PATIENCE, async || lab.complete("web").await).await?;
    lab.settled("web").await.map(drop)
}

/// With `DROVER_EARLIER_BIN`, that release launches the node.
#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_node_keeps_its_data_and_containers_goes_back_by_itself_and_survives_each_reboot() -> Result<()> {
    let lab = Lab::builder().real_nodes().scheduler().start().await?;
    let launcher = std::env::var_os("DROVER_EARLIER_BIN").map_or_else(|| lab.binary().to_owned(), Into::into);
    let drover = lab.drover().binary(launcher).start().await?;
    let machine = boot(&lab, &lab.real_pool("web", 1).kubelet(OLD).rolling_update(0, 1)).await?;
    drover.stop().await?;
    let (drover, shell) = (lab.drover().start().await?, lab.shell()?);
    let node = async |script: &str| lab.real_nodes().run(machine.instance_id(), script).await;
    lab.cluster.kubectl("annotate md web drover/in-place=all").await?;
    run_broker(&lab, &machine).await?;

    lab.set_kubelet("web", EARLIER_PATCH).await?;
    updated(&lab).await?;
    broker_has_started(&lab, &machine, 2).await?;
    reboot(&lab, &machine, EARLIER_PATCH).await?;

    let container = broker_has_started(&lab, &machine, 3).await?;
    shell
        .expect(&format!("drover upgrade web --kubelet {NEW}"), 0, &["changes 1 node in place", "evicts no pod"])
        .await?;
    assert_eq!(broker_has_started(&lab, &machine, 3).await?, container);
    reboot(&lab, &machine, NEW).await?;

    let (container, files) = (broker_has_started(&lab, &machine, 4).await?, node(FILES).await?);
    lab.edit("web", system_spec(json!({"kubeletConfig": {"imageGCLowThresholdPercent": 99}}))).await?;
    lab.until("the node is switching", async || node("test -e /var/lib/drover/update/paths").await).await?;
    drover.kill().await?;
    lab.until("the node has gone back", async || node("grep -q . /var/lib/drover/update/*.result").await).await?;
    assert_eq!((broker_has_started(&lab, &machine, 4).await?, node(FILES).await?), (container, files.clone()));
    reboot(&lab, &machine, NEW).await?;
    let _drover = lab.drover().start().await?;
    lab.explains("web", &["UpdateFailed", "imageGCLowThresholdPercent"]).await?;
    shell.expect("drover rollout undo web && drover rollout status web", 0, &[]).await?;
    broker_has_started(&lab, &machine, 5).await?;
    assert_eq!(ever_launched(&lab, "web"), 1);

    lab.scale("web", 2).await?;
    updated(&lab).await?;
    let fresh = lab.instances("web").into_iter().find(|it| it.id != machine.instance_id()).unwrap();
    assert_eq!(lab.real_nodes().run(&fresh.id, FILES).await?, files);
    assert!(lab.cluster.list(SECRETS, "app.kubernetes.io/name=drover-update").await?.is_empty());
    lab.finish()
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn ubuntu_with_containerd_2_keeps_its_settings_beside_a_drop_in_and_through_a_cut_update() -> Result<()> {
    let lab = Lab::builder().real_nodes().start().await?;
    let (_drover, nodes, shell) = (lab.drover().start().await?, lab.real_nodes(), lab.shell()?);
    nodes.use_image(&Image::named("testing")?);
    let settings = json!({"pauseImage": "registry.example/pause:1", "containerdConfig": "imports = ['/etc/containerd/conf.d/*.toml']"});
    let pool = lab
        .real_pool("web", 1)
        .kubelet(NEW)
        .provider_spec(json!({"operatingSystem": "ubuntu", "operatingSystemSpec": settings}));
    let machine = boot(&lab, &in_place(pool)).await?;
    let node = async |script: &str| nodes.run(machine.instance_id(), script).await;
    let runtime = &lab.cluster.get(NODES, machine.text("/status/nodeRef/name")).await?["status"]["nodeInfo"];
    assert!(runtime.text("/containerRuntimeVersion").starts_with("containerd://2."), "{runtime}");

    // NVIDIA's GPU Operator adds a file like this to a running node.
    let add_drop_in = "mkdir -p /etc/containerd/conf.d; echo 'version = 3' >/etc/containerd/conf.d/99-nvidia.toml
        systemctl restart containerd";
    node(add_drop_in).await?;
    assert_eq!(run_in_pod(&lab, &machine, "echo runs", json!({})).await?, "runs\n");
    let images = node("ctr -n k8s.io images ls -q").await?;
    assert!(images.contains("registry.example/pause:1") && !images.contains("registry.k8s.io"), "{images}");

    // This kubelet would never confirm its update, so the power fails while the node has the new files.
    let files = node("cat /etc/containerd/config.toml; ls /opt/drover/bin").await?;
    lab.edit("web", system_spec(json!({"runcVersion": "1.4.9", "kubeletConfig": {"cpuManagerPolicy": "wrong"}})))
        .await?;
    lab.until("the node has the new files", async || node("ls /run/drover/*.switched").await).await?;
    reboot(&lab, &machine, NEW).await?;
    lab.explains("web", &["UpdateFailed", "restarted during the update"]).await?;
    assert_eq!(node("cat /etc/containerd/config.toml; ls /opt/drover/bin").await?, files);

    shell.expect("drover rollout undo web && drover upgrade web --containerd 2.3.9 --runc 1.4.9", 0, &[]).await?;
    let running =
        "readlink /proc/$(systemctl show -P MainPID containerd)/exe; cat /opt/drover/installed/{containerd,runc}";
    assert_eq!(node(running).await?, "/opt/drover/bin/containerd\n2.3.9\n1.4.9\n");
    let version = node("runc --version | grep -oE '[0-9]+(\\.[0-9]+){2}' | head -1").await?;
    shell.expect("drover status web -o wide", 0, &[version.trim()]).await?;

    // A download that is missing is named, and changes nothing.
    lab.set_kubelet("web", "1.34.1").await?;
    lab.explains("web", &["UpdateBlocked", "v1.34.1/bin", "404"]).await?;
    lab.set_kubelet("web", NEW).await?;
    updated(&lab).await?;

    // Going back takes the system's own runtime again, and downloads nothing.
    nodes.withhold_downloads(&["/"]);
    shell.expect("drover rollout undo web --to-revision 3 && drover rollout status web", 0, &[]).await?;
    assert_eq!(node("cat /etc/containerd/config.toml; ls /opt/drover/bin").await?, files);
    assert_eq!(ever_launched(&lab, "web"), 1);
    lab.finish()
}
