//! The token with which a node shows EKS its IAM role: a presigned call of STS's GetCallerIdentity.

use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::instance::Instance;
use super::sts::{is_recent, sha256, signature};
use super::wire::Params;
use super::{Aws, CLUSTER_ID};

const KEY_PREFIX: &str = "ASIAROLE";
const TOKEN_PREFIX: &str = "k8s-aws-v1.";
const SIGNED_HEADERS: &str = "host;x-k8s-aws-id";

impl Instance {
    /// In the lab, a profile and its role have the same name.
    pub fn role(&self) -> Option<&str> {
        self.request.get("IamInstanceProfile.Name")
    }

    /// What the metadata service has at `iam/security-credentials/ROLE`.
    pub fn role_keys(&self) -> Value {
        let id = self.id.trim_start_matches("i-");
        json!({"AccessKeyId": format!("{KEY_PREFIX}{id}"), "SecretAccessKey": format!("role/of+{id}"), "Token": format!("role/session+{id}==")})
    }

    /// What `aws eks get-token` prints on the instance.
    pub fn role_token(&self, cluster: &str) -> String {
        let keys = self.role_keys();
        let [id, secret, session] =
            ["AccessKeyId", "SecretAccessKey", "Token"].map(|it| keys[it].as_str().unwrap_or_default());
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let (host, scope) =
            (format!("sts.{}.amazonaws.com", self.region), format!("{}/{}/sts/aws4_request", &time[..8], self.region));
        let query = Params::new(&[
            ("Action", "GetCallerIdentity"),
            ("X-Amz-Credential", &format!("{id}/{scope}")),
            ("X-Amz-Date", &time),
            ("X-Amz-Security-Token", session),
            ("X-Amz-SignedHeaders", SIGNED_HEADERS),
        ]);
        let query = query.encode();
        let request =
            format!("GET\n/\n{query}\nhost:{host}\nx-k8s-aws-id:{cluster}\n\n{SIGNED_HEADERS}\n{}", sha256(""));
        let url = format!("https://{host}/?{query}&X-Amz-Signature={}", signature(secret, &time, &scope, &request));
        format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(url))
    }
}

impl Aws {
    /// The running instance whose role has signed the token for the lab's cluster, as botocore would have signed it.
    pub(crate) async fn signer_of(&self, token: &str) -> Result<Instance> {
        let url = String::from_utf8(
            BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix(TOKEN_PREFIX).context("no token of EKS's")?)?,
        )?;
        let (unsigned, claimed) = url.split_once("&X-Amz-Signature=").context("it is not signed")?;
        let uri: Uri = unsigned.parse()?;
        let params = Params::parse(uri.query().unwrap_or_default().as_bytes());
        let param = |name| params.get(name).unwrap_or_default();
        let id = param("X-Amz-Credential").split('/').next().unwrap_or_default().replacen(KEY_PREFIX, "i-", 1);
        let instance =
            self.find(|it| it.id == id && it.is_live() && it.role().is_some()).context("its key is unknown")?;
        let (keys, host) = (instance.role_keys(), format!("sts.{}.amazonaws.com", instance.region));
        ensure!(uri.host() == Some(&host) && param("Action") == "GetCallerIdentity", "it is for another call");
        ensure!(keys["Token"] == param("X-Amz-Security-Token") && is_recent(param("X-Amz-Date")), "it has expired");
        let question = json!({
            "keys": keys, "region": instance.region, "method": "GET", "url": unsigned, "time": param("X-Amz-Date"),
            "headers": {"host": host, "x-k8s-aws-id": CLUSTER_ID}, "body": "",
        });
        ensure!(self.front.ec2.moto.signature(&question).await? == claimed, "its signature is wrong");
        Ok(instance)
    }
}
