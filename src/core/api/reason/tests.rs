use serde_json::json;

use super::*;
use crate::api::status::MachineStatus;

#[test]
fn a_stored_reason_that_this_version_does_not_know_is_written_back_unchanged() {
    let stored = json!({
        "conditions": [
            {"type": "Ready", "status": "False", "reason": "FromALaterVersion"},
            {"type": "Launched", "status": "True", "reason": ""},
        ],
        "errorReason": "InvalidConfiguration",
        "failureReason": "not even CamelCase",
        "pool": {"retired": "Consolidation"},
    });
    let status: MachineStatus = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(json!(status), stored);
    assert!(status.conditions.0[0].reason.needs_admin());
}

#[test]
fn a_reason_that_needs_the_admin_says_what_to_do() {
    for (reason, doc) in Reason::DOCUMENTED {
        assert!(!reason.needs_admin() || doc.contains(" Fix: "), "{reason}");
    }
}
