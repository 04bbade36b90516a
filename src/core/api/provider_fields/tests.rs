//! Checks every entry of the table against the reader, the normal form and the schema.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Field, Section, all_outside_lists, cloud, metadata_options, schema, top_level, types::Shape};
use crate::api::{
    fixtures::{machine_spec, overlaid},
    node_spec::NodeSpec,
    system::OperatingSystem,
};

/// Stands in a path for the first item of a list.
const FIRST_ITEM: &str = "[0]";

/// A field, and the keys that lead to it from `providerSpec.value`.
struct Entry {
    path: Vec<&'static str>,
    field: &'static Field,
}

impl Entry {
    fn all() -> Vec<Self> {
        Self::all_below(&[], top_level::FIELDS)
    }

    fn all_below(parent: &[&'static str], section: Section) -> Vec<Self> {
        let mut all = Vec::new();
        for field in section {
            let mut path = [parent, &[field.name]].concat();
            all.push(Self { path: path.clone(), field: *field });
            if matches!(field.shape(), Shape::List { .. }) {
                path.push(FIRST_ITEM);
            }
            all.extend(Self::all_below(&path, field.shape().inner_fields()));
        }
        all
    }

    fn name(&self) -> String {
        self.path.join(".").replace(".[", "[")
    }

    fn is_in_a_list(&self) -> bool {
        self.path.contains(&FIRST_ITEM)
    }

    /// Reads `base` with this field set to `value`.
    fn set(&self, base: &Value, value: impl Into<Value>) -> Arc<NodeSpec> {
        let mut spec = base.clone();
        let mut place = &mut spec["providerSpec"]["value"];
        for key in &self.path {
            place = if *key == FIRST_ITEM { &mut place[0] } else { &mut place[*key] };
        }
        *place = value.into();
        NodeSpec::read(spec, "pools")
    }

    fn unset(&self, base: &Value) -> Arc<NodeSpec> {
        self.set(base, Value::Null)
    }

    fn has_problem_in(&self, spec: &NodeSpec) -> bool {
        let path = format!("providerSpec.value.{}", self.name());
        spec.problems.0.iter().any(|problem| problem.field.starts_with(&path))
    }
}

/// Valid specs, such that every field is read in at least one. Some fields count only if another is set.
fn bases() -> Vec<Value> {
    let volumes = json!([{"deviceName": "/dev/sdf", "diskSize": 200}]);
    let clouds = [
        json!({"extraVolumes": volumes}),
        json!({"extraVolumes": volumes, "diskType": "gp3", "isSpotInstance": true}),
        json!({"extraVolumes": volumes, "isSpotInstance": true, "spotInstanceConfig": {"persistentRequest": true}}),
    ];
    let satellite = json!({
        "rhelUseSatelliteServer": true, "rhelSatelliteServer": "satellite.example",
        "rhelSubscriptionManagerUser": "ops", "rhelSubscriptionManagerPassword": "password",
    });
    let mut bases = Vec::new();
    for system in OperatingSystem::ALL {
        let provider = json!({"operatingSystem": system.name(), "operatingSystemSpec": satellite});
        let with_system = |cloud| overlaid(machine_spec(cloud), json!({"providerSpec": {"value": provider}}));
        bases.extend(clouds.clone().map(with_system));
    }
    bases
}

/// Values of this type, with those that the normal form is most likely to mistake for an unset field.
fn samples(shape: &Shape) -> Vec<Value> {
    match shape {
        Shape::Text | Shape::Amount | Shape::Unused => vec![json!("text")],
        Shape::Flag => vec![json!(true), json!(false)],
        Shape::Number(range) => vec![json!(range.start()), json!(range.end()), json!(0)],
        Shape::Choice(words) => words.iter().map(|word| json!(word)).collect(),
        Shape::List { item, .. } => samples(item).into_iter().map(|item| json!([item])).collect(),
        Shape::Object(section) => {
            let with_field = |field: &Field| json!({field.name: other_than_default(field).first()});
            section.iter().take(1).map(|field| with_field(field)).collect()
        }
        Shape::Tags { .. } => vec![json!({"team": "a"})],
        Shape::Document => vec![json!({"failSwapOn": false}), json!({"registryPullQPS": 0})],
    }
}

fn other_than_default(field: &Field) -> Vec<Value> {
    let is_default = |value: &Value| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        text == field.compared_as.unwrap_or("false") || text == "0"
    };
    samples(&field.shape()).into_iter().filter(|value| !is_default(value)).collect()
}

fn values_read(spec: &NodeSpec) -> String {
    format!("{:?}", spec.provider)
}

#[test]
fn a_value_other_than_the_default_changes_the_normal_form() {
    let base = &bases()[0];
    for entry in Entry::all() {
        let (unset, values) = (entry.unset(base), other_than_default(entry.field));
        assert!(!values.is_empty(), "{} has no value to try", entry.name());
        for value in values {
            let changed = entry.set(base, value.clone());
            if entry.field.name == metadata_options::HOP_LIMIT.name {
                assert!(changed.means_the_same_as(&unset) && !changed.writes_like(&unset), "{value}");
                continue;
            }
            if entry.field.name == super::os::PRE_PULL_IMAGES.name {
                assert!(changed.means_the_same_as(&unset), "{value}");
                continue;
            }
            assert!(!changed.means_the_same_as(&unset), "{}: {value} would change no node", entry.name());
            let is_in_place = entry.path == [top_level::CLOUD_PROVIDER_SPEC.name, cloud::TAGS.name];
            assert_eq!(changed.launches_like(&unset), is_in_place, "{}: {value}", entry.name());
        }
    }
}

