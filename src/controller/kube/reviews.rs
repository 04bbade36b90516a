//! Questions for the API server about who may do what, and whether it takes bootstrap tokens.

use std::time::{Duration, Instant};

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::http::{ApiError, Http, path};
use crate::{
    api::{
        object::{Key, Kind, Meta, Object},
        time::minutes,
    },
    plan::{launch::Secrets, token::Token},
    process::now,
};

const ACCESS: Kind =
    Kind { api_version: "authorization.k8s.io/v1", name: "SubjectAccessReview", plural: "subjectaccessreviews" };
const TOKEN: Kind = Kind { api_version: "authentication.k8s.io/v1", name: "TokenReview", plural: "tokenreviews" };
/// The API server learns of a new token through a watch.
const TOKEN_LAG: Duration = Duration::from_secs(10);

async fn review(http: &Http, kind: Kind, spec: Value) -> Result<Value, ApiError> {
    let body = json!({"apiVersion": kind.api_version, "kind": kind.name, "spec": spec});
    let mut reply: Value = http.write(Method::POST, kind, &path(kind, &Key::default()), &body).await?;
    Ok(reply["status"].take())
}

/// If the request is allowed, the authorizer's reason.
pub async fn why_allowed(
    http: &Http,
    user: &str,
    groups: &[&str],
    attributes: &Value,
) -> Result<Option<String>, ApiError> {
    let groups = [groups, &["system:authenticated"]].concat();
    let status =
        review(http, ACCESS, json!({"user": user, "groups": groups, "resourceAttributes": attributes})).await?;
    Ok((status["allowed"] == true).then(|| status["reason"].as_str().unwrap_or_default().to_owned()))
}

/// Creates a bootstrap token, asks the API server whether it is valid, and deletes it. If this process dies first, the
/// token expires in a minute.
pub async fn accepts_bootstrap_tokens(http: &Http) -> Result<bool, ApiError> {
    let secrets = Secrets::draw(|below| rand::random_range(0..below));
    let key = Token::key(&secrets.token_id);
    let meta = Meta { key: key.clone(), ..Default::default() };
    let mut secret = Token {
        meta,
        secret: secrets.token_secret.clone(),
        expires: now() + minutes(1),
        admission: Default::default(),
    }
    .document();
    secret["stringData"] = json!({"description": "A trial by drover doctor"});
    http.write::<IgnoredAny>(Method::POST, Token::KIND, &path(Token::KIND, &Key::new(&key.namespace, "")), &secret)
        .await?;

    let began = Instant::now();
    let is_accepted = loop {
        let status = review(http, TOKEN, json!({"token": secrets.bootstrap_token().expose()})).await;
        match status.map(|status| status["authenticated"] == true) {
            Ok(false) if began.elapsed() < TOKEN_LAG => tokio::time::sleep(Duration::from_millis(200)).await,
            verdict => break verdict,
        }
    };
    http.write::<IgnoredAny>(Method::DELETE, Token::KIND, &path(Token::KIND, &key), &json!({})).await?;
    is_accepted
}
