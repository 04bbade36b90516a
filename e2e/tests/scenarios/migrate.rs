//! `drover migrate`, there and back, in a cluster as KubeOne sets it up.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_e2e::Lab;
use drover_e2e::aws::{CLUSTER_TAG, Fault};
use drover_e2e::cluster::{DEPLOYMENTS, Kind, LEASES, MACHINES, NODES, Object, SECRETS, SETS};
use drover_e2e::drover::Drover;
use drover_e2e::nodes::UserData;
use drover_e2e::pool::Pool;
use drover_e2e::upstream::{Ids, Upstream, Webhook, defaulted};
use serde_json::{Value, json};

use crate::common::{launched, names};
use crate::install::{CONTROLLERS, CRDS};

const PROXY: &str = "http://me:hunter2@proxy.invalid:3128";
const APPLY: &str = "drover migrate --apply --no-wait --accept kubeone,os-profile,initial-taints";
const BACK: &str = "drover migrate --back --apply --no-wait";

#[tokio::test]
async fn a_cluster_moves_to_drover_and_back_with_no_node_replaced() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, upstream) = (lab.shell()?, Upstream::new(&lab));
    let admin = async |script: &str, status: i32, phrases: &[&str]| {
        let ran = shell.expect(script, status, phrases).await?;
        ensure!(!format!("{ran:?}").contains("hunter2"), "{script} shows a password");
        anyhow::Ok(())
    };
    // Upstream's own policy lets it tag anything, and `migrate` uses its credentials.
    let tagging = json!({"Statement": [{"Effect": "Allow", "Action": "ec2:CreateTags", "Resource": "*"}]});
    lab.aws.change_policies(|policies| policies.push(tagging));
    use_upstreams_crds(&lab).await?;
    let metadata = json!({
        "finalizers": ["kubermatic.io/cleanup-operating-system-configs"],
        "annotations": {"k8c.io/operating-system-profile": "hardened"},
    });
    let pool = defaulted(&Pool::new("web", 2)).with(json!({"metadata": metadata}));
    upstream.pool(&pool, &pool, Ids::External).await?;
    let inherited = names(&lab.machines("web").await?);
    install_upstream(&lab).await?;
    let mut webhook = Webhook::register(&lab, "web").await?;

    admin(APPLY, 1, &["drover is not installed"]).await?;
    admin("drover install --image drover:test --cluster-id demo", 0, &["stays stopped"]).await?;
    let report = [
        "adopts 2 instances",
        "machine-controller is still running",
        "--accept kubeone",
        "refuses dynamicWorkers",
        "--upgrade-machine-deployments` does nothing",
        "`kubeone reset` leaves the workers running",
        "a copy of the AWS keys in Secret kube-system/drover-migrated-keys",
        "custom OS profile hardened",
        "-initial-taints of operating-system-manager cannot be carried over",
        "switch off the webhook",
        "cleanup-operating-system-configs",
        "add the cluster tag to 2 instances",
    ];
    admin("drover migrate --apply", 1, &report).await?;
    admin(&APPLY.replace("--apply", ""), 0, &["Run again with --apply"]).await?;
    assert_eq!(replicas(&lab).await?, [0, 1, 1]);
    assert_eq!(lab.aws.count("CreateTags"), 0);

    admin(APPLY, 0, &["drover now manages the Machines"]).await?;
    assert_eq!(replicas(&lab).await?, [2, 0, 0]);
    assert_eq!(lab.cluster.get(DEPLOYMENTS, "web").await?["metadata"]["finalizers"], json!(["foregroundDeletion"]));
    for instance in lab.instances("web") {
        assert!(instance.tag(CLUSTER_TAG) == Some("owned") && instance.parts.len() == 2, "{instance:?}");
        for key in [CLUSTER_TAG, "Machine-UID"] {
            assert!(instance.parts.values().all(|tags| tags.contains_key(key)), "{:?}", instance.parts);
        }
    }
    admin(APPLY, 0, &["Nothing is left to do"]).await?;

    // drover does not depend on KubeOne's Secret, but upstream does.
    let mut keys = lab.cluster.get(SECRETS, "aws").await?;
    lab.cluster.delete(SECRETS, "aws").await?;
    let controller = run_as_deployed(&lab).await?;
    assert_eq!(names(&lab.settled("web").await?), inherited);
    let missing = "operating-system-manager cannot start without AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY";
    admin(BACK, 1, &[missing, "--accept upstream-secret", "--accept webhook", "nothing was changed"]).await?;
    assert_eq!(replicas(&lab).await?, [2, 0, 0]);
    keys["metadata"] = json!({"name": "aws"});
    lab.cluster.create(SECRETS, &keys).await?;
    webhook.serve().await?;
    assert_eq!(lab.aws.count("RunInstances"), 0);
    // A pool that the webhook has never seen, with a field of KubeOne's that drover's sets leave out.
    lab.create(&Pool::new("later", 0).spec(json!({"template": {"metadata": {"namespace": "kube-system"}}}))).await?;
    lab.settled("later").await?;

    // The launch stays open, and drover's own tagging fails throughout.
    let (reply, tagging) =
        (lab.aws.inject("RunInstances", Fault::HoldReply), lab.aws.inject("CreateTags", Fault::Disconnect));
    lab.scale("web", 3).await?;
    let newest = launched(&lab, "web", 3).await?.remove(2);
    the_node_has_upstreams_settings(&lab, UserData::parse(&newest.user_data)?).await?;
    admin(&format!("{BACK} --timeout 1s"), 1, &["was not enough to wait for drover to finish its launches"]).await?;
    reply.lift();
    let machines = lab.settled("web").await?;
    let is_closed = async || {
        ensure!(lab.cluster.list(SECRETS, "drover/secret=launches").await?.is_empty());
        Ok(())
    };
    lab.until("the launch is closed", is_closed).await?;
    controller.stop().await?;
    let outdated = json!({"spec": {"taints": [{"key": "drover/outdated", "effect": "PreferNoSchedule"}]}});
    lab.cluster.patch(NODES, &newest.private_dns_name, outdated).await?;
    admin(BACK, 1, &["cannot set the tag Machine-UID on 1 instance"]).await?;
    assert_eq!(replicas(&lab).await?, [2, 0, 0], "upstream would launch a second instance for that Machine");
    tagging.lift();
    admin(BACK, 0, &["manages the Machines again"]).await?;
    assert_eq!(replicas(&lab).await?, [0, 1, 1]);
    upstream_finds_what_it_needs(&lab).await?;
    upstream_sees_no_change_of_template(&lab, &["web", "later"]).await?;
    admin("drover uninstall", 1, &["leave them to machine-controller"]).await?;

    admin(APPLY, 0, &[]).await?;
    let controller = run_as_deployed(&lab).await?;
    lab.until("the Machines are adopted again", async || {
        let machines = lab.machines("web").await?;
        ensure!(machines.iter().all(|machine| machine.text("/status/instance/id") == machine.instance_id()));
        Ok(())
    })
    .await?;
    assert_eq!(names(&lab.settled("web").await?), names(&machines));
    assert_eq!((lab.aws.instances().len(), lab.cluster.list(SETS, "").await?.len()), (3, 2));
    // The call to STS carries a node's own signature.
    let mut calls = lab.aws.calls().into_iter().filter(|call| call.action != "GetCallerIdentity");
    assert!(calls.all(|call| call.access_key == "upstreams"), "another account was asked");
    controller.stop().await?;

    let kept = ["drover-migrated: it may be the only copy", "drover-migrated-keys: it may be the only copy"];
    admin("drover uninstall --leave-machines", 0, &kept).await?;
    admin("drover install --image drover:test", 0, &["stays stopped"]).await?;
    assert_eq!(replicas(&lab).await?, [0, 0, 0], "it would launch nodes without upstream's settings");
    drop((upstream, webhook));
    lab.finish()
}

