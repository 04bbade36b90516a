//! The fields that choose an image, subnets or security groups without naming their ids.

use std::fmt;

use super::{
    fields::Fields,
    object::StringMap,
    provider_fields::{
        Field, ami_selector, cloud, tag_selector,
        types::{FieldType, Object},
    },
};

/// The value that matches every value of a tag.
const ANY_VALUE: &str = "*";

#[derive(Clone, Debug, PartialEq)]
pub enum ImageSelector {
    /// The owner's newest image whose name matches the pattern.
    Name { owner: String, pattern: String },
    /// The image whose id is in this SSM parameter.
    Parameter(String),
}

impl ImageSelector {
    pub fn read(fields: &Fields) -> Option<Self> {
        let selector = fields.object(&cloud::AMI_SELECTOR);
        let (owner, pattern) = (selector.get(&ami_selector::OWNER), selector.get(&ami_selector::NAME));
        let parameter = selector.get(&ami_selector::SSM_PARAMETER);
        selector.refuse_unknown();
        let given =
            [&ami_selector::OWNER, &ami_selector::NAME, &ami_selector::SSM_PARAMETER].map(|it| selector.has(it));
        match given {
            [false, false, false] => return None,
            [true, true, false] | [false, false, true] => refuse_beside(fields, &cloud::AMI_SELECTOR, &cloud::AMI),
            [false, true, false] => {
                selector.problem(ami_selector::OWNER.name, "is required, or a stranger's image could match the name");
            }
            [true, false, false] => selector.problem(ami_selector::NAME.name, "is required; give a name or a pattern"),
            [_, _, true] => {
                selector.problem(
                    ami_selector::SSM_PARAMETER.name,
                    "is used in place of owner and name; remove owner and name, or this field",
                );
            }
        }
        let by_name = owner.zip(pattern).map(|(owner, pattern)| Self::Name { owner, pattern });
        by_name.or(parameter.map(Self::Parameter))
    }
}

/// Selects the resources that have all of these tags. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct TagSelector(StringMap);

impl TagSelector {
    pub fn read(fields: &Fields, field: &Field<Object>) -> Option<Self> {
        let selector = fields.object(field);
        let tags = selector.tags(&tag_selector::TAGS);
        selector.refuse_unknown();
        let limit = tag_selector::TAGS.value_type.limit;
        if tags.len() > limit || tags.contains_key("") {
            selector.problem(tag_selector::TAGS.name, format!("must have 1 to {limit} tags, each with a key"));
        }
        (!tags.is_empty()).then_some(Self(tags))
    }

    /// A key that every selected resource has.
    pub fn some_key(&self) -> &str {
        self.0.keys().next().map_or("", String::as_str)
    }

    pub fn selects(&self, tags: &StringMap) -> bool {
        self.0.iter().all(|(key, wanted)| tags.get(key).is_some_and(|value| wanted == ANY_VALUE || value == wanted))
    }
}

impl fmt::Display for TagSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

/// Reports a selector that is given together with the ids that it replaces.
pub fn refuse_beside<T: FieldType>(fields: &Fields, selector: &Field<Object>, ids: &Field<T>) {
    if fields.has(ids) {
        fields.problem(selector.name, format!("is used in place of {}; remove one of them", ids.name));
    }
}

pub(super) fn image_owner(text: &str) -> Result<String, String> {
    let is_account_id = text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_digit());
    if is_account_id || ["self", "amazon"].contains(&text) {
        return Ok(text.to_owned());
    }
    Err("is not an owner; use self, amazon, or an account id of 12 digits in quotes".to_owned())
}

/// A parameter's name or ARN, perhaps with a version or a label after a colon.
pub fn parameter_name(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.-/:".contains(c);
    if (1..=2048).contains(&text.len()) && text.chars().all(is_plain) && !text.starts_with("resolve:") {
        return Ok(text.to_owned());
    }
    Err("is not the name of an SSM parameter; give one such as /images/workers".to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{fixtures::machine_spec, node_spec::NodeSpec};

    fn problems(cloud: Value) -> String {
        NodeSpec::read(machine_spec(cloud), "pools").problems.to_string()
    }

    #[test]
    fn a_selector_that_is_unclear_names_its_fix() {
        let by_role = json!({"tags": {"role": "node"}});
        for (cloud, expected) in [
            (json!({"amiSelector": {"name": "node-*"}}), "amiSelector.owner: is required"),
            (json!({"amiSelector": {"owner": "self"}}), "amiSelector.name: is required"),
            (json!({"amiSelector": {"owner": 99_720_109_477_u64, "name": "a"}}), "12 digits in quotes"),
            (json!({"amiSelector": {"owner": "self", "ssmParameter": "/a"}}), "in place of owner and name"),
            (json!({"amiSelector": {"ssmParameter": "/a"}, "ami": "ami-1"}), "in place of ami"),
            (json!({"subnetSelector": by_role, "subnetId": "subnet-1"}), "in place of subnetId"),
            (json!({"subnetSelector": {"role": "node"}}), "subnetSelector.role: unknown field"),
            (json!({"securityGroupSelector": by_role, "securityGroupIDs": ["sg-1"]}), "in place of securityGroupIDs"),
        ] {
            let problems = problems(cloud);
            assert!(problems.contains(expected), "{problems}");
        }
    }

    #[test]
    fn only_a_lone_asterisk_is_a_wildcard() {
        let tags = |value: &str| StringMap::from([("role".to_owned(), value.to_owned())]);
        let selects = |wanted, value| TagSelector(tags(wanted)).selects(&tags(value));
        assert!(selects("*", "node") && selects("*", "") && selects("", "") && selects("n*", "n*"));
        assert!(!selects("n*", "node") && !selects("", "node") && !TagSelector(tags("*")).selects(&StringMap::new()));
    }
}
