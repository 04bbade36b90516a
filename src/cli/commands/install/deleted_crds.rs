//! A deleted CRD stays until its Machines have lost their finalizers. If drover was removed with it, nothing removes those,
//! and no Machine can be created meanwhile. An install therefore finishes the deletion, and touches no instance or Node.

use std::time::Duration;

use serde_json::json;

use crate::{
    api::{
        builtin::CRD,
        crd,
        machine::Machine,
        machine_set::MachineSet,
        names::finalizer,
        object::{Key, Meta, Object},
    },
    kube::{
        admin::{Admin, wait_until},
        read,
    },
    plan::{listed, machine::REMOVED_FINALIZERS},
};

/// The names of the CRDs that are being deleted.
pub async fn find(admin: &Admin) -> anyhow::Result<Vec<String>> {
    let mut names = Vec::new();
    for name in crd::KINDS.map(crd::name) {
        let definition = admin.find(CRD, &Key::new("", &name)).await?.unwrap_or_default();
        names.extend((!definition["metadata"]["deletionTimestamp"].is_null()).then_some(name));
    }
    Ok(names)
}

pub async fn finish_deletion(admin: &Admin, timeout: Duration) -> anyhow::Result<()> {
    wait_until("the CRDs are still being deleted", timeout, async || {
        let names = find(admin).await?;
        if names.is_empty() {
            return Ok(None);
        }
        remove_finalizers::<Machine>(admin, &REMOVED_FINALIZERS).await?;
        // The sets that `drover restore` makes terminate these spares.
        remove_finalizers::<MachineSet>(admin, &[finalizer::SPARES]).await?;
        Ok(Some(format!("{} still have objects; check those for other controllers' finalizers", listed(names))))
    })
    .await
}

async fn remove_finalizers<K: Object>(admin: &Admin, ours: &[&str]) -> anyhow::Result<()> {
    let objects = read::or_none(read::list(&admin.0, K::KIND, "", "", K::decode).await)?;
    let is_held = |meta: &&Meta| meta.deleted.is_some() && ours.iter().any(|name| meta.has_finalizer(name));
    for meta in objects.iter().map(K::meta).filter(is_held) {
        let others: Vec<_> = meta.finalizers.iter().filter(|it| !ours.contains(&it.as_str())).collect();
        let patch = json!({ "metadata": { "finalizers": others, "resourceVersion": meta.version.0.to_string() } });
        match admin.patch(K::KIND, &meta.key, &patch).await {
            Err(error) if error.is_conflict() => {}
            outcome => outcome?,
        }
    }
    Ok(())
}
