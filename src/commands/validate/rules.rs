//! Applies the API server's rules and then the controller's to one object.

use std::collections::HashSet;

use serde_json::Value;

use super::{Severity, schema};
use crate::{
    api::{
        deployment::{Amount, MachineDeployment},
        kubelet_settings::KubeletSettings,
        labels,
        machine::Machine,
        names::{self, annotation},
        object::Object,
        problem::{Problem, Problems, annotation_field, nearest, parent_fields},
        reason::Reason,
        version::KubeVersion,
    },
    commands::{
        manifest::{Manifest, decode, is_kind},
        node_template::{self, NodeTemplate, Output},
        target::object_name,
    },
    plan::{ignored_settings, launch_config, skew},
    userdata::{NodeDefaults, versions},
};

#[derive(Default)]
struct Checker {
    errors: Problems,
    warnings: Problems,
}

/// `None` for an object of another API group.
pub fn check(object: &Value, manifest: &Manifest, server: Option<&KubeVersion>) -> Option<Vec<(Severity, Problem)>> {
    let group = object["apiVersion"].as_str()?.split('/').next()?;
    if group != names::GROUP && !is_mistyped(group, object) {
        return None;
    }
    let mut checker = Checker::default();
    let mut object = object.clone();
    if object["apiVersion"] != names::API_VERSION {
        checker.errors.add("apiVersion", format!("is not served; use {}", names::API_VERSION));
        object["apiVersion"] = names::API_VERSION.into();
    }
    let kind = object["kind"].as_str()?;
    if schema::kinds().any(|known| known == kind) {
        schema::conform(&mut object, &mut checker.errors);
        checker.check_names(&object["metadata"]);
        match checker.decode(&object) {
            Ok(template) => checker.check_template(&template, &object, manifest, server),
            Err(problem) => checker.errors.0.push(problem),
        }
    } else {
        // The group has kinds that are not drover's, such as Cluster and MachineClass.
        nearest(kind, schema::kinds()).filter(|_| kind != "MachineClass")?;
        checker.errors.add("kind", format!("is not served; use {}", node_template::KINDS));
    }
    let errors = checker.errors.0.into_iter().map(|problem| (Severity::Error, problem));
    Some(errors.chain(checker.warnings.0.into_iter().map(|problem| (Severity::Warning, problem))).collect())
}

/// Whether this is one of drover's objects with a typo in its apiVersion. Skipping it would let the file pass
/// unchecked.
fn is_mistyped(group: &str, object: &Value) -> bool {
    let is_typo = !group.contains('.') || strsim::damerau_levenshtein(group, names::GROUP) == 1;
    is_typo && schema::kinds().any(|kind| object["kind"] == kind)
}

impl Checker {
    fn check_names(&mut self, metadata: &Value) {
        let text = |key: &str| metadata[key].as_str().filter(|text| !text.is_empty());
        if text("name").or(text("generateName")).is_none() {
            self.errors.add("metadata.name", "is required; add it");
        }
        let is_part = |part: &str| object_name(part).is_ok() && !part.ends_with('-');
        if text("name").is_some_and(|name| name.len() > 253 || !name.split('.').all(is_part)) {
            let rule = "use up to 253 lower-case letters, digits, - and ., with a letter or digit at either end";
            self.errors.add("metadata.name", format!("is not valid; {rule}"));
        }
        if text("namespace").is_some_and(|name| name.len() > 63 || name.contains('.') || !is_part(name)) {
            let rule = "use up to 63 lower-case letters, digits and -, with a letter or digit at either end";
            self.errors.add("metadata.namespace", format!("is not valid; {rule}"));
        }
    }

    fn decode(&mut self, object: &Value) -> Result<NodeTemplate, Problem> {
        if is_kind::<Machine>(object) {
            let mut template = NodeTemplate::of_machine(decode(object)?);
            template.problems.0.extend(KubeletSettings::read(&template.annotations).err().unwrap_or_default().0);
            return Ok(template);
        }
        if !is_kind::<MachineDeployment>(object) {
            return decode(object).map(NodeTemplate::of_set);
        }
        // The CRD has these two as CEL rules, which only an API server evaluates.
        let deployment: MachineDeployment = decode(object)?;
        let field = "spec.strategy.rollingUpdate";
        let is_zero = |amount| matches!(amount, Amount::Count(0) | Amount::Percent(0));
        if is_zero(deployment.max_surge) && is_zero(deployment.max_unavailable) {
            self.errors.add(field, "maxSurge and maxUnavailable are both 0, so no node could be replaced; raise one");
        }
        if matches!(deployment.max_unavailable, Amount::Percent(101..)) {
            self.errors.add(format!("{field}.maxUnavailable"), "is over 100%; lower it");
        }
        Ok(NodeTemplate::of_deployment(deployment))
    }

