//! The kubelet settings that an admin gives in upstream's annotations.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    fields::go_bool,
    names::{KUBELET_CONFIG_PREFIX, KUBELET_FEATURE_GATE_PREFIX},
    object::StringMap,
    problem::{Problems, annotation_field, nearest, quoted},
    time::{minutes, parse_duration},
};

/// It serialises with the field names of a KubeletConfiguration.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeletSettings {
    pub system_reserved: BTreeMap<String, String>,
    pub kube_reserved: BTreeMap<String, String>,
    pub eviction_hard: BTreeMap<String, String>,
    pub max_pods: Option<i32>,
    pub container_log_max_size: Option<String>,
    pub container_log_max_files: Option<i32>,
    #[serde(rename = "imageGCHighThresholdPercent")]
    pub image_gc_high_threshold_percent: Option<i32>,
    #[serde(rename = "imageGCLowThresholdPercent")]
    pub image_gc_low_threshold_percent: Option<i32>,
    #[serde(rename = "imageMinimumGCAge")]
    pub image_minimum_gc_age: Option<String>,
    #[serde(rename = "imageMaximumGCAge")]
    pub image_maximum_gc_age: Option<String>,
    pub feature_gates: BTreeMap<String, bool>,
}

/// What may follow [`KUBELET_CONFIG_PREFIX`], each with an example and the default.
pub const SETTINGS: [(&str, &str, &str); 10] = [
    (
        "SystemReserved",
        "cpu=500m,memory=1Gi",
        "`cpu=200m,memory=200Mi,ephemeral-storage=1Gi`, for the keys that you leave out",
    ),
    ("KubeReserved", "cpu=500m,memory=1Gi", "The same as for `SystemReserved`"),
    (
        "EvictionHard",
        "memory.available<5%",
        "`memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%`, for the keys that \
         you leave out",
    ),
    ("MaxPods", "90", "110"),
    ("ContainerLogMaxSize", "20Mi", "`100Mi`"),
    ("ContainerLogMaxFiles", "3", "5"),
    ("ImageGCHighThresholdPercent", "90", "85"),
    ("ImageGCLowThresholdPercent", "60", "80"),
    ("ImageMinimumGCAge", "5m", "`2m`"),
    ("ImageMaximumGCAge", "48h", "None. It needs kubelet 1.30 or later"),
];
const RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
const SIGNALS: [&str; 8] = [
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "containerfs.available",
    "containerfs.inodesFree",
    "pid.available",
];

impl KubeletSettings {
    pub fn read(annotations: &StringMap) -> Result<Self, Problems> {
        let mut settings = Self::default();
        let mut problems = Problems::default();
        for (name, value) in annotations {
            let value = value.trim();
            let outcome = if value.is_empty() {
                Ok(())
            } else if let Some(key) = name.strip_prefix(KUBELET_CONFIG_PREFIX) {
                settings.set(key, value)
            } else if let Some(gate) = name.strip_prefix(KUBELET_FEATURE_GATE_PREFIX) {
                feature_gate(gate, value).map(|gate| settings.feature_gates.extend([gate]))
            } else {
                Ok(())
            };
            if let Err(why) = outcome {
                problems.add(annotation_field(name), why);
            }
        }

        // The kubelet does not start unless the low threshold is below the high one, so an unset threshold is checked
        // with the kubelet's default.
        let high = settings.image_gc_high_threshold_percent.unwrap_or(85);
        let low = settings.image_gc_low_threshold_percent.unwrap_or(80);
        if low >= high {
            let field = annotation_field(&format!("{KUBELET_CONFIG_PREFIX}ImageGCLowThresholdPercent"));
            problems.add(field, format!("is {low}; set it below ImageGCHighThresholdPercent, which is {high}"));
        }
        let length = |text: &Option<String>| parse_duration(text.as_deref()?).ok().filter(|length| !length.is_zero());
        if length(&settings.image_maximum_gc_age)
            .is_some_and(|max_age| max_age <= length(&settings.image_minimum_gc_age).unwrap_or(minutes(2)))
        {
            let field = annotation_field(&format!("{KUBELET_CONFIG_PREFIX}ImageMaximumGCAge"));
            problems.add(field, "must be longer than ImageMinimumGCAge, which is 2m unless set");
        }
        problems.or_value(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "SystemReserved" => self.system_reserved = reserved(value)?,
            "KubeReserved" => self.kube_reserved = reserved(value)?,
            "EvictionHard" => self.eviction_hard = thresholds(value)?,
            "MaxPods" => self.max_pods = Some(number(value, 1, i32::MAX)?),
            "ContainerLogMaxSize" => self.container_log_max_size = Some(size(value)?),
            "ContainerLogMaxFiles" => self.container_log_max_files = Some(number(value, 2, i32::MAX)?),
            "ImageGCHighThresholdPercent" => self.image_gc_high_threshold_percent = Some(number(value, 0, 100)?),
            "ImageGCLowThresholdPercent" => self.image_gc_low_threshold_percent = Some(number(value, 0, 100)?),
            "ImageMinimumGCAge" => self.image_minimum_gc_age = Some(duration(value)?),
            "ImageMaximumGCAge" => self.image_maximum_gc_age = Some(duration(value)?),
            _ => {
                let keys = SETTINGS.map(|(key, ..)| key);
                return Err(match nearest(key, keys) {
                    Some(key) => format!("unknown kubelet setting; did you mean {key}?"),
                    None => format!("unknown kubelet setting; use one of {}", keys.join(", ")),
                });
            }
        }
        Ok(())
    }
}

