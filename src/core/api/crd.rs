//! The CustomResourceDefinitions, generated from the types in `schema` and `status`.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    deployment::MachineDeployment,
    machine::Machine,
    machine_set::MachineSet,
    names,
    object::{Kind, Object},
    reason::Reason,
    schema::{DeploymentSpec, MachineSpec, SetSpec},
    status::{DeploymentStatus, MachineStatus, SetStatus, condition},
};

pub const KINDS: [Kind; 3] = [MachineDeployment::KIND, MachineSet::KIND, Machine::KIND];

pub fn name(kind: Kind) -> String {
    format!("{}.{}", kind.plural, names::GROUP)
}

pub fn definitions() -> [Value; 3] {
    [machine_deployments(), machine_sets(), machines()]
}

fn machine_deployments() -> Value {
    let about = "A pool of EC2 worker nodes that can be scaled and upgraded.";
    let mut columns = vec![count("Replicas", ".spec.replicas"), count("Updated", ".status.updatedReplicas")];
    columns.extend(pool_columns(".status.kubeletVersions"));
    definition::<MachineDeployment>("md", pool_schema::<DeploymentSpec, DeploymentStatus>(about), columns, scalable())
}

fn machine_sets() -> Value {
    let about = "A number of Machines made from one template.";
    let mut columns = vec![count("Replicas", ".spec.replicas")];
    columns.extend(pool_columns(".spec.template.spec.versions.kubelet"));
    columns.push(wide("MachineDeployment", ".metadata.ownerReferences[0].name"));
    definition::<MachineSet>("ms", pool_schema::<SetSpec, SetStatus>(about), columns, scalable())
}

fn machines() -> Value {
    let mut schema = root::<MachineSpec, MachineStatus>("One EC2 instance and its Node.");
    // kstatus takes an object without a status for healthy.
    let unobserved = json!({ "type": condition::READY, "status": "Unknown", "reason": Reason::Unobserved });
    schema["properties"]["status"]["default"] = json!({ "conditions": [unobserved] });
    let unbound = "!has(oldSelf.providerID) || oldSelf.providerID == ''";
    add_rule(
        &mut schema["properties"]["spec"],
        &format!("{unbound} || (has(self.providerID) && self.providerID == oldSelf.providerID)"),
        "providerID cannot change once it is set; delete the Machine to replace its instance",
    );
    // Kubernetes 1.25 overestimates the cost of `replace`, so the optional `v` is added to each side in turn.
    let (new, old) = ("self.spec.versions.kubelet", "oldSelf.spec.versions.kubelet");
    let may_change = format!("{} || has(oldSelf.status.update)", unbound.replace("oldSelf", "oldSelf.spec"));
    add_rule(
        &mut schema,
        &format!("{may_change} || {new} == {old} || {new} == 'v' + {old} || 'v' + {new} == {old}"),
        "versions.kubelet cannot change after the launch; change it on the MachineDeployment, or make a new Machine",
    );
    let columns = vec![
        text("Phase", ".status.phase"),
        text("Node", ".status.nodeRef.name"),
        text("Instance", ".status.instance.id"),
        text("Zone", ".status.instance.zone"),
        text("Kubelet", ".spec.versions.kubelet"),
        age(),
        wide("Type", ".status.instance.type"),
        wide("Address", ".status.addresses[?(@.type==\"InternalIP\")].address"),
        wide("OS", ".spec.providerSpec.value.operatingSystem"),
        wide("Message", ".status.conditions[?(@.status==\"False\")].message"),
        wide("Cause", ".status.disruption.cause"),
        wide("Image", ".status.instance.image"),
        wide("Containerd", ".status.software.containerd"),
        wide("Runc", ".status.software.runc"),
    ];
    // A Machine has no status subresource. Upstream writes the status together with the rest of the object, and it
    // must still work if an admin goes back to it.
    definition::<Machine>("ma", schema, columns, json!({}))
}

fn scalable() -> Value {
    json!({ "status": {}, "scale": { "specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas" } })
}

fn pool_columns(kubelet_path: &str) -> [Value; 6] {
    [
        count("Available", ".status.availableReplicas"),
        text("Kubelet", kubelet_path),
        text("Status", ".status.conditions[?(@.type==\"Progressing\")].reason"),
        age(),
        wide("OS", ".spec.template.spec.providerSpec.value.operatingSystem"),
        wide("Message", ".status.conditions[?(@.type==\"Progressing\")].message"),
    ]
}

