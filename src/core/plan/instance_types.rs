//! The instance types that meet a pool's `instanceRequirements`.

use std::collections::BTreeSet;

use super::{
    capacity::{Shape, TypeClass},
    listed,
};
use crate::api::{
    instance_choices::{Range, Requirements, covers, family},
    instance_spec::InstanceSpec,
    reason::Reason,
    status::Cause,
};

const MIB: f64 = 1024.0 * 1024.0;

/// A requirement in words, with its test.
type Rule<'a> = (String, Box<dyn Fn(&Shape) -> bool + 'a>);

/// In the order in which they narrow the list.
fn rules<'a>(spec: &'a InstanceSpec, wanted: &'a Requirements) -> Vec<Rule<'a>> {
    let size = |name: &str, range: &'a Option<Range>, of: fn(&Shape) -> f64| -> Option<Rule<'a>> {
        let range = range.as_ref()?;
        Some((format!("{name}: {range}"), Box::new(move |shape| range.contains(of(shape)))))
    };
    let list = |name: &str, patterns: &'a [String], must_cover: bool| -> Option<Rule<'a>> {
        let test = move |shape: &Shape| patterns.iter().any(|it| covers(it, &shape.instance_type)) == must_cover;
        (!patterns.is_empty()).then(|| (format!("{name}: {}", patterns.join(", ")), Box::new(test) as _))
    };
    let architecture = format!("architecture: {}", wanted.architecture.go_name());
    let least_memory = "the rule that a type has 2Gi unless memory says otherwise".to_owned();
    let efa = format!("efaInterfaces: {}", spec.efa_interfaces);
    let ordinary = "the rule that burstable, metal and accelerated types must be named in families".to_owned();
    let rules: [Option<Rule>; 9] = [
        list("families", &wanted.families, true),
        Some((architecture, Box::new(|shape| shape.architecture == wanted.architecture))),
        size("gpus", &wanted.gpus, |shape| shape.nvidia_gpus.into()),
        size("cpu", &wanted.cpu, |shape| shape.size.cpus.into()),
        size("memory", &wanted.memory, |shape| shape.memory_mib as f64 * MIB)
            .or_else(|| Some((least_memory, Box::new(|it| it.memory_mib >= 2048)))),
        size("localStorage", &wanted.local_storage, |shape| shape.nvme_store_gb as f64 * 1e9),
        Some((efa, Box::new(|shape| shape.efa_interfaces >= spec.efa_interfaces))),
        Some((ordinary, Box::new(|shape| is_asked_for(wanted, shape)))),
        list("exclude", &wanted.exclude, false),
    ];
    rules.into_iter().flatten().collect()
}

fn is_named(wanted: &Requirements, shape: &Shape) -> bool {
    wanted.families.iter().any(|it| family(it) == family(&shape.instance_type) && covers(it, &shape.instance_type))
}

fn is_asked_for(wanted: &Requirements, shape: &Shape) -> bool {
    match shape.class {
        TypeClass::Ordinary => true,
        TypeClass::Burstable => is_named(wanted, shape),
        TypeClass::Accelerated => is_named(wanted, shape) || (wanted.gpus.is_some() && shape.nvidia_gpus > 0),
        TypeClass::Metal => wanted.families.iter().any(|it| it.contains("metal") && covers(it, &shape.instance_type)),
    }
}

/// The types that a running node may have. One that is no longer of the current generation is among them.
pub fn allowed<'a>(spec: &InstanceSpec, wanted: &Requirements, all: &'a [Shape]) -> BTreeSet<&'a str> {
    let rules = rules(spec, wanted);
    all.iter().filter(|shape| rules.iter().all(|(_, test)| test(shape))).map(|it| it.instance_type.as_str()).collect()
}

/// The types to launch, the smallest first, which is their order while no price is known.
pub fn matching(spec: &InstanceSpec, wanted: &Requirements, all: &[Shape]) -> Result<Vec<Shape>, Cause> {
    let current = "the rule that earlier generations must be named in families".to_owned();
    let is_current: Rule = (current, Box::new(|shape| shape.is_current || is_named(wanted, shape)));
    let mut left: Vec<_> = all.iter().collect();
    for (rule, test) in rules(spec, wanted).into_iter().chain([is_current]) {
        let before = left.clone();
        left.retain(|shape| test(shape));
        if left.is_empty() {
            return Err(emptied_by(&rule, &before, &spec.region));
        }
    }
    left.sort_by_key(|it| (it.nvidia_gpus, it.size.cpus, it.memory_mib, it.nvme_store_gb, &it.instance_type));
    Ok(left.into_iter().cloned().collect())
}

