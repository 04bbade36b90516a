//! A running drover.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::aws::{CLUSTER_ID, CONTROLLER_KEY};
use crate::ports::Port;
use crate::process::Process;
use crate::{Lab, http};

pub struct DroverBuilder<'a> {
    lab: &'a Lab,
    binary: PathBuf,
    flags: Vec<String>,
    env: Vec<(String, String)>,
    cluster_id: Option<&'a str>,
}

impl<'a> DroverBuilder<'a> {
    pub(crate) fn new(lab: &'a Lab, binary: PathBuf) -> Self {
        Self { lab, binary, flags: vec![], env: vec![], cluster_id: Some(CLUSTER_ID) }
    }

    pub fn binary(self, binary: PathBuf) -> Self {
        Self { binary, ..self }
    }

    /// `None` leaves drover to find it.
    pub fn cluster_id(self, cluster_id: Option<&'a str>) -> Self {
        Self { cluster_id, ..self }
    }

    /// One argument, such as `--launch-batch-size=1`.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Leaves out the flag by which the lab points real nodes to its mirror.
    pub fn without_download_mirror(mut self) -> Self {
        self.flags.retain(|flag| !flag.starts_with("--node-download-mirror"));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Starts it and waits until it is healthy.
    pub async fn start(self) -> Result<Drover> {
        let lab = self.lab;
        let drover = self.spawn()?;
        lab.until("drover is healthy", async || drover.probe("/healthz").await).await?;
        Ok(drover)
    }

    pub fn spawn(self) -> Result<Drover> {
        let (metrics, health) = (Port::reserve()?, Port::reserve()?);
        let mut command = self.lab.sandbox.command(self.binary);
        command
            .env("KUBECONFIG", &self.lab.drover_kubeconfig)
            .env("AWS_ENDPOINT_URL", self.lab.aws.url())
            .env("AWS_ACCESS_KEY_ID", CONTROLLER_KEY)
            .envs(self.env)
            .arg("run")
            .arg(format!("--metrics-address={}", metrics.address()))
            .arg(format!("--health-probe-address={}", health.address()))
            .args(self.cluster_id.map(|id| format!("--cluster-id={id}")))
            .args(self.flags);
        Ok(Drover { process: self.lab.sandbox.spawn(&self.lab.next_drover_name(), &mut command)?, metrics, health })
    }
}

/// Dropping it kills the process.
#[must_use]
pub struct Drover {
    process: Arc<Process>,
    metrics: Port,
    health: Port,
}

impl Drover {
    pub fn process_id(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGTERM and waits for it to exit.
    pub async fn stop(&self) -> Result<ExitStatus> {
        self.process.stop(Signal::TERM).await
    }

    pub async fn kill(&self) -> Result<()> {
        self.process.stop(Signal::KILL).await.map(drop)
    }

    pub fn freeze(&self) -> Result<()> {
        self.process.signal(Signal::STOP)
    }

    pub fn thaw(&self) -> Result<()> {
        self.process.signal(Signal::CONT)
    }

    /// Without this, an exit that the test did not cause fails it.
    pub fn allow_exit(&self) {
        self.process.allow_exit();
    }

    pub async fn exited(&self) -> Result<ExitStatus> {
        self.process.exited().await
    }

    /// Fails unless `/healthz` or `/readyz` answers 200.
    pub async fn probe(&self, path: &str) -> Result<String> {
        fetch(&format!("http://{}{path}", self.health.address())).await
    }

    pub fn metrics_url(&self) -> String {
        format!("http://{}/metrics", self.metrics.address())
    }

    pub async fn metrics(&self) -> Result<String> {
        fetch(&self.metrics_url()).await
    }

    /// The sum of the samples of `name` whose labels include `label`, such as `action="RunInstances"`.
    pub async fn metric(&self, name: &str, label: &str) -> Result<f64> {
        let metrics = self.metrics().await?;
        let samples = metrics.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        let samples =
            samples.filter(|(labels, _)| (labels.is_empty() || labels.starts_with('{')) && labels.contains(label));
        let values = samples.map(|(_, value)| value.parse()).collect::<Result<Vec<f64>, _>>()?;
        ensure!(!values.is_empty(), "no sample of {name} with {label:?} in:\n{metrics}");
        Ok(values.iter().sum())
    }
}

async fn fetch(url: &str) -> Result<String> {
    let response = http::get(url).await?;
    let text = String::from_utf8_lossy(response.body()).into_owned();
    ensure!(response.status() == 200, "{url} answered {}: {text}", response.status());
    Ok(text)
}
