//! Asking for certificates as a kubelet does.

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, PostParams, WatchEvent, WatchParams};
use kube::{Api, Client, ResourceExt};
use kube_runtime::wait::await_condition;
use rcgen::KeyPair;

use crate::cluster::{Credential, pki};

pub struct CertificateRequest {
    pub name: String,
    version: String,
    api: Api<CertificateSigningRequest>,
    key: KeyPair,
}

impl CertificateRequest {
    pub async fn for_client(requester: &Client, node: &str) -> Result<Self> {
        Self::with_proof(requester, node, |_| None).await
    }

    /// `prove` gets the request in PEM, and gives the proof of identity that goes with it.
    pub async fn with_proof(
        requester: &Client,
        node: &str,
        prove: impl FnOnce(&str) -> Option<String>,
    ) -> Result<Self> {
        Self::submit(requester, "kubernetes.io/kube-apiserver-client-kubelet", "client auth", node, vec![], prove).await
    }

    /// `names` are DNS names and IP addresses.
    pub async fn for_serving(requester: &Client, node: &str, names: Vec<String>) -> Result<Self> {
        Self::submit(requester, "kubernetes.io/kubelet-serving", "server auth", node, names, |_| None).await
    }

    async fn submit(
        requester: &Client,
        signer: &str,
        usage: &str,
        node: &str,
        names: Vec<String>,
        prove: impl FnOnce(&str) -> Option<String>,
    ) -> Result<Self> {
        let key = pki::new_key()?;
        let pem =
            pki::subject("system:nodes", &format!("system:node:{node}"), names)?.serialize_request(&key)?.pem()?;
        let annotations = prove(&pem).map(|proof| [("drover/identity-proof".into(), proof)].into());
        let request = CertificateSigningRequest {
            metadata: ObjectMeta { generate_name: Some("csr-".into()), annotations, ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(pem.into_bytes()),
                signer_name: signer.into(),
                usages: Some(vec!["digital signature".into(), usage.into()]),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        let api = Api::all(requester.clone());
        let created = api.create(&PostParams::default(), &request).await?;
        Ok(Self { name: created.name_any(), version: created.resource_version().unwrap_or_default(), api, key })
    }

    /// Waits for the certificate, however long that takes. A refusal is an error.
    pub async fn issued(self) -> Result<Credential> {
        let settled = |request: Option<&CertificateSigningRequest>| {
            request.is_none_or(|request| certificate(request).is_some() || refusal(request).is_some())
        };
        let request = match self.watch_once(settled).await {
            Some(request) => request,
            None => await_condition(self.api, &self.name, settled).await?.context("the request was deleted")?,
        };
        match certificate(&request) {
            Some(certificate) => Ok(Credential::Certificate { certificate, key: self.key.serialize_pem() }),
            None => bail!("{} was refused: {}", self.name, refusal(&request).unwrap_or_default()),
        }
    }

    /// Watches from the created version, which avoids the initial list of a normal watch. Returns `None` if the watch
    /// ends first.
    async fn watch_once(
        &self,
        settled: impl Fn(Option<&CertificateSigningRequest>) -> bool,
    ) -> Option<CertificateSigningRequest> {
        let own = WatchParams::default().fields(&format!("metadata.name={}", self.name)).disable_bookmarks();
        let mut events = self.api.watch(&own, &self.version).await.ok()?.boxed();
        loop {
            let WatchEvent::Modified(request) = events.next().await?.ok()? else { return None };
            if settled(Some(&request)) {
                return Some(request);
            }
        }
    }
}

fn certificate(request: &CertificateSigningRequest) -> Option<String> {
    Some(String::from_utf8_lossy(&request.status.as_ref()?.certificate.as_ref()?.0).into_owned())
}

fn refusal(request: &CertificateSigningRequest) -> Option<String> {
    let conditions = request.status.as_ref()?.conditions.as_ref()?;
    let refusal = conditions.iter().find(|condition| matches!(condition.type_.as_str(), "Denied" | "Failed"))?;
    Some(refusal.message.clone().unwrap_or_default())
}
