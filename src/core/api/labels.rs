//! Kubernetes' rules for labels, taints and selectors, checked here so that a node never boots with a bad one.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::{Selector, SelectorExt};

use super::{host::Taint, object::StringMap, problem::Problems};

pub const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

const KEY_RULE: &str = "is not a valid key; use an optional DNS name and /, then up to 63 letters, digits, -, _ or .";
const VALUE_RULE: &str = "is not a valid value; use up to 63 letters, digits, -, _ or ., with none of the last \
                          three at either end";

fn is_token(text: &str, max_length: usize, allowed: impl Fn(char) -> bool) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.len() <= max_length && text.starts_with(is_end) && text.ends_with(is_end) && text.chars().all(allowed)
}

fn is_name(text: &str) -> bool {
    is_token(text, 63, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub fn is_dns_name(text: &str) -> bool {
    let is_dns_label = |part| is_token(part, 253, |c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

fn is_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_dns_name(prefix) && is_name(name),
        None => is_name(text),
    }
}

fn is_value(text: &str) -> bool {
    text.is_empty() || is_name(text)
}

pub fn is_label(key: &str, value: &str) -> bool {
    is_key(key) && is_value(value)
}

fn check_pair(field: &str, key: &str, value: &str, problems: &mut Problems) {
    if !is_key(key) {
        problems.add_for_entry(field, key, KEY_RULE);
    }
    if !is_value(value) {
        problems.add_for_entry(field, value, VALUE_RULE);
    }
}

pub fn check_metadata(labels: &StringMap, annotations: &StringMap, problems: &mut Problems) {
    for (key, value) in labels {
        check_pair("metadata.labels", key, value, problems);
    }
    for key in annotations.keys() {
        check_pair("metadata.annotations", &key.to_ascii_lowercase(), "", problems);
    }
}

pub fn check_taints(taints: &[Taint], problems: &mut Problems) {
    let mut seen = BTreeSet::new();
    for (index, taint) in taints.iter().enumerate() {
        let field = format!("taints[{index}]");
        check_pair(&field, &taint.key, &taint.value, problems);
        if !TAINT_EFFECTS.contains(&taint.effect.as_str()) {
            problems.add(format!("{field}.effect"), "must be NoSchedule, PreferNoSchedule or NoExecute");
        }
        if !seen.insert((&taint.key, &taint.effect)) {
            problems.add(field, "repeats the key and effect of an earlier taint; remove one");
        }
    }
}

/// An empty or malformed selector selects nothing.
pub fn selects(selector: &LabelSelector, labels: &StringMap) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| !selector.selects_all() && selector.matches(labels))
}
