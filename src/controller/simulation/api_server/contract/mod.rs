//! Holds the simulation's API server to the expectations that the lab holds the real one to.

mod expectations;

use std::{convert::Infallible, sync::Arc};

use expectations::Api;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;

use super::{ApiServer, Request, Verb};
use crate::simulation::object::KubeObject as Object;

#[tokio::test(start_paused = true)]
async fn the_simulated_api_server_keeps_the_contract() {
    let server = Arc::new(Mutex::new(ApiServer::default()));
    // The real server has also made writes before it starts to serve a custom resource.
    for name in ["one", "two"] {
        server.lock().create(super::Resource::Namespace, json!({"metadata": {"name": name}})).unwrap();
    }
    server.lock().restart();
    let service = tower::service_fn(move |request| {
        let server = Arc::clone(&server);
        async move {
            let request = Request::read(request).await;
            if request.verb == Verb::Watch {
                let watch = server.lock().watch(request);
                return Ok::<_, Infallible>(watch.into_response(move |watch| watch.next(&mut server.lock())));
            }
            let mut server = server.lock();
            server.collect_garbage();
            Ok(server.respond(&request))
        }
    });
    Api(Client::new(service, "default")).check_everything().await;
}