pub fn feature_gate(name: &str, value: &str) -> Result<(String, bool), String> {
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Err(format!("{} is not a feature gate; its name has only letters and digits", quoted(name)));
    }
    let on = go_bool(value).ok_or_else(|| format!("{} is not a boolean; use true or false", quoted(value)))?;
    Ok((name.to_owned(), on))
}

fn number(text: &str, min: i32, max: i32) -> Result<i32, String> {
    text.parse().ok().filter(|number| (min..=max).contains(number)).ok_or_else(|| {
        let range = if max == i32::MAX { format!("of {min} or more") } else { format!("from {min} to {max}") };
        format!("{} must be a whole number {range}", quoted(text))
    })
}

/// Splits a leading decimal number from what follows.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((digits.parse().ok()?, rest))
}

fn is_quantity(text: &str) -> bool {
    const SUFFIXES: [&str; 14] = ["", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    leading_number(text).is_some_and(|(_, suffix)| {
        SUFFIXES.contains(&suffix) || suffix.strip_prefix(['e', 'E']).is_some_and(|power| power.parse::<i8>().is_ok())
    })
}

fn size(text: &str) -> Result<String, String> {
    is_quantity(text)
        .then(|| text.to_owned())
        .ok_or_else(|| format!("{} is not a size; write one such as 100Mi", quoted(text)))
}

/// A duration as Go reads it.
pub(super) fn duration(text: &str) -> Result<String, String> {
    let mut rest = if text == "0" { "" } else { text };
    while !rest.is_empty() {
        let units = ["ns", "us", "ms", "s", "m", "h"];
        rest = leading_number(rest)
            .and_then(|(_, rest)| units.iter().find_map(|unit| rest.strip_prefix(unit)))
            .ok_or_else(|| format!("{} is not a duration; use h, m and s, as in 1h30m", quoted(text)))?;
    }
    Ok(text.to_owned())
}

fn reserved(text: &str) -> Result<BTreeMap<String, String>, String> {
    pairs(text, '=', &RESOURCES, is_quantity, "cpu=200m,memory=1Gi")
}

fn thresholds(text: &str) -> Result<BTreeMap<String, String>, String> {
    let is_amount = |text: &str| {
        // The kubelet refuses a quantity of zero, and takes 0% to turn a signal off.
        (is_quantity(text) && leading_number(text).is_some_and(|(amount, _)| amount > 0.0))
            || leading_number(text).is_some_and(|(share, unit)| unit == "%" && share <= 100.0)
    };
    pairs(text, '<', &SIGNALS, is_amount, "memory.available<100Mi,nodefs.available<10%")
}

fn pairs(
    text: &str,
    separator: char,
    keys: &[&str],
    is_value: impl Fn(&str) -> bool,
    example: &str,
) -> Result<BTreeMap<String, String>, String> {
    let read = |pair: &str| match pair.split_once(separator).map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, _)) if !keys.contains(&key) => {
            Err(format!("{} is unknown; use one of {}", quoted(key), keys.join(", ")))
        }
        Some((key, value)) if is_value(value) => Ok((key.to_owned(), value.to_owned())),
        _ => Err(format!("{} is malformed; write it as in {example}", quoted(pair))),
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(key: &str, value: &str) -> Result<KubeletSettings, String> {
        let annotations = [(format!("{KUBELET_CONFIG_PREFIX}{key}"), value.to_owned())];
        KubeletSettings::read(&annotations.into()).map_err(|problems| problems.to_string())
    }

    #[test]
    fn reads_upstreams_forms() {
        assert_eq!(read("KubeReserved", "cpu=200m, memory=1.5Gi,").unwrap().kube_reserved["memory"], "1.5Gi");
        assert_eq!(read("EvictionHard", "nodefs.available<7.5%").unwrap().eviction_hard["nodefs.available"], "7.5%");
        assert_eq!(read("ImageMinimumGCAge", "1h30m").unwrap().image_minimum_gc_age.unwrap(), "1h30m");
        assert_eq!(read("MaxPods", ""), Ok(KubeletSettings::default()));
        let gate = [(format!("{KUBELET_FEATURE_GATE_PREFIX}NodeSwap"), "false".to_owned())];
        assert!(!KubeletSettings::read(&gate.into()).unwrap().feature_gates["NodeSwap"]);
    }

    #[test]
    fn every_documented_example_sets_something() {
        for (key, example, _) in SETTINGS {
            assert_ne!(read(key, example).unwrap(), KubeletSettings::default(), "{key}");
        }
    }

    #[test]
    fn a_malformed_value_names_the_annotation_and_says_what_to_write() {
        let cases = [
            ("MaxPods", "many", "whole number of 1 or more"),
            ("MaxPod", "90", "did you mean MaxPods?"),
            ("KubeReserved", "cpu:200m", "as in cpu=200m"),
            ("KubeReserved", "memory=1GB", "as in cpu=200m"),
            ("SystemReserved", "gpu=1", "use one of cpu"),
            ("EvictionHard", "memory.available=100Mi", "as in memory.available<"),
            ("EvictionHard", "nodefs.available<110%", "malformed"),
            ("ImageMaximumGCAge", "7d", "use h, m and s"),
            ("ImageMaximumGCAge", "1m", "longer than ImageMinimumGCAge"),
            ("EvictionHard", "nodefs.available<0", "malformed"),
            ("ImageGCHighThresholdPercent", "70", "is 80; set it below"),
        ];
        for (key, value, advice) in cases {
            let error = read(key, value).unwrap_err();
            assert!(error.contains(key) && error.contains(advice), "{error}");
        }
    }
}