#[tokio::test]
async fn it_reports_success_only_once_drover_leads() -> Result<()> {
    let lab = Lab::start().await?;
    let (shell, upstream) = (lab.shell()?, Upstream::new(&lab));
    upstream.install().await?;
    upstream.renew_lease().await?;
    shell.expect("drover install --image drover:test --cluster-id demo", 0, &[]).await?;
    shell.expect("drover migrate --apply --no-wait", 0, &["machine-controller's Lease has expired"]).await?;
    lab.until("drover's pods are ready", async || {
        let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        for pod in lab.cluster.list(Kind("/api/v1/namespaces/kube-system/pods"), "").await? {
            lab.cluster.kubectl(&format!("patch pod {} --subresource=status --patch={ready}", pod.name())).await?;
        }
        ensure!(lab.cluster.get(CONTROLLERS, "drover").await?.count("/status/availableReplicas") == 1);
        Ok(())
    })
    .await?;
    upstream.renew_lease().await?;
    let _drover = lab.drover().start().await?;

    let said = ["drover has not become the leader after 1s: machine-controller-1 holds the Lease"];
    shell.expect("drover migrate --apply --timeout 1s", 1, &said).await?;
    shell.expect("drover migrate --apply", 0, &["drover now manages the Machines"]).await?;
    let lease = lab.cluster.get(LEASES, "machine-controller").await?;
    assert!(lease.text("/spec/holderIdentity").starts_with("drover_"), "{lease}");
    drop(upstream);
    lab.finish()
}

