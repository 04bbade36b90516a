//! The endpoint that drover talks to. It logs calls, checks them against the IAM policies, throttles them and injects faults
//! before they reach the mock EC2.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::account::{ACCESS_KEY, INSTANCE_PROFILE, NEWEST_BUILD, NEXT_BUILD};
use super::auto_scaling::{self, Group};
use super::ec2::Ec2;
use super::eks::{self, EksCluster, EksImage};
use super::faults::{Fault, Script};
use super::iam;
use super::limits::Limits;
use super::wire::{self, AwsError, Params, Reply};
use crate::sandbox::note;

#[derive(Clone, Debug)]
pub struct Call {
    pub service: String,
    pub region: String,
    pub access_key: String,
    pub action: String,
    pub params: Params,
    pub received: Instant,
    /// What IAM was asked. It is not asked about the administrator's calls.
    pub iam_requests: Vec<iam::Request>,
    /// The code of the error that the front answered with.
    pub error: Option<String>,
}

impl Call {
    fn read(headers: &HeaderMap, path: &str, body: &[u8]) -> Self {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let credential = header("authorization").and_then(|value| value.split("Credential=").nth(1));
        let scope = |n| credential.and_then(|scope| scope.split('/').nth(n)).unwrap_or_default().to_owned();
        let target = header("x-amz-target").and_then(|target| target.rsplit('.').next());
        let params = if target.is_some() { Params::default() } else { Params::parse(body) };
        let by_path = path.starts_with("/clusters/").then(|| eks::action(path));
        let action = by_path.or(target).or(params.get("Action")).unwrap_or_default().to_owned();
        let received = Instant::now();
        let (access_key, region, service) = (scope(0), scope(2), scope(3));
        Self { access_key, region, service, action, params, received, iam_requests: Vec::new(), error: None }
    }
}

pub(super) struct Front {
    pub ec2: Ec2,
    pub calls: Mutex<Vec<Call>>,
    pub limits: Mutex<Limits>,
    /// The policies of every caller but the administrator.
    pub policies: Mutex<Vec<Value>>,
    pub eks: Mutex<Option<EksCluster>>,
    pub groups: Mutex<Vec<Group>>,
    /// By action; `None` is every action.
    pub faults: Script<Option<String>, Fault>,
}

pub(super) async fn serve(State(front): State<Arc<Front>>, request: Request) -> Response {
    // In a task of its own, because EC2 finishes a call whose caller has died.
    match tokio::spawn(async move { front.handle(request).await }).await {
        Ok(Ok(response)) => response,
        Ok(Err(error)) => render("", Err(AwsError::new("InternalError", format!("{error:#}")))),
        Err(panic) => render("", Err(AwsError::new("InternalError", panic.to_string()))),
    }
}

impl Front {
    async fn handle(&self, request: Request) -> Result<Response> {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await?;
        let mut call = Call::read(&head.headers, head.uri.path(), &body);
        if call.access_key != ACCESS_KEY {
            call.iam_requests = self.ec2.iam_requests(&call, head.uri.path(), &body).await;
        }
        let position = {
            let mut calls = self.calls.lock();
            calls.push(call.clone());
            calls.len() - 1
        };
        if call.service != "ec2" {
            let scripted = match self.faults.hit(|action| action.as_ref() == Some(&call.action)) {
                Some((Fault::Refuse(error), _)) => Some(error),
                _ => None,
            };
            if let Some(error) = scripted.or(self.authorize(&call, "AccessDenied").err()) {
                self.calls.lock()[position].error = Some(error.code.clone());
                self.log(&call, &error.to_string());
                return Ok(refuse_as_other_service(&head.headers, &error));
            }
            if call.action == "SimulatePrincipalPolicy" {
                self.log(&call, "ok");
                return Ok(iam::simulate(&call.params, &self.policies_of(&call.params)).into_response());
            }
            if let Some(reply) = self.answer_without_moto(&call, head.uri.path(), &body) {
                self.log(&call, &reply.as_ref().map_or_else(AwsError::to_string, |_| "ok".into()));
                return Ok(reply
                    .map_or_else(|error| refuse_as_other_service(&head.headers, &error), IntoResponse::into_response));
            }
            if call.action == "GetProducts" {
                self.log(&call, "ok");
                return Ok(super::prices::get_products(&serde_json::from_slice(&body)?).to_string().into_response());
            }
            if call.is_from_instance() {
                let reply = self.ec2.identify_instance(&call, &head, &body).await?;
                self.calls.lock()[position].error = reply.as_ref().err().map(|error| error.code.clone());
                self.log(&call, &reply.as_ref().map_or_else(AwsError::to_string, |_| "ok".into()));
                return Ok(match reply {
                    Ok(content) => render(&call.action, Ok(content)),
                    Err(error) => refuse_as_other_service(&head.headers, &error),
                });
            }
            self.log(&call, "passed on");
            return Ok(self.ec2.moto.forward(Request::from_parts(head, body.into())).await?.map(Body::from));
        }

        let fault = self.faults.hit(|action| action.as_ref().is_none_or(|action| *action == call.action));
        let reply = match &fault {
            Some((Fault::Refuse(error), _)) => Err(error.clone()),
            Some((Fault::Disconnect, _)) => Err(AwsError::new("Disconnected", "by a scripted fault")),
            Some((Fault::HoldRequest, rule)) => {
                rule.lifted().await;
                self.perform(&call).await
            }
            _ => self.perform(&call).await,
        };
        self.calls.lock()[position].error = reply.as_ref().err().map(|error| error.code.clone());
        self.log(&call, &reply.as_ref().map_or_else(AwsError::to_string, |_| "ok".into()));

        match &fault {
            Some((Fault::Disconnect | Fault::LoseReply, _)) => return Ok(broken_connection()),
            Some((Fault::HoldReply, rule)) => rule.lifted().await,
            _ => {}
        }
        Ok(render(&call.action, reply))
    }

