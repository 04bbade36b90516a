//! One process's connection to the API server: latency, lost messages, error responses and crashes in between.

use std::{future::pending, io, time::Duration};

use axum::body::Body;
use http::Response;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    api_server::{Failure, Next, Request, Resource, Verb},
    faults::{Hang, Outage, SICK_POOL},
    object::KubeObject,
    world::{SharedWorld, World},
};
use crate::{api::time::seconds, kube::http::READ_TIMEOUT};

/// No schedule needs nearly as many requests, so a controller that reaches this is in a busy loop.
const MOST_REQUESTS: u64 = 100_000;

#[derive(Clone)]
pub struct Connection {
    pub world: SharedWorld,
    pub process: usize,
}

enum Delivery {
    Response(Response<Body>),
    ConnectionReset,
    /// Nothing comes back, and a timeout of the client's ends the request.
    Silence,
}

impl Connection {
    pub fn client(self) -> kube::Client {
        kube::Client::new(tower::service_fn(move |request| self.clone().send(request)), "default")
    }

    /// Waits while a message travels. It never arrives if the process has crashed meanwhile.
    pub async fn travel(&self) {
        let latency = self.world.lock().latency();
        sleep(latency).await;
        if !self.world.lock().processes[self.process].is_running() {
            pending::<()>().await;
        }
    }

    async fn send(self, request: http::Request<kube::client::Body>) -> io::Result<Response<Body>> {
        let request = Request::read(request).await;
        let informed_until = self.world.lock().processes[self.process].informed_until();
        self.travel().await;
        let delivery = self.deliver(&mut self.world.lock(), request, informed_until);
        self.travel().await;
        match delivery {
            Delivery::Response(response) => Ok(response),
            Delivery::ConnectionReset => Err(io::ErrorKind::ConnectionReset.into()),
            Delivery::Silence => {
                sleep(READ_TIMEOUT).await;
                Err(io::ErrorKind::TimedOut.into())
            }
        }
    }

    fn deliver(&self, world: &mut World, mut request: Request, informed_until: Instant) -> Delivery {
        world.audit.requests += 1;
        world.require(world.audit.requests < MOST_REQUESTS, || "the controller is in a busy loop".to_owned());
        world.audit.evictions += u64::from(request.subresource == "eviction");
        let is_renewal = request.resource == Some(Resource::Lease);
        if request.is_write() && !is_renewal {
            world.maybe_interfere(self.process, &request);
        }
        if let Some(failure) = self.fail_on_the_way(world, &request) {
            return failure;
        }
        if request.verb == Verb::Watch {
            return Delivery::Response(self.watch(world, request));
        }
        if let Some(refusal) = world.admit(&mut request) {
            return Delivery::Response(refusal.response());
        }
        world.note_outside_changes();
        let response = world.api.respond(&request);
        world.check_changes(self.process, informed_until);
        if request.is_write() && !is_renewal {
            world.maybe_crash(self.process, "crash after a write", 1);
        }
        if world.loses_message() {
            world.log("reply lost", describe(&request));
            return world.lost_message(true);
        }
        Delivery::Response(response)
    }

    /// What the client gets if its request takes no effect.
    fn fail_on_the_way(&self, world: &mut World, request: &Request) -> Option<Delivery> {
        let process = &world.processes[self.process];
        if process.partition.is_active() || !process.is_running() {
            return Some(Delivery::Silence);
        }
        if world.hangs(request) {
            return Some(Delivery::Silence);
        }
        // Without etcd, the API server still tells its version and serves watches from its cache.
        let needs_etcd = request.resource.is_some() && request.verb != Verb::Watch;
        match world.faults.api_outage.get() {
            Some(Outage::ApiServer) => return Some(Delivery::ConnectionReset),
            Some(Outage::Etcd) if needs_etcd => {
                return Some(Delivery::Response(Failure::new(500, "", "etcdserver: request timed out").response()));
            }
            _ => {}
        }
        world.loses_message().then(|| {
            world.log("request lost", describe(request));
            world.lost_message(false)
        })
    }

