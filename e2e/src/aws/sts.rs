//! The instance identity role: each instance's keys, a signer that uses them, and STS's check of such a signature.

use anyhow::Result;
use aws_lc_rs::{digest, hmac};
use axum::body::Bytes;
use axum::http::request::Parts;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::account::ACCOUNT;
use super::ec2::Ec2;
use super::front::Call;
use super::instance::Instance;
use super::wire::{AwsError, Reply};

const KEY_PREFIX: &str = "ASIAINSTANCE";
const SIGNATURE_LASTS: SignedDuration = SignedDuration::from_mins(15);

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn sha256(text: &str) -> String {
    hex(digest::digest(&digest::SHA256, text.as_bytes()))
}

/// Signature Version 4 of a canonical request.
pub(super) fn signature(secret: &str, time: &str, scope: &str, request: &str) -> String {
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(request));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    hex(scope.split('/').chain([text.as_str()]).fold(format!("AWS4{secret}").into_bytes(), sign))
}

pub(super) fn is_recent(time: &str) -> bool {
    let time = jiff::fmt::strtime::parse("%Y%m%dT%H%M%SZ%z", format!("{time}+0000")).and_then(|it| it.to_timestamp());
    time.is_ok_and(|it| Timestamp::now().duration_since(it).abs() < SIGNATURE_LASTS)
}

impl Instance {
    /// What the metadata service has at `identity-credentials/ec2/security-credentials/ec2-instance`.
    pub fn identity_keys(&self) -> Value {
        let id = self.id.trim_start_matches("i-");
        json!({
            "Code": "Success", "Type": "AWS-HMAC", "AccessKeyId": format!("{KEY_PREFIX}{id}"),
            "SecretAccessKey": format!("secret/of+{id}"), "Token": format!("session/of+{id}=="),
        })
    }

    /// The annotation with which a node proves that a certificate request, in PEM, is from this instance.
    pub fn prove(&self, sts_host: &str, request: &str) -> String {
        let keys = self.identity_keys();
        let [id, secret, session] =
            ["AccessKeyId", "SecretAccessKey", "Token"].map(|it| keys[it].as_str().unwrap_or_default());
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let scope = format!("{}/{}/sts/aws4_request", &time[..8], self.region);
        let canonical = format!(
            "POST\n/\n\ncontent-type:application/x-www-form-urlencoded\nhost:{sts_host}\nx-amz-date:{time}\n\
             x-amz-security-token:{session}\nx-drover-request:{}\n\n\
             content-type;host;x-amz-date;x-amz-security-token;x-drover-request\n{}",
            sha256(request),
            sha256("Action=GetCallerIdentity&Version=2011-06-15"),
        );
        format!("{time} {id} {} {session}", signature(secret, &time, &scope, &canonical))
    }
}

impl Call {
    pub(super) fn is_from_instance(&self) -> bool {
        self.service == "sts" && self.action == "GetCallerIdentity" && self.access_key.starts_with(KEY_PREFIX)
    }
}

impl Ec2 {
    /// Answers GetCallerIdentity if botocore, given the instance's keys, signs the request as it was signed.
    pub(super) async fn identify_instance(&self, call: &Call, head: &Parts, body: &Bytes) -> Result<Reply> {
        let refuse = |code, message: &str| Ok(Err(AwsError::new(code, message)));
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let id = call.access_key.replacen(KEY_PREFIX, "i-", 1);
        let keys = self
            .instances
            .lock()
            .iter()
            .find(|it| it.id == id && it.region == call.region)
            .map(Instance::identity_keys);
        let Some(keys) = keys.filter(|keys| keys["Token"] == header("x-amz-security-token")) else {
            return refuse("InvalidClientTokenId", "The security token included in the request is invalid.");
        };
        let part = |name| header("authorization").split(", ").find_map(|it| it.strip_prefix(name)).unwrap_or_default();
        let signed: Vec<_> = part("SignedHeaders=").split(';').collect();
        let must_be_signed = |name: &&str| name.starts_with("x-amz-") || ["host", "content-type"].contains(name);
        if let Some(name) =
            head.headers.keys().map(|it| it.as_str()).filter(must_be_signed).find(|it| !signed.contains(it))
        {
            return refuse("IncompleteSignature", &format!("The header {name} must be signed."));
        }
        if !is_recent(header("x-amz-date")) {
            return refuse("SignatureDoesNotMatch", "Signature expired.");
        }
        let headers: Value = signed.iter().map(|name| (*name, header(name))).collect();
        let question = json!({
            "keys": keys, "region": call.region, "method": head.method.as_str(), "headers": headers, "time": header("x-amz-date"),
            "url": format!("http://{}{}", header("host"), head.uri), "body": String::from_utf8_lossy(body),
        });
        if self.moto.signature(&question).await? != part("Signature=") {
            return refuse(
                "SignatureDoesNotMatch",
                "The request signature we calculated does not match the one you provided.",
            );
        }
        let arn = format!("arn:aws:sts::{ACCOUNT}:assumed-role/aws:ec2-instance/{id}");
        let result = json!({"Arn": arn, "Account": ACCOUNT, "UserId": format!("{ACCOUNT}:aws:ec2-instance:{id}")});
        Ok(Ok(json!({"GetCallerIdentityResult": result})))
    }
}
