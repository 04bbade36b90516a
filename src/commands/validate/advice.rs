//! Advice on the defaults that are frozen for compatibility, and are not what a production pool wants.
//!
//! Writing a field out ends its advice, whatever the value.

use super::rules::WrittenCloudSpec;
use crate::{
    api::{
        deployment::MachineDeployment,
        names::annotation,
        object::Object,
        problem::{Problems, annotation_field},
        provider_fields::{cloud, metadata_options},
    },
    commands::node_template::NodeTemplate,
};

pub fn on_defaults(template: &NodeTemplate, written: &WrittenCloudSpec, advice: &mut Problems) {
    let mut unless_any = |keys: &[&str], message: &str| {
        if !keys.iter().any(|key| written.has(&[key])) {
            advice.add(written.field(keys[0]), format!("is not set, so {message}"));
        }
    };
    let is_deployment = template.kind == MachineDeployment::KIND.name;
    if is_deployment {
        let places =
            [cloud::SUBNET_IDS.name, cloud::SUBNET_SELECTOR.name, cloud::SUBNET_ID.name, cloud::AVAILABILITY_ZONE.name];
        unless_any(&places, "every node runs in one zone; list subnets in three zones");
    }
    unless_any(&[cloud::DISK_TYPE.name], "the root volume is magnetic; use gp3");
    let encryption = [cloud::EBS_VOLUME_ENCRYPTED.name, cloud::KMS_KEY_ID.name];
    unless_any(&encryption, "the volumes are encrypted only if that is the account's default; set it to true");
    unless_any(
        &[cloud::ASSIGN_PUBLIC_IP.name],
        "each node has a public address; set it to false if the subnets have a NAT gateway",
    );

    let hop_limit = [cloud::INSTANCE_METADATA_OPTIONS.name, metadata_options::HOP_LIMIT.name];
    if !written.has(&hop_limit) {
        let message =
            "is not set, so every pod can read the instance profile's keys; set it to 1 unless pods need them";
        advice.add(written.field(&hop_limit.join(".")), message);
    }
    if is_deployment && template.meta.annotation(annotation::HEALTH_GATE).is_none() {
        let message = "is not set, so a rollout goes on when pods fail on the new nodes, unless drover runs with \
                       --health-gate; set it to 10m";
        advice.add(annotation_field(annotation::HEALTH_GATE), message);
    }
}