    fn watch(&self, world: &World, request: Request) -> Response<Body> {
        let Self { world: shared, process } = self.clone();
        world.api.watch(request).into_response(move |watch| {
            let world = &mut *shared.lock();
            let (process, now) = (&mut world.processes[process], Instant::now());
            if world.faults.api_outage.get() == Some(&Outage::ApiServer) {
                return Next::End;
            }
            if process.partition.is_active() {
                return Next::Hold(now + seconds(1));
            }
            if let Some(until) = process.stalls.get(&watch.resource).filter(|until| now < **until) {
                return Next::Hold(*until);
            }
            // Short delays let the watches overtake each other, and the replies to writes overtake them.
            if world.api.oldest_unseen_change(watch.resource, watch.version).is_some() && world.rng.percent(25) {
                return Next::Hold(now + world.rng.millis(1, 100));
            }
            let next = watch.next(&mut world.api);
            match next {
                Next::End => {}
                _ if watch.has_expired => world.log("410 Gone", format_args!("{:?}", watch.resource)),
                _ => _ = process.watched_versions.insert(watch.resource, watch.version),
            }
            next
        })
    }
}

fn describe(request: &Request) -> String {
    let name = if request.key.name.is_empty() { request.body.name() } else { &request.key.name };
    let resource = request.resource.map_or_else(|| "version".to_owned(), |resource| format!("{resource:?}"));
    format!("{:?} {resource} {name} {}", request.verb, request.subresource)
}

impl World {
    fn hangs(&self, request: &Request) -> bool {
        let is_sick = |object: &Value| object.label("pool") == Some(SICK_POOL);
        match self.faults.hangs {
            Some(Hang::Evictions) if request.subresource == "eviction" => {
                self.api.get(Resource::Pod, &request.key).is_some_and(|pod| is_sick(pod))
            }
            Some(Hang::MachineCreations) => {
                (request.verb, request.resource) == (Verb::Create, Some(Resource::Machine)) && is_sick(&request.body)
            }
            _ => false,
        }
    }

    fn latency(&mut self) -> Duration {
        if self.faults.is_slow {
            return self.rng.millis(1000, 1020);
        }
        let is_slow = self.faults.are_random && self.rng.percent(1);
        self.rng.millis(1, if is_slow { 1200 } else { 15 })
    }

    pub fn loses_message(&mut self) -> bool {
        self.rng.percent(self.faults.loss_percent)
    }

    fn lost_message(&mut self, took_effect: bool) -> Delivery {
        let (code, what) = match self.rng.below(10) {
            0 => return Delivery::Silence,
            1..5 => return Delivery::ConnectionReset,
            5 | 6 if !took_effect => (429, "API server answers 429"),
            7 => (504, "API server answers 504"),
            _ => (500, "API server answers 500"),
        };
        self.log(what, "");
        Delivery::Response(Failure::new(code, "", "the server could not complete the request").response())
    }

    /// Runs the webhooks and policies. They may change the request, or refuse it.
    fn admit(&mut self, request: &mut Request) -> Option<Failure> {
        let action = (request.verb, request.resource?);
        if let Some(policy) = self.faults.policy.get().filter(|policy| policy.refuses == action) {
            let code = policy.code;
            self.audit.has_refused_a_request = true;
            self.log(if code == 403 { "policy answers 403" } else { "policy answers 422" }, describe(request));
            return Some(Failure::new(
                code,
                "Forbidden",
                "admission webhook \"policy.example.com\" denied the request",
            ));
        }
        // A webhook is told of a dry run only if the query says so.
        let is_hidden_dry_run =
            !request.body.items("/deleteOptions/dryRun").is_empty() && !request.query.contains_key("dryRun");
        self.require(!is_hidden_dry_run, || "a webhook took a dry run for an eviction".to_owned());
        if request.body["spec"]["unschedulable"] == true
            && let Some(pod) = self.faults.late_pod.take()
        {
            let instance = self.api.get(Resource::Node, &request.key)?.instance_id()?.to_owned();
            self.add_pod(&instance, "late", pod);
        }
        let label = json!({"metadata": {"labels": {"example.com/injected": "true"}}});
        match action {
            (Verb::Create, Resource::MachineSet) if self.faults.alters_templates => {
                json_patch::merge(&mut request.body["spec"]["template"], &label);
                self.log("webhook alters a template", request.body.name());
            }
            (Verb::Create, Resource::MachineSet | Resource::Machine) if self.faults.labels_objects => {
                json_patch::merge(&mut request.body, &label);
                self.log("webhook adds a label", request.body.name());
            }
            _ => {}
        }
        None
    }
}
