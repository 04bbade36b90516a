//! A proxy for the API server and for AWS that stops answering after one write, so that a command can be killed there.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use serde_json::json;
use tokio::sync::Notify;

use crate::Lab;
use crate::http::{self, Server};

#[derive(Clone)]
struct Targets {
    kubernetes: kube::Client,
    aws: String,
    written: Arc<Notify>,
}

pub struct WriteLimit {
    server: Server,
    kubeconfig: PathBuf,
    written: Arc<Notify>,
}

impl WriteLimit {
    pub async fn start(lab: &Lab) -> Result<Self> {
        let written = Arc::<Notify>::default();
        let targets =
            Targets { kubernetes: lab.cluster.client.clone(), aws: lab.aws.url().to_owned(), written: written.clone() };
        let serve =
            async |State(targets), request| forward(targets, request).await.map_err(|_| StatusCode::BAD_GATEWAY);
        let server = Server::start(([127, 0, 0, 1], 0), Router::new().fallback(serve).with_state(targets)).await?;
        let config = json!({
            "clusters": [{"name": "proxy", "cluster": {"server": server.url}}], "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "namespace": "kube-system"}}],
        });
        Ok(Self { kubeconfig: lab.write("proxy.kubeconfig", config.to_string())?, server, written })
    }

    /// What goes before a command, to send its requests through the proxy.
    pub fn prefix(&self) -> String {
        format!("env KUBECONFIG={} AWS_ENDPOINT_URL={}", self.kubeconfig.display(), self.server.url)
    }

    /// Returns when a write has taken effect. Its sender gets no reply.
    pub async fn written(&self) {
        self.written.notified().await;
    }
}

async fn forward(targets: Targets, request: Request) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await?;
    let is_for_aws = head.headers.contains_key("x-amz-date");
    let is_write = if is_for_aws { !body.starts_with(b"Action=Describe") } else { head.method != Method::GET };
    let response = if is_for_aws {
        head.uri = format!("{}{}", targets.aws, head.uri).parse()?;
        http::send(Request::from_parts(head, body.into())).await?.map(Body::from)
    } else {
        head.headers.remove(header::HOST);
        targets.kubernetes.send(Request::from_parts(head, body.into())).await?.map(Body::new)
    };
    if is_write {
        targets.written.notify_one();
        std::future::pending::<()>().await;
    }
    Ok(response)
}
