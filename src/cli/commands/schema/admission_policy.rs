//! `manifests/warnings.yaml`: the admission policy that makes `kubectl apply` warn, made from the table of fields.
//!
//! Each section of the provider spec is a CEL variable that holds a list of maps: none if the section is absent, and
//! several if it is the item of a list. No message shows a value, because a value may be a secret.

use serde_json::{Value, json};

use crate::{
    api::{
        builtin::{POLICY, POLICY_BINDING},
        crd,
        labels::TAINT_EFFECTS,
        names::{self, label},
        policy::{self, Policy},
        provider_fields::{Field, Section, top_level, types::Shape},
        system::OperatingSystem,
        version::KubeVersion,
    },
    commands::{generated::keep_current, shipped::as_yaml},
};

/// The name of the policy, and of its binding.
const WARNING_POLICY: &str = "drover-warnings";

/// Matches drover's annotations, and those that were meant to be, such as `drover.io/protect`.
pub const OWN_ANNOTATION: &str = "^drover([.][a-z]+)?/";

#[derive(Default)]
struct Rules {
    variables: Vec<Value>,
    validations: Vec<Value>,
}

/// A CEL list of strings.
fn list<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    let quoted: Vec<_> = words.into_iter().map(|word| format!("'{}'", word.as_ref())).collect();
    format!("[{}]", quoted.join(", "))
}

impl Rules {
    fn define(&mut self, name: &str, expression: &str) {
        self.variables.push(json!({ "name": name, "expression": expression }));
    }

    fn require(&mut self, expression: &str, message: &str) {
        self.validations.push(json!({ "expression": expression, "message": message }));
    }

    /// `keys` gives the unknown keys as one string.
    fn refuse_unknown(&mut self, variable: &str, keys: &str, place: &str) {
        self.define(variable, keys);
        let fix = "; `drover validate -f FILE` suggests the nearest name";
        self.validations.push(json!({
            "expression": format!("variables.{variable} == ''"),
            "message": format!("{place} has an unknown key{fix}"),
            "messageExpression": format!("'{place} has the unknown key ' + variables.{variable} + '{fix}'"),
        }));
    }

    fn add_section(&mut self, variable: &str, path: &str, section: Section) {
        let known = list(section.iter().map(|field| field.name.to_lowercase()));
        let unknown = format!(
            "variables.{variable}.map(m, m.filter(k, !(k.lowerAscii() in {known})).join(', '))\
             .filter(keys, keys != '').join(', ')"
        );
        self.refuse_unknown(&format!("unknown_in_{variable}"), &unknown, path);
        for field in section {
            self.add_field(variable, path, field);
        }
    }

    fn add_field(&mut self, parent: &str, parent_path: &str, field: &Field) {
        let path = format!("{}.{}", parent_path.trim_start_matches("providerSpec.value"), field.name);
        let path = path.trim_start_matches('.');
        let is_set = format!("k.lowerAscii() == '{}' && m[k] != null && m[k] != ''", field.name.to_lowercase());
        if let Some(advice) = field.required {
            self.require(
                &format!("variables.{parent}.all(m, m.exists(k, {is_set}))"),
                &format!("{path} is required; {advice}"),
            );
        }
        let shape = field.shape();
        if let Some((test, expected)) = test_of(&shape) {
            let expression = format!("variables.{parent}.all(m, m.filter(k, {is_set}).map(k, m[k]).all(v, {test}))");
            self.require(&expression, &format!("{path} must be {expected}"));
        }
        if !shape.inner_fields().is_empty() {
            let values = format!("variables.{parent}.map(m, m.filter(k, {is_set}).map(k, m[k]))");
            let mut maps = format!("({values} + [[]])[0]");
            if matches!(shape, Shape::List { .. }) {
                maps = format!("({maps}.filter(v, type(v) == list) + [dyn([])])[0]");
            }
            self.define(field.name, &format!("dyn({maps}.filter(v, type(v) == map))"));
            self.add_section(field.name, path, shape.inner_fields());
        }
    }

    fn add_template_annotations(&mut self) {
        let for_pools = list(policy::known().map(|(key, _)| key).filter(|key| Policy::is_only_for_pools(key)));
        let fix = "which does not apply there; move it to the metadata.annotations of the pool itself";
        for (variable, path) in [("in_template", "template"), ("in_node_metadata", "template.spec")] {
            let annotations =
                format!("dyn(object).spec.?{}.?metadata.?annotations.orValue({{}})", path.replace('.', ".?"));
            self.define(variable, &format!("{annotations}.filter(k, k in {for_pools}).join(', ')"));
            self.validations.push(json!({
                "expression": format!("variables.{variable} == ''"),
                "message": format!("spec.{path}.metadata has an annotation for a pool, {fix}"),
                "messageExpression": format!("'spec.{path}.metadata has the annotation ' + variables.{variable} + ', {fix}'"),
            }));
        }
    }

