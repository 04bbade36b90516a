//! What EKS's control plane does for nodes: it admits them by their IAM role, and approves their serving certificates.

use std::path::PathBuf;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::routing::post;
use axum::{Router, body::Bytes};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use kube_runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::aws::{Aws, EksCluster};
use crate::cluster::{Cluster, Object};
use crate::http::Server;
use crate::ports::Port;
use crate::sandbox::{Sandbox, note};

pub(crate) struct ControlPlane {
    _webhook: Server,
    _approver: AbortOnDropHandle<()>,
}

/// The flags with which the API server accepts no bootstrap token, and asks the webhook at this port about others.
pub(crate) fn api_server_flags(sandbox: &Sandbox, webhook: &Port) -> Result<Vec<String>> {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "eks",
        "clusters": [{"name": "eks", "cluster": {"server": format!("http://{}/", webhook.address())}}],
        "contexts": [{"name": "eks", "context": {"cluster": "eks"}}],
    });
    let file = sandbox.write("authenticator.kubeconfig", config.to_string())?;
    Ok(vec![
        "--enable-bootstrap-token-auth=false".to_owned(),
        "--authentication-token-webhook-cache-ttl=5s".to_owned(),
        format!("--authentication-token-webhook-config-file={}", file.display()),
    ])
}

impl ControlPlane {
    pub async fn start(sandbox: &Sandbox, cluster: &Cluster, aws: &Aws, webhook: &Port) -> Result<Self> {
        aws.create_eks_cluster(EksCluster::new(cluster.endpoint.clone()));
        cluster.kubectl("delete configmap cluster-info --namespace=kube-public").await?;
        let router = Router::new().route("/", post(review)).with_state((aws.clone(), sandbox.logs().join("eks.log")));
        Ok(Self {
            _webhook: Server::start(([127, 0, 0, 1], webhook.number), router).await?,
            _approver: AbortOnDropHandle::new(tokio::spawn(approve_serving_certificates(cluster.client.clone()))),
        })
    }
}

async fn review(State((aws, log)): State<(Aws, PathBuf)>, body: Bytes) -> ([(&'static str, &'static str); 1], String) {
    let mut review: Value = serde_json::from_slice(&body).unwrap_or_default();
    review["status"] = match user_of(&aws, review.text("/spec/token")).await {
        Ok(user) => json!({"authenticated": true, "user": user}),
        Err(error) => {
            note(&log, &format!("refused a token: {error:#}"));
            json!({"authenticated": false})
        }
    };
    ([("content-type", "application/json")], review.to_string())
}

async fn user_of(aws: &Aws, token: &str) -> Result<Value> {
    let instance = aws.signer_of(token).await?;
    let entry = aws.change_eks_cluster(|cluster| cluster.access_entries.get(instance.role()?).cloned());
    Ok(match entry.context("its role has no access entry")?.as_str() {
        "EC2_LINUX" => {
            json!({"username": format!("system:node:{}", instance.private_dns_name), "groups": ["system:nodes"]})
        }
        _ => json!({"username": instance.id}),
    })
}

async fn approve_serving_certificates(client: Client) {
    let api = Api::<CertificateSigningRequest>::all(client);
    let serving = watcher::Config::default().fields("spec.signerName=kubernetes.io/kubelet-serving");
    loop {
        let mut requests = watcher(api.clone(), serving.clone()).default_backoff().applied_objects().boxed();
        while let Ok(Some(request)) = requests.try_next().await {
            if request.status.as_ref().is_none_or(|status| status.conditions.is_none()) {
                let approved =
                    json!({"status": {"conditions": [{"type": "Approved", "status": "True", "reason": "ByEKS"}]}});
                api.patch_approval(&request.name_any(), &PatchParams::default(), &Patch::Merge(approved)).await.ok();
            }
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