fn text(name: &str, path: &str) -> Value {
    json!({ "name": name, "type": "string", "jsonPath": path })
}

fn wide(name: &str, path: &str) -> Value {
    json!({ "name": name, "type": "string", "jsonPath": path, "priority": 1 })
}

fn count(name: &str, path: &str) -> Value {
    json!({ "name": name, "type": "integer", "jsonPath": path })
}

fn age() -> Value {
    json!({ "name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp" })
}

fn definition<K: Object>(short_name: &str, schema: Value, columns: Vec<Value>, subresources: Value) -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": name(K::KIND),
            "annotations": {
                "api-approved.kubernetes.io": "unapproved, legacy API",
                // Deleting a CRD deletes every pool, so these keep Argo CD, Helm and Flux from pruning it.
                "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
                "helm.sh/resource-policy": "keep",
                "kustomize.toolkit.fluxcd.io/prune": "disabled",
            },
        },
        "spec": {
            "group": names::GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": K::KIND.name,
                "listKind": format!("{}List", K::KIND.name),
                "plural": K::KIND.plural,
                "singular": K::KIND.name.to_lowercase(),
                "shortNames": [short_name],
            },
            "versions": [{
                "name": names::VERSION,
                "served": true,
                "storage": true,
                "subresources": subresources,
                "additionalPrinterColumns": columns,
                "schema": { "openAPIV3Schema": schema },
            }],
        },
    })
}

fn pool_schema<Spec: JsonSchema, Status: JsonSchema>(about: &str) -> Value {
    let mut schema = root::<Spec, Status>(about);
    // kstatus takes an object without a status for healthy.
    schema["properties"]["status"]["default"] = json!({ "observedGeneration": 0 });
    let spec = &mut schema["properties"]["spec"];
    // The API server estimates a CEL rule's cost from the largest input that the schema allows, and refuses a costly
    // rule. These bounds keep the estimate low.
    let match_labels = &mut spec["properties"]["selector"]["properties"]["matchLabels"];
    match_labels["maxProperties"] = 64.into();
    match_labels["additionalProperties"]["maxLength"] = 63.into();
    add_rule(
        &mut spec["properties"]["selector"],
        "(has(self.matchLabels) && size(self.matchLabels) > 0) || \
         (has(self.matchExpressions) && size(self.matchExpressions) > 0)",
        "must not be empty; set matchLabels to some of the template's labels",
    );
    add_rule(
        spec,
        "!has(self.selector.matchLabels) || self.selector.matchLabels.all(key, \
         has(self.template.metadata) && has(self.template.metadata.labels) && \
         key in self.template.metadata.labels && self.template.metadata.labels[key] == self.selector.matchLabels[key])",
        "selector.matchLabels must match template.metadata.labels; give the template every label of the selector",
    );
    schema
}

fn root<Spec: JsonSchema, Status: JsonSchema>(about: &str) -> Value {
    let mut spec = structural::<Spec>();
    add_kubelet_rule(&mut spec);
    json!({
        "description": about,
        "type": "object",
        "required": ["spec"],
        "properties": { "spec": spec, "status": structural::<Status>() },
    })
}

fn add_kubelet_rule(spec: &mut Value) {
    for machine_spec in ["", "/properties/template/properties/spec"] {
        if let Some(kubelet) = spec.pointer_mut(&format!("{machine_spec}/properties/versions/properties/kubelet")) {
            let message = "must be a Kubernetes version, such as 1.34.3, or 1.34 on EKS";
            add_rule(kubelet, "self.matches('^v?1[.][0-9]+([.][0-9]+([-+][-+.0-9A-Za-z]*)?)?$')", message);
        }
    }
}

fn add_rule(schema: &mut Value, rule: &str, message: &str) {
    let rule = json!({ "rule": rule, "message": message });
    match &mut schema["x-kubernetes-validations"] {
        Value::Array(rules) => rules.push(rule),
        absent => *absent = json!([rule]),
    }
}

fn structural<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    clean_up(&mut schema);
    schema
}

/// Puts each description on one line, and removes titles and the defaults that `#[serde(default)]` adds. The API server
/// would write those defaults into admins' objects.
fn clean_up(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.remove("default");
    keywords.remove("title");
    if let Some(Value::String(description)) = keywords.get_mut("description") {
        *description = description.split_whitespace().collect::<Vec<_>>().join(" ");
    }
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(clean_up),
            ("items" | "additionalProperties", inner) => clean_up(inner),
            _ => {}
        }
    }
}
