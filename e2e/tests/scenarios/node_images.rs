//! Real nodes from other images than the usual one, and with other ways to their downloads.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::{NODES, Object, PODS};
use drover_e2e::nodes::{Image, Proxy, UserData};
use drover_e2e::pool::Pool;
use serde_json::{Value, json};

use crate::common::{NEW, OLD};
use crate::real_nodes::BOOT_PATIENCE;

/// Creates a pool of one node, and returns its Machine once the node's setup has ended.
pub async fn boot(lab: &Lab, pool: &Pool) -> Result<Value> {
    let name = pool.deployment().name().to_owned();
    lab.create(pool).await?;
    lab.until_within(&format!("{name} has booted"), BOOT_PATIENCE, async || lab.complete(&name).await).await?;
    let machine = lab.settled(&name).await?.remove(0);
    let has_ended = async || lab.real_nodes().run(machine.instance_id(), "test -e /var/lib/drover/readiness").await;
    lab.until("the setup has ended", has_ended).await?;
    Ok(machine)
}

/// Runs a command in a new pod on the Machine's node, and returns what it printed.
pub async fn run_in_pod(lab: &Lab, machine: &Value, command: &str, more: Value) -> Result<String> {
    let container =
        json!({"name": "app", "image": format!("{}/app:1", Proxy::REGISTRY), "command": ["sh", "-c", command]});
    let node = machine.text("/status/nodeRef/name");
    let mut spec = json!({"nodeName": node, "restartPolicy": "Never", "containers": [container]});
    json_patch::merge(&mut spec, &more);
    let pod = json!({"metadata": {"name": machine.name()}, "spec": spec});
    lab.until("the pod is accepted", async || lab.cluster.create(PODS, &pod).await).await?;
    lab.until("the pod has run", async || {
        let status = &lab.cluster.get(PODS, machine.name()).await?["status"];
        ensure!(status["phase"] == "Succeeded", "{status}");
        lab.cluster.kubectl(&format!("logs --namespace=default {}", machine.name())).await
    })
    .await
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_prepared_image_downloads_only_what_differs_and_an_image_of_a_node_gets_its_own_identity() -> Result<()> {
    let lab = Lab::builder().real_nodes().start().await?;
    let (_drover, nodes) = (lab.drover().start().await?, lab.real_nodes());
    let pool = |name, kubelet| lab.real_pool(name, 1).kubelet(kubelet);
    nodes.use_image(&lab.prepare_image(&pool("prepared", NEW)).await?);

    nodes.take_requested_downloads();
    nodes.withhold_downloads(&["/"]);
    let commands = json!({"operatingSystemSpec": {"preJoinCommands": ["true", "echo $NODE_NAME >>/root/names"]}});
    let source = boot(&lab, &pool("prepared", NEW).provider_spec(commands)).await?;
    assert_eq!(nodes.take_requested_downloads(), [""; 0]);
    assert_eq!(run_in_pod(&lab, &source, "echo prepared", json!({})).await?, "prepared\n");

    nodes.use_image(&nodes.create_image(source.instance_id()).await?);
    nodes.withhold_downloads(&[]);
    let commands = json!({"operatingSystemSpec": {"preJoinCommands": ["echo copy >>/root/names"]}});
    let copy = boot(&lab, &pool("copy", OLD).provider_spec(commands)).await?;
    let downloads = nodes.take_requested_downloads();
    assert!(downloads.len() == 2 && downloads.iter().all(|path| path.contains(OLD)), "{downloads:?}");
    let [source_name, copy_name] = [&source, &copy].map(|machine| machine.text("/status/nodeRef/name"));
    let subject = "openssl x509 -noout -subject -in /var/lib/kubelet/pki/kubelet-client-current.pem";
    assert!(nodes.run(copy.instance_id(), subject).await?.contains(copy_name));
    assert_eq!(nodes.run(copy.instance_id(), "cat /root/names").await?, format!("{source_name}\ncopy\n"));
    // Had the copy's kubelet started as the source, that Node would report the copy's version.
    lab.settled("prepared").await?;
    assert_eq!(run_in_pod(&lab, &copy, "echo copy", json!({})).await?, "copy\n");
    lab.finish()
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn debian_13_runs_the_downloaded_runtime_with_the_pools_own_settings() -> Result<()> {
    let lab = Lab::builder().real_nodes().start().await?;
    let (_drover, nodes) = (lab.drover().flag("--node-default-runc-version=1.4.9").start().await?, lab.real_nodes());
    nodes.use_image(&Image::named("trixie")?);
    let runtime = r#"
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
        runtime_type = "io.containerd.runc.v2"
        options = {BinaryName = "/usr/local/bin/nvidia-container-runtime", SystemdCgroup = true}"#;
    let baked_in = r#"printf '#!/bin/sh\ntouch /root/runtime-ran\nexec runc "$@"\n' >/tmp/runtime
        install /tmp/runtime /usr/local/bin/nvidia-container-runtime"#;
    let settings = json!({"operatingSystemSpec": {
        "containerdVersion": "2.3.9", "containerdConfig": runtime, "preJoinCommands": [baked_in],
        "kubeletConfig": {"clusterDomain": "corp.example"}, "maxPods": "auto", "reservedResources": "auto",
    }});
    let machine = boot(&lab, &lab.real_pool("web", 1).kubelet(NEW).provider_spec(settings)).await?;

    let downloads = nodes.take_requested_downloads().join(" ");
    assert!(downloads.contains("/containerd-static-2.3.9-") && downloads.contains("/v1.4.9/runc."), "{downloads}");
    assert!(!downloads.contains("/containerd_"), "{downloads}");
    let status = &lab.cluster.get(NODES, machine.text("/status/nodeRef/name")).await?["status"];
    assert!(status.text("/nodeInfo/osImage").contains("13"), "{status}");
    assert_eq!(status["allocatable"]["pods"], "17");
    let cores: u64 = status.text("/capacity/cpu").parse()?;
    assert_eq!(status["allocatable"]["cpu"], format!("{}m", 1000 * cores - 70));

    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "gpu"}, "handler": "nvidia"});
    lab.cluster.apply(&class.to_string()).await?;
    let resolver = run_in_pod(&lab, &machine, "cat /etc/resolv.conf", json!({"runtimeClassName": "gpu"})).await?;
    assert!(resolver.contains("default.svc.corp.example"), "{resolver}");
    let checks = "test -e /root/runtime-ran; test -z \"$(ss -Hlntu sport = :111)\"
        readlink /proc/$(systemctl show -P MainPID containerd)/exe";
    assert_eq!(nodes.run(machine.instance_id(), checks).await?, "/opt/drover/bin/containerd\n");
    lab.finish()
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn a_node_downloads_and_pulls_through_a_proxy_with_its_own_ca_from_a_registry_that_needs_a_login() -> Result<()> {
    let lab = Lab::builder().real_nodes().start().await?;
    let _drover = lab.drover().without_download_mirror().start().await?;
    let proxy = lab.real_nodes().start_proxy().await?;
    let [username, password] = Proxy::REGISTRY_LOGIN;
    let logins = json!({"auths": {Proxy::REGISTRY: {"username": username, "password": password}}});
    let settings = json!({"operatingSystem": "debian", "operatingSystemSpec": {
        "httpProxy": proxy.url, "caCertificates": proxy.ca_pem, "registryCredentials": logins.to_string(),
        "pauseImage": format!("{}/pause:1", Proxy::REGISTRY),
    }});
    let machine = boot(&lab, &Pool::new("web", 1).provider_spec(settings)).await?;
    assert_eq!(run_in_pod(&lab, &machine, "echo proxied", json!({})).await?, "proxied\n");
    for start in ["dl.k8s.io/", "github.com/containerd/", "registry.invalid/v2/pause/", "registry.invalid/v2/app/"] {
        assert!(proxy.has_served(start), "{start}");
    }

    let user_data = UserData::parse(&lab.aws.instance(machine.instance_id())?.user_data)?;
    assert!(!user_data.mentions("proxy-password") && user_data.file("/etc/drover/registry.json").is_err());
    let labels = "--node-labels=drover/capacity-type=on-demand,drover/pool=web,";
    assert!(user_data.file("/etc/systemd/system/kubelet.service")?.contains(labels));

    let service =
        lab.cluster.kubectl("get service kubernetes --namespace=default -o jsonpath={.spec.clusterIP}").await?;
    let direct = "grep -z ^NO_PROXY= /proc/$(systemctl show -P MainPID containerd)/environ | tr ',\\0' '\\n\\n'";
    assert!(lab.real_nodes().run(machine.instance_id(), direct).await?.lines().any(|entry| entry == service));
    let console = std::fs::read_to_string(lab.aws.console_file(machine.instance_id()))?;
    assert!(console.contains("drover: ok download") && !console.contains("proxy-password"), "{console}");
    lab.finish()
}