    /// Adds the problems, except those in or below a field that already has an error.
    fn add_new(&mut self, problems: Problems) {
        let earlier: HashSet<_> = self.errors.0.iter().map(|problem| problem.field.as_str()).collect();
        let mut problems = problems.0;
        problems.retain(|problem| !parent_fields(&problem.field).any(|field| earlier.contains(field)));
        self.errors.0.extend(problems);
    }

    fn check_template(
        &mut self,
        template: &NodeTemplate,
        object: &Value,
        manifest: &Manifest,
        server: Option<&KubeVersion>,
    ) {
        let (spec_field, stored) = match template.kind == Machine::KIND.name {
            true => ("spec", &object["spec"]),
            false => ("spec.template.spec", &object["spec"]["template"]["spec"]),
        };
        let provider = if stored.get("providerSpec").is_none() && stored.get("providerConfig").is_some() {
            "providerConfig.value"
        } else {
            "providerSpec.value"
        };
        let cloud = |key: &str| format!("{spec_field}.{provider}.cloudProviderSpec.{key}");
        let kubelet_field = format!("{spec_field}.versions.kubelet");
        let instance = &template.spec.provider.instance;

        let mut found = template.problems.clone();
        labels::check_metadata(&template.meta.labels, &template.meta.annotations, &mut found);
        if let Err(cause) = launch_config::stated_cluster_id(None, instance) {
            found.add(cloud("tags"), cause.message);
        }
        self.add_new(found);

        let Some(kubelet) = &template.spec.kubelet else { return };
        let server = server.unwrap_or(kubelet);
        let allow_newer = template.meta.annotation(annotation::ALLOW_NEWER_KUBELET) == Some("true");
        if let Err(why) = versions::check(kubelet) {
            self.errors.add(&kubelet_field, why);
        } else if let Some(cause) = skew::blocked_by(&template.spec, allow_newer, server) {
            self.errors.add(&kubelet_field, cause.message);
        }
        if self.errors.0.is_empty()
            && let Err(error) = template.render(Output::Userdata, manifest, &NodeDefaults::default(), None)
        {
            let problems: Problems =
                error.downcast().unwrap_or_else(|error| Problems::from(Problem::new(provider, error.to_string())));
            let in_provider = |mut problem: Problem| {
                if problem.field.starts_with("operatingSystemSpec.") {
                    problem.field = format!("{provider}.{}", problem.field);
                }
                problem
            };
            self.add_new(Problems(problems.0.into_iter().map(in_provider).collect()).below(spec_field));
        }

        for cause in skew::warnings(&template.spec, server) {
            match cause.reason {
                Reason::NoInstanceProfile => self.warnings.add(cloud("instanceProfile"), format!("{cause}; name one")),
                _ => self.warnings.add(&kubelet_field, cause.message),
            }
        }
        if let Some(cause) = ignored_settings::profile_warning(&template.meta) {
            self.warnings.add(annotation_field(annotation::SYSTEM_PROFILE), cause.message);
        }
        if let Some(warning) = ignored_settings::flatcar_updates_warning(&template.spec) {
            self.warnings.add(format!("{spec_field}.{provider}.operatingSystemSpec.disableAutoUpdate"), warning);
        }
        if instance.require_imdsv2 == Some(true) && !versions::supports_imdsv2(kubelet) {
            let message = format!("kubelet {kubelet} cannot read IMDSv2, so it will not start; use optional");
            self.warnings.add(cloud("instanceMetadataOptions.httpTokens"), message);
        }
        if let Some(tiny) = instance.instance_types.iter().find(|name| name.ends_with(".nano")) {
            let message = format!("{tiny} has 512 MiB, too little to install and run a kubelet; use a larger type");
            self.warnings.add(cloud("instanceType"), message);
        }
    }
}