    fn add_annotations(&mut self) {
        let of_pool = "request.kind.kind == 'MachineDeployment' ? object.metadata.?annotations.orValue({}) : {}";
        self.define("annotations", &format!("dyn({of_pool})"));
        let known = list(policy::known().map(|(key, _)| key));
        let is_unknown = format!("k.matches('{OWN_ANNOTATION}') && !(k in {known}) && variables.annotations[k] != ''");
        let unknown = format!("variables.annotations.filter(k, {is_unknown}).join(', ')");
        self.refuse_unknown("unknown_annotations", &unknown, "metadata.annotations");
        for (key, syntax) in policy::known() {
            let Some(pattern) = syntax.pattern() else { continue };
            let examples: Vec<_> = syntax.examples().iter().map(|example| format!("{example:?}")).collect();
            self.require(
                &format!("variables.annotations[?'{key}'].orValue('').matches('{pattern}')"),
                &format!("the annotation {key} is not valid; write a value such as {}", examples.join(" or ")),
            );
        }
    }
}

/// A CEL test of the value `v`, and what it expects. A map in place of a single value is a reference.
fn test_of(shape: &Shape) -> Option<(String, String)> {
    let single = |test: String| format!("type(v) == map || (type(v) != list && {test})");
    Some(match shape {
        Shape::Unused => return None,
        Shape::Text | Shape::Amount => ("type(v) != list".to_owned(), "a single value, not a list".to_owned()),
        Shape::Flag => {
            let words = list(["true", "false", "t", "f", "1", "0"]);
            (single(format!("string(v).lowerAscii() in {words}")), "true or false".to_owned())
        }
        Shape::Number(range) => {
            let (least, most) = (range.start(), range.end());
            let test = format!(
                "string(v).matches('^[0-9]{{1,9}}$') && (int(v) == 0 || (int(v) >= {least} && int(v) <= {most}))"
            );
            (single(test), format!("a whole number from {least} to {most}"))
        }
        Shape::Choice(words) => {
            let test = format!("string(v).lowerAscii() in {}", list(words.iter().map(|word| word.to_lowercase())));
            (single(test), words.join(" or "))
        }
        Shape::List { .. } => ("type(v) == list".to_owned(), "a list".to_owned()),
        Shape::Object(_) | Shape::Tags { .. } | Shape::Document => ("type(v) == map".to_owned(), "a map".to_owned()),
    })
}

fn objects() -> [Value; 2] {
    let mut rules = Rules::default();
    rules.define("spec", "dyn(object).spec.?template.?spec.orValue(dyn(object).spec)");
    let sources = "[variables.spec.?providerSpec.orValue(null), variables.spec.?providerConfig.orValue(null)]";
    rules.define(
        "value",
        &format!("dyn({sources}.filter(s, s != null && has(s.value)).map(s, s.value).filter(v, type(v) == map))"),
    );
    rules.add_section("value", "providerSpec.value", top_level::FIELDS);
    rules.add_annotations();
    rules.add_template_annotations();
    rules.require(
        &format!("variables.spec.?taints.orValue([]).all(t, t.?effect.orValue('') in {})", list(TAINT_EFFECTS)),
        &format!("the effect of a taint must be {}", TAINT_EFFECTS.join(" or ")),
    );
    let systems_of_eks = list([OperatingSystem::Amzn2023, OperatingSystem::Bottlerocket].map(OperatingSystem::name));
    rules.require(
        &format!(
            "!variables.spec.versions.kubelet.matches('^v?1[.][0-9]+$') || \
             variables.value.all(m, m.exists(k, k.lowerAscii() == 'operatingsystem' && m[k] in {systems_of_eks}))"
        ),
        &format!("versions.kubelet {}", KubeVersion::LACKS_PATCH),
    );
    let policy = json!({
        "failurePolicy": "Ignore",
        "matchConstraints": {
            // The sets and Machines of a deployment have this label. drover writes those, and writes them often.
            "objectSelector": { "matchExpressions": [{ "key": label::TEMPLATE_HASH, "operator": "DoesNotExist" }] },
            "resourceRules": [{
                "apiGroups": [names::GROUP],
                "apiVersions": [names::VERSION],
                "resources": crd::KINDS.map(|kind| kind.plural),
                "operations": ["CREATE", "UPDATE"],
                "scope": "*",
            }],
        },
        "variables": rules.variables,
        "validations": rules.validations,
    });
    let binding = json!({ "policyName": WARNING_POLICY, "validationActions": ["Warn"] });
    [(POLICY, policy), (POLICY_BINDING, binding)].map(|(kind, spec)| {
        json!({ "apiVersion": kind.api_version, "kind": kind.name, "metadata": { "name": WARNING_POLICY }, "spec": spec })
    })
}

#[test]
fn the_shipped_warning_policy_is_current() {
    let heading = "# Makes `kubectl apply` warn of a mistake in a pool. It refuses nothing, and needs Kubernetes 1.30 or later.\n\
                   # hack/generate writes this file.\n";
    keep_current("manifests/warnings.yaml", &format!("{heading}{}", as_yaml(objects()).unwrap()));
}