/// Of drover, machine-controller and, if it is there, operating-system-manager.
pub async fn replicas(lab: &Lab) -> Result<Vec<u64>> {
    Ok(lab.cluster.list(CONTROLLERS, "").await?.iter().map(|it| it.count("/spec/replicas")).collect())
}

async fn use_upstreams_crds(lab: &Lab) -> Result<()> {
    for definition in lab.cluster.list(CRDS, "").await? {
        let mut version = definition["spec"]["versions"][0].clone();
        version["schema"] =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        lab.cluster.patch(CRDS, definition.name(), json!({"spec": {"versions": [version]}})).await?;
    }
    Ok(())
}

async fn install_upstream(lab: &Lab) -> Result<()> {
    let cluster = &lab.cluster;
    let keys = json!({"AWS_ACCESS_KEY_ID": "upstreams", "AWS_SECRET_ACCESS_KEY": "hunter2"});
    cluster.create(SECRETS, &json!({"metadata": {"name": "aws"}, "stringData": keys})).await?;
    let logins = json!({"registry.invalid": r#"{"username": "me", "password": "hunter2"}"#});
    cluster.create(SECRETS, &json!({"metadata": {"name": "logins"}, "stringData": logins})).await?;
    let bundle = json!({"metadata": {"name": "ca-bundle"}, "data": {"ca.pem": cluster.endpoint.ca}});
    cluster.create(Kind("/api/v1/namespaces/kube-system/configmaps"), &bundle).await?;

    let key = |name| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": "aws", "key": name}}});
    let proxy = [json!({"name": "HTTPS_PROXY", "value": PROXY}), json!({"name": "NO_PROXY", "value": "127.0.0.1"})];
    let env = json!([key("AWS_ACCESS_KEY_ID"), key("AWS_SECRET_ACCESS_KEY"), proxy[0], proxy[1]]);
    let controller = json!(["-worker-count=5", "-cluster-dns=10.10.10.10", "-join-cluster-timeout=15m"]);
    let manager = json!([
        "-namespace=kube-system",
        "-cluster-dns=169.254.20.10",
        "-pause-image=registry.invalid/pause:3.10",
        "-node-containerd-registry-mirrors=docker.io=https://hub.invalid",
        "-node-containerd-registry-mirrors=quay.io=https://quay.invalid",
        "-node-registry-credentials-secret=kube-system/logins",
        format!("-node-http-proxy={PROXY}"),
        "-host-ca-bundle=/etc/bundle/ca.pem",
        "-initial-taints=new=yes:NoSchedule",
    ]);
    for (name, args) in [("machine-controller", controller), ("operating-system-manager", manager)] {
        let mounts = [json!({"name": "ca", "mountPath": "/etc/bundle"})];
        let container = json!({"name": name, "image": name, "args": args, "env": env, "volumeMounts": mounts});
        let pod = json!({"containers": [container], "volumes": [{"name": "ca", "configMap": {"name": "ca-bundle"}}]});
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
        let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
        let metadata = json!({"name": name, "labels": {"kubeone.io/addon": name}});
        cluster.create(CONTROLLERS, &json!({"metadata": metadata, "spec": spec})).await?;
    }
    Ok(())
}

/// Runs drover with the flags, variables and files that its Deployment would give a Pod.
async fn run_as_deployed(lab: &Lab) -> Result<Drover> {
    let deployment = lab.cluster.get(CONTROLLERS, "drover").await?;
    assert!(!deployment.to_string().contains("hunter2"), "the Deployment holds a password");
    let pod = &deployment["spec"]["template"]["spec"];
    let entry = async |secret: &str, key: &str| -> Result<String> {
        let secret = lab.cluster.get(SECRETS, secret).await?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().context("no such key")?)?)?)
    };
    let mut drover = lab.drover().cluster_id(None);
    for variable in pod.items("/containers/0/env") {
        let reference = &variable["valueFrom"]["secretKeyRef"];
        drover = drover.env(variable.text("/name"), &entry(reference.text("/name"), reference.text("/key")).await?);
    }
    let folder = format!("{}/", pod.text("/containers/0/volumeMounts/0/mountPath"));
    for flag in pod.items("/containers/0/args").iter().filter_map(Value::as_str) {
        if let Some((flag, file)) = flag.split_once(&folder) {
            let content = entry(pod.text("/volumes/0/secret/secretName"), file).await?;
            drover = drover.flag(format!("{flag}{}", lab.write(file, content)?.display()));
        } else if flag != "run" && !flag.contains("-address=") {
            drover = drover.flag(flag);
        }
    }
    drover.start().await
}

