//! Asks the API server whether a Machine is being deleted only because a CRD or its namespace is.

use std::{collections::HashSet, time::Duration};

use serde::de::IgnoredAny;
use tokio::{sync::Mutex, time::Instant};

use super::{
    cache::Cache,
    http::{ApiError, Http},
};
use crate::{
    api::{
        builtin::{CRD, NAMESPACE},
        crd,
        object::{Key, Kind, Meta, Wire},
        time::Time,
    },
    plan::machine::accident::{Accident, DeletionCheck},
};

/// A deletion that is under way stops within this time if a CRD is deleted.
const FRESH_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct DeletionGuard {
    last_reading: Mutex<Option<Reading>>,
}

/// A CRD is marked as deleted before its objects are. So a reading is conclusive for the Machines that were already
/// being deleted when it began, and for no others.
struct Reading {
    began: Instant,
    machine_uids: HashSet<String>,
    /// Each CRD's name, and since when it has existed. That is `None` if it is gone or being deleted.
    crds: Vec<(String, Option<Time>)>,
}

impl DeletionGuard {
    pub async fn check(&self, cache: &Cache, check: &DeletionCheck) -> Result<Option<Accident>, ApiError> {
        if let Some(name) = self.deleted_crd(cache, check).await? {
            return Ok(Some(Accident::CrdDeleted(name)));
        }
        let Some(namespace) = &check.protected_namespace else { return Ok(None) };
        let found = metadata(&cache.http, NAMESPACE, namespace).await?;
        Ok(found.is_none_or(|meta| meta.deleted.is_some()).then_some(Accident::NamespaceDeleted))
    }

    async fn deleted_crd(&self, cache: &Cache, check: &DeletionCheck) -> Result<Option<String>, ApiError> {
        let mut last_reading = self.last_reading.lock().await;
        let is_conclusive = |it: &Reading| it.began.elapsed() < FRESH_FOR && it.machine_uids.contains(&check.uid);
        let reading = match last_reading.take().filter(is_conclusive) {
            Some(reading) => reading,
            None => read_crds(cache).await?,
        };
        let mut crds = last_reading.insert(reading).crds.iter();
        Ok(crds.find(|(_, since)| since.is_none_or(|since| since > check.deleted)).map(|(name, _)| name.clone()))
    }
}

async fn read_crds(cache: &Cache) -> Result<Reading, ApiError> {
    let began = Instant::now();
    let machine_uids = cache.read(|snapshot| {
        snapshot.machines.all().filter(|it| it.meta.deleted.is_some()).map(|it| it.meta.uid.clone()).collect()
    });
    let read = |kind| async move { Ok((crd::name(kind), exists_since(&cache.http, kind).await?)) };
    let crds: Result<_, ApiError> = futures::future::try_join_all(crd::KINDS.map(read)).await;
    Ok(Reading { began, machine_uids, crds: crds? })
}

async fn exists_since(http: &Http, kind: Kind) -> Result<Option<Time>, ApiError> {
    let found = metadata(http, CRD, &crd::name(kind)).await?;
    Ok(found.filter(|meta| meta.deleted.is_none()).map(|meta| meta.created))
}

async fn metadata(http: &Http, kind: Kind, name: &str) -> Result<Option<Meta>, ApiError> {
    let found = http.find::<Wire<IgnoredAny, IgnoredAny>>(kind, &Key::new("", name)).await?;
    Ok(found.map(|mut wire| wire.take_meta()))
}
