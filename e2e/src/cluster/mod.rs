//! A real Kubernetes control plane.

mod access;
mod audit;
mod objects;
pub(crate) mod pki;

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::http::Request;
use kube::Client;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::json;

pub use self::access::{Credential, Endpoint};
pub use self::audit::ApiCall;
pub use self::objects::*;
use crate::ports::Port;
use crate::process::Process;
use crate::sandbox::Sandbox;
use crate::tools;

pub const DNS_ADDRESS: &str = "10.96.0.10";

pub struct Cluster {
    pub endpoint: Endpoint,
    /// The administrator's client and kubeconfig.
    pub client: Client,
    pub kubeconfig: PathBuf,
    sandbox: Arc<Sandbox>,
    address: Ipv4Addr,
    /// One of the older versions that `hack/validators` installs, in place of the usual one.
    version: Option<&'static str>,
    /// They override the usual ones.
    api_flags: Vec<String>,
    api_port: Port,
    etcd_port: Port,
    etcd_peer_port: Port,
    api_server: Mutex<Option<Arc<Process>>>,
    others: Mutex<Vec<Arc<Process>>>,
    /// The parts of the audit log that were written while the API server started.
    startups: Mutex<Vec<Range<usize>>>,
}

impl Cluster {
    /// Starts etcd and an API server that listens on `address`.
    pub(crate) async fn start(
        sandbox: Arc<Sandbox>,
        address: Ipv4Addr,
        version: Option<&'static str>,
        api_flags: Vec<String>,
    ) -> Result<Self> {
        let api_port = Port::reserve()?;
        let (ca, admin) = pki::generate(&sandbox, address)?;
        let endpoint = Endpoint { server: format!("https://{address}:{}", api_port.number), ca };
        sandbox.write("audit-policy.json", audit::policy().to_string())?;
        let cluster = Self {
            client: endpoint.client(&admin).await?,
            kubeconfig: sandbox.write("admin.kubeconfig", endpoint.kubeconfig(&admin).to_string())?,
            endpoint,
            sandbox,
            address,
            version,
            api_flags,
            api_port,
            etcd_port: Port::reserve()?,
            etcd_peer_port: Port::reserve()?,
            api_server: Mutex::default(),
            others: Mutex::default(),
            startups: Mutex::default(),
        };
        cluster.start_etcd().await?;
        cluster.start_api_server().await?;
        cluster.publish_discovery().await?;
        Ok(cluster)
    }

    /// The control plane shares a few cores with everything else, so it spends memory to save CPU.
    fn command(&self, program: &str) -> Result<Command> {
        let file = match self.version.filter(|_| program != "etcd") {
            Some(version) => tools::cached(&format!("kubernetes/{version}/{program}"), "hack/validators")?,
            None => tools::program(program)?,
        };
        let mut command = self.sandbox.command(file);
        command.env("GOGC", "400").env("GOMEMLIMIT", "6GiB");
        if program != "kube-apiserver" {
            command.env("GOMAXPROCS", crate::half_the_cores().to_string());
        } else if let Some(threads) = std::env::var_os("LAB_API_SERVER_THREADS") {
            command.env("GOMAXPROCS", threads);
        }
        Ok(command)
    }

