//! EKS's API, its images and their public SSM parameters. moto has none of what a node needs.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::account::{ACCOUNT, CLUSTER_ID, INSTANCE_PROFILE, NEWEST_BUILD, NEXT_BUILD, SUBNETS, VPC};
use super::wire::AwsError;
use crate::cluster::Endpoint;

pub const CLUSTER_SECURITY_GROUP: &str = "sg-0eeeeeeeeeeeeeeee";
/// Each minor version for which there are images, with their kubelet.
const KUBELETS: [(&str, &str); 2] = [("1.33", "1.33.4"), ("1.34", "1.34.3")];

/// The cluster whose name is the lab's cluster id.
#[derive(Clone)]
pub struct EksCluster {
    pub endpoint: Endpoint,
    /// The type of each role's entry, by the role's name.
    pub access_entries: BTreeMap<String, String>,
    /// The role that Pod Identity gives drover.
    pub pod_identity_role: Option<String>,
    /// What IAM allows the nodes' role.
    pub node_actions: Vec<&'static str>,
}

impl EksCluster {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            access_entries: [(INSTANCE_PROFILE.to_owned(), "EC2_LINUX".to_owned())].into(),
            pod_identity_role: None,
            node_actions: vec!["ec2:DescribeInstances", "ecr:BatchGetImage", "ecr:GetAuthorizationToken"],
        }
    }

    pub(super) fn answer(&self, path: &str) -> Result<Value, AwsError> {
        let absent = || AwsError::new("ResourceNotFoundException", format!("There is no {path}."));
        let parts: Vec<_> = path.split('/').skip(2).collect();
        match parts[..] {
            [CLUSTER_ID] => Ok(json!({"cluster": {
                "name": CLUSTER_ID, "endpoint": self.endpoint.server, "status": "ACTIVE",
                "certificateAuthority": {"data": BASE64_STANDARD.encode(&self.endpoint.ca)},
                "kubernetesNetworkConfig": {"serviceIpv4Cidr": "10.96.0.0/16", "ipFamily": "ipv4"},
                "resourcesVpcConfig": {"vpcId": VPC, "subnetIds": SUBNETS, "clusterSecurityGroupId": CLUSTER_SECURITY_GROUP},
                "accessConfig": {"authenticationMode": "API"},
            }})),
            [CLUSTER_ID, "access-entries", arn] => {
                let kind = self.access_entries.get(arn.rsplit("%2F").next().unwrap_or_default()).ok_or_else(absent)?;
                Ok(json!({"accessEntry": {"type": kind}}))
            }
            [CLUSTER_ID, "pod-identity-associations"] => Ok(
                json!({"associations": Vec::from_iter(self.pod_identity_role.iter().map(|_| json!({"associationId": "a-1"})))}),
            ),
            [CLUSTER_ID, "pod-identity-associations", _] => {
                let role = self.pod_identity_role.as_ref().ok_or_else(absent)?;
                Ok(json!({"association": {"roleArn": format!("arn:aws:iam::{ACCOUNT}:role/{role}")}}))
            }
            _ => Err(absent()),
        }
    }
}

/// EKS names its actions by path.
pub(super) fn action(path: &str) -> &'static str {
    match path.split('/').skip(3).collect::<Vec<_>>()[..] {
        [] => "DescribeCluster",
        ["access-entries", _] => "DescribeAccessEntry",
        ["pod-identity-associations"] => "ListPodIdentityAssociations",
        _ => "DescribePodIdentityAssociation",
    }
}

pub struct EksImage {
    pub id: String,
    pub name: String,
    pub kubelet: &'static str,
    pub(super) build: &'static str,
    parameter: String,
}

impl EksImage {
    /// All are for x86-64.
    pub(super) fn all() -> Vec<Self> {
        let mut images = Vec::new();
        for ((minor, kubelet), build) in KUBELETS.into_iter().flat_map(|it| [(it, NEWEST_BUILD), (it, NEXT_BUILD)]) {
            let amazon_linux = ["standard", "nvidia"].map(|variant| {
                let parameter = format!("eks/optimized-ami/{minor}/amazon-linux-2023/x86_64/{variant}/recommended");
                (format!("amazon-eks-node-al2023-x86_64-{variant}-{minor}-v{build}"), parameter)
            });
            let bottlerocket = ["", "-nvidia"].map(|variant| {
                let name = format!("aws-k8s-{minor}{variant}");
                (format!("bottlerocket-{name}-x86_64-v1.50.0-{build}"), format!("bottlerocket/{name}/x86_64/latest"))
            });
            for (name, parameter) in amazon_linux.into_iter().chain(bottlerocket) {
                let (id, parameter) =
                    (format!("ami-0e{:015x}", images.len()), format!("/aws/service/{parameter}/image_id"));
                images.push(Self { id, name, kubelet, build, parameter });
            }
        }
        images
    }

    pub fn with_id(id: &str) -> Option<Self> {
        Self::all().into_iter().find(|image| image.id == id)
    }

    pub(super) fn in_parameter(name: &str, build: &str) -> Option<Self> {
        Self::all().into_iter().find(|image| image.parameter == name && image.build == build)
    }
}
