//! The only way from a node to the public hosts and a private registry: a proxy with a certificate authority of its own.

use std::net::TcpStream;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertifiedIssuer, IsCa};

use super::BRIDGE;
use crate::cluster::pki::{new_key, subject};
use crate::process::Process;
use crate::sandbox::Sandbox;
use crate::tools;

const PORT: u16 = 3128;
const LOGIN: &str = "nodes:proxy-password";

pub struct Proxy {
    /// With the login.
    pub url: String,
    pub ca_pem: String,
    process: Arc<Process>,
}

impl Proxy {
    pub const REGISTRY: &str = "registry.invalid";
    pub const REGISTRY_LOGIN: [&str; 2] = ["puller", "registry-password"];

    pub(super) async fn start(sandbox: &Sandbox, mirror_url: &str) -> Result<Self> {
        let mut authority = subject("lab", "proxy", vec![])?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;
        let hosts = ["dl.k8s.io", "github.com", "artifacts.k8s.io", Self::REGISTRY].map(String::from);
        let key = new_key()?;
        let certificate = subject("lab", "sites", hosts.into())?.signed_by(&key, &authority)?;
        sandbox.write("proxy.pem", certificate.pem() + &key.serialize_pem())?;

        let mut python = sandbox.command(tools::cached("moto/bin/python", "hack/tools")?);
        python.arg(sandbox.write("proxy.py", include_str!("proxy.py"))?);
        python.args([&BRIDGE.to_string(), &PORT.to_string(), mirror_url, LOGIN]);
        python.args([Self::REGISTRY, &Self::REGISTRY_LOGIN.join(":")]);
        let process = sandbox.spawn("proxy", &mut python)?;
        sandbox.until("the proxy listens", async || Ok(TcpStream::connect((BRIDGE, PORT))?)).await?;
        Ok(Self { url: format!("http://{LOGIN}@{BRIDGE}:{PORT}"), ca_pem: authority.pem(), process })
    }

    /// Whether it has answered a request whose `HOST/PATH` starts with this.
    pub fn has_served(&self, start: &str) -> bool {
        self.process.log().contains(&format!("served {start}"))
    }
}
