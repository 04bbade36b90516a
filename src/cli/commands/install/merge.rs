//! Upgrading an object without undoing an admin's edits.

use serde_json::{Map, Value};

use crate::commands::json::items;

/// Brings the change from `previous` to `shipped` into `live`. Where the admin has changed the same
/// field, theirs stays, and its path is added to `kept`. `null` stands for absent.
pub fn merge(previous: &Value, shipped: &Value, live: &Value, path: &str, kept: &mut Vec<String>) -> Value {
    if previous == shipped || live == shipped {
        return live.clone();
    }
    if live == previous {
        return shipped.clone();
    }
    match (shipped, live) {
        (Value::Object(new), Value::Object(present)) => {
            let names = present.keys().chain(new.keys().filter(|name| !present.contains_key(*name)));
            let fields = names.map(|name| {
                (name.clone(), merge(&previous[name], &shipped[name], &live[name], &format!("{path}.{name}"), kept))
            });
            fields.filter(|(_, value)| !value.is_null()).collect::<Map<_, _>>().into()
        }
        (Value::Array(new), Value::Array(present)) => {
            let added = new.iter().filter(|item| counterpart(live, item).is_null());
            let entries = present.iter().map(|item| (item, item)).chain(added.map(|item| (item, &Value::Null)));
            let merged = entries.map(|(item, live)| {
                let path = format!("{path}[{}]", name(item).unwrap_or_default());
                merge(counterpart(previous, item), counterpart(shipped, item), live, &path, kept)
            });
            merged.filter(|item| !item.is_null()).collect()
        }
        _ => {
            // If drover has no record of having shipped this field, the admin has not overridden anything, so nothing
            // is reported.
            if !previous.is_null() {
                kept.push(path.trim_start_matches('.').to_owned());
            }
            live.clone()
        }
    }
}

/// The key that identifies an entry of a list: its `name` field or, for a command-line flag, the flag's name.
fn name(item: &Value) -> Option<&str> {
    item["name"].as_str().or_else(|| item.as_str().filter(|word| word.starts_with('-'))?.split('=').next())
}

fn counterpart<'a>(list: &'a Value, item: &Value) -> &'a Value {
    let is_same = |other: &&Value| *other == item || (name(item).is_some() && name(other) == name(item));
    items(list).iter().find(is_same).unwrap_or(&Value::Null)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_upgrade_arrives_and_edits_stay() {
        let previous = json!({
            "replicas": 2, "selector": {"role": ""}, "rules": [{"verbs": ["get"]}, {"verbs": ["old"]}],
            "containers": [{"name": "a", "memory": "1", "cpu": "1", "args": ["run", "--x=1", "--y=1", "--gone"]}],
        });
        let shipped = json!({
            "replicas": 2, "selector": {"role": ""}, "rules": [{"verbs": ["get"]}, {"verbs": ["new"]}], "added": true,
            "containers": [{"name": "a", "memory": "2", "cpu": "2", "args": ["run", "--x=2", "--y=2", "--z"]}],
        });
        let live = json!({
            "replicas": 3, "rules": [{"verbs": ["old"]}, {"verbs": ["mine"]}],
            "containers": [
                {"name": "sidecar"},
                {"name": "a", "memory": "9", "cpu": "1", "args": ["run", "--x=1", "--y=9", "--gone", "--mine"]},
            ],
        });
        let expected = json!({
            "replicas": 3, "rules": [{"verbs": ["mine"]}, {"verbs": ["new"]}], "added": true,
            "containers": [
                {"name": "sidecar"},
                {"name": "a", "memory": "9", "cpu": "2", "args": ["run", "--x=2", "--y=9", "--mine", "--z"]},
            ],
        });
        let mut kept = Vec::new();
        assert_eq!(merge(&previous, &shipped, &live, "", &mut kept), expected);
        assert_eq!(kept, ["containers[a].args[--y]", "containers[a].memory"]);
    }

    #[test]
    fn with_no_record_only_what_is_missing_is_added() {
        let (shipped, live) = (json!({"a": 1, "b": 1, "list": [1, 2]}), json!({"a": 9, "list": [2, 3]}));
        let mut kept = Vec::new();
        assert_eq!(merge(&Value::Null, &shipped, &live, "", &mut kept), json!({"a": 9, "b": 1, "list": [2, 3, 1]}));
        assert!(kept.is_empty());
    }
}
