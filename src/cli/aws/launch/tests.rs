//! A launch that one release stored must be sent with the same parameters by every later one, or EC2 does not
//! recognise the repeated call.
//!
//! Each file in `golden/` holds a launch as a release stored it, and the RunInstances parameters that it sent.
//! Never edit these files. A new parameter gets a new file, and must be absent for the old ones.

use std::{collections::BTreeMap, fs, sync::Arc};

use aws_sdk_ec2::{
    config::{ConfigBag, Intercept, RuntimeComponents, interceptors::BeforeTransmitInterceptorContextRef},
    error::BoxError,
};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::{
    api::{config_var::Sensitive, instance_spec::Identity},
    aws::{Sdk, api::Ec2Api},
    plan::launch::record::Launch,
};

type Parameters = BTreeMap<String, String>;

#[derive(Deserialize)]
struct Golden {
    stored: Launch,
    sent: Parameters,
}

/// Keeps the body of a request and fails the call, so that nothing reaches the network.
#[derive(Debug)]
struct CaptureBody(Arc<Mutex<Vec<u8>>>);

impl Intercept for CaptureBody {
    fn name(&self) -> &'static str {
        "CaptureBody"
    }

    fn read_after_serialization(
        &self,
        context: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        *self.0.lock() = context.request().body().bytes().unwrap().to_vec();
        Err("the request was captured".into())
    }
}

async fn parameters_of(launch: &Launch) -> Parameters {
    let keys = Some((Sensitive::new("id"), Sensitive::new("secret")));
    let identity = Identity { region: launch.request.region.clone(), keys, role_arn: None, external_id: None };
    let body = Arc::default();
    let mut ec2 = Sdk::connect(&identity).await;
    let config = ec2.client.config().to_builder().endpoint_url("http://127.0.0.1:1");
    ec2.client = aws_sdk_ec2::Client::from_conf(config.interceptor(CaptureBody(Arc::clone(&body))).build());
    ec2.run_instances(launch).await.unwrap_err();
    form_urlencoded::parse(&body.lock()).into_owned().collect()
}

#[tokio::test]
async fn a_stored_launch_is_sent_as_the_release_that_stored_it_did() {
    let files: Vec<_> = fs::read_dir("src/cli/aws/launch/golden").unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() >= 10, "a golden file is missing");
    for file in files {
        let golden: Golden = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        assert_eq!(parameters_of(&golden.stored).await, golden.sent, "{}", file.display());
    }
}
