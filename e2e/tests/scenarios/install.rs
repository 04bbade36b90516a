//! `drover install` and `drover uninstall`, the kustomize base and the image.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::body::Bytes;
use axum::routing::get;
use drover_e2e::aws::CONTROLLER_KEY;
use drover_e2e::cluster::{DEPLOYMENTS, Kind, LEASES, NODES, Object, SECRETS};
use drover_e2e::nodes::BRIDGE;
use drover_e2e::pool::Pool;
use drover_e2e::shell::Shell;
use drover_e2e::{Lab, tools};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::real_nodes::BOOT_PATIENCE;

pub const CONTROLLERS: Kind = Kind("/apis/apps/v1/namespaces/kube-system/deployments");
pub const CRDS: Kind = Kind("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");

async fn create_keys(lab: &Lab) -> Result<Value> {
    let keys = json!({"AWS_ACCESS_KEY_ID": "from-the-secret", "AWS_SECRET_ACCESS_KEY": "not-a-secret"});
    lab.cluster.create(SECRETS, &json!({"metadata": {"name": "aws"}, "stringData": keys})).await
}

/// The objects of the kustomize base that exist.
async fn present(lab: &Lab) -> Result<Vec<String>> {
    let get = format!("get --ignore-not-found -o name -k {}", tools::checkout().join("manifests").display());
    Ok(lab.cluster.kubectl(&get).await?.lines().map(String::from).collect())
}

