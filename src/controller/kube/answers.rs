//! Carries out what a Machine's decision asks about pods, workloads, Services and volumes.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaimSpec, PersistentVolumeSpec, PersistentVolumeStatus, ServiceSpec},
    storage::v1::VolumeAttachmentSpec,
};
use serde::de::IgnoredAny;
use tokio::{sync::Mutex, time::Instant};

use super::{
    evictions::Evictor,
    http::{ApiError, Http},
    pods, read, update_pods, workloads,
};
use crate::{
    api::{
        builtin::{CLAIM, SERVICE, VOLUME, VOLUME_ATTACHMENT},
        object::{Key, Wire},
    },
    plan::{
        machine::requests::{Answers, Request},
        pods::{
            PodOwner,
            volumes::{BoundVolume, Volumes},
        },
    },
};

/// Many Machines ask about the cluster's Services or volumes, and one listing serves them all for this long.
const LISTING_FRESH_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Answerer {
    has_node_ports: Recent<bool>,
    volumes: Recent<Arc<Volumes>>,
    evictor: Evictor,
}

/// The result of a listing, and when that was made.
#[derive(Default)]
struct Recent<T>(Mutex<Option<(Instant, T)>>);

impl<T: Clone> Recent<T> {
    async fn or_read(&self, listing: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        let mut known = self.0.lock().await;
        if let Some((_, answer)) = known.as_ref().filter(|(at, _)| at.elapsed() < LISTING_FRESH_FOR) {
            return Ok(answer.clone());
        }
        let answer = listing.await?;
        *known = Some((Instant::now(), answer.clone()));
        Ok(answer)
    }
}

impl Answerer {
    /// `owner` is the UID of the MachineSet or lone Machine that asks.
    pub async fn answer(
        &self,
        http: &Http,
        owner: &str,
        request: Request,
        answers: &mut Answers,
    ) -> Result<(), ApiError> {
        match request {
            Request::PodsOn(node) => {
                let pods = pods::on_node(http, &node).await?;
                answers.pods.insert(node, pods);
            }
            Request::DeploymentsOf(owners) => {
                let read = |owner: PodOwner| async move {
                    Ok((owner.uid.clone(), workloads::deployment_of(http, owner).await?))
                };
                answers.deployments.extend(read::all(owners, read).await?);
            }
            Request::RemovePods(removals) => answers.removals.extend(self.evictor.remove(http, owner, removals).await?),
            Request::Restart(deployment, why) => {
                workloads::restart(http, &deployment, &why).await?;
                for workload in answers.deployments.values_mut().flatten().filter(|it| it.key == deployment) {
                    workload.restarted_for = Some(why.clone());
                }
            }
            Request::NodePorts => {
                answers.has_node_ports = Some(self.has_node_ports.or_read(has_node_ports(http)).await?);
            }
            Request::Attachments { node, ignored_claims } => {
                answers.has_attachments = Some(has_attachments(http, &node, ignored_claims).await?);
            }
            Request::DeleteUpdate(id) => {
                update_pods::delete_update(http, &id).await?;
                answers.has_deleted_update = true;
            }
            // The reconciler answers this, since it has the pool's references and its account.
            Request::RunUpdate(_) => {}
            Request::Volumes => answers.volumes = Some(self.volumes.or_read(bound_volumes(http)).await?),
        }
        Ok(())
    }
}

async fn has_node_ports(http: &Http) -> Result<bool, ApiError> {
    let has_ports =
        |it: Wire<ServiceSpec, IgnoredAny>| matches!(it.spec.type_.as_deref(), Some("LoadBalancer" | "NodePort"));
    Ok(read::list(http, SERVICE, "", "", has_ports).await?.contains(&true))
}

pub async fn bound_volumes(http: &Http) -> Result<Arc<Volumes>, ApiError> {
    let decode = |it: Wire<PersistentVolumeSpec, PersistentVolumeStatus>| {
        BoundVolume::of(it.spec).filter(|_| it.status.phase.as_deref() == Some("Bound"))
    };
    Ok(Arc::new(read::list(http, VOLUME, "", "", decode).await?.into_iter().flatten().collect()))
}

async fn has_attachments(http: &Http, node: &str, ignored_claims: Vec<Key>) -> Result<bool, ApiError> {
    let read_claim = |key| async move { http.find::<Wire<PersistentVolumeClaimSpec, IgnoredAny>>(CLAIM, &key).await };
    let claims = read::all(ignored_claims, read_claim).await?;
    let ignored: Vec<_> = claims.into_iter().filter_map(|claim| claim?.spec.volume_name).collect();
    let counts = |it: Wire<VolumeAttachmentSpec, IgnoredAny>| {
        it.spec.node_name == node && it.spec.source.persistent_volume_name.is_none_or(|name| !ignored.contains(&name))
    };
    Ok(read::list(http, VOLUME_ATTACHMENT, "", "", counts).await?.contains(&true))
}
