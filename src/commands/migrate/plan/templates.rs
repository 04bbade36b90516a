//! Upstream replaces every node of a pool unless a set's template equals the deployment's letter for letter.
//! drover compares meanings, so the two may be spelt differently by the time that upstream is back.

use serde_json::{Value, json};

use super::{Effect, MigrationStep, Observation, Plan, is_named, is_upstreams};
use crate::{
    api::{
        deployment::MachineDeployment, machine_set::MachineSet, names::label, node_spec::Template, object::Object,
        problem::Problems,
    },
    commands::json::{items, key_of, text},
    plan::counted,
};

/// Upstream's webhook fills in this field, so its presence after a dry run shows that the webhook was called.
const DEFAULTED: &str = "progressDeadlineSeconds";

/// The stored JSON of the pools, before any normalisation.
#[derive(Default)]
pub struct Documents {
    /// Each as it is stored, and as the API server would store it after [`probe`] or why it would not.
    pub deployments: Vec<(Value, Result<Value, String>)>,
    pub sets: Vec<Value>,
}

pub fn probe() -> Value {
    json!({ "spec": { DEFAULTED: null } })
}

/// Upstream's webhook rewrites a deployment's template at its next write. So that write is made first, and the result
/// is then copied to the current set.
pub fn align(observed: &Observation, plan: &mut Plan) {
    let (mut is_bypassed, mut rewrites, mut copies) = (false, Vec::new(), Vec::new());
    let documents = observed.documents.deployments.iter();
    for (stored, admitted) in documents.filter(|(stored, _)| stored["metadata"]["deletionTimestamp"].is_null()) {
        let key = key_of(stored);
        match admitted {
            Ok(admitted) => {
                is_bypassed |= admitted["spec"][DEFAULTED].is_null();
                if admitted["spec"]["template"] != stored["spec"]["template"] {
                    rewrites.push(Effect::Patch(MachineDeployment::KIND, key, json!({})));
                }
            }
            Err(why) => {
                let fix = "correct the webhook, or machine-controller may later replace the pool's nodes";
                plan.block(Some("webhook"), format!("MachineDeployment {key} cannot be written ({why}); {fix}"));
            }
        }
        copies.extend(set_spelt_like(observed, stored).map(|set| Effect::Replace(MachineSet::KIND, set)));
    }
    let is_awaited = is_bypassed && has_webhook(observed);
    plan.steps.extend(
        is_awaited.then(|| MigrationStep::wait("the API server to call machine-controller's webhook".to_owned())),
    );
    let description = format!("let the webhook respell {}", counted(rewrites.len(), "MachineDeployment"));
    plan.steps.extend(MigrationStep::unless_empty(description, rewrites));
    let description =
        format!("respell the template of {}, so that no node is replaced", counted(copies.len(), "MachineSet"));
    plan.steps.extend(MigrationStep::unless_empty(description, copies));
}

fn has_webhook(observed: &Observation) -> bool {
    let covers_pools = |rule: &Value| items(&rule["resources"]).iter().any(|it| it == MachineDeployment::KIND.plural);
    observed.webhooks.iter().flat_map(|configuration| items(&configuration["webhooks"])).any(|webhook| {
        is_upstreams(webhook)
            && is_named(webhook, "machine-controller")
            && items(&webhook["rules"]).iter().any(covers_pools)
    })
}

/// The deployment's current set with an exact copy of the deployment's template, unless it already has that.
fn set_spelt_like(observed: &Observation, deployment: &Value) -> Option<Value> {
    let mut template = deployment["spec"]["template"].clone();
    let meaning = Template::read(&template, &key_of(deployment).namespace, &mut Problems::default());
    let current = observed.current_set(text(&deployment["metadata"]["uid"]), &meaning)?;
    let mut set = observed.documents.sets.iter().find(|set| key_of(set) == current.meta.key)?.clone();
    if let Some(hash) = current.spec.template.labels.get(label::TEMPLATE_HASH) {
        template["metadata"]["labels"][label::TEMPLATE_HASH] = hash.as_str().into();
    }
    (set["spec"]["template"] != template).then(|| {
        set["spec"]["template"] = template;
        set
    })
}
