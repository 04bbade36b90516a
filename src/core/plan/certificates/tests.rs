//! The approver decides who may join the cluster, so each of its checks has a case here.

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use serde_json::{Value, json};

use super::*;
use crate::{
    api::{
        config_var::Sensitive,
        fixtures::{decode, overlaid},
        node::Node,
        reason::Reason,
        status::Address,
        time::{Time, seconds},
    },
    plan::launch::record::Record,
    userdata::{Admission, withheld::Withheld},
};

const TOKEN_ID: &str = "abc123";
const NODE: &str = "ip-10-0-0-5.ec2.internal";
const OTHER_NODE: &str = "ip-10-0-0-6.ec2.internal";
const CREATED: Time = Time(1_000_000);

// The requests are encoded here, because a certificate library refuses to write the malformed ones.

const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const OID: u8 = 0x06;
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const ORGANIZATION: &[u8] = &[0x55, 4, 10];
const SUBJECT_ALT_NAME: &[u8] = &[0x55, 29, 17];
const EXTENSION_REQUEST: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 9, 14];
const CHALLENGE_PASSWORD: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 9, 7];
const ECDSA_WITH_SHA256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2];

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, low @ ..0x80] => vec![low],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &length[..], content].concat()
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    der(SEQUENCE, &elements.concat())
}

fn utf8(text: &str) -> Vec<u8> {
    der(0x0c, text.as_bytes())
}

fn name_attribute(oid: &[u8], value: &str) -> Vec<u8> {
    sequence(&[der(OID, oid), utf8(value)])
}

fn organization(name: &str) -> Vec<u8> {
    der(SET, &name_attribute(ORGANIZATION, name))
}

fn common_name(name: &str) -> Vec<u8> {
    der(SET, &name_attribute(COMMON_NAME, name))
}

fn subject_of(node: &str) -> Vec<Vec<u8>> {
    vec![organization("system:nodes"), common_name(&format!("system:node:{node}"))]
}

fn dns(name: &str) -> Vec<u8> {
    der(0x82, name.as_bytes())
}

fn ip(address: &str) -> Vec<u8> {
    match address.parse().unwrap() {
        IpAddr::V4(address) => der(0x87, &address.octets()),
        IpAddr::V6(address) => der(0x87, &address.octets()),
    }
}

fn attribute(oid: &[u8], value: &[u8]) -> Vec<u8> {
    sequence(&[der(OID, oid), der(SET, value)])
}

fn alt_name_extension(content: &[u8]) -> Vec<u8> {
    attribute(EXTENSION_REQUEST, &sequence(&[sequence(&[der(OID, SUBJECT_ALT_NAME), der(0x04, content)])]))
}

fn alt_names(names: &[Vec<u8>]) -> Vec<u8> {
    alt_name_extension(&sequence(names))
}

