//! What the plans of several pools share, so that the cluster is read once however many pools there are.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use tokio::sync::{Mutex, OnceCell};

use crate::{
    api::{joining::Joining, node::Node, version::KubeVersion},
    commands::{controller_deployment::Installation, pool_accounts::PoolAccounts, target::explained},
    kube::pods::PlacedPod,
    kube::{
        answers::bound_volumes,
        http::{ApiError, Http},
        pods, read,
    },
    plan::pods::volumes::Volumes,
    plan::{pods::Pod, snapshot::Snapshot, store::Store},
    process::answers::Answers,
};

/// It is read when the first pool needs it.
type Optional<T> = OnceCell<Result<T, ApiError>>;

pub struct Reads {
    pub http: Http,
    pub accounts: PoolAccounts,
    pub helm_releases: Answers,
    pub server: KubeVersion,
    pub joining: Joining,
    nodes: Store<Node>,
    by_namespace: Mutex<BTreeMap<String, Arc<Snapshot>>>,
    pods_and_volumes: Optional<(Vec<Arc<Pod>>, Arc<Volumes>)>,
    budgets: Optional<(Vec<PodDisruptionBudget>, Vec<PlacedPod>)>,
}

impl Reads {
    pub async fn begin(http: &Http) -> anyhow::Result<Self> {
        let (nodes, server, joining) =
            tokio::join!(read::store(http, ""), read::server_version(http), Installation::joining_for(http, None));
        let (accounts, by_namespace, pods_and_volumes, budgets) = Default::default();
        Ok(Self {
            http: http.clone(),
            accounts,
            helm_releases: Answers::shared(),
            server: server?,
            joining,
            nodes: nodes?,
            by_namespace,
            pods_and_volumes,
            budgets,
        })
    }

    /// The pools of the namespace, and all Nodes.
    pub async fn snapshot(&self, namespace: &str) -> anyhow::Result<Arc<Snapshot>> {
        let mut known = self.by_namespace.lock().await;
        if !known.contains_key(namespace) {
            let pools = read::pools(&self.http, namespace).await.map_err(explained)?;
            known.insert(namespace.to_owned(), Arc::new(Snapshot { nodes: self.nodes.clone(), ..pools }));
        }
        Ok(Arc::clone(&known[namespace]))
    }

    pub async fn pods_and_volumes(&self) -> &Result<(Vec<Arc<Pod>>, Arc<Volumes>), ApiError> {
        let read = async || tokio::try_join!(pods::running(&self.http), bound_volumes(&self.http));
        self.pods_and_volumes.get_or_init(read).await
    }

    pub async fn budgets(&self) -> &Result<(Vec<PodDisruptionBudget>, Vec<PlacedPod>), ApiError> {
        self.budgets.get_or_init(|| pods::with_budgets(&self.http)).await
    }
}