#[test]
fn writing_out_a_compared_value_replaces_no_node() {
    for base in bases() {
        for entry in Entry::all() {
            let Some(default) = entry.field.compared_as else { continue };
            assert!(
                !entry.has_problem_in(&entry.set(&base, default)),
                "{} refuses its own default, {default}",
                entry.name()
            );
            let (unset, written) = (entry.unset(&base), entry.set(&base, default));
            if entry.field.default == Some(default) {
                assert_eq!(values_read(&written), values_read(&unset), "{}", entry.name());
            } else {
                assert!(!written.writes_like(&unset), "add {} to Written", entry.name());
                let filled = unset.with_values_of(&written);
                assert_eq!(values_read(&filled), values_read(&written), "{}", entry.name());
            }
            // The normal form applies no defaults inside a list.
            assert_eq!(written.means_the_same_as(&unset), !entry.is_in_a_list(), "{}", entry.name());
        }
    }
}

/// This catches a default that is written in the code that reads a field, and not in the table.
#[test]
fn specs_with_the_same_normal_form_read_the_same() {
    for base in bases() {
        // Spares read their images from the pool itself.
        for entry in Entry::all().into_iter().filter(|entry| entry.field.name != super::os::PRE_PULL_IMAGES.name) {
            let unset = entry.unset(&base);
            for value in samples(&entry.field.shape()) {
                let changed = entry.set(&base, value.clone());
                let is_alike = changed.means_the_same_as(&unset) && changed.writes_like(&unset);
                let is_unnoticed = is_alike && values_read(&changed) != values_read(&unset);
                assert!(!is_unnoticed, "{}: {value} would reach no MachineSet", entry.name());
            }
        }
    }
}

#[test]
fn every_field_is_read_by_the_systems_that_it_is_for_and_accepted_by_all() {
    let bases = bases();
    for entry in Entry::all() {
        let mut readers = Vec::new();
        for base in &bases {
            // No type accepts this value, so a field that is read reports it.
            let spec = entry.set(base, json!([[]]));
            let problems = spec.problems.to_string();
            assert!(!problems.contains("unknown field"), "read it, or pass it to Fields::skip: {problems}");
            if entry.has_problem_in(&spec) {
                readers.push(base["providerSpec"]["value"]["operatingSystem"].as_str().unwrap());
            }
        }
        readers.dedup();
        match (entry.field.shape(), entry.field.only_on) {
            (Shape::Unused, _) => assert!(readers.is_empty(), "{} is read", entry.name()),
            (_, Some(system)) => assert_eq!(readers, [system.name()], "{}", entry.name()),
            (_, None) => assert!(!readers.is_empty(), "nothing reads {}", entry.name()),
        }
    }
}

#[test]
fn the_order_of_a_list_counts_unless_the_table_says_otherwise() {
    let base = &bases()[0];
    for entry in Entry::all() {
        if let Shape::List { is_ordered, .. } = entry.field.shape() {
            let (one, other) = (entry.set(base, json!(["a", "b"])), entry.set(base, json!(["b", "a"])));
            let counts = is_ordered && entry.field.name != super::os::PRE_PULL_IMAGES.name;
            assert_eq!(one.means_the_same_as(&other), !counts, "{}", entry.name());
        }
    }
}

/// The normal form finds a field by its name alone. All maps of tags have the same normal form, so they may share one.
#[test]
fn no_two_fields_outside_lists_have_the_same_name() {
    let mut fields = all_outside_lists(top_level::FIELDS);
    fields.retain(|field| !matches!(field.shape(), Shape::Tags { .. }));
    let mut names: Vec<_> = fields.iter().map(|it| it.name.to_lowercase()).chain([cloud::TAGS.name.into()]).collect();
    names.sort();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

fn schema_of<'a>(entry: &Entry, root: &'a Value) -> &'a Value {
    entry.path.iter().fold(root, |schema, key| match *key {
        FIRST_ITEM => &schema["items"],
        name => &schema["properties"][name],
    })
}

#[test]
fn every_field_is_described_where_an_admin_can_see_it() {
    let root = schema::typed();
    for entry in Entry::all() {
        let description = schema_of(&entry, &root)["description"].as_str().unwrap();
        assert!(!description.contains('{'), "{} has an unknown placeholder: {description}", entry.name());
        // The CRDs and the reference list the fields of the two large maps only. A small map describes its own.
        if !entry.field.name.ends_with("Spec") {
            for inner in entry.field.shape().inner_fields() {
                assert!(description.contains(inner.name), "describe {} in {}", inner.name, entry.name());
            }
        }
    }
}

#[test]
fn the_reader_accepts_every_choice_in_the_schema() {
    let root = schema::typed();
    for (base, entry) in bases().iter().flat_map(|base| Entry::all().into_iter().map(move |entry| (base, entry))) {
        for word in schema_of(&entry, &root)["enum"].as_array().into_iter().flatten() {
            assert!(!entry.has_problem_in(&entry.set(base, word.clone())), "{}: {word}", entry.name());
        }
    }
}

#[test]
fn the_schema_has_types_and_defaults_at_every_level() {
    let root = schema::typed();
    let cloud = &root["properties"]["cloudProviderSpec"];
    assert_eq!(cloud["required"], json!(["region"]));
    let defaults = ["assignPublicIP", "ebsVolumeEncrypted", "diskType"].map(|it| &cloud["properties"][it]["default"]);
    assert_eq!(json!(defaults), json!([null, true, "gp3"]));
    let volume = &cloud["properties"]["extraVolumes"]["items"]["properties"];
    assert_eq!((&volume["diskSize"]["type"], &volume["diskSize"]["default"]), (&json!("integer"), &json!(50)));
    assert_eq!(volume["diskType"]["description"], "gp3, gp2, io1, io2, standard, st1 or sc1. Default gp3.");
}
