//! How the SDK's outcomes are classified, with a server on loopback in place of AWS.

use axum::{Router, http::StatusCode};
use tokio::net::TcpListener;

use super::*;
use crate::api::{config_var::Sensitive, reason::Reason, time::seconds};

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Starts a server that gives every request this answer, and returns its URL.
async fn answering(status: StatusCode, body: &str) -> String {
    let (listener, url) = listen().await;
    tokio::spawn(axum::serve(listener, Router::new().fallback((status, body.to_owned()))).into_future());
    url
}

async fn client(url: &str, role_arn: Option<&str>) -> Sdk {
    let keys = Some((Sensitive::new("id"), Sensitive::new("secret")));
    let identity =
        Identity { region: "eu-central-1".into(), keys, role_arn: role_arn.map(Into::into), external_id: None };
    Sdk::with_loader(loader().endpoint_url(url), &identity).await
}

async fn count_instances(sdk: &Sdk) -> Reply<usize> {
    Ok(sdk.describe_instances(&Filter::new("instance-id", ["i-1"]), None).await?.0.len())
}

#[tokio::test]
async fn a_reply_that_is_cut_short_is_no_answer() {
    let whole = "<DescribeInstancesResponse><reservationSet><item><instancesSet><item><instanceId>i-1</instanceId>\
                 </item></instancesSet></item></reservationSet></DescribeInstancesResponse>";
    assert_eq!(
        count_instances(&client(&answering(StatusCode::OK, &format!("{whole}\n")).await, None).await).await,
        Ok(1)
    );
    for end in whole.match_indices('<').map(|(index, _)| index) {
        let outcome = count_instances(&client(&answering(StatusCode::OK, &whole[..end]).await, None).await).await;
        assert_eq!(outcome.map_err(|failure| failure.class), Err(Class::Unknown), "{}", &whole[..end]);
    }
}

#[tokio::test]
async fn only_a_request_that_never_left_counts_as_not_sent() {
    let class = async |url: &str| count_instances(&client(url, None).await).await.unwrap_err().class;
    assert_eq!(class("http://127.0.0.1:1").await, Class::NotSent);

    let (listener, url) = listen().await;
    let hang_up = async { listener.accept().await.unwrap().0.readable().await.unwrap() };
    assert_eq!(tokio::join!(class(&url), hang_up).0, Class::Unknown);
}

#[tokio::test]
async fn a_refusal_by_sts_is_not_blamed_on_the_hop_limit() {
    let refusal =
        "<ErrorResponse><Error><Code>AccessDenied</Code><Message>not this role</Message></Error></ErrorResponse>";
    let mut sdk = client(&answering(StatusCode::FORBIDDEN, refusal).await, Some("arn:aws:iam::1:role/workers")).await;
    assert!(sdk.metadata.is_none(), "a pool with its own keys does not use the instance profile");

    let (_silent, url) = listen().await;
    let metadata = aws_config::imds::Client::builder().endpoint(url).unwrap().max_attempts(1).read_timeout(seconds(1));
    sdk.metadata = Some(metadata.build());
    let cause = count_instances(&sdk).await.unwrap_err().cause;
    assert_eq!(cause.reason, Reason::AWSUnauthorized);
    assert!(cause.message.contains("AccessDenied: not this role"), "{cause}");
}