    /// The body of the reply, if the call is for EKS, Auto Scaling or a parameter with one of EKS's images.
    fn answer_without_moto(&self, call: &Call, path: &str, body: &[u8]) -> Option<Result<String, AwsError>> {
        match call.service.as_str() {
            "eks" => Some(self.eks.lock().as_ref()?.answer(path).map(|reply| reply.to_string())),
            "autoscaling" => {
                Some(auto_scaling::answer(&mut self.groups.lock(), &call.action, &call.params).map(|reply| {
                    let content = json!({format!("{}Result", call.action): reply});
                    wire::to_xml(&format!("{}Response", call.action), &content).replace("item>", "member>")
                }))
            }
            "ssm" => {
                let name = serde_json::from_slice::<Value>(body).ok()?["Name"].take();
                let is_next = self.ec2.next_images_published.load(std::sync::atomic::Ordering::Relaxed);
                let image = EksImage::in_parameter(name.as_str()?, if is_next { NEXT_BUILD } else { NEWEST_BUILD })?;
                Some(Ok(json!({"Parameter": {"Value": image.id}}).to_string()))
            }
            _ => None,
        }
    }

    /// The policies of the principal that a simulation names. On EKS, the nodes' role has its own.
    fn policies_of(&self, simulation: &Params) -> Vec<Value> {
        let is_for_nodes =
            simulation.get("PolicySourceArn").is_some_and(|arn| arn.ends_with(&format!("/{INSTANCE_PROFILE}")));
        match self.eks.lock().as_ref().filter(|_| is_for_nodes) {
            Some(eks) => vec![json!({"Statement": [{"Effect": "Allow", "Action": eks.node_actions, "Resource": "*"}]})],
            None => self.policies.lock().clone(),
        }
    }

    async fn perform(&self, call: &Call) -> Reply {
        self.limits.lock().admit(&call.action, &call.params, Instant::now())?;
        self.authorize(call, "UnauthorizedOperation")?;
        self.ec2.answer(&call.region, &call.action, &call.params).await
    }

    /// `code` is the one with which the service denies a call.
    fn authorize(&self, call: &Call, code: &str) -> Result<(), AwsError> {
        let policies = self.policies.lock();
        let denied = call.iam_requests.iter().find(|it| !policies.iter().any(|policy| it.is_allowed_by(policy)));
        let Some(iam::Request { action, resource, .. }) = denied else { return Ok(()) };
        let message = format!(
            "The user is not authorized to perform: {action} on resource: {resource} because no identity-based policy \
             allows the {action} action."
        );
        Err(AwsError::new(code, message))
    }

    fn log(&self, call: &Call, outcome: &str) {
        let params: String = call.params.0.iter().map(|(name, value)| format!(" {name}={value:.80}")).collect();
        note(&self.ec2.logs.join("aws.log"), &format!("{} {} [{outcome}]{params}", call.service, call.action));
    }
}

fn render(action: &str, reply: Reply) -> Response {
    let xml = [(header::CONTENT_TYPE, "text/xml;charset=UTF-8")];
    match reply {
        Ok(content) => (xml, wire::to_xml(&format!("{action}Response"), &content)).into_response(),
        Err(error) => (error.status(), xml, error.to_xml()).into_response(),
    }
}

fn refuse_as_other_service(headers: &HeaderMap, error: &AwsError) -> Response {
    let AwsError { code, message } = error;
    let body = if headers.contains_key("x-amz-target") || !headers.contains_key(header::CONTENT_TYPE) {
        json!({"__type": code, "message": message}).to_string()
    } else {
        wire::to_xml("ErrorResponse", &json!({"Error": {"Code": code, "Message": message}}))
    };
    (error.status(), body).into_response()
}

/// A body that fails makes the server drop the connection.
fn broken_connection() -> Response {
    let failure: std::io::Result<Vec<u8>> = Err(std::io::ErrorKind::ConnectionReset.into());
    Body::from_stream(futures::stream::iter([failure])).into_response()
}
