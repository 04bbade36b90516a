//! The deletions that `install` and `uninstall` share, and the line that both print for each object.

use serde_json::Value;

use super::{
    json::key_of,
    output::{BOLD, FAINT, paint, say},
    shipped::POOLS_ROLE,
};
use crate::{
    api::{
        builtin::{CLUSTER_ROLE_BINDING, ROLE_BINDING},
        object::{Key, Kind},
    },
    kube::{admin::Admin, read},
};

/// Prints what an install or an uninstall did with one object.
pub fn print_outcome(verb: &str, kind: Kind, key: &Key, note: &str) {
    let style = if ["unchanged", "kept", "would keep"].contains(&verb) { FAINT } else { BOLD };
    let note = if note.is_empty() { String::new() } else { format!(": {note}") };
    say(format!("{} {} {key}{note}", paint(style, format!("{verb:12}")), kind.name));
}

pub struct Removal<'a> {
    pub admin: &'a Admin,
    pub is_dry_run: bool,
}

impl Removal<'_> {
    pub async fn delete(&self, kind: Kind, key: &Key, why: &str) -> anyhow::Result<()> {
        if self.admin.delete(kind, key, self.is_dry_run).await? {
            print_outcome(if self.is_dry_run { "would delete" } else { "deleted" }, kind, key, why);
        }
        Ok(())
    }

    /// Deletes the bindings of [`POOLS_ROLE`] that a drover which watches these namespaces does not need. They are read
    /// from the cluster, because an interrupted run may already have changed or deleted the Deployment that named them.
    pub async fn delete_pool_bindings(&self, watched: &[String], why: &str) -> anyhow::Result<()> {
        let by_name = format!("metadata.name={POOLS_ROLE}");
        let bindings = read::list(&self.admin.0, ROLE_BINDING, "", &by_name, |it: Value| key_of(&it)).await?;
        for key in bindings.iter().filter(|key| !watched.contains(&key.namespace)) {
            self.delete(ROLE_BINDING, key, why).await?;
        }
        if !watched.is_empty() {
            self.delete(CLUSTER_ROLE_BINDING, &Key::new("", POOLS_ROLE), why).await?;
        }
        Ok(())
    }
}
