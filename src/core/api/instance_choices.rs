//! The instance types and markets among which a pool chooses. A change of these replaces only the nodes that no longer fit.

use std::fmt;

use wildmatch::WildMatch;

use super::{
    fields::Fields,
    host::Architecture,
    node::quantity,
    provider_fields::{Field, cloud, requirements, spot, types::Number},
};

/// `instanceRequirements`
#[derive(Clone, Debug, PartialEq)]
pub struct Requirements {
    pub cpu: Option<Range>,
    pub memory: Option<Range>,
    pub gpus: Option<Range>,
    pub local_storage: Option<Range>,
    pub architecture: Architecture,
    pub families: Vec<String>,
    pub exclude: Vec<String>,
}

impl Requirements {
    pub(super) fn read(cloud: &Fields) -> Option<Self> {
        let fields = cloud.object(&cloud::INSTANCE_REQUIREMENTS);
        let sizes = [&requirements::CPU, &requirements::MEMORY, &requirements::GPUS, &requirements::LOCAL_STORAGE];
        let [cpu, memory, gpus, local_storage] = sizes.map(|field| fields.get(field).flatten());
        let architecture = fields.get(&requirements::ARCHITECTURE).unwrap_or(Architecture::Amd64);
        let [families, exclude] = [&requirements::FAMILIES, &requirements::EXCLUDE].map(|field| fields.list(field));
        fields.refuse_unknown();

        let name = cloud::INSTANCE_REQUIREMENTS.name;
        let has_size = cpu.is_some() || memory.is_some() || gpus.is_some();
        let is_referenced = sizes.iter().any(|field| fields.var(field).is_some_and(|it| it.reference().is_some()));
        let is_invalid = sizes.iter().any(|field| fields.has(field) && fields.get(field).is_none());
        let is_given = cloud.has(&cloud::INSTANCE_REQUIREMENTS);
        match (cloud.has(&cloud::INSTANCE_TYPE), is_given) {
            (false, false) => {
                let advice = "is required; name one, such as t3.medium, or give instanceRequirements";
                cloud.problem(cloud::INSTANCE_TYPE.name, advice);
            }
            (true, true) => cloud.problem(name, "is used in place of instanceType; remove one of them"),
            (false, true) if cloud.has(&cloud::FALLBACK_INSTANCE_TYPES) => {
                cloud.problem(name, "is used in place of fallbackInstanceTypes too; remove one of them");
            }
            (false, true) if is_referenced => cloud.problem(name, "cannot use a reference; write the sizes here"),
            (false, true) if !has_size && !is_invalid => {
                cloud.problem(name, "needs cpu, memory or gpus; add one, such as cpu: 4");
            }
            _ => {}
        }
        let is_used = is_given && !cloud.has(&cloud::INSTANCE_TYPE);
        is_used.then_some(Self { cpu, memory, gpus, local_storage, architecture, families, exclude })
    }
}

/// Whether an item of `families` or `exclude` covers the type. One without a dot is about the family.
pub fn covers(pattern: &str, instance_type: &str) -> bool {
    WildMatch::new(pattern).matches(if pattern.contains('.') { instance_type } else { family(instance_type) })
}

pub fn family(instance_type: &str) -> &str {
    instance_type.split('.').next().unwrap_or_default()
}

pub(super) fn type_pattern(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.*?".contains(c);
    let fits = text.len() <= 64 && text.chars().all(is_plain);
    fits.then(|| text.to_owned()).ok_or_else(|| "is not a family or a type; write one such as m6i or c7*".to_owned())
}

/// Both ends are included.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    least: f64,
    most: f64,
    text: String,
}

impl Range {
    /// `None` for zero, which the normal form takes for an unset field.
    fn parse(text: &str, is_sensible: fn(f64) -> bool) -> Option<Option<Self>> {
        let amount = |text: &str| quantity(text.trim()).filter(|it| it.is_finite() && (*it == 0.0 || is_sensible(*it)));
        let (least, most) = text.split_once('-').unwrap_or((text, text));
        let (least, most) = (amount(least)?, if most.is_empty() { f64::INFINITY } else { amount(most)? });
        (least <= most).then(|| (most > 0.0).then(|| Self { least, most, text: text.to_owned() }))
    }

    pub(super) fn of_count(text: &str) -> Result<Option<Self>, String> {
        Self::parse(text, |count| count >= 1.0 && count.fract() == 0.0)
            .ok_or_else(|| "is not a whole number or a range; write one such as 4, 4-8 or 4-".to_owned())
    }

    /// A small number lacks its unit.
    pub(super) fn of_bytes(text: &str) -> Result<Option<Self>, String> {
        match Self::parse(text, |bytes| bytes >= 1e6) {
            None => Err("is not a quantity or a range; write one such as 16Gi, 16Gi-32Gi or 16Gi-".to_owned()),
            Some(None) => Err("would allow any size; remove it, or leave types out with exclude".to_owned()),
            Some(range) => Ok(range),
        }
    }

    pub(super) fn of_memory(text: &str) -> Result<Option<Self>, String> {
        match Self::of_bytes(text)? {
            Some(range) if range.least == range.most && range.least % 1024.0_f64.powi(2) != 0.0 => {
                Err("is the memory of no instance type; use a binary unit, as in 16Gi".to_owned())
            }
            range => Ok(range),
        }
    }

    pub fn contains(&self, amount: f64) -> bool {
        (self.least..=self.most).contains(&amount)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Allocation {
    /// The types are tried in the order of the spec.
    #[default]
    Prioritized,
    /// The cheapest types go first, and spot instances are spread over several.
    Diversified,
}

/// How many nodes of a spot pool are on demand.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mix {
    pub base: usize,
    pub percent: usize,
}

impl Mix {
    pub(super) fn read(cloud: &Fields, config: &Fields) -> Self {
        // A pool keeps its mix when it sizes itself, and reads no references for that.
        let read = |field: &Field<Number>| {
            let number = config.get(field).unwrap_or(0);
            let is_spot_referenced = cloud.var(&cloud::IS_SPOT_INSTANCE).is_some_and(|it| it.reference().is_some());
            if config.var(field).is_some_and(|it| it.reference().is_some()) || (number > 0 && is_spot_referenced) {
                config.problem(field.name, "cannot use a reference; give this field and isSpotInstance literal values");
            }
            if cloud.flag(&cloud::IS_SPOT_INSTANCE) { number.try_into().unwrap_or(0) } else { 0 }
        };
        Self { base: read(&spot::ON_DEMAND_BASE), percent: read(&spot::ON_DEMAND_PERCENT) }
    }

    /// A fraction of a node is on demand.
    pub fn on_demand_among(self, nodes: usize) -> usize {
        self.base.min(nodes) + (nodes.saturating_sub(self.base) * self.percent).div_ceil(100)
    }
}
