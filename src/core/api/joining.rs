//! How nodes join the cluster, and which family of systems a pool's nodes therefore belong to.

use super::{names::tag, problem::Problem, provider_fields::top_level, system::OperatingSystem};

/// Stands in for the name of an EKS cluster where that is not known.
pub const EKS_PLACEHOLDER: &str = "EKS-CLUSTER";

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Joining {
    /// Each launch has a bootstrap token, and drover approves the nodes' certificates.
    #[default]
    BootstrapToken,
    /// The EKS cluster of this name admits a node by its IAM role, and approves its certificate.
    Eks(String),
}

/// Systems that are set up in the same way. Each has its module in `userdata`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// drover's script installs the kubelet on a general-purpose image.
    SetupScript,
    /// EKS's Amazon Linux image has the kubelet, and nodeadm configures it.
    Nodeadm,
    Bottlerocket,
}

impl Joining {
    pub fn of(eks_cluster: Option<String>) -> Self {
        eks_cluster.map_or(Self::BootstrapToken, Self::Eks)
    }

    /// For a command that cannot ask the controller. A system that only EKS takes is assumed to be meant for it.
    pub fn or_assumed_for(self, system: Option<OperatingSystem>) -> Self {
        match (self, system) {
            (Self::BootstrapToken, Some(OperatingSystem::Bottlerocket)) => Self::Eks(EKS_PLACEHOLDER.to_owned()),
            (joining, _) => joining,
        }
    }

    pub fn eks_cluster(&self) -> Option<&str> {
        match self {
            Self::BootstrapToken => None,
            Self::Eks(name) => Some(name),
        }
    }

    /// Whether drover issues tokens and approves certificates.
    pub fn uses_tokens(&self) -> bool {
        *self == Self::BootstrapToken
    }

    /// The id in the cluster tag, given that of `--cluster-id`.
    pub fn cluster_id(&self, flag: Option<String>) -> Result<Option<String>, String> {
        match (self.eks_cluster(), flag) {
            (Some(name), Some(id)) if id != name => {
                let tag = format!("{}{name}", tag::CLUSTER_PREFIX);
                Err(format!("EKS needs the tag {tag}, and --cluster-id is {id}; remove it, or set it to {name}"))
            }
            (name, flag) => Ok(name.map(str::to_owned).or(flag)),
        }
    }

    pub fn family(&self, system: OperatingSystem) -> Result<Family, Problem> {
        let refuse = |message: String| Err(Problem::new(top_level::OPERATING_SYSTEM.name, message));
        match (self, system) {
            (Self::BootstrapToken, OperatingSystem::Bottlerocket) => refuse(
                "bottlerocket works only on EKS, because elsewhere its kubelet's certificate would expire; use another \
                 system, or start drover with --eks-cluster"
                    .to_owned(),
            ),
            (Self::BootstrapToken, _) => Ok(Family::SetupScript),
            (Self::Eks(_), OperatingSystem::Amzn2023) => Ok(Family::Nodeadm),
            (Self::Eks(_), OperatingSystem::Bottlerocket) => Ok(Family::Bottlerocket),
            (Self::Eks(_), _) => refuse(format!("{} cannot join EKS; use amzn2023 or bottlerocket", system.name())),
        }
    }

    /// Whether drover installs the kubelet and the runtime, and can therefore update them. Otherwise the image has them.
    pub fn installs_software(&self) -> bool {
        *self == Self::BootstrapToken
    }

    /// Whether drover can count on Nodes that it does not manage, and run there.
    pub fn has_control_plane_nodes(&self) -> bool {
        *self == Self::BootstrapToken
    }

    /// The system of a new pool.
    pub fn default_system(&self) -> OperatingSystem {
        match self {
            Self::BootstrapToken => OperatingSystem::Ubuntu,
            Self::Eks(_) => OperatingSystem::Amzn2023,
        }
    }
}

pub fn eks_cluster_name(text: &str) -> Result<String, String> {
    let is_valid = text.len() <= 100
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let advice = "give the cluster's name as `aws eks list-clusters` prints it, and not its ARN";
    is_valid.then(|| text.to_owned()).ok_or_else(|| advice.to_owned())
}
