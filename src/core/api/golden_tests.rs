//! Pins what release 6dda031 made of a spec: its normal form, the values read from it, and which fields it refused.
//!
//! The files in `golden/` were recorded from that release, and nothing rewrites them. If a normal form differs from
//! them, an upgrade of drover would replace nodes: correct the code, not the file. Only the values that are read may
//! change, together with a default.
//!
//! A file is a list of cases, separated by blank lines. A case has one or more inputs, each on a line that starts
//! with `> `, and then the outcome that all of them give. The outcome lists only what differs from the base template:
//!
//! | Line | Holds |
//! |---|---|
//! | `normal` | A digest of the whole normal form, and the part of that form whose change replaces nodes |
//! | `in place` | The part that can change on a running node |
//! | `read`, `error` | The values that are read without the references, and each field that is refused |
//! | `resolved`, `resolve error` | The same with them. Here a reference holds the name of its own key |

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    config_var::{ReadError, Reference, Referenced, Sensitive},
    fixtures::overlaid,
    node_spec::Template,
    object::merge_patch,
    problem::Problems,
    provider::ProviderSpec,
    system::{SubscriptionLogin, SystemSpec},
};

#[test]
fn cloud_provider_specs_mean_what_they_did() {
    check(include_str!("golden/cloud-provider-spec.txt"), |cloud| {
        outcome_of_provider_spec(json!({"cloudProviderSpec": cloud}))
    });
}

#[test]
fn operating_system_specs_mean_what_they_did() {
    // The input is a pair: the operating system, and its spec.
    check(include_str!("golden/operating-system-spec.txt"), |pair| {
        outcome_of_provider_spec(json!({"operatingSystem": pair[0], "operatingSystemSpec": pair[1]}))
    });
}

#[test]
fn provider_specs_mean_what_they_did() {
    check(include_str!("golden/provider-spec.txt"), outcome_of_provider_spec);
}

#[test]
fn whole_templates_mean_what_they_did() {
    check(include_str!("golden/templates.txt"), |template| outcome(&template));
}

/// Objects and instances carry these names, so a later release must still know them.
#[test]
fn every_stored_annotation_label_and_tag_is_still_known() {
    use super::names::{self, *};
    let top = [
        GROUP,
        VERSION,
        API_VERSION,
        SYSTEM_NAMESPACE,
        LEASE,
        LEASE_HOLDER_PREFIX,
        DEPLOYMENT,
        MIGRATED_SECRET,
        MIGRATED_KEYS_SECRET,
        HISTORY_SECRET,
        BOOTSTRAP_GROUP,
        KUBELET_CONFIG_PREFIX,
        KUBELET_FEATURE_GATE_PREFIX,
    ];
    let values = [label::SPOT_VALUE, label::capacity_type(true), label::capacity_type(false)];
    let listed = names::all().flat_map(|(module, name)| name.spellings.iter().map(move |it| (module, *it)));
    let others = top.map(|it| ("top", it)).into_iter().chain(values.map(|it| ("label", it)));
    let all = listed.chain(others).chain([("annotation", annotation::PREFIX), ("tag", tag::PREFIX)]);
    let present: BTreeSet<_> = all.map(|(module, name)| format!("{module} {name}")).collect();
    let missing: Vec<_> = include_str!("golden/names.txt").lines().filter(|line| !present.contains(*line)).collect();
    assert!(missing.is_empty(), "stored objects have these names, and they are gone or have changed: {missing:#?}");
}

/// Fails unless `outcome_of` gives the recorded lines for every input in a golden file.
pub fn check(golden: &str, outcome_of: impl Fn(Value) -> Vec<String>) {
    for case in golden.split("\n\n") {
        let lines = case.lines().filter(|line| !line.starts_with('#'));
        // The order of errors is not pinned, and the release gave some twice.
        let (inputs, recorded): (BTreeSet<_>, BTreeSet<_>) = lines.partition(|line| line.starts_with("> "));
        assert!(!inputs.is_empty(), "this case has no input: {case}");
        for input in inputs {
            let outcome = outcome_of(serde_json::from_str(&input[2..]).unwrap());
            assert_eq!(outcome.iter().map(String::as_str).collect::<BTreeSet<_>>(), recorded, "{input}");
        }
    }
}

fn base_template() -> Value {
    let cloud = json!({"region": "eu-central-1", "instanceType": "t3.large"});
    let provider = json!({"cloudProvider": "aws", "operatingSystem": "ubuntu", "cloudProviderSpec": cloud});
    json!({"spec": {"versions": {"kubelet": "1.33.4"}, "providerSpec": {"value": provider}}})
}

fn outcome_of_provider_spec(changes: Value) -> Vec<String> {
    outcome(&overlaid(base_template(), json!({"spec": {"providerSpec": {"value": changes}}})))
}

