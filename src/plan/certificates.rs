//! Which certificate requests to approve. A token admits only the instances that were launched with it.

use std::{net::IpAddr, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::ByteString;
use serde::Deserialize;
use x509_parser::{
    asn1_rs::Any,
    certification_request::{X509CertificationRequest, X509CertificationRequestInfo},
    extensions::{GeneralName, ParsedExtension},
    prelude::FromDer,
};

use super::{
    instance::Instance,
    inventory::Observation,
    snapshot::Snapshot,
    store::{Index, Indexed},
    write::{self, Write},
};
use crate::api::{
    machine::Machine,
    names,
    object::{Kind, Meta, Object, Wire},
    problem::quoted,
    status::Conditions,
    time::minutes,
};

const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
const NODE_USER_PREFIX: &str = "system:node:";
const TOKEN_USER_PREFIX: &str = "system:bootstrap:";
/// How long a request may wait for EC2 to list an address that the kubelet already knows.
const ADDRESS_LAG: Duration = minutes(2);

#[derive(Clone, Debug, PartialEq)]
pub struct CertificateRequest {
    pub meta: Meta,
    /// `None` once it has been approved or denied.
    pub pending: Option<Box<RequestFields>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RequestFields {
    pub request: ByteString,
    pub signer_name: String,
    pub username: String,
    pub groups: Vec<String>,
    pub usages: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct RequestStatus {
    conditions: Conditions,
}

impl Object for CertificateRequest {
    const KIND: Kind = Kind {
        api_version: "certificates.k8s.io/v1",
        name: "CertificateSigningRequest",
        plural: "certificatesigningrequests",
    };
    type Spec = RequestFields;
    type Status = RequestStatus;

    fn decode(mut wire: Wire<RequestFields, RequestStatus>) -> Self {
        Self { meta: wire.take_meta(), pending: wire.status.conditions.0.is_empty().then(|| Box::new(wire.spec)) }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl CertificateRequest {
    pub fn is_for_serving(&self) -> bool {
        self.pending.as_ref().is_some_and(|fields| fields.signer_name == SERVING_SIGNER)
    }

    /// The bootstrap token or the Node that made the request, while the request is pending.
    pub fn requester(&self) -> Option<Index> {
        let user = &self.pending.as_ref()?.username;
        let token = user.strip_prefix(TOKEN_USER_PREFIX).map(|id| Index::Token(id.to_owned()));
        token.or_else(|| Some(Index::NodeName(user.strip_prefix(NODE_USER_PREFIX)?.to_owned())))
    }
}

impl Indexed for CertificateRequest {
    fn indexes(&self) -> Vec<Index> {
        Vec::from_iter(self.requester())
    }

    fn is_terminal(&self) -> bool {
        self.pending.is_none()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Approve(String),
    Deny(String),
    /// The request concerns one of drover's Machines, and cannot be decided yet.
    Wait,
    NotOurs,
}

/// The Machine whose instance must have the names and addresses that a serving request asks for.
pub fn serving_machine<'a>(snapshot: &'a Snapshot, request: &CertificateRequest) -> Option<&'a Arc<Machine>> {
    let fields = request.pending.as_ref().filter(|_| request.is_for_serving())?;
    let node = snapshot.node_named(fields.username.strip_prefix(NODE_USER_PREFIX)?)?;
    snapshot.machines_related_to(node).find(|machine| !machine.is_ignored() && snapshot.node_of(machine) == Some(node))
}

/// Keeps the denial of a serving certificate on the Machine, where its pool shows it, until one is approved.
pub fn note_verdict(snapshot: &Snapshot, request: &CertificateRequest, denial: Option<&str>) -> Option<Write> {
    write::edit(serving_machine(snapshot, request)?, |machine| match denial {
        Some(why) => machine.meta.annotate(names::annotation::CERTIFICATE_DENIED, why),
        None => drop(machine.meta.annotations.remove(names::annotation::CERTIFICATE_DENIED)),
    })
}

/// `observation` is what EC2 last said about the instance of [`serving_machine`].
pub fn decide(snapshot: &Snapshot, request: &CertificateRequest, observation: &Observation) -> Verdict {
    let Some(fields) = &request.pending else { return Verdict::NotOurs };
    let is_from_our_token = fields.groups.iter().any(|group| group == names::BOOTSTRAP_GROUP);
    let verdict = match (fields.username.strip_prefix(TOKEN_USER_PREFIX), serving_machine(snapshot, request)) {
        (Some(token_id), _) if is_from_our_token => decide_client(snapshot, fields, token_id),
        (_, Some(machine)) => decide_serving(request, fields, machine, observation),
        _ => Ok(Verdict::NotOurs),
    };
    verdict.unwrap_or_else(Verdict::Deny)
}

fn decide_client(snapshot: &Snapshot, fields: &RequestFields, token_id: &str) -> Result<Verdict, String> {
    if fields.signer_name != CLIENT_SIGNER {
        return Err(format!("a bootstrap token may only ask for signer {CLIENT_SIGNER}"));
    }
    let token = Index::Token(token_id.to_owned());
    let is_still_binding = snapshot.records.by(&token).next().is_some();
    // No Machine is bound yet, so waiting here avoids checking the signature on every reconcile.
    if is_still_binding && snapshot.machines.by(&token).next().is_none() {
        return Ok(Verdict::Wait);
    }
    let subject = Subject::read(fields, "client auth")?;
    if !subject.dns_names.is_empty() || !subject.addresses.is_empty() {
        return Err("a client certificate must have no alternative names".to_owned());
    }
    let has_name =
        |machine: &&Arc<Machine>| machine.status.instance.as_ref().is_some_and(|it| it.node_name == subject.node);
    let Some(machine) = snapshot.machines.by(&token).find(has_name) else {
        let why = format!("no instance that was launched with this token is named {}", quoted(&subject.node));
        return if is_still_binding { Ok(Verdict::Wait) } else { Err(why) };
    };
    if !machine.awaits_join() || snapshot.node_of(machine).is_some() {
        return Err(format!("Machine {} has joined already, or is being removed", machine.meta.key));
    }
    // The certificate would give control of the existing Node with that name. If that Node is stale, the Machine's
    // reconciler deletes it first.
    if snapshot.node_named(&subject.node).is_some() {
        return Ok(Verdict::Wait);
    }
    Ok(Verdict::Approve(format!("the token was launched with Machine {}", machine.meta.key)))
}

fn decide_serving(
    request: &CertificateRequest,
    fields: &RequestFields,
    machine: &Machine,
    observation: &Observation,
) -> Result<Verdict, String> {
    let subject = Subject::read(fields, "server auth")?;
    let is_own = fields.username.strip_prefix(NODE_USER_PREFIX) == Some(&subject.node);
    if !is_own || !fields.groups.iter().any(|group| group == "system:nodes") {
        return Err("a Node may ask only for a certificate in its own name".to_owned());
    }
    if subject.dns_names.is_empty() && subject.addresses.is_empty() {
        return Err("a serving certificate needs a name or an address".to_owned());
    }
    let Observation::Present { instance, at } = observation else { return Ok(Verdict::Wait) };
    match subject.unconfirmed(instance) {
        None => Ok(Verdict::Approve(format!("EC2 confirms the names and addresses of Machine {}", machine.meta.key))),
        Some(_) if *at < request.meta.created + ADDRESS_LAG => Ok(Verdict::Wait),
        Some(name) => Err(format!("EC2 does not list {} for instance {}", quoted(&name), instance.id)),
    }
}

/// What a well-formed kubelet request asks for.
struct Subject {
    node: String,
    dns_names: Vec<String>,
    addresses: Vec<IpAddr>,
}

impl Subject {
    fn read(fields: &RequestFields, purpose: &str) -> Result<Self, String> {
        let allowed = [purpose, "digital signature", "key encipherment"];
        if !fields.usages.iter().any(|usage| usage == purpose)
            || fields.usages.iter().any(|it| !allowed.contains(&it.as_str()))
        {
            return Err(format!("the usages must be {}", allowed.join(", ")));
        }
        let unreadable = || "the request is not a validly signed PKCS#10 document".to_owned();
        let der = only_pem_block(&fields.request.0).ok_or_else(unreadable)?;
        let (_, request) = X509CertificationRequest::from_der(&der).map_err(|_| unreadable())?;
        request.verify_signature().map_err(|_| unreadable())?;

        let name = &request.certification_request_info.subject;
        if count_subject_attributes(&request.certification_request_info) != Some(name.iter_attributes().count()) {
            return Err("the request has a malformed subject".to_owned());
        }
        let common: Vec<_> = name.iter_common_name().map(|part| part.as_str().ok()).collect();
        let organizations: Vec<_> = name.iter_organization().map(|part| part.as_str().ok()).collect();
        let node = match (common.as_slice(), organizations.as_slice()) {
            ([Some(common)], [Some("system:nodes")]) => common.strip_prefix(NODE_USER_PREFIX),
            _ => None,
        };
        let node = node.ok_or("the subject must be CN=system:node:<name>, O=system:nodes")?.to_owned();

        let mut subject = Self { node, dns_names: Vec::new(), addresses: Vec::new() };
        // Go's signer merges every extension request, so all are read here too.
        for attribute in request.certification_request_info.iter_attributes() {
            let x509_parser::cri_attributes::ParsedCriAttribute::ExtensionRequest(wanted) =
                attribute.parsed_attribute()
            else {
                return Err("the request has an attribute that no kubelet sends".to_owned());
            };
            for extension in &wanted.extensions {
                subject.add(extension.parsed_extension())?;
            }
        }
        Ok(subject)
    }

    fn add(&mut self, extension: &ParsedExtension) -> Result<(), String> {
        let names = match extension {
            ParsedExtension::SubjectAlternativeName(alternative) => &alternative.general_names,
            ParsedExtension::ParseError { .. } => return Err("the request has a malformed extension".to_owned()),
            _ => return Ok(()),
        };
        for name in names {
            match name {
                GeneralName::DNSName(name) => self.dns_names.push((*name).to_owned()),
                GeneralName::IPAddress(bytes) => {
                    let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
                    let address = v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from));
                    self.addresses.push(address.map_err(|_| "the request has a malformed address")?);
                }
                _ => return Err("only DNS names and IP addresses may be alternative names".to_owned()),
            }
        }
        Ok(())
    }

    fn unconfirmed(&self, instance: &Instance) -> Option<String> {
        let known = || instance.addresses.iter().map(|address| &address.address);
        let name = self.dns_names.iter().find(|name| **name != self.node && !known().any(|known| known == *name));
        let is_known = |address: &IpAddr| {
            instance.secondary_addresses.contains(address) || known().any(|known| known.parse().as_ref() == Ok(address))
        };
        name.cloned().or_else(|| self.addresses.iter().find(|address| !is_known(address)).map(IpAddr::to_string))
    }
}

/// The content of `text`, if that is exactly one PEM block.
///
/// Kubernetes skips a malformed block and signs the next one, so a lenient reader could approve a request other than
/// the one that gets signed.
fn only_pem_block(text: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(text).ok()?.trim_end();
    let body = text.strip_prefix("-----BEGIN CERTIFICATE REQUEST-----")?;
    let body = body.strip_suffix("-----END CERTIFICATE REQUEST-----")?;
    STANDARD.decode(body.replace(['\r', '\n'], "")).ok()
}

/// How many attributes the encoded subject holds.
///
/// `x509_parser` silently ends a name at the first part that it cannot read, such as an empty set. Kubernetes reads
/// on and takes the last common name, so the caller must make sure that no attribute was left out.
fn count_subject_attributes(info: &X509CertificationRequestInfo) -> Option<usize> {
    let (_, info) = Any::from_der(info.raw).ok()?;
    let subject = *der_contents(info.data)?.get(1)?;
    der_contents(subject)?.into_iter().map(|set| Some(der_contents(set)?.len())).sum()
}

/// The content of each DER element in `bytes`, unless one of them is malformed.
fn der_contents(mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let mut contents = Vec::new();
    while !bytes.is_empty() {
        let (rest, element) = Any::from_der(bytes).ok()?;
        contents.push(element.data);
        bytes = rest;
    }
    Some(contents)
}

#[cfg(test)]
mod tests;
