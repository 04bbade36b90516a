//! What `hack/demo` runs: five workers join, the pool grows, and its kubelet is upgraded.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use drover_e2e::aws::{ACCESS_KEY, CLUSTER_ID, REGION};
use drover_e2e::cluster::{DEPLOYMENTS, NODES, Object};
use drover_e2e::drover::Drover;
use drover_e2e::{Lab, tools};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

const POOL: &str = "workers";
const EXAMPLE: &str = "manifests/examples/workers.yaml";
const UPGRADE: &str = "1.34.3";
const BAD_UPGRADE: &str = "1.34.2";
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Parser)]
struct Options {
    #[arg(long)]
    keep: bool,
    #[arg(long)]
    real_nodes: bool,
    #[arg(long, conflicts_with = "real_nodes")]
    adopt: bool,
    #[arg(long, conflicts_with = "real_nodes")]
    eks: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    println!("\nStarting etcd, an API server, a controller manager and a mock AWS.");
    let builder = Lab::builder().scheduler();
    let builder = if options.eks { builder.eks() } else { builder };
    let lab = if options.real_nodes { builder.real_nodes() } else { builder }.start().await?;
    if !options.real_nodes {
        lab.light_nodes().set(|nodes| nodes.boot_time = Duration::from_millis(500));
    }
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        result = show(&lab, &options) => result?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    lab.close();
    println!("\nThe lab is gone.");
    Ok(())
}

async fn show(lab: &Lab, options: &Options) -> Result<()> {
    let drover = lab.drover().start().await?;
    if options.adopt {
        lab.launch_group("legacy", 3, json!({})).await?;
        kubectl(lab, "get nodes --label-columns=pool").await?;
    }
    if options.adopt || options.eks {
        explain_access(lab, &drover, options)?;
        return std::future::pending().await;
    }

    println!("\n1. Launch five workers\n$ kubectl apply -f {EXAMPLE}");
    let mut example: Value = serde_saphyr::from_str(&std::fs::read_to_string(tools::checkout().join(EXAMPLE))?)?;
    if options.real_nodes {
        println!("  (with operatingSystem: debian, which the node image is, and the lab as its registry)");
        let provider = &mut example["spec"]["template"]["spec"]["providerSpec"]["value"];
        provider["operatingSystem"] = "debian".into();
        provider["operatingSystemSpec"]["registryMirrors"] = json!([format!("*={}", lab.real_nodes().mirror_url())]);
    }
    lab.cluster.apply(&example.to_string()).await?;
    follow(lab).await?;
    kubectl(lab, "get machines").await?;

    println!("\n2. Scale up");
    kubectl(lab, &format!("scale md/{POOL} --replicas=7")).await?;
    follow(lab).await?;

    println!("\n3. Upgrade the kubelet to {UPGRADE}");
    kubectl(lab, &set_kubelet(UPGRADE)).await?;
    follow(lab).await?;
    kubectl(lab, "get machinedeployments,machinesets,nodes").await?;

    // A real node runs its pods for real, so only a light one can be made to crash them.
    if !options.real_nodes {
        catch_a_bad_rollout(lab).await?;
    }

    let (launched, calls) = (lab.aws.instances().len(), lab.aws.count("RunInstances"));
    println!("\ndrover launched {launched} instances in {calls} RunInstances calls.");
    if options.keep {
        explain_access(lab, &drover, options)?;
        std::future::pending().await
    }
    Ok(())
}

async fn catch_a_bad_rollout(lab: &Lab) -> Result<()> {
    println!("\n4. Roll out kubelet {BAD_UPGRADE}, on which the application crashes in this demo");
    lab.light_nodes().set(|nodes| nodes.crashing = Some((BAD_UPGRADE, "shop")));
    kubectl(lab, "create deployment shop --image=registry.invalid/shop:1 --replicas=14").await?;
    let is_serving = async || {
        let ready = lab.cluster.kubectl("get deployment/shop --output=jsonpath={.status.readyReplicas}").await?;
        ensure!(ready == "14", "{ready} pods are Ready");
        Ok(())
    };
    lab.until("the application runs", is_serving).await?;
    kubectl(lab, &format!("annotate md/{POOL} --overwrite drover/health-gate=5s")).await?;
    kubectl(lab, &set_kubelet(BAD_UPGRADE)).await?;
    lab.explains(POOL, &["WorkloadUnhealthy", "halted"]).await?;
    lab.until("the application has recovered", is_serving).await?;
    println!("  {}", lab.cluster.get(DEPLOYMENTS, POOL).await?.condition("Progressing")?.text("/message"));
    kubectl(lab, "get deployment/shop").await?;
    kubectl(lab, "get nodes").await?;

    println!("\n5. Go back, which keeps every old node");
    kubectl(lab, &set_kubelet(UPGRADE)).await?;
    follow(lab).await
}