async fn the_node_has_upstreams_settings(lab: &Lab, mut user_data: UserData) -> Result<()> {
    let login = BASE64_STANDARD.encode("me:hunter2");
    assert!(!user_data.mentions("hunter2") && !user_data.mentions(&login));
    let token = user_data.token()?;
    let (id, _) = token.split_once('.').context("not a bootstrap token")?;
    user_data.add_withheld_files(&lab.cluster.get(SECRETS, &format!("bootstrap-token-{id}")).await?)?;
    assert_eq!(user_data.kubelet_config()?["clusterDNS"], json!(["169.254.20.10"]));
    assert!(user_data.file("/etc/drover/proxy.env")?.contains(PROXY));
    assert_eq!(user_data.file("/etc/drover/extra-ca.pem")?, lab.cluster.endpoint.ca);
    for text in ["registry.invalid/pause:3.10", "https://hub.invalid", "https://quay.invalid", &login] {
        assert!(user_data.mentions(text), "no file has {text}");
    }
    Ok(())
}

async fn upstream_finds_what_it_needs(lab: &Lab) -> Result<()> {
    for machine in lab.cluster.list(MACHINES, "").await? {
        let metadata = &machine["metadata"];
        assert_eq!(lab.aws.instance(machine.instance_id())?.tag("Machine-UID"), metadata["uid"].as_str());
        assert_eq!(metadata["finalizers"], json!(["machine-delete-finalizer", "machine-node-delete-finalizer"]));
        assert!(metadata["labels"]["machine-template-hash"].is_string());
        assert!(metadata["annotations"]["drover/managed"].is_null());
        let node = lab.cluster.get(NODES, machine.text("/status/nodeRef/name")).await?;
        assert_eq!(node["metadata"]["labels"]["machine-controller/owned-by"], metadata["uid"]);
        assert!(!node["spec"]["taints"].to_string().contains("drover/outdated"));
    }
    Ok(())
}

/// Compares the templates as upstream does, after the write with which operating-system-manager restores its finalizer.
pub async fn upstream_sees_no_change_of_template(lab: &Lab, pools: &[&str]) -> Result<()> {
    for pool in pools {
        let write = async || {
            let unset = json!({"spec": {"progressDeadlineSeconds": null}});
            let deployment = lab.cluster.patch(DEPLOYMENTS, pool, unset).await?;
            ensure!(deployment["spec"]["progressDeadlineSeconds"] == 600);
            Ok(deployment)
        };
        let deployment = lab.until("the webhook is called", write).await?;
        let mut equal = Vec::new();
        for mut set in lab.sets(pool).await? {
            let template = &mut set["spec"]["template"];
            template["metadata"]["labels"].as_object_mut().context("no labels")?.remove("machine-template-hash");
            if *template == deployment["spec"]["template"] {
                equal.push(set.count("/spec/replicas"));
            }
        }
        assert_eq!(equal, [deployment.count("/spec/replicas")], "the replicas of the sets that equal {pool}");
    }
    Ok(())
}
