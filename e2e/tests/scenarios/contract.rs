//! Holds the real API server to the expectations that the simulation's must meet.

#[path = "../../../src/controller/simulation/api_server/contract/expectations.rs"]
mod expectations;

use drover_e2e::cluster::Object;
use expectations::Api;
use kube::{Config, config::Kubeconfig};

#[tokio::test]
async fn the_real_api_server_keeps_the_contract() {
    let lab = drover_e2e::Lab::start().await.unwrap();
    let kubeconfig = Kubeconfig::read_from(&lab.cluster.kubeconfig).unwrap();
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    // The lab's own client would retry the eviction that a budget refuses.
    (config.default_retry, config.proxy_url) = (false, None);
    Api(config.try_into().unwrap()).check_everything().await;
    lab.finish().unwrap();
}