fn set_kubelet(version: &str) -> String {
    let patch = json!({"spec": {"template": {"spec": {"versions": {"kubelet": version}}}}});
    format!("patch md/{POOL} --type=merge --patch={patch}")
}

async fn kubectl(lab: &Lab, arguments: &str) -> Result<()> {
    let quoted = |word: &str| match word.split_once('=') {
        Some((flag, value)) if value.starts_with('{') => format!("{flag}='{value}'"),
        _ => word.to_owned(),
    };
    println!("$ kubectl -n kube-system {}", arguments.split(' ').map(quoted).collect::<Vec<_>>().join(" "));
    print!("{}", lab.cluster.kubectl(arguments).await?);
    Ok(())
}

/// Shows the pool's progress, in drover's own words, until it is complete.
async fn follow(lab: &Lab) -> Result<()> {
    let style = ProgressStyle::with_template("  {elapsed:>3} {bar:20.green} {pos}/{len} {wide_msg}")?;
    let (bar, start) = (ProgressBar::new(0).with_style(style), Instant::now());
    let mut shown = None;
    let complete = async || {
        let pool = lab.cluster.get(DEPLOYMENTS, POOL).await?;
        let current = pool["status"]["observedGeneration"] == pool["metadata"]["generation"];
        ensure!(current, "drover has not seen the change");
        let version = format!("v{}", pool.text("/spec/template/spec/versions/kubelet"));
        let nodes = lab.cluster.list(NODES, "").await?;
        let done = nodes.iter().filter(|n| n.is("Ready") && n.text("/status/nodeInfo/kubeletVersion") == version);
        let (done, wanted) = (done.count() as u64, pool.count("/spec/replicas"));
        let message = pool.condition("Progressing")?.text("/message").to_owned();

        // Without a terminal there is no bar, so print a line for each step.
        let step = Some((done, pool.condition("Progressing")?["reason"].clone()));
        if bar.is_hidden() && step != shown {
            println!("  {:>3}s {done}/{wanted} {message}", start.elapsed().as_secs());
            shown = step;
        }
        bar.set_length(wanted);
        bar.set_position(done);
        bar.set_message(message);
        lab.complete(POOL).await?;
        ensure!(nodes.len() as u64 == wanted && done == wanted, "there are {} nodes", nodes.len());
        Ok(())
    };
    lab.until_within("the pool is complete", PATIENCE, complete).await?;
    bar.finish();
    println!();
    Ok(())
}

fn explain_access(lab: &Lab, drover: &Drover, options: &Options) -> Result<()> {
    let quote = |path: &std::path::Path| shlex::try_quote(&path.to_string_lossy()).map(String::from);
    let settings = format!(
        "unset AWS_PROFILE AWS_DEFAULT_PROFILE AWS_SESSION_TOKEN AWS_ENDPOINT_URL_EC2 AWS_IGNORE_CONFIGURED_ENDPOINT_URLS\n\
         export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null AWS_EC2_METADATA_DISABLED=true\n\
         export AWS_ACCESS_KEY_ID={ACCESS_KEY} AWS_SECRET_ACCESS_KEY=not-a-secret\n\
         export AWS_ENDPOINT_URL={} AWS_REGION={REGION} AWS_DEFAULT_REGION={REGION}\n\
         export KUBECONFIG={}\n\
         export PATH={}:\"$PATH\"\n",
        lab.aws.url(),
        quote(&lab.cluster.kubeconfig)?,
        quote(&lab.programs()?)?,
    );
    println!(
        "\nThe lab stays up until you press Ctrl-C or kill process {}. In another terminal:\n",
        std::process::id()
    );
    if options.real_nodes {
        println!("  sudo nsenter --net --target {}", lab.real_nodes().network_process());
    }
    println!("  source {}", quote(&lab.write("env", settings)?)?);
    println!("  kubectl get machinedeployments,machines,nodes");
    println!("  aws ec2 describe-instances");
    println!("  drover --help");
    println!("\nThat sets KUBECONFIG={} and AWS_ENDPOINT_URL={},", lab.cluster.kubeconfig.display(), lab.aws.url());
    println!("with dummy keys, and puts kubectl and drover on PATH.");
    println!("drover's metrics are at {}, and all logs in {}.", drover.metrics_url(), lab.logs().display());
    let flag = if options.eks { "--eks-cluster" } else { "--cluster-id" };
    println!("To run it yourself: kill {} && drover run {flag} {CLUSTER_ID}", drover.process_id());
    Ok(())
}