/// Keeps the types that one of the zones offers. `offered` has pairs of a type and a zone.
pub fn keep_offered(
    shapes: &mut Vec<Shape>,
    zones: &BTreeSet<&String>,
    offered: &BTreeSet<(String, String)>,
) -> Result<(), Cause> {
    let is_offered =
        |it: &Shape| zones.iter().any(|zone| offered.contains(&(it.instance_type.clone(), (*zone).clone())));
    if !shapes.iter().any(is_offered) {
        let (types, zones) = (listed(shapes.iter().map(|it| &it.instance_type)), listed(zones));
        let fix = "add a subnet in another zone, or widen cloudProviderSpec.instanceRequirements";
        return Err(Cause::new(Reason::InstanceTypeNotFound, format!("{types} is not offered in {zones}; {fix}")));
    }
    shapes.retain(is_offered);
    Ok(())
}

fn emptied_by(rule: &str, before: &[&Shape], region: &str) -> Cause {
    let before = listed(before.iter().map(|shape| &shape.instance_type));
    let fix = "correct cloudProviderSpec.instanceRequirements";
    let message = format!("no instance type in {region} is left by {rule}, which rules out {before}; {fix}");
    Cause::new(Reason::InstanceTypeNotFound, message)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        api::{fixtures::machine_spec, host::Architecture, node_spec::NodeSpec},
        userdata::kubelet_config::InstanceSize,
    };

    fn resolved(requirements: Value) -> String {
        use TypeClass::*;
        let catalogue = [
            ("m6i.xlarge", 4, 16, Ordinary),
            ("m6id.xlarge", 4, 16, Ordinary),
            ("c6i.xlarge", 4, 8, Ordinary),
            ("c6i.2xlarge", 8, 16, Ordinary),
            ("m6g.xlarge", 4, 16, Ordinary),
            ("m4.xlarge", 4, 16, Ordinary),
            ("t3.xlarge", 4, 16, Burstable),
            ("t3.micro", 2, 1, Burstable),
            ("g5.xlarge", 4, 16, Accelerated),
            ("m6i.metal", 128, 512, Metal),
        ];
        let all = catalogue.map(|(name, cpus, gib, class)| Shape {
            instance_type: name.to_owned(),
            architecture: if name.starts_with("m6g") { Architecture::Arm64 } else { Architecture::Amd64 },
            size: InstanceSize { cpus, ..InstanceSize::default() },
            memory_mib: gib * 1024,
            nvidia_gpus: (class == Accelerated).into(),
            nvme_store_gb: if name.contains("d.") { 237 } else { 0 },
            is_current: !name.starts_with("m4"),
            class,
            ..Shape::default()
        });
        let spec =
            NodeSpec::read(machine_spec(json!({"instanceType": null, "instanceRequirements": requirements})), "a");
        let instance = &spec.provider.instance;
        if !spec.problems.0.is_empty() {
            return spec.problems.to_string();
        }
        match matching(instance, instance.requirements.as_ref().unwrap(), &all) {
            Ok(shapes) => shapes.into_iter().map(|it| it.instance_type).collect::<Vec<_>>().join(" "),
            Err(cause) => cause.message,
        }
    }

    #[test]
    fn a_size_is_exact_or_a_range_and_special_types_must_be_asked_for() {
        for (requirements, expected) in [
            (json!({"cpu": 4, "memory": "16Gi"}), "m6i.xlarge m6id.xlarge"),
            (json!({"cpu": "4-8", "exclude": ["m6*"]}), "c6i.xlarge c6i.2xlarge"),
            (json!({"cpu": "8-"}), "c6i.2xlarge"),
            (json!({"cpu": 4, "gpus": 0, "architecture": "arm64"}), "m6g.xlarge"),
            (json!({"cpu": 4, "localStorage": "100G-"}), "m6id.xlarge"),
            (json!({"cpu": 4, "families": ["m*", "t*"]}), "m6i.xlarge m6id.xlarge"),
            (json!({"cpu": 4, "families": ["m4", "t3"]}), "m4.xlarge t3.xlarge"),
            (json!({"gpus": 1}), "g5.xlarge"),
            (json!({"cpu": "64-", "families": ["*.metal"]}), "m6i.metal"),
        ] {
            assert_eq!(resolved(requirements.clone()), expected, "{requirements}");
        }
    }

    #[test]
    fn an_error_names_the_requirement() {
        for (requirements, words) in [
            (json!({"cpu": 8, "memory": "64Gi"}), "left by memory: 64Gi, which rules out c6i.2xlarge;"),
            (json!({"cpu": 128}), "must be named in families, which rules out m6i.metal"),
            (json!({"cpu": 4, "memory": 16}), "instanceRequirements.memory: \"16\" is not a quantity"),
            (json!({"cpu": 4, "families": ["m6g"]}), "left by architecture: amd64, which rules out m6g.xlarge;"),
            (json!({"cpu": 2, "families": ["t3"]}), "unless memory says otherwise, which rules out t3.micro;"),
            (json!({"memory": "16G"}), "as in 16Gi"),
            (json!({"cpu": 4, "localStorage": 0}), "would allow any size"),
            (json!({"cpu": "8-4"}), "instanceRequirements.cpu"),
            (json!({"cpu": 0}), "needs cpu, memory or gpus"),
            (json!({"families": ["m6i"]}), "needs cpu, memory or gpus"),
        ] {
            let message = resolved(requirements);
            assert!(message.contains(words), "{message}");
        }
    }
}
