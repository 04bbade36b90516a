//! Turns HTTP requests into calls of the [`ApiServer`].

use std::{collections::BTreeMap, sync::Arc};

use axum::body::Body;
use http::{Method, Response};
use serde_json::{Value, json};

use super::{ApiServer, Failure, Resource};
use crate::{api::object::Key, simulation::object::KubeObject};

/// As RBAC names them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
}

#[derive(Clone)]
pub struct Request {
    pub verb: Verb,
    /// `None` for `/version`.
    pub resource: Option<Resource>,
    pub key: Key,
    pub subresource: String,
    pub query: BTreeMap<String, String>,
    pub body: Value,
}

impl Request {
    pub async fn read(request: http::Request<kube::client::Body>) -> Self {
        let (head, body) = request.into_parts();
        let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
        let query: BTreeMap<_, _> =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let segments: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let (namespace, rest) = match segments.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => match rest {
                ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
                _ => ("", rest),
            },
            ["version"] => ("", &[][..]),
            _ => panic!("the simulation does not serve {}", head.uri),
        };
        let part = |index| rest.get(index).copied().unwrap_or_default();
        let verb = match head.method {
            Method::GET if query.contains_key("watch") => Verb::Watch,
            Method::GET if rest.len() == 1 => Verb::List,
            Method::GET => Verb::Get,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            _ => Verb::Delete,
        };
        let resource = rest.first().map(|plural| plural.parse().expect("a resource that the simulation serves"));
        Self { verb, resource, key: Key::new(namespace, part(1)), subresource: part(2).to_owned(), query, body }
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
    }

    pub(super) fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Whether a list or watch covers the object. Of selectors, only those of the form `key=value` are known.
    pub(super) fn selects(&self, object: &Value) -> bool {
        let terms = |name| {
            let terms = self.parameter(name).split(',').filter(|term| !term.is_empty());
            terms.map(|term| term.split_once('=').expect("a selector of the form key=value"))
        };
        let has_field = |(path, value): (&str, &str)| path.split('.').fold(object, |it, field| &it[field]) == value;
        (self.key.namespace.is_empty() || object.text("/metadata/namespace") == self.key.namespace)
            && terms("labelSelector").all(|(name, value)| object.label(name) == Some(value))
            && terms("fieldSelector").all(has_field)
    }
}

impl Failure {
    pub fn response(&self) -> Response<Body> {
        respond(self.0["code"].as_u64().unwrap().try_into().unwrap(), serde_json::to_string(&self.0).unwrap())
    }
}

fn respond(code: u16, body: String) -> Response<Body> {
    Response::builder().status(code).body(body.into()).unwrap()
}

impl ApiServer {
    /// Answers any request but a watch.
    pub fn respond(&mut self, request: &Request) -> Response<Body> {
        match self.handle(request) {
            Ok(body) => {
                respond(if request.verb == Verb::Create { 201 } else { 200 }, serde_json::to_string(&body).unwrap())
            }
            Err(failure) => failure.response(),
        }
    }

    fn handle(&mut self, request: &Request) -> Result<Arc<Value>, Failure> {
        let Request { key, subresource, body, .. } = request;
        let Some(resource) = request.resource else { return Ok(json!({"major": "1", "minor": "34"}).into()) };
        let success = || Arc::new(json!({"kind": "Status", "status": "Success"}));
        match request.verb {
            Verb::Get => self.get(resource, key).cloned().ok_or_else(|| Failure::not_found(key)),
            Verb::List => self.page(resource, request),
            Verb::Create if subresource == "eviction" => self.evict(key, body).map(|()| success()),
            Verb::Create => {
                let mut object = body.clone();
                object["metadata"]["namespace"] = key.namespace.as_str().into();
                self.create(resource, object)
            }
            Verb::Update => self.update(resource, key, subresource, body.clone()),
            Verb::Patch => self.patch(resource, key, subresource, body),
            Verb::Delete => Ok(self.delete(resource, key, body)?.unwrap_or_else(success)),
            Verb::Watch => unreachable!("a watch is a stream"),
        }
    }

    /// All pages of a listing show the objects as they were at its first.
    fn page(&mut self, resource: Resource, request: &Request) -> Result<Arc<Value>, Failure> {
        let (version, mut items) = match request.parameter("continue") {
            "" => (self.version(), self.all(resource).filter(|object| request.selects(object)).cloned().collect()),
            token => self.listings.remove(token).ok_or_else(|| Failure::new(410, "Expired", "the token is too old"))?,
        };
        let mut metadata = json!({"resourceVersion": version.to_string()});
        let limit = request.parameter("limit").parse::<usize>().ok();
        if let Some(limit) = limit.map(|it| it.min(self.largest_page.unwrap_or(it))).filter(|it| items.len() > *it) {
            self.uids_used += 1;
            metadata["continue"] = self.uids_used.to_string().into();
            self.listings.insert(self.uids_used.to_string(), (version, items.split_off(limit)));
        }
        Ok(json!({"metadata": metadata, "items": items}).into())
    }
}
