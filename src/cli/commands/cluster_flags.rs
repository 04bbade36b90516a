//! The two flags that name the cluster to AWS, for the controller and for the commands that act as it would.

use super::{controller_deployment::ControllerDeployment, values::cluster_id};
use crate::{
    api::{
        joining::{Joining, eks_cluster_name},
        names::label,
        node::Node,
        object::Object,
    },
    kube::{admin::Admin, read},
};

#[derive(Clone, Default, clap::Args)]
pub struct ClusterFlags {
    /// The id in the tag kubernetes.io/cluster/<id> [default: the controller's]
    #[arg(long, value_name = "ID", value_parser = cluster_id)]
    cluster_id: Option<String>,
    /// The name of the EKS cluster [default: the controller's]
    #[arg(long, value_name = "NAME", value_parser = eks_cluster_name)]
    eks_cluster: Option<String>,
}

#[derive(Clone, Default)]
pub struct ClusterName {
    pub id: Option<String>,
    pub joining: Joining,
}

impl ClusterFlags {
    /// What the flags say, and otherwise the controller's Deployment.
    pub fn or_those_of(&self, controller: Option<&ControllerDeployment>) -> anyhow::Result<ClusterName> {
        let installed = |name| controller?.flag(name).filter(|value| !value.is_empty());
        let joining = Joining::of(self.eks_cluster.clone().or_else(|| installed("eks-cluster")));
        let id = joining.cluster_id(self.cluster_id.clone().or_else(|| installed("cluster-id")));
        Ok(ClusterName { id: id.map_err(anyhow::Error::msg)?, joining })
    }

    /// The same flags for `drover run`.
    pub fn words(&self) -> impl Iterator<Item = String> {
        let id = self.cluster_id.iter().map(|id| format!("--cluster-id={id}"));
        id.chain(self.eks_cluster.iter().map(|name| format!("--eks-cluster={name}")))
    }
}

/// Fails if the cluster is on EKS and no flag says so. EKS Distro has the same builds, and its control plane has Nodes.
pub async fn check_joining(admin: &Admin, joining: &Joining) -> anyhow::Result<()> {
    let is_mistaken = joining.has_control_plane_nodes()
        && read::server_version(&admin.0).await?.is_from_eks()
        && admin.list(Node::KIND, "", label::CONTROL_PLANE[0]).await?.is_empty();
    anyhow::ensure!(
        !is_mistaken,
        "this is an EKS cluster, where nodes cannot join with a token; pass --eks-cluster NAME"
    );
    Ok(())
}
