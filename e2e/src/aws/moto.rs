//! The moto process.

use std::sync::Arc;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::http::{Request, Response, header};
use tokio::sync::Mutex;

use super::account::{self, ACCESS_KEY, REGION};
use super::wire::{self, AwsError, Params, Reply};
use crate::ports::Port;
use crate::process::Process;
use crate::sandbox::Sandbox;
use crate::{http, tools};

pub(super) struct Moto {
    port: Port,
    /// moto's EC2 is not thread-safe.
    turn: Mutex<()>,
    _process: Arc<Process>,
}

impl Moto {
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let port = Port::reserve()?;
        let mut python = sandbox.command(tools::cached("moto/bin/python", "hack/tools")?);
        python.arg(sandbox.write("moto_server.py", include_str!("moto_server.py"))?);
        python.args([port.number.to_string(), account::description().to_string()]);
        let moto = Self { port, turn: Mutex::new(()), _process: sandbox.spawn("moto", &mut python)? };
        let params = Params::default();
        sandbox.until("moto answers", async || Ok(moto.ec2(REGION, "DescribeVpcs", &params).await?)).await?;
        Ok(moto)
    }

    pub async fn ec2(&self, region: &str, action: &str, params: &Params) -> Reply {
        let _turn = self.turn.lock().await;
        let reply = self.query("ec2", region, action, params).await;
        let reply = reply.map_err(|error| AwsError::new("InternalError", format!("moto: {error:#}")))?;
        wire::parse_reply(&String::from_utf8_lossy(reply.body()))
    }

    pub async fn query(&self, service: &str, region: &str, action: &str, params: &Params) -> Result<Response<Bytes>> {
        let mut params = params.clone();
        params.set("Action", action);
        params.0.entry("Version".into()).or_insert("2016-11-15".into());
        let request = Self::request(service, region).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        self.forward(request.body(params.encode().into())?).await
    }

    /// moto takes the service and region from the signature, which it does not check.
    pub fn request(service: &str, region: &str) -> axum::http::request::Builder {
        let scope = format!("{ACCESS_KEY}/20260101/{region}/{service}/aws4_request");
        Request::post("/")
            .header(header::AUTHORIZATION, format!("AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=, Signature="))
    }

    /// The signature that botocore gives the request which `question` describes.
    pub async fn signature(&self, question: &serde_json::Value) -> Result<Bytes> {
        Ok(self.forward(Request::post("/lab/signature").body(question.to_string().into())?).await?.into_body())
    }

    pub async fn forward(&self, mut request: Request<Body>) -> Result<Response<Bytes>> {
        *request.uri_mut() = format!("http://{}{}", self.port.address(), request.uri()).parse()?;
        http::send(request).await
    }
}
