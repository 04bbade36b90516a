//! Sends the call that an instance has signed to STS.

use aws_config::SdkConfig;
use aws_sdk_sts::{Client, config::http::HttpRequest};

use super::{api::Reply, errors};
use crate::plan::proof::Proof;

/// The headers that `userdata/node/certificate.sh` signs.
const SIGNED_HEADERS: &str = "content-type;host;x-amz-date;x-amz-security-token;x-drover-request";

/// A client with no credentials. Only a node's signature goes on its requests.
#[derive(Clone)]
pub(super) struct Sts {
    client: Client,
    region: String,
}

/// Ends a request before it is sent, and says where it would have gone.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Host(String);

fn host_of(request: &HttpRequest) -> String {
    request.uri().parse::<http::Uri>().ok().and_then(|uri| Some(uri.authority()?.to_string())).unwrap_or_default()
}

impl Sts {
    pub fn new(config: &SdkConfig, region: &str) -> Self {
        let mut anonymous = config.to_builder();
        anonymous.set_credentials_provider(None);
        let config = aws_sdk_sts::config::Builder::from(&anonymous.build()).allow_no_auth().build();
        Self { client: Client::from_conf(config), region: region.to_owned() }
    }

    /// The host depends on the partition and on the SDK's settings for FIPS, dual stack and endpoints. The SDK tells it
    /// only to a request.
    pub async fn host(&self) -> Reply<String> {
        let request = self.client.get_caller_identity().customize().map_request(|it| Err(Host(host_of(&it))));
        let Err(error) = Box::pin(request.send()).await else { return Ok(String::new()) };
        let host = errors::find_source::<Host>(&error).map(|host| host.0.clone());
        host.ok_or_else(|| errors::classify("GetCallerIdentity", &error))
    }

    /// The proof supplies only the values of some headers, so it cannot choose the host or the action.
    pub async fn signer(&self, proof: &Proof) -> Reply<String> {
        let Proof { time, key_id, signature, session_token, request_hash } = proof;
        let scope = format!("{}/{}/sts/aws4_request", time.split('T').next().unwrap_or_default(), self.region);
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={key_id}/{scope}, SignedHeaders={SIGNED_HEADERS}, Signature={signature}"
        );
        let signed = [
            ("authorization", authorization),
            ("content-type", "application/x-www-form-urlencoded".to_owned()),
            ("x-amz-date", time.clone()),
            ("x-amz-security-token", session_token.expose().to_owned()),
            ("x-drover-request", request_hash.clone()),
        ];
        let request = self.client.get_caller_identity().customize().map_request(move |mut request| {
            // AWS wants every header with this prefix signed, and the node knows nothing of this one.
            request.headers_mut().remove("x-amz-user-agent");
            for (name, value) in signed.iter().cloned().chain([("host", host_of(&request))]) {
                request.headers_mut().try_insert(name, value).map_err(std::io::Error::other)?;
            }
            Ok::<_, std::io::Error>(request)
        });
        let reply = Box::pin(request.send()).await.map_err(|error| errors::classify("GetCallerIdentity", &error))?;
        Ok(reply.arn.unwrap_or_default())
    }
}
