//! Writes the specs of deployments, sets and Machines as upstream needs them.
//!
//! Upstream replaces every node of a pool unless a set's template equals the deployment's letter for letter, and its
//! webhook rewrites a deployment's template at every write. So the webhook is asked what it would store, and that is
//! written to both.

use serde_json::{Value, json};

use super::{Effect, MigrationStep, Observation, Plan, is_named, is_off, is_upstreams};
use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        names::{annotation, label},
        node_spec::Template,
        object::{Key, Kind, Object, merge_patch},
        problem::Problems,
        upstream::spec::{Translation, translate},
    },
    commands::json::{items, key_of, slot, text},
    plan::{counted, listed},
};

/// Upstream's webhook fills in this field, so its presence after a dry run shows that the webhook was called.
const DEFAULTED: &str = "progressDeadlineSeconds";

/// The stored JSON of the pools that are not being deleted, before any normalisation.
#[derive(Default)]
pub struct Documents {
    /// Each as it is stored, and as the API server would store it after [`probe`] or why it would not.
    pub deployments: Vec<(Value, Result<Value, String>)>,
    pub sets: Vec<Value>,
}

/// The patch for a dry run that asks upstream's webhook about a deployment. A webhook that is switched off still
/// selects one label, so it can be asked before anything has been changed.
pub fn probe(deployment: &Value) -> Value {
    let mut patch = json!({ "metadata": { "labels": { label::WEBHOOK_OFF: "" } }, "spec": { DEFAULTED: null } });
    if let Some(spec) = merge_patch(&deployment["spec"]["template"]["spec"], &translation(deployment).spec) {
        patch["spec"]["template"]["spec"] = spec;
    }
    patch
}

fn translation(pool: &Value) -> Translation {
    translate(&pool["spec"]["template"]["spec"], &key_of(pool).namespace)
}

fn meaning(template: &Value, key: &Key) -> Template {
    Template::read(template, &key.namespace, &mut Problems::default())
}

/// Adds the step that respells the pools, and a blocker for each pool that upstream would refuse or change.
pub fn respell_pools(observed: &Observation, plan: &mut Plan) {
    let Documents { deployments, sets } = &observed.documents;
    if !deployments.is_empty() && webhooks_for(observed, MachineDeployment::KIND).next().is_none() {
        let risk = "a webhook that is added later may make machine-controller replace every node";
        plan.findings.push(format!(
            "machine-controller has no webhook for MachineDeployments to check the pools against; {risk}"
        ));
    }
    let mut pools = Vec::new();
    for (stored, answer) in deployments {
        let template = template_for_upstream(observed, stored, answer, plan);
        let mut effects = align_sets(observed, stored, &template);
        effects.extend(with_template(MachineDeployment::KIND, stored, template));
        pools.push(effects);
    }
    let is_lone = |set: &&Value| !items(&set["metadata"]["ownerReferences"]).iter().any(|it| it["controller"] == true);
    for set in sets.iter().filter(is_lone) {
        let mut template = set["spec"]["template"].clone();
        *slot(&mut template, &["spec"]) = translation(set).spec;
        pools.push(Vec::from_iter(with_template(MachineSet::KIND, set, template)));
    }
    pools.retain(|effects| !effects.is_empty());
    let description = format!(
        "rewrite the template of {} in machine-controller's format, so that no node is replaced",
        counted(pools.len(), "pool")
    );
    plan.steps.extend(MigrationStep::unless_empty(description, pools.into_iter().flatten().collect()));
}

/// The template that the deployment will have under upstream.
fn template_for_upstream(
    observed: &Observation,
    stored: &Value,
    answer: &Result<Value, String>,
    plan: &mut Plan,
) -> Value {
    let (key, found) = (key_of(stored), translation(stored));
    let refusal = |fields: &[String]| {
        let (fields, fix) = (fields.join("; "), "change the template and let drover roll it out first");
        format!("machine-controller refuses MachineDeployment {key} ({fields}); {fix}")
    };
    let has_webhook = webhooks_for(observed, MachineDeployment::KIND).next().is_some();
    let admitted = match answer {
        Ok(admitted) if has_webhook && admitted["spec"][DEFAULTED].is_null() => {
            Err("the API server does not call machine-controller's webhook")
        }
        other => other.as_ref().map_err(String::as_str),
    };
    if !found.unreadable.is_empty() {
        plan.block(Some("spec"), refusal(&found.unreadable));
    }
    if !found.unlaunchable.is_empty() {
        plan.block(Some("webhook"), refusal(&found.unlaunchable));
    } else if let (Err(why), true) = (admitted, found.unreadable.is_empty()) {
        let fix = "correct that, or machine-controller may later replace the pool's nodes";
        plan.block(Some("webhook"), format!("MachineDeployment {key} cannot be written ({why}); {fix}"));
    }

    let before = &stored["spec"]["template"];
    let mut template = before.clone();
    *slot(&mut template, &["spec"]) = found.spec;
    let template = admitted.map_or(template, |admitted| admitted["spec"]["template"].clone());
    let (is_lost, settings) = (found.is_erased && !found.ignored.is_empty(), listed(&found.ignored));
    if is_lost || !meaning(before, &key).means_the_same_as(&meaning(&template, &key)) {
        let change = if is_lost { format!("erase {settings} from") } else { "change the template of".to_owned() };
        let fix =
            "keep a copy of the manifest and pass --accept: the nodes then stay, and new ones get the changed template";
        let description = format!("machine-controller's webhook would {change} MachineDeployment {key}; {fix}");
        plan.block(Some("erased"), description);
    } else if !found.ignored.is_empty() {
        plan.findings.push(format!("new nodes of {key} will not get {settings}, which machine-controller ignores"));
    }
    template
}