/// A PKCS#10 document in PEM for the public key of `key`, signed by `signer`.
fn signed_by(signer: &KeyPair, key: &KeyPair, subject: &[Vec<u8>], attributes: &[Vec<u8>]) -> String {
    let version = der(0x02, &[0]);
    let info = sequence(&[version, sequence(subject), key.subject_public_key_info(), der(0xa0, &attributes.concat())]);
    let signature = der(0x03, &[vec![0], signer.sign(&info).unwrap()].concat());
    let document = STANDARD.encode(sequence(&[info, sequence(&[der(OID, ECDSA_WITH_SHA256)]), signature]));
    format!("-----BEGIN CERTIFICATE REQUEST-----\n{document}\n-----END CERTIFICATE REQUEST-----\n")
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn pem(subject: &[Vec<u8>], attributes: &[Vec<u8>]) -> String {
    let key = new_key();
    signed_by(&key, &key, subject, attributes)
}

fn client_request(pem: &str) -> RequestFields {
    RequestFields {
        request: ByteString(pem.into()),
        signer_name: "kubernetes.io/kube-apiserver-client-kubelet".to_owned(),
        username: format!("system:bootstrap:{TOKEN_ID}"),
        groups: vec!["system:bootstrappers".to_owned(), "system:bootstrappers:drover".to_owned()],
        usages: vec!["digital signature".to_owned(), "client auth".to_owned()],
    }
}

fn client_request_for(node: &str) -> RequestFields {
    client_request(&pem(&subject_of(node), &[]))
}

fn serving_request(pem: &str) -> RequestFields {
    RequestFields {
        request: ByteString(pem.into()),
        signer_name: "kubernetes.io/kubelet-serving".to_owned(),
        username: format!("system:node:{NODE}"),
        groups: vec!["system:nodes".to_owned()],
        usages: vec!["digital signature".to_owned(), "key encipherment".to_owned(), "server auth".to_owned()],
    }
}

fn serving_request_for(names: &[Vec<u8>]) -> RequestFields {
    serving_request(&pem(&subject_of(NODE), &[alt_names(names)]))
}

/// A Machine whose instance `i-1` was launched with the token and is booting, unless `patch` says otherwise.
fn machine(patch: Value) -> Machine {
    let instance =
        json!({"id": "i-1", "account": "111", "nodeName": NODE, "launch": "client-token", "tokenID": TOKEN_ID});
    let booting = json!({
        "metadata": {"namespace": "pools", "name": "web-1", "uid": "web-1"},
        "spec": {"providerID": "aws:///zone-a/i-1"},
        "status": {"instance": instance},
    });
    decode(&overlaid(booting, patch))
}

fn node(name: &str, instance_id: &str) -> Node {
    decode(&json!({"metadata": {"name": name}, "spec": {"providerID": format!("aws:///zone-a/{instance_id}")}}))
}

fn cluster(machines: impl IntoIterator<Item = Machine>, nodes: impl IntoIterator<Item = Node>) -> Snapshot {
    let mut snapshot = Snapshot::default();
    machines.into_iter().for_each(|machine| drop(snapshot.machines.replace(machine)));
    nodes.into_iter().for_each(|node| drop(snapshot.nodes.replace(node)));
    snapshot.tokens.replace(token(Admission::default()));
    snapshot
}

fn token(admission: Admission) -> Token {
    let token = Token { admission, ..decode(&json!({"metadata": Token::key(TOKEN_ID)})) };
    // It is stored and read again, as it is between the launcher and the approver.
    decode(&token.document())
}

fn booting() -> Snapshot {
    cluster([machine(json!({}))], [])
}

fn joined() -> Snapshot {
    cluster([machine(json!({"status": {"nodeRef": {"name": NODE}}}))], [node(NODE, "i-1")])
}

/// What EC2 said of `i-1`, this long after the request was made.
fn listed_after(delay: Duration) -> Observation {
    let address = |(kind, address): (&str, &str)| Address { kind: kind.into(), address: address.to_owned() };
    let addresses = [("InternalIP", "10.0.0.5"), ("InternalIP", "2001:db8::5"), ("ExternalDNS", "public.example")];
    let instance = Instance {
        id: "i-1".to_owned(),
        addresses: addresses.map(address).into(),
        secondary_addresses: vec!["10.0.0.77".parse().unwrap()],
        ..Instance::default()
    };
    Observation::Present { instance: Arc::new(instance), at: CREATED + delay }
}

fn verdict_with(snapshot: &Snapshot, fields: RequestFields, instance: &Observation) -> Verdict {
    let meta = Meta { created: CREATED, ..Meta::default() };
    decide(
        snapshot,
        &CertificateRequest { meta, pending: Some(Box::new(fields)) },
        &Facts { observation: instance.clone(), ..Facts::default() },
    )
}

fn verdict(snapshot: &Snapshot, fields: RequestFields) -> Verdict {
    verdict_with(snapshot, fields, &listed_after(minutes(2)))
}

#[track_caller]
fn assert_approved(verdict: Verdict) {
    assert!(matches!(&verdict, Verdict::Approve { why, .. } if why.contains("pools/web-1")), "{verdict:?}");
}

#[track_caller]
fn assert_denied(verdict: Verdict, words: &str) {
    assert!(matches!(&verdict, Verdict::Deny(why) if why.contains(words)), "expected {words:?}, got {verdict:?}");
}

#[test]
fn a_launch_whose_userdata_gives_no_proof_joins_by_its_token() {
    assert_approved(verdict(&booting(), client_request_for(NODE)));
}

const PROOF: &str = "20270101T000000Z ASIAKEY 0123abcd a/session+token=";
const OWN_ROLE: &str = "arn:aws:sts::111:assumed-role/aws:ec2-instance/i-1";

/// The verdict in a launch that has withheld files.
fn verdict_on_proof(requires_proof: bool, proof: Option<&str>, signer: Option<Signer>) -> Verdict {
    let mut snapshot = booting();
    let withheld = Some(Withheld(Sensitive::new(STANDARD.encode("hunter2"))));
    snapshot.tokens = Default::default();
    snapshot.tokens.replace(token(Admission { requires_proof, withheld }));
    let mut meta = Meta::default();
    proof.into_iter().for_each(|proof| meta.annotate(names::annotation::IDENTITY_PROOF, proof));
    let request = CertificateRequest { meta, pending: Some(Box::new(client_request(include_str!("go-client.pem")))) };
    decide(&snapshot, &request, &Facts { signer, random: [7; 32], ..Facts::default() })
}

#[test]
fn a_token_alone_gets_neither_a_certificate_nor_a_password() {
    assert_denied(verdict_on_proof(true, None, None), "no proof");
    assert!(matches!(verdict_on_proof(false, None, None), Verdict::Approve { files: None, .. }));
    for proof in ["a", "a b c", "a b c d e", "a b c d\r\nhost: elsewhere", &format!("a b c {}", "d".repeat(9000))] {
        assert_denied(verdict_on_proof(true, Some(proof), None), "malformed");
    }
    let mut snapshot = booting();
    snapshot.tokens = Default::default();
    assert_eq!(verdict(&snapshot, client_request_for(NODE)), Verdict::Wait);
}

#[test]
fn a_proof_is_checked_against_the_request_that_carries_it() {
    let Verdict::AskSts(_, proof) = verdict_on_proof(true, Some(PROOF), None) else { panic!("STS is not asked") };
    assert_eq!(proof.request_hash, proof::hash(include_bytes!("go-client.pem")));
    assert!(!format!("{proof:?}").contains("a/session+token"));
}

#[test]
fn only_the_identity_role_of_the_machines_instance_is_approved_and_gets_the_files() {
    let signed_by = |arn: &str| verdict_on_proof(true, Some(PROOF), Some(Signer::Arn(arn.to_owned())));
    let Verdict::Approve { why, files: Some(files) } = signed_by(OWN_ROLE) else { panic!("it is not approved") };
    assert!(why.contains(OWN_ROLE) && !files.contains(&STANDARD.encode("hunter2")));
    for (own, other) in [("i-1", "i-2"), ("111", "222"), ("aws:ec2-instance", "workers"), ("arn:aws:", "arn:aws-cn:")] {
        assert_denied(signed_by(&OWN_ROLE.replace(own, other)), "the proof of identity is from");
    }
}

#[test]
fn only_a_refusal_by_sts_denies_a_proof() {
    let failure =
        |class| Err(AwsFailure { class, code: String::new(), cause: Cause::new(Reason::AWSRefused, "expired") });
    assert_denied(verdict_on_proof(true, Some(PROOF), Signer::of(failure(Class::Auth)).ok()), "expired");
    for class in [Class::Throttled, Class::NotSent, Class::Unknown] {
        assert!(Signer::of(failure(class)).is_err());
    }
}

#[test]
fn a_node_gets_a_serving_certificate_for_what_ec2_lists() {
    let names = [dns(NODE), dns("public.example"), ip("10.0.0.5"), ip("2001:db8:0::5"), ip("10.0.0.77")];
    assert_approved(verdict(&joined(), serving_request_for(&names)));
}

#[test]
fn requests_that_go_encodes_as_the_kubelet_does_are_approved() {
    assert_approved(verdict(&booting(), client_request(include_str!("go-client.pem"))));
    assert_approved(verdict(&joined(), serving_request(include_str!("go-serving.pem"))));
}

#[test]
fn a_token_gets_no_certificate_for_another_launch_or_an_unknown_name() {
    let of_another_launch = machine(json!({
        "metadata": {"name": "web-2", "uid": "web-2"},
        "spec": {"providerID": "aws:///zone-a/i-2"},
        "status": {"instance": {"id": "i-2", "nodeName": OTHER_NODE, "tokenID": "xyz789"}},
    }));
    let snapshot = cluster([machine(json!({})), of_another_launch], []);
    for name in [OTHER_NODE, "control-plane", ""] {
        assert_denied(verdict(&snapshot, client_request_for(name)), "no instance that was launched with this token");
    }
}

#[test]
fn a_client_request_waits_while_its_launch_is_open() {
    let mut launches: Value = serde_json::from_str(include_str!("../launch/format-1.json")).unwrap();
    launches[0]["tokenID"] = TOKEN_ID.into();
    let data = json!({"format": STANDARD.encode("1"), "launches": STANDARD.encode(launches.to_string())});
    let record: Record = decode(&json!({"metadata": {"name": "drover-launches-web"}, "data": data}));
    for mut snapshot in [Snapshot::default(), booting()] {
        snapshot.records.replace(record.clone());
        assert_eq!(verdict(&snapshot, client_request_for(OTHER_NODE)), Verdict::Wait);
    }
}

#[test]
fn a_token_is_worthless_once_its_machine_has_joined_failed_or_been_deleted() {
    for snapshot in [
        joined(),
        cluster([machine(json!({"status": {"nodeRef": {"name": NODE}}}))], []),
        cluster([machine(json!({}))], [node(NODE, "i-1")]),
        cluster([machine(json!({"status": {"failureReason": "JoinTimeout"}}))], []),
        cluster([machine(json!({"metadata": {"deletionTimestamp": CREATED}}))], []),
    ] {
        assert_denied(verdict(&snapshot, client_request_for(NODE)), "has joined already, or is being removed");
    }
}

#[test]
fn a_name_that_another_instances_node_has_taken_is_not_handed_out() {
    let snapshot = cluster([machine(json!({}))], [node(NODE, "i-9")]);
    assert_eq!(verdict(&snapshot, client_request_for(NODE)), Verdict::Wait);
}

#[test]
fn a_token_may_ask_only_the_kubelet_client_signer() {
    for signer in ["kubernetes.io/kube-apiserver-client", "kubernetes.io/kubelet-serving"] {
        let request = RequestFields { signer_name: signer.to_owned(), ..client_request_for(NODE) };
        assert_denied(verdict(&booting(), request), "may only ask for signer");
    }
}

#[test]
fn the_usages_must_be_a_kubelets() {
    let with = |usages: &[&str], request| RequestFields {
        usages: usages.iter().map(|usage| (*usage).to_owned()).collect(),
        ..request
    };
    for usages in [&[][..], &["digital signature"], &["client auth", "server auth"]] {
        assert_denied(verdict(&booting(), with(usages, client_request_for(NODE))), "usages");
        assert_denied(verdict(&joined(), with(usages, serving_request_for(&[dns(NODE)]))), "usages");
    }
    assert_denied(verdict(&booting(), with(&["client auth", "cert sign"], client_request_for(NODE))), "usages");
}

#[test]
fn the_subject_must_be_one_node_in_the_group_of_nodes() {
    let [nodes, own] = subject_of(NODE).try_into().unwrap();
    for subject in [
        vec![organization("system:masters"), own.clone()],
        vec![nodes.clone(), organization("system:masters"), own.clone()],
        vec![own.clone()],
        vec![nodes.clone()],
        vec![nodes.clone(), common_name(NODE)],
        vec![nodes, own, common_name("system:node:control-plane")],
    ] {
        assert_denied(verdict(&booting(), client_request(&pem(&subject, &[]))), "the subject must be");
    }
}

#[test]
fn the_request_must_be_signed_by_its_own_key() {
    let forged = signed_by(&new_key(), &new_key(), &subject_of(NODE), &[]);
    let empty = "-----BEGIN CERTIFICATE REQUEST-----\nMAA=\n-----END CERTIFICATE REQUEST-----\n";
    for text in [&forged, empty, "text", ""] {
        assert_denied(verdict(&booting(), client_request(text)), "not a validly signed");
    }
}

/// Kubernetes skips the first block because of its last line, and would sign the second.
#[test]
fn a_request_behind_a_malformed_pem_block_is_denied() {
    let decoy = pem(&subject_of(NODE), &[]).replace("END CERTIFICATE REQUEST", "END OTHER");
    let request = client_request(&(decoy + &pem(&subject_of("control-plane"), &[])));
    assert_denied(verdict(&booting(), request), "not a validly signed");
}

/// Kubernetes skips the empty set, and would sign for the last common name.
#[test]
fn a_common_name_behind_an_empty_part_of_the_subject_is_denied() {
    let subject = [subject_of(NODE), vec![der(SET, &[]), common_name("system:node:control-plane")]].concat();
    assert_denied(verdict(&booting(), client_request(&pem(&subject, &[]))), "malformed subject");
}

#[test]
fn a_client_certificate_gets_no_alternative_name() {
    for name in [dns(NODE), ip("10.0.0.5")] {
        let request = client_request(&pem(&subject_of(NODE), &[alt_names(&[name])]));
        assert_denied(verdict(&booting(), request), "no alternative names");
    }
}

#[test]
fn an_alternative_name_must_be_a_dns_name_or_an_address() {
    let (uri, email) = (der(0x86, b"spiffe://cluster/admin"), der(0x81, b"admin@example.com"));
    for name in [uri, email] {
        assert_denied(verdict(&joined(), serving_request_for(&[dns(NODE), name])), "only DNS names and IP addresses");
    }
    assert_denied(verdict(&joined(), serving_request_for(&[der(0x87, &[10, 0, 0])])), "malformed address");
    let malformed = pem(&subject_of(NODE), &[alt_names(&[dns(NODE)]), alt_name_extension(b"text")]);
    assert_denied(verdict(&joined(), serving_request(&malformed)), "malformed extension");
}

#[test]
fn a_second_extension_request_is_checked_like_the_first() {
    let attributes = [alt_names(&[dns(NODE)]), alt_names(&[dns("kubernetes.default.svc")])];
    let request = serving_request(&pem(&subject_of(NODE), &attributes));
    assert_denied(verdict(&joined(), request), "kubernetes.default.svc");
}

#[test]
fn an_attribute_that_no_kubelet_sends_is_denied() {
    let request = client_request(&pem(&subject_of(NODE), &[attribute(CHALLENGE_PASSWORD, &utf8("password"))]));
    assert_denied(verdict(&booting(), request), "no kubelet sends");
}

#[test]
fn a_serving_certificate_is_only_for_the_node_that_asks() {
    let for_another = serving_request(&pem(&subject_of(OTHER_NODE), &[alt_names(&[dns(OTHER_NODE)])]));
    let outside_the_group = RequestFields { groups: Vec::new(), ..serving_request_for(&[dns(NODE)]) };
    for request in [for_another, outside_the_group] {
        assert_denied(verdict(&joined(), request), "in its own name");
    }
    assert_denied(verdict(&joined(), serving_request(&pem(&subject_of(NODE), &[]))), "needs a name or an address");
}

#[test]
fn a_foreign_name_or_address_is_denied_once_ec2_has_had_time_to_list_it() {
    for (foreign, shown) in [(ip("10.0.0.6"), "10.0.0.6"), (ip("2001:db8::6"), "db8::6"), (dns("*.example"), "*.")] {
        let request = || serving_request_for(&[dns(NODE), ip("10.0.0.5"), foreign.clone()]);
        assert_eq!(verdict_with(&joined(), request(), &listed_after(seconds(119))), Verdict::Wait);
        assert_denied(verdict_with(&joined(), request(), &listed_after(seconds(120))), shown);
    }
}

#[test]
fn a_serving_request_waits_until_ec2_lists_the_instance() {
    for instance in [Observation::default(), Observation::Absent { at: CREATED + minutes(60) }] {
        assert_eq!(verdict_with(&joined(), serving_request_for(&[dns(NODE)]), &instance), Verdict::Wait);
    }
}

#[test]
fn a_node_that_claims_another_machines_instance_does_not_get_its_addresses() {
    let claimant = machine(json!({
        "metadata": {"name": "web-2", "uid": "web-2"},
        "spec": {"providerID": "aws:///zone-a/i-2"},
        "status": {"instance": {"id": "i-2", "nodeName": OTHER_NODE}},
    }));
    let snapshot = cluster([machine(json!({})), claimant], [node(OTHER_NODE, "i-1")]);
    let request = serving_request(&pem(&subject_of(OTHER_NODE), &[alt_names(&[ip("10.0.0.5")])]));
    let request = RequestFields { username: format!("system:node:{OTHER_NODE}"), ..request };
    assert_eq!(verdict(&snapshot, request), Verdict::NotOurs);
}

#[test]
fn requests_that_concern_no_machine_of_drovers_are_left_alone() {
    let kubeadm = vec!["system:bootstrappers:kubeadm:default-node-token".to_owned()];
    assert_eq!(verdict(&booting(), RequestFields { groups: kubeadm, ..client_request_for(NODE) }), Verdict::NotOurs);

    // Kubernetes itself approves the renewal of a client certificate.
    let (username, groups) = (format!("system:node:{NODE}"), vec!["system:nodes".to_owned()]);
    assert_eq!(verdict(&joined(), RequestFields { username, groups, ..client_request_for(NODE) }), Verdict::NotOurs);

    let of_another_controller = machine(json!({"metadata": {"labels": {"machine.k8s.io/controller": "other"}}}));
    for snapshot in [cluster([], [node(NODE, "i-1")]), cluster([of_another_controller], [node(NODE, "i-1")])] {
        assert_eq!(verdict(&snapshot, serving_request_for(&[dns(NODE)])), Verdict::NotOurs);
    }
}

#[test]
fn a_request_that_has_been_answered_is_not_answered_again() {
    let fields = client_request_for(NODE);
    let spec = json!({
        "request": fields.request, "signerName": fields.signer_name, "username": fields.username,
        "groups": fields.groups, "usages": fields.usages,
    });
    let decide_with = |conditions: Value| {
        let request = decode(&json!({"spec": spec, "status": {"conditions": conditions}}));
        decide(&booting(), &request, &Facts::default())
    };
    assert_approved(decide_with(json!([])));
    assert_eq!(decide_with(json!([{"type": "Denied", "status": "True"}])), Verdict::NotOurs);
}