    async fn start_etcd(&self) -> Result<()> {
        let clients = format!("http://{}", self.etcd_port.address());
        let peers = format!("http://{}", self.etcd_peer_port.address());
        let mut etcd = self.command("etcd")?;
        etcd.env("ETCD_UNSAFE_NO_FSYNC", "true")
            .args(["--data-dir=etcd", "--listen-client-urls", &clients, "--advertise-client-urls", &clients])
            .args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers])
            .args([format!("--initial-cluster=default={peers}")])
            .args(["--heartbeat-interval=20", "--election-timeout=200"]);
        self.others.lock().push(self.sandbox.spawn("etcd", &mut etcd)?);
        self.sandbox.until("etcd answers", async || crate::http::get(&format!("{clients}/version")).await).await?;
        Ok(())
    }

    /// Starts the API server, always on the same port, and waits until it is ready.
    pub async fn start_api_server(&self) -> Result<()> {
        self.start_api_server_with(&[]).await
    }

    /// `flags` override the usual ones.
    pub async fn start_api_server_with(&self, flags: &[&str]) -> Result<()> {
        let mut server = self.command("kube-apiserver")?;
        server
            .arg(format!("--etcd-servers=http://{}", self.etcd_port.address()))
            .args([format!("--bind-address={}", self.address), format!("--advertise-address={}", self.address)])
            .arg(format!("--secure-port={}", self.api_port.number))
            .arg(format!("--audit-log-path={}", self.sandbox.logs().join(audit::LOG).display()))
            .args([
                "--audit-policy-file=audit-policy.json",
                // In megabytes. A rotated log would lose calls that a test counts.
                "--audit-log-maxsize=100000",
                // Endpoints may not hold a loopback address.
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--tls-cert-file=server.crt",
                "--tls-private-key-file=server.key",
                "--client-ca-file=ca.crt",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=sa.pub",
                "--service-account-signing-key-file=sa.key",
                "--enable-bootstrap-token-auth",
                "--allow-privileged",
                "--authorization-mode=Node,RBAC",
                "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
                "--kubelet-client-certificate=admin.crt",
                "--kubelet-client-key=admin.key",
                "--kubelet-certificate-authority=ca.crt",
                "--kubelet-preferred-address-types=InternalIP",
            ])
            .args(&self.api_flags)
            .args(flags);
        let calls_before = self.drover_calls()?.len();
        *self.api_server.lock() = Some(self.sandbox.spawn("kube-apiserver", &mut server)?);
        let ready = async || {
            self.client.request_text(Request::get("/readyz").body(vec![])?).await?;
            self.get(Kind("/api/v1/namespaces"), "kube-public").await
        };
        self.sandbox.until("the API server is ready", ready).await?;
        let startup = calls_before..self.drover_calls()?.len();
        self.startups.lock().push(startup);
        Ok(())
    }

    /// Kills the API server, as a crash would.
    pub async fn stop_api_server(&self) -> Result<()> {
        let server = self.api_server.lock().take().context("the API server is not running")?;
        server.stop(Signal::KILL).await?;
        Ok(())
    }

    /// What kubeadm and a DNS add-on would publish.
    async fn publish_discovery(&self) -> Result<()> {
        let clusters = [json!({"name": "", "cluster": self.endpoint.cluster()})];
        let kubeconfig = serde_saphyr::to_string(&json!({"apiVersion": "v1", "kind": "Config", "clusters": clusters}))?;
        let info = json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": kubeconfig}});
        self.create(Kind("/api/v1/namespaces/kube-public/configmaps"), &info).await?;

        let spec = json!({"clusterIP": DNS_ADDRESS, "ports": [{"port": 53, "protocol": "UDP"}]});
        let dns = json!({"metadata": {"name": "kube-dns"}, "spec": spec});
        let services = Kind("/api/v1/namespaces/kube-system/services");
        self.sandbox.until("the service range exists", async || self.create(services, &dns).await).await?;
        Ok(())
    }

    /// Call it once the CRDs exist: the garbage collector looks for new kinds only every 30 s.
    pub(crate) async fn start_controller_manager(&self) -> Result<()> {
        self.start_component(
            "kube-controller-manager",
            &[
                // The TTL controller patches each Node with a hint that nothing here reads.
                "--controllers=*,bootstrapsigner,tokencleaner,-ttl",
                "--cluster-signing-cert-file=ca.crt",
                "--cluster-signing-key-file=ca.key",
                "--root-ca-file=ca.crt",
                "--service-account-private-key-file=sa.key",
                "--flex-volume-plugin-dir=flex-volumes",
            ],
        )?;
        let accounts = Kind("/api/v1/namespaces/default/serviceaccounts");
        self.sandbox.until("the controller manager works", async || self.get(accounts, "default").await).await?;
        Ok(())
    }

    pub(crate) fn start_scheduler(&self) -> Result<()> {
        self.start_component("kube-scheduler", &[])
    }

    fn start_component(&self, name: &str, flags: &[&str]) -> Result<()> {
        let mut command = self.command(name)?;
        command.arg("--kubeconfig").arg(&self.kubeconfig).args(flags);
        command.args(["--leader-elect=false", "--secure-port=0", "--kube-api-qps=1000", "--kube-api-burst=2000"]);
        self.others.lock().push(self.sandbox.spawn(name, &mut command)?);
        Ok(())
    }
}
