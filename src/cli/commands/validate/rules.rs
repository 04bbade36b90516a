//! Applies the API server's rules and then the controller's to one object.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::{Against, Severity, mistakes, schema};
use crate::{
    api::{
        config_var::Reference,
        deployment::{Amount, MachineDeployment},
        kubelet_settings::KubeletSettings,
        labels,
        machine::Machine,
        names::{self, annotation},
        object::Object,
        policy::Policy,
        problem::{Problem, Problems, annotation_field, nearest, parent_fields},
        provider_fields::top_level,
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
    unchecked: Vec<String>,
}

/// The object's own file, and all the files.
type Files<'a> = (&'a Manifest, &'a [Manifest]);

/// The `cloudProviderSpec` as the admin wrote it, which shows what was left to a default.
pub struct WrittenCloudSpec<'a> {
    value: &'a Value,
    path: String,
}

impl WrittenCloudSpec<'_> {
    /// Whether the field at this path of keys is set.
    pub fn has(&self, keys: &[&str]) -> bool {
        let value = keys.iter().fold(self.value, |map, key| child(map, key));
        !value.is_null() && value != ""
    }

    pub fn field(&self, key: &str) -> String {
        format!("{}.{key}", self.path)
    }
}

/// The keys of a provider spec match without regard to case.
fn child<'a>(map: &'a Value, key: &str) -> &'a Value {
    let mut entries = map.as_object().into_iter().flatten();
    entries.find(|(name, _)| name.eq_ignore_ascii_case(key)).map_or(&Value::Null, |(_, value)| value)
}

/// `None` for an object of another API group. The references that it cannot follow are added to `unchecked`.
pub fn check(
    object: &Value,
    files: Files,
    against: &Against,
    unchecked: &mut BTreeSet<String>,
) -> Option<Vec<(Severity, Problem)>> {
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
            Ok(template) => checker.check_template(&template, &object, files, against),
            Err(problem) => checker.errors.0.push(problem),
        }
    } else {
        // The group has kinds that are not drover's, such as Cluster and MachineClass.
        nearest(kind, schema::kinds()).filter(|_| kind != "MachineClass")?;
        checker.errors.add("kind", format!("is not served; use {}", node_template::KINDS));
    }
    unchecked.extend(checker.unchecked);
    let levels = [(Severity::Error, checker.errors), (Severity::Warning, checker.warnings)];
    Some(levels.into_iter().flat_map(|(severity, found)| found.0.into_iter().map(move |it| (severity, it))).collect())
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
        self.errors.0.extend(Policy::misplaced_in(&deployment.spec.template).0);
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
        (own_file, all_files): Files,
        against: &Against,
    ) {
        let (spec_field, stored) = match template.kind == Machine::KIND.name {
            true => ("spec", &object["spec"]),
            false => ("spec.template.spec", &object["spec"]["template"]["spec"]),
        };
        let is_old_style = stored.get("providerSpec").is_none() && stored.get("providerConfig").is_some();
        let source = if is_old_style { "providerConfig" } else { "providerSpec" };
        let provider = &format!("{source}.value");
        let written = WrittenCloudSpec {
            value: child(&stored[source]["value"], top_level::CLOUD_PROVIDER_SPEC.name),
            path: format!("{spec_field}.{provider}.cloudProviderSpec"),
        };
        let cloud = |key: &str| written.field(key);
        let referenced =
            |reference: &Reference| [own_file].into_iter().chain(all_files).find_map(|file| file.referenced(reference));
        let kubelet_field = format!("{spec_field}.versions.kubelet");
        let instance = &template.spec.provider.instance;

        let mut found = template.problems.clone();
        labels::check_metadata(&template.meta.labels, &template.meta.annotations, &mut found);
        if let Err(cause) = launch_config::stated_cluster_id(None, instance) {
            found.add(cloud("tags"), cause.message);
        }
        self.add_new(found);
        mistakes::in_annotations(object, &mut self.warnings);
        mistakes::in_cloud_spec(instance, &written, &mut self.warnings);

        let Some(kubelet) = &template.spec.kubelet else { return };
        let server = against.server.as_ref().unwrap_or(kubelet);
        let joining = against.joining.clone().or_assumed_for(template.spec.provider.system);
        let allow_newer = template.meta.annotation(annotation::ALLOW_NEWER_KUBELET) == Some("true");
        // A number such as 1.30 has lost its last digit by now.
        if self.errors.0.iter().any(|problem| problem.field == kubelet_field) {
            return;
        }
        match (joining.installs_software(), template.spec.names_patch()) {
            (true, false) => self.warnings.add(&kubelet_field, KubeVersion::LACKS_PATCH),
            (false, true) => {
                self.warnings
                    .add(&kubelet_field, format!("the image decides the patch; write \"1.{}\"", kubelet.minor));
            }
            _ => {}
        }
        if let Err(why) = versions::check(kubelet) {
            self.errors.add(&kubelet_field, why);
        } else if let Err(problems) = joining.check(&template.spec.provider) {
            self.add_new(problems.below(provider).below(spec_field));
        } else if let Some(cause) = skew::blocked_by(&template.spec, allow_newer, server, &joining) {
            self.errors.add(&kubelet_field, cause.message);
        }
        if self.errors.0.is_empty()
            && let Err(error) = template.render(
                Output::Userdata,
                referenced,
                &NodeDefaults { joining, ..NodeDefaults::default() },
                None,
            )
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

        let unchecked = template.spec.references.iter().filter(|reference| referenced(reference).is_none());
        self.unchecked.extend(unchecked.map(ToString::to_string));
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
        if instance.image.is_some() && template.meta.annotation(annotation::IMAGE_UPDATES) == Some("auto") {
            self.warnings.add(annotation_field(annotation::IMAGE_UPDATES), "has no effect beside ami; use amiSelector");
        }
        if instance.falls_back_from_reservation
            && instance.placement.is_default()
            && template.spec.references.is_empty()
        {
            self.warnings.add(cloud("capacityReservationFallback"), "has no effect without capacityReservationId");
        }
        if let Some(tiny) = instance.instance_types.iter().find(|name| name.ends_with(".nano")) {
            let message = format!("{tiny} has 512 MiB, too little to install and run a kubelet; use a larger type");
            self.warnings.add(cloud("instanceType"), message);
        }
    }
}