#[tokio::test]
async fn it_installs_upgrades_and_uninstalls() -> Result<()> {
    const INSTALL: &str = "drover install --image drover:1 --cluster-id demo --credentials-secret aws --no-wait";
    let lab = Lab::builder().scheduler().start().await?;
    let shell = lab.shell()?;
    shell.expect("drover uninstall", 0, &["drover is uninstalled"]).await?;
    lab.until("the lab's own CRDs and RBAC are gone", async || {
        ensure!(present(&lab).await?.is_empty());
        Ok(())
    })
    .await?;

    shell.expect("drover install", 1, &["--image"]).await?;
    shell.expect(INSTALL, 1, &["Secret kube-system/aws does not exist"]).await?;
    create_keys(&lab).await?;
    shell.expect(&format!("{INSTALL} -- --launch-batch-size=0"), 1, &["--launch-batch-size"]).await?;
    let with_password = format!("{INSTALL} -- -node-http-proxy http://me:hunter2@proxy.invalid");
    assert!(!shell.expect(&with_password, 1, &["DROVER_NODE_HTTP_PROXY"]).await?.stderr.contains("hunter2"));
    shell.expect(&format!("{INSTALL} --dry-run"), 0, &["would create Deployment"]).await?;
    assert_eq!(present(&lab).await?, [""; 0]);

    let count = async |verb: &str| anyhow::Ok(shell.expect(INSTALL, 0, &[]).await?.stdout.matches(verb).count());
    let base = format!("kustomize {}", tools::checkout().join("manifests").display());
    let in_base = lab.cluster.kubectl(&base).await?.lines().filter(|line| line.starts_with("kind:")).count();
    assert_eq!([count("created ").await?, present(&lab).await?.len(), count("unchanged ").await?], [in_base; 3]);
    let spec = lab.cluster.get(CONTROLLERS, "drover").await?["spec"].take();
    let pod = &spec["template"]["spec"];
    assert!(spec["replicas"] == 2 && pod["securityContext"]["runAsNonRoot"] == true, "{spec}");
    assert_eq!(pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
    let wait = async || shell.expect("drover install --timeout 0s", 1, &["Unschedulable"]).await;
    lab.until("a wait says why the pods do not start", wait).await?;

    an_upgrade_keeps_the_admins_edits(&lab, &shell).await?;
    uninstalling_spares_machines(&lab, &shell).await?;

    lab.cluster.kubectl(&base.replace("kustomize", "apply -k")).await?;
    assert_eq!(present(&lab).await?.len(), in_base);
    assert_eq!(count("created ").await?, 0);

    let policies = "--runtime-config=admissionregistration.k8s.io/v1/validatingadmissionpolicies=false";
    let off = [policies, "--runtime-config=policy/v1=false", "--disable-admission-plugins=ValidatingAdmissionPolicy"];
    lab.cluster.stop_api_server().await?;
    lab.cluster.start_api_server_with(&off).await?;
    shell.expect(INSTALL, 1, &["does not offer PodDisruptionBudget in policy/v1;"]).await?;
    lab.cluster.stop_api_server().await?;
    lab.cluster.start_api_server_with(&[off[0], off[2]]).await?;
    assert_eq!(count("skipped ").await?, 6);
    lab.finish()
}

async fn an_upgrade_keeps_the_admins_edits(lab: &Lab, shell: &Shell<'_>) -> Result<()> {
    // As if an earlier version had shipped another DNS policy and memory limit.
    let installed = lab.cluster.get(CONTROLLERS, "drover").await?;
    let record = installed.text("/metadata/annotations/drover~1installed");
    let earlier = record.replace(r#""Default""#, r#""ClusterFirst""#).replace("512Mi", "256Mi");
    let edits = json!({
        "metadata": {"annotations": {"drover/installed": earlier}},
        "spec": {"replicas": 3, "template": {"spec": {"dnsPolicy": "ClusterFirst"}}},
    });
    lab.cluster.patch(CONTROLLERS, "drover", edits).await?;
    lab.cluster.kubectl("set resources deployment/drover --limits=memory=1Gi").await?;

    lab.cluster.kubectl("set subject clusterrolebinding drover --serviceaccount=kube-system:mine").await?;
    lab.cluster.kubectl("delete clusterrolebinding drover:pools").await?;

    let kept = "kept your spec.template.spec.containers[drover].resources.limits.memory";
    shell.expect("drover install --image drover:2 --no-wait -- --launch-batch-size=7", 0, &[kept]).await?;
    shell.expect("kubectl auth can-i list machines --as system:serviceaccount:kube-system:mine", 0, &[]).await?;
    let upgraded = lab.cluster.get(CONTROLLERS, "drover").await?;
    let pod = &upgraded["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!([pod.text("/dnsPolicy"), container.text("/image")], ["Default", "drover:2"]);
    assert_eq!((upgraded.count("/spec/replicas"), container.text("/resources/limits/memory")), (3, "1Gi"));
    assert!(container.items("/args").ends_with(&[json!("--cluster-id=demo"), json!("--launch-batch-size=7")]));
    assert_eq!(container.text("/env/0/valueFrom/secretKeyRef/name"), "aws");

    shell.expect("drover install --no-wait --role-arn arn:aws:iam::123456789012:role/drover", 0, &[]).await?;
    let pod = lab.cluster.get(CONTROLLERS, "drover").await?["spec"]["template"]["spec"].take();
    assert_eq!(pod.text("/containers/0/env/0/name"), "AWS_ROLE_ARN");
    assert_eq!(pod.text("/volumes/0/projected/sources/0/serviceAccountToken/audience"), "sts.amazonaws.com");
    assert!(pod["hostNetwork"].is_null());

    lab.cluster.kubectl("scale deployment/drover --replicas=2").await?;
    shell.expect("drover install --no-wait --instance-profile", 0, &["runs on the host's network"]).await?;
    let spec = lab.cluster.get(CONTROLLERS, "drover").await?["spec"].take();
    assert!(spec["template"]["spec"]["hostNetwork"] == true && spec["replicas"] == 1, "{spec}");
    assert_eq!(spec["strategy"]["rollingUpdate"], json!({"maxSurge": 0, "maxUnavailable": 1}));
    assert!(!shell.expect("drover install --no-wait", 0, &[]).await?.stdout.contains("updated"));

    let name = r#"[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "-name=blue"}]"#;
    let upgrade = format!("kubectl patch deployment drover --type=json -p '{name}' && drover install --no-wait");
    shell.expect(&upgrade, 1, &["has the flag -name, which is refused"]).await?;
    Ok(())
}

async fn uninstalling_spares_machines(lab: &Lab, shell: &Shell<'_>) -> Result<()> {
    let before = present(lab).await?;
    lab.cluster.apply(&Pool::new("lone", 1).lone_machine().to_string()).await?;
    shell.expect("drover uninstall", 1, &["1 Machine (kube-system/lone)"]).await?;
    shell.expect("drover uninstall --leave-machines --dry-run", 0, &["would delete Deployment"]).await?;
    assert_eq!(present(lab).await?, before);

    shell.expect("drover uninstall --leave-machines", 0, &["nothing manages them"]).await?;
    let left = present(lab).await?;
    let is_needed = |name: &String| {
        [".cluster.k8s.io", "node-certificate-renewal", "/drover-authors", "/drover:author"]
            .iter()
            .any(|it| name.ends_with(it))
    };
    assert!(left.len() == 7 && left.iter().all(is_needed), "{left:?}");
    lab.cluster.kubectl("delete machine lone").await.map(drop)
}

pub fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&said));
    Ok(())
}