/// Gives the deployment's current set an exact copy of `template`, and leaves no other set that means the same.
fn align_sets(observed: &Observation, deployment: &Value, template: &Value) -> Vec<Effect> {
    let (key, uid) = (key_of(deployment), text(&deployment["metadata"]["uid"]));
    let (before, after) = (meaning(&deployment["spec"]["template"], &key), meaning(template, &key));
    // The set is written before the deployment, so after an interruption it may already have the new meaning.
    let Some(current) = observed.current_set(uid, &before).or_else(|| observed.current_set(uid, &after)) else {
        return Vec::new();
    };
    let align = |set: &MachineSet| {
        let stored = observed.documents.sets.iter().find(|it| key_of(it) == set.meta.key)?;
        let mut wanted = template.clone();
        if set.meta.uid == current.meta.uid {
            if let Some(hash) = set.spec.template.labels.get(label::TEMPLATE_HASH) {
                *slot(&mut wanted, &["metadata", "labels", label::TEMPLATE_HASH]) = hash.as_str().into();
            }
        } else if set.spec.template.means_the_same_as(&after) {
            // Of two equal sets upstream takes the older for the current one, and would move the pool to it.
            wanted = stored["spec"]["template"].clone();
            let mark = format!("before revision {}", current.revision());
            *slot(&mut wanted, &["metadata", "annotations", annotation::FORCE_RESTART]) = mark.into();
        } else {
            return None;
        }
        with_template(MachineSet::KIND, stored, wanted)
    };
    observed.sets_of(uid).filter_map(align).collect()
}

fn with_template(kind: Kind, stored: &Value, template: Value) -> Option<Effect> {
    (stored["spec"]["template"] != template).then(|| {
        let mut object = stored.clone();
        *slot(&mut object, &["spec", "template"]) = template;
        Effect::Replace(kind, object)
    })
}

/// Upstream reads a Machine's own spec to find or terminate its instance, so a Machine that is being deleted counts
/// too.
pub fn respell_machines(observed: &Observation, plan: &mut Plan) {
    let is_guarded = webhooks_for(observed, Machine::KIND).any(|webhook| !is_off(webhook));
    let mut patches = Vec::new();
    for machine in observed.snapshot.machines.all().filter(|it| !it.is_ignored() && !it.is_released()) {
        let (key, spec) = (&machine.meta.key, machine.body()["spec"].take());
        let found = translate(&spec, &key.namespace);
        if !found.unreadable.is_empty() {
            let (owner, fields) = (machine.set_key().unwrap_or_else(|| key.clone()), found.unreadable.join("; "));
            let fix = "change the template and let drover roll it out first";
            plan.block(Some("spec"), format!("machine-controller refuses the spec of {owner} ({fields}); {fix}"));
        }
        if let Some(change) = merge_patch(&spec, &found.spec) {
            let mut patch = json!({ "spec": change });
            // Upstream's format has no hop limit, and drover must not take its absence for a removal if it returns.
            if machine.status.instance.as_ref().is_some_and(|instance| instance.metadata_hop_limit.is_some()) {
                patch["status"]["instance"]["metadataHopLimit"] = Value::Null;
            }
            if is_guarded {
                patch["metadata"]["annotations"][annotation::ALLOW_SPEC_CHANGE] = "true".into();
            }
            patches.push(Effect::Patch(Machine::KIND, key.clone(), patch));
        }
    }
    let machines = counted(patches.len(), "Machine");
    let description = format!("rewrite the spec of {machines}, so that machine-controller can read it");
    plan.steps.extend(MigrationStep::unless_empty(description, patches));
}

/// machine-controller's webhooks for this kind, on or off.
fn webhooks_for(observed: &Observation, kind: Kind) -> impl Iterator<Item = &Value> {
    let covers_kind = move |rule: &Value| items(&rule["resources"]).iter().any(|it| it == kind.plural);
    observed.webhooks.iter().flat_map(|configuration| items(&configuration["webhooks"])).filter(move |webhook| {
        is_upstreams(webhook)
            && is_named(webhook, "machine-controller")
            && items(&webhook["rules"]).iter().any(covers_kind)
    })
}
