//! Which certificate requests to approve. A token only lets the instances that were launched with it ask, and each
//! must prove which of them it is.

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
    failure::{AwsFailure, Class},
    instance::Instance,
    inventory::Observation,
    proof::{self, Proof},
    snapshot::Snapshot,
    store::{Index, Indexed},
    token::Token,
    write::{self, Write},
};
use crate::api::{
    machine::Machine,
    names,
    object::{Kind, Meta, Object, Wire},
    problem::{quoted, shortened},
    status::{Cause, Conditions},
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
    /// `files` are the launch's withheld files, encrypted to the request's key.
    Approve {
        why: String,
        files: Option<String>,
    },
    Deny(String),
    /// The request concerns one of drover's Machines, and cannot be decided yet.
    Wait,
    /// Only the proof is left to check. Decide again with [`Facts::signer`].
    AskSts(Arc<Machine>, Proof),
    NotOurs,
}

/// What a decision knows besides the objects.
#[derive(Default)]
pub struct Facts {
    /// What EC2 last said about the instance of [`serving_machine`].
    pub observation: Observation,
    pub signer: Option<Signer>,
    /// The private key with which withheld files are encrypted.
    pub random: [u8; 32],
}

/// STS's answer about a proof.
#[derive(Clone, Debug, PartialEq)]
pub enum Signer {
    Arn(String),
    Refused(String),
}

impl Signer {
    /// Fails if STS has not judged the proof.
    pub fn of(reply: Result<String, AwsFailure>) -> Result<Self, Cause> {
        match reply {
            Ok(arn) => Ok(Self::Arn(arn)),
            Err(failure) => match failure.class {
                Class::Auth | Class::Denied | Class::Configuration => Ok(Self::Refused(failure.cause.message)),
                _ => Err(failure.cause),
            },
        }
    }
}

/// What a Machine shows while STS gives no answer about its proof.
pub fn unchecked(cause: Cause) -> Cause {
    let fix = "let drover reach STS in the pool's region, by a route or a VPC endpoint";
    Cause::new(cause.reason.clone(), format!("drover cannot check its proof of identity: {cause}; {fix}"))
}

/// The Machine that has yet to join, and in whose name its launch's token asks for a certificate.
pub fn joining_machine<'a>(snapshot: &'a Snapshot, request: &CertificateRequest) -> Option<&'a Arc<Machine>> {
    let fields = request.pending.as_ref()?;
    let token = Index::Token(fields.username.strip_prefix(TOKEN_USER_PREFIX)?.to_owned());
    machine_named(snapshot, &token, &Subject::read(fields, "client auth").ok()?.node).filter(|it| it.awaits_join())
}

fn machine_named<'a>(snapshot: &'a Snapshot, token: &Index, node: &str) -> Option<&'a Arc<Machine>> {
    snapshot.machines.by(token).find(|machine| machine.status.instance.as_ref().is_some_and(|it| it.node_name == node))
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

pub fn decide(snapshot: &Snapshot, request: &CertificateRequest, facts: &Facts) -> Verdict {
    let Some(fields) = &request.pending else { return Verdict::NotOurs };
    let is_from_our_token = fields.groups.iter().any(|group| group == names::BOOTSTRAP_GROUP);
    let verdict = match (fields.username.strip_prefix(TOKEN_USER_PREFIX), serving_machine(snapshot, request)) {
        (Some(token_id), _) if is_from_our_token => decide_client(snapshot, &request.meta, fields, token_id, facts),
        (_, Some(machine)) => decide_serving(request, fields, machine, &facts.observation),
        _ => Ok(Verdict::NotOurs),
    };
    verdict.unwrap_or_else(Verdict::Deny)
}

fn decide_client(
    snapshot: &Snapshot,
    meta: &Meta,
    fields: &RequestFields,
    token_id: &str,
    facts: &Facts,
) -> Result<Verdict, String> {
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
    let Some(machine) = machine_named(snapshot, &token, &subject.node) else {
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
    let Some(Token { admission, .. }) = snapshot.tokens.get(&Token::key(token_id)).map(AsRef::as_ref) else {
        return Ok(Verdict::Wait);
    };
    let Some(annotation) = meta.annotation(names::annotation::IDENTITY_PROOF) else {
        if admission.requires_proof {
            return Err(
                "the request has no proof of the instance's identity, which drover's setup script gives".to_owned()
            );
        }
        return Ok(Verdict::Approve {
            why: format!("the token was launched with Machine {}", machine.meta.key),
            files: None,
        });
    };
    let proof = Proof::read(annotation, &fields.request.0).ok_or("the proof of identity is malformed")?;
    let Some(signer) = &facts.signer else { return Ok(Verdict::AskSts(Arc::clone(machine), proof)) };
    let why = confirm_signer(signer, machine)?;
    let files = admission.withheld.as_ref().map(|files| files.encrypt(&subject.public_key, &facts.random));
    Ok(Verdict::Approve { why, files: files.transpose().map_err(|_| "the request's key must be a P-256 one")? })
}

fn confirm_signer(signer: &Signer, machine: &Machine) -> Result<String, String> {
    let (expected, key) = (machine.status.instance.as_ref().map(proof::identity_role), &machine.meta.key);
    match signer {
        Signer::Arn(arn) if Some(arn) == expected.as_ref() => {
            Ok(format!("STS confirms the instance of Machine {key}: {arn}"))
        }
        Signer::Arn(arn) => {
            Err(format!("the proof of identity is from {}, not {}", shortened(arn, 300), expected.unwrap_or_default()))
        }
        Signer::Refused(why) => Err(format!("STS refuses the proof of identity: {why}")),
    }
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
        None => {
            let why = format!("EC2 confirms the names and addresses of Machine {}", machine.meta.key);
            Ok(Verdict::Approve { why, files: None })
        }
        Some(_) if *at < request.meta.created + ADDRESS_LAG => Ok(Verdict::Wait),
        Some(name) => Err(format!("EC2 does not list {} for instance {}", quoted(&name), instance.id)),
    }
}

/// What a well-formed kubelet request asks for.
struct Subject {
    node: String,
    public_key: Vec<u8>,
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

        let public_key = request.certification_request_info.subject_pki.raw.to_vec();
        let mut subject = Self { node, public_key, dns_names: Vec::new(), addresses: Vec::new() };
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