#[tokio::test]
#[ignore = "needs root and hack/node-image"]
async fn it_runs_from_its_image_as_a_pod_and_launches_a_node() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let archive = scratch.path().join("image.tar");
    let mut build = Command::new(tools::checkout().join("hack/image"));
    succeed(build.args(["--tag=drover:test", "--binary"]).arg(tools::drover_binary()?).arg("--output").arg(&archive))?;

    let lab = Lab::builder().real_nodes().scheduler().start().await?;
    let midwife = lab.drover().start().await?;
    lab.create(&lab.real_pool("first", 1)).await?;
    lab.until_within("the first node has booted", BOOT_PATIENCE, async || lab.complete("first").await).await?;
    midwife.stop().await?;
    let host = lab.instances("first").remove(0);
    let (image_url, aws_url) = serve_on_bridge(&lab, std::fs::read(archive)?.into()).await?;
    let prepare = format!(
        r#"curl -fsS {image_url} | /opt/drover/bin/ctr -n k8s.io images import -
           sed -i 's/"type":"bridge"/&,"isDefaultGateway":true/' /etc/cni/net.d/10-lab.conflist"#
    );
    lab.real_nodes().run(&host.id, &prepare).await?;
    succeed(Command::new("ip").args(["route", "add", "10.244.0.0/24", "via", &host.private_address]))?;

    create_keys(&lab).await?;
    let mirror = format!("--node-download-mirror={}", lab.real_nodes().mirror_url());
    let install = "drover install --image drover:test --cluster-id demo --credentials-secret aws --no-wait --";
    let shell = lab.shell()?;
    shell.expect(&format!("{install} {mirror}"), 0, &[]).await?;
    // The lab has no kube-proxy and its own AWS. No pod starts before this, as no Node has the role yet.
    let port = lab.cluster.endpoint.server.rsplit(':').next().context("no port")?;
    let server = format!("KUBERNETES_SERVICE_HOST={BRIDGE} KUBERNETES_SERVICE_PORT={port}");
    let aws = format!("AWS_ENDPOINT_URL={aws_url} AWS_EC2_METADATA_DISABLED=true");
    lab.cluster.kubectl("scale deployment/drover --replicas=0").await?;
    lab.cluster.kubectl(&format!("set env deployment/drover {server} {aws}")).await?;
    lab.until("the first pods are gone", async || {
        ensure!(lab.cluster.kubectl("get pods -o name").await?.is_empty());
        Ok(())
    })
    .await?;
    lab.cluster.kubectl("scale deployment/drover --replicas=2").await?;
    let role = "node-role.kubernetes.io/control-plane";
    let control_plane =
        json!({"metadata": {"labels": {role: ""}}, "spec": {"taints": [{"key": role, "effect": "NoSchedule"}]}});
    lab.cluster.patch(NODES, &host.private_dns_name, control_plane).await?;
    let wait = async || shell.expect("drover install --timeout 20s", 0, &["drover is ready"]).await;
    lab.until_within("the pods are ready", BOOT_PATIENCE, wait).await?;

    lab.create(&lab.real_pool("second", 1)).await?;
    lab.until_within("the second node has booted", BOOT_PATIENCE, async || lab.complete("second").await).await?;
    lab.settled("second").await?;
    let launches = lab.aws.calls().into_iter().filter(|call| call.action == "RunInstances");
    let mut keys: Vec<_> = launches.map(|call| call.access_key).collect();
    keys.dedup();
    assert_eq!(keys, [CONTROLLER_KEY, "from-the-secret"]);
    let leader = lab.cluster.get(LEASES, "machine-controller").await?;
    assert!(leader.text("/spec/holderIdentity").starts_with("drover_drover-"), "{leader}");
    assert!(lab.cluster.drover_writes()?.iter().any(|call| call.uri.contains("machinedeployments/second/status")));

    lab.cluster.patch(DEPLOYMENTS, "second", json!({"metadata": {"annotations": {"drover/protect": "true"}}})).await?;
    assert!(lab.cluster.delete(DEPLOYMENTS, "second").await.is_err(), "the install protects no pool");

    // On the host's network, the only control-plane node has room for one pod, also during an update.
    shell.expect("drover install --instance-profile --timeout 100s", 0, &["drover is ready"]).await?;
    shell.expect("drover install --timeout 100s -- --log-debug", 0, &["drover is ready"]).await?;
    let metrics = "curl -fsS 127.0.0.1:18080/metrics";
    lab.real_nodes()
        .run(&host.id, &format!("{metrics} && ! {}", metrics.replace("127.0.0.1", &host.private_address)))
        .await?;
    lab.finish()
}

/// Lets a node fetch the image, and a pod reach the mock AWS. Returns both URLs.
async fn serve_on_bridge(lab: &Lab, image: Bytes) -> Result<(String, String)> {
    let (files, relay) = (TcpListener::bind((BRIDGE, 0)).await?, TcpListener::bind((BRIDGE, 0)).await?);
    let urls = (format!("http://{}/", files.local_addr()?), format!("http://{}", relay.local_addr()?));
    tokio::spawn(axum::serve(files, Router::new().route("/", get(image))).into_future());
    let aws = lab.aws.url().trim_start_matches("http://").to_owned();
    tokio::spawn(async move {
        while let (Ok((mut pod, _)), Ok(mut mock)) = (relay.accept().await, TcpStream::connect(&aws).await) {
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut pod, &mut mock).await });
        }
    });
    Ok(urls)
}