fn outcome(template: &Value) -> Vec<String> {
    let read = |template: &Value| Template::read(template, "pools", &mut Problems::default());
    let (base, template) = (read(&base_template()), read(template));
    let difference = |label: &str, before: &Value, after: &Value| {
        merge_patch(before, after).map(|patch| format!("{label}: {patch}"))
    };
    let errors = |label: &str, problems: &Problems| -> Vec<String> {
        problems.0.iter().map(|it| format!("{label}: {}", it.field.replacen("providerSpec.value.", ".", 1))).collect()
    };

    let [base_replacing, base_in_place] = normal_form(&base);
    let [replacing, in_place] = normal_form(&template);
    let changed = merge_patch(&base_replacing, &replacing).unwrap_or_else(|| json!({}));
    let mut lines = vec![format!("normal: {} {changed}", digest(&template.fingerprint()))];
    lines.extend(difference("in place", &base_in_place, &in_place));

    let spec = &template.spec;
    let values = values_of(&spec.provider);
    lines.extend(difference("read", &values_of(&base.spec.provider), &values));
    lines.extend(errors("error", &spec.problems));

    if spec.problems.0.is_empty() && !spec.references.is_empty() {
        match spec.resolve(&contents_of(spec.references.iter())) {
            Ok(resolved) => lines.extend(difference("resolved", &values, &values_of(&resolved))),
            Err(problems) => lines.extend(errors("resolve error", &problems)),
        }
    }
    lines
}

fn digest(text: &str) -> String {
    Sha256::digest(text)[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The part that replaces nodes, and the part that changes in place.
fn normal_form(template: &Template) -> [Value; 2] {
    let (_, _, replacing, in_place): (Value, Value, String, String) =
        serde_json::from_str(&template.fingerprint()).unwrap();
    let (kubelet, mut replacing): (String, Value) = serde_json::from_str(&replacing).unwrap();
    replacing = overlaid(replacing, json!({"kubelet": kubelet}));
    [replacing, serde_json::from_str(&in_place).unwrap()]
}

fn contents_of<'a>(references: impl Iterator<Item = &'a Reference>) -> Referenced {
    let content = |reference: &Reference| match reference.name.as_str() {
        "missing" => Err(ReadError::invalid("not found")),
        _ => Ok(Sensitive::new(&reference.key)),
    };
    references.map(|reference| (reference.clone(), content(reference))).collect()
}

/// The values are listed one by one, so that a new or renamed member of a struct does not disturb the golden files.
fn values_of(spec: &ProviderSpec) -> Value {
    let instance = &spec.instance;
    let identity = spec.account.resolve(&contents_of(spec.account.references())).map_or_else(
        |problem| json!(problem.field),
        |it| json!({"region": it.region, "keys": it.keys, "role": it.role_arn, "externalId": it.external_id}),
    );
    let values = json!({
        "identity": identity,
        "region": instance.region,
        "zone": instance.zone,
        "vpc": instance.vpc,
        "subnets": instance.subnets,
        "securityGroups": instance.security_groups,
        "profile": instance.profile,
        "hasProfile": instance.has_profile,
        "instanceTypes": instance.instance_types,
        "image": instance.image,
        "keyName": instance.key_name,
        "rootVolume": instance.root_volume,
        "extraVolumes": instance.extra_volumes,
        "tags": instance.tags,
        "publicIp": instance.written.public_ip,
        "sourceDestCheck": instance.written.source_dest_check,
        "spot": instance.spot,
        "fallBackToOnDemand": instance.fall_back_to_on_demand,
        "requireImdsv2": instance.require_imdsv2,
        "hopLimit": instance.written.metadata_hop_limit,
        "system": spec.system.map(|system| system.name()),
        "sshKeys": spec.ssh_public_keys,
        "caKey": spec.ca_public_key,
        "ipFamily": format!("{:?}", spec.ip_family),
        "cloudConfig": spec.cloud_config,
    });
    overlaid(values, system_values_of(&spec.system_spec))
}

fn system_values_of(spec: &SystemSpec) -> Value {
    let subscription = spec.subscription.as_ref().map(|subscription| {
        let login = match &subscription.login {
            SubscriptionLogin::ActivationKey(key) => json!(key),
            SubscriptionLogin::Password { user, password, auto_attach } => json!([user, password, auto_attach]),
        };
        json!({"login": login, "organization": subscription.organization, "satellite": subscription.satellite})
    });
    let environment = &spec.environment;
    json!({
        "distUpgrade": spec.dist_upgrade_on_boot,
        "unattendedUpgrades": spec.unattended_upgrades,
        "disableUpdateEngine": spec.disable_update_engine,
        "disableLocksmithd": spec.disable_locksmithd,
        "subscription": subscription,
        "preJoin": spec.pre_join_commands,
        "postJoin": spec.post_join_commands,
        "template": spec.userdata_template,
        "proxy": environment.http_proxy,
        "noProxy": environment.no_proxy,
        "certificates": Vec::from_iter(environment.ca_certificates.iter().map(|pem| digest(pem))),
        "mirrors": Vec::from_iter(environment.registry_mirrors.iter().map(|it| [&it.registry, &it.url])),
        "insecureRegistries": environment.insecure_registries,
        "logins": Vec::from_iter(environment.registry_credentials.iter().map(|it| json!([it.pattern, it.auth]))),
        "pauseImage": environment.pause_image,
        "downloadMirror": environment.download_mirror,
    })
}
