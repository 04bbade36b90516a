//! The MachineSet kind.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Value, json};

use super::{
    deployment::MachineDeployment,
    kubelet_settings::KubeletSettings,
    labels, limits,
    names::{self, annotation},
    node_spec::Template,
    object::{Key, Kind, Meta, Object, Wire, typed},
    policy::{DeletePolicy, Policy},
    problem::{Problems, annotation_field},
    schema::SetSpec,
    status::SetStatus,
    time::seconds,
};

#[derive(Clone, Debug, PartialEq)]
pub struct MachineSet {
    pub meta: Meta,
    pub spec: PoolSpec,
    pub delete_policy: Option<DeletePolicy>,
    pub status: SetStatus,
}

/// The part of the spec that deployments and sets share.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolSpec {
    pub replicas: Option<i32>,
    pub min_ready_seconds: i32,
    pub selector: LabelSelector,
    pub template: Template,
    pub policy: Policy,
    /// Everything that is wrong with the object. No rollout starts or continues until this is empty.
    pub problems: Problems,
    pub has_valid_template: bool,
    /// Whether the spec could not be decoded or `replicas` is out of range. drover then does not even scale the pool.
    pub is_unreadable: bool,
}

impl PoolSpec {
    /// `problems` holds what went wrong in decoding, if anything did.
    pub(super) fn read(meta: &Meta, wire: SetSpec, mut problems: Problems) -> Self {
        if let Some(replicas) = wire.replicas.filter(|replicas| !(0..=limits::REPLICAS).contains(replicas)) {
            problems.add(
                "spec.replicas",
                format!("is {replicas}; use 0 to {}, and split a larger pool into several", limits::REPLICAS),
            );
        }
        problems.0.extend(meta.decoding_problem());
        let is_unreadable = !problems.0.is_empty();
        let mut found = Problems::default();
        let template = Template::read(&wire.template, &meta.key.namespace, &mut found);
        let kubelet_problems = |annotations| KubeletSettings::read(annotations).err().unwrap_or_default();
        found.0.extend(kubelet_problems(&template.annotations).below("spec.template").0);
        let has_valid_template = found.0.is_empty();
        if !labels::selects(&wire.selector, &template.labels) {
            found.add(
                "spec.selector",
                "does not match spec.template.metadata.labels; select only labels that the template has",
            );
        }
        let policy = Policy::read(&meta.annotations, &mut found);
        found.0.extend(kubelet_problems(&meta.annotations).0);
        if let Some(why) = template.spec.provider.why_no_spares().filter(|_| policy.warm_replicas > 0) {
            found.add(
                annotation_field(annotation::WARM_REPLICAS),
                format!("does not work with {why}; remove one of the two"),
            );
        }
        Self {
            replicas: wire.replicas,
            min_ready_seconds: wire.min_ready_seconds.unwrap_or(0),
            selector: wire.selector,
            template,
            policy,
            problems: if is_unreadable { problems } else { found },
            has_valid_template,
            is_unreadable,
        }
    }

    pub fn min_ready(&self) -> Duration {
        seconds(self.min_ready_seconds.try_into().unwrap_or(0))
    }
}

impl Object for MachineSet {
    const KIND: Kind = Kind { api_version: names::API_VERSION, name: "MachineSet", plural: "machinesets" };
    const HAS_STATUS_SUBRESOURCE: bool = true;
    type Spec = Value;
    type Status = Value;

    fn decode(mut wire: Wire<Value, Value>) -> Self {
        let meta = wire.take_meta();
        let mut problems = Problems::default();
        let spec: SetSpec = typed(&wire.spec).map_err(|problem| problems.0.push(problem)).unwrap_or_default();
        Self {
            delete_policy: DeletePolicy::parse(&spec.delete_policy).ok(),
            spec: PoolSpec::read(&meta, spec, problems.below("spec")),
            status: typed(&wire.status).unwrap_or_default(),
            meta,
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn body(&self) -> Value {
        let spec = json!({
            "replicas": self.spec.replicas,
            "minReadySeconds": self.spec.min_ready_seconds,
            "selector": self.spec.selector,
            "template": self.spec.template.stored(),
        });
        json!({ "spec": spec, "status": self.status })
    }
}

impl MachineSet {
    pub fn number(&self, annotation: &str) -> Option<u64> {
        self.meta.annotation(annotation)?.parse::<u32>().ok().map(u64::from)
    }

    pub fn revision(&self) -> u64 {
        self.number(annotation::REVISION).unwrap_or(0)
    }

    pub fn deployment_key(&self) -> Option<Key> {
        self.meta.controller_of_kind::<MachineDeployment>().map(|owner| Key::new(&self.meta.key.namespace, &owner.name))
    }
}
