//! `drover run`

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use axum::Router;
use clap::{ArgAction, Args, ValueEnum};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use super::node_flags::NodeFlags;
use crate::{
    api::time::parse_duration,
    cluster::{discovery::Overrides, http},
    controller::{self, Settings, server},
    process::logs,
};

#[derive(Args)]
pub struct Run {
    /// The kubeconfig file [default: $KUBECONFIG, else the Pod's ServiceAccount, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The id in the tag kubernetes.io/cluster/<id> [default: from the spec's tags, else the subnet's or VPC's]
    #[arg(long, value_name = "ID", value_parser = cluster_id)]
    cluster_id: Option<String>,

    /// Where to serve /metrics; 0 turns it off
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080")]
    metrics_address: String,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8085")]
    health_probe_address: String,
    /// Act only while holding the Lease machine-controller
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "true", default_missing_value = "true")]
    enable_leader_election: bool,
    /// The Lease's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    leader_election_namespace: String,
    /// The form of log lines
    #[arg(long, value_name = "FORMAT", default_value = "json", ignore_case = true)]
    log_format: LogFormat,
    /// Also log each AWS call and each conflict
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    log_debug: bool,

    /// The most Machines in one launch; they share a bootstrap token, so 1 gives each its own
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=500))]
    launch_batch_size: u16,
    /// Replace an instance whose Node has not registered this long after its launch; 0 means never
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = duration)]
    join_cluster_timeout: Duration,
    /// Give up a drain after this long, overriding disruption budgets, unless the pool sets drover/drain-timeout [default: never]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    skip_eviction_after: Option<Duration>,
    /// The URL of an SQS queue that receives EC2's spot warnings and scheduled maintenance
    #[arg(long, value_name = "URL")]
    interruption_queue: Option<String>,
    /// Terminate this cluster's instances that have neither a Machine nor a Node
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    terminate_orphans: bool,
    /// How old an orphan must be, and how long drover must have been running, before it is terminated
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration)]
    orphan_min_age: Duration,

    /// Whether kubelets use an external cloud provider [default: as the cluster's Nodes do]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    node_external_cloud_provider: Option<bool>,
    /// The API server's URL for nodes [default: from ConfigMap kube-public/cluster-info]
    #[arg(long, value_name = "URL", value_parser = https_url)]
    node_api_server: Option<String>,
    /// The cluster's CA certificate for nodes, in PEM [default: from ConfigMap kube-public/cluster-info]
    #[arg(long, value_name = "FILE")]
    node_ca_file: Option<PathBuf>,
    /// The cluster DNS addresses for nodes [default: from Service kube-system/kube-dns]
    #[arg(long, value_name = "IP,...", value_delimiter = ',')]
    node_cluster_dns: Vec<IpAddr>,
    #[command(flatten)]
    node: NodeFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Json,
    #[value(alias = "console")]
    Text,
}

fn duration(text: &str) -> Result<Duration, String> {
    parse_duration(text).map_err(|why| format!("it {why}"))
}

fn cluster_id(text: &str) -> Result<String, String> {
    // The tag's key has room for 128 characters, 22 of them the prefix.
    let is_valid =
        (1..=106).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:@+=".contains(c));
    if is_valid {
        Ok(text.to_owned())
    } else {
        Err("give the <id> of kubernetes.io/cluster/<id>: up to 106 letters, digits and -_.:@+=".to_owned())
    }
}

fn https_url(text: &str) -> Result<String, String> {
    let is_valid =
        text.parse::<::http::Uri>().is_ok_and(|url| url.scheme_str() == Some("https") && url.host().is_some());
    if is_valid { Ok(text.to_owned()) } else { Err("give a URL such as https://api.example.com:6443".to_owned()) }
}

impl Run {
    pub fn execute(self) -> anyhow::Result<()> {
        let settings = self.settings()?;
        logs::init(self.log_format == LogFormat::Json, self.log_debug);
        // The work is mostly waiting, and each thread costs memory.
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build()?
            .block_on(self.serve(settings))
    }

    fn settings(&self) -> anyhow::Result<Settings> {
        let read_ca = |file: &PathBuf| {
            let pem = std::fs::read_to_string(file)
                .with_context(|| format!("cannot read --node-ca-file {}", file.display()))?;
            anyhow::ensure!(
                pem.contains("BEGIN CERTIFICATE") && !pem.contains("PRIVATE KEY"),
                "--node-ca-file must hold PEM certificates and no key"
            );
            Ok(pem)
        };
        let unless_zero = |duration: Option<Duration>| duration.filter(|duration| !duration.is_zero());
        Ok(Settings {
            cluster_id: self.cluster_id.clone(),
            lease_namespace: self.enable_leader_election.then(|| self.leader_election_namespace.clone()),
            launch_batch_size: self.launch_batch_size.into(),
            join_timeout: unless_zero(Some(self.join_cluster_timeout)),
            drain_timeout: unless_zero(self.skip_eviction_after),
            external_cloud_provider: self.node_external_cloud_provider,
            overrides: Overrides {
                api_server: self.node_api_server.clone(),
                ca_pem: self.node_ca_file.as_ref().map(read_ca).transpose()?,
                dns: self.node_cluster_dns.clone(),
            },
            node_defaults: self.node.defaults()?,
            interruption_queue: self.interruption_queue.clone(),
            terminate_orphans_after: self.terminate_orphans.then_some(self.orphan_min_age),
        })
    }

    async fn serve(&self, settings: Settings) -> anyhow::Result<()> {
        let shutdown = CancellationToken::new();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signals, shutdown) = (signal(kind)?, shutdown.clone());
            tokio::spawn(async move {
                signals.recv().await;
                tracing::info!("shutting down");
                shutdown.cancel();
            });
        }
        let client = http::connect(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        let health = Arc::new(server::Health::default());
        listen("--health-probe-address", &self.health_probe_address, server::probes(Arc::clone(&health))).await?;
        listen("--metrics-address", &self.metrics_address, server::metrics(Arc::clone(&health))).await?;
        controller::run(client, settings, health, shutdown).await;
        tracing::info!("stopped");
        Ok(())
    }
}

async fn listen(flag: &str, address: &str, routes: Router) -> anyhow::Result<()> {
    if address == "0" {
        return Ok(());
    }
    // Go's ":8080" means every interface.
    let full = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.to_owned() };
    let listener =
        TcpListener::bind(&full).await.with_context(|| format!("cannot listen on {address}; change {flag}"))?;
    tracing::info!(flag, address = %listener.local_addr()?, "listening");
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
