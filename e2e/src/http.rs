//! Plain HTTP within the lab.

use std::net::SocketAddr;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Request, Response};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub(crate) async fn send(request: Request<Body>) -> Result<Response<Bytes>> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let (head, body) = client.request(request).await?.into_parts();
    Ok(Response::from_parts(head, to_bytes(Body::new(body), usize::MAX).await?))
}

pub(crate) async fn get(url: &str) -> Result<Response<Bytes>> {
    send(Request::get(url).body(Body::empty())?).await
}

/// Serves until it is dropped.
pub(crate) struct Server {
    pub url: String,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Server {
    pub async fn start(address: impl Into<SocketAddr>, router: Router) -> Result<Self> {
        let listener = TcpListener::bind(address.into()).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let service = router.into_make_service_with_connect_info::<SocketAddr>();
        Ok(Self { url, _task: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, service).into_future())) })
    }
}
