//! Kubeconfigs and clients.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::KubeConfigOptions;
use kube::{Client, Config};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub enum Credential {
    Token(String),
    Certificate { certificate: String, key: String },
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub server: String,
    pub ca: String,
}

impl Endpoint {
    pub(super) fn cluster(&self) -> Value {
        json!({"server": self.server, "certificate-authority-data": BASE64_STANDARD.encode(&self.ca)})
    }

    /// The kubeconfig has one context, called `lab`.
    pub fn kubeconfig(&self, credential: &Credential) -> Value {
        let user = match credential {
            Credential::Token(token) => json!({"token": token}),
            Credential::Certificate { certificate, key } => json!({
                "client-certificate-data": BASE64_STANDARD.encode(certificate),
                "client-key-data": BASE64_STANDARD.encode(key),
            }),
        };
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": self.cluster()}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": "kube-system"}}],
            "current-context": "lab",
        })
    }

    pub async fn client(&self, credential: &Credential) -> Result<Client> {
        let kubeconfig = serde_json::from_value(self.kubeconfig(credential))?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        Ok(Client::try_from(config)?)
    }
}
