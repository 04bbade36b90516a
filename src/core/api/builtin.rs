//! The built-in Kubernetes kinds that drover reads or writes as plain JSON.

use super::object::Kind;

const fn kind(api_version: &'static str, name: &'static str, plural: &'static str) -> Kind {
    Kind { api_version, name, plural }
}

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

pub const POD: Kind = kind("v1", "Pod", "pods");
pub const EVENT: Kind = kind("v1", "Event", "events");
pub const NAMESPACE: Kind = kind("v1", "Namespace", "namespaces");
pub const SERVICE: Kind = kind("v1", "Service", "services");
pub const SECRET: Kind = kind("v1", "Secret", "secrets");
pub const CONFIG_MAP: Kind = kind("v1", "ConfigMap", "configmaps");
pub const SERVICE_ACCOUNT: Kind = kind("v1", "ServiceAccount", "serviceaccounts");
pub const DEPLOYMENT: Kind = kind("apps/v1", "Deployment", "deployments");
pub const DAEMON_SET: Kind = kind("apps/v1", "DaemonSet", "daemonsets");
pub const BUDGET: Kind = kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
pub const LEASE: Kind = kind("coordination.k8s.io/v1", "Lease", "leases");
pub const CRD: Kind = kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
pub const ROLE: Kind = kind(RBAC, "Role", "roles");
pub const ROLE_BINDING: Kind = kind(RBAC, "RoleBinding", "rolebindings");
pub const CLUSTER_ROLE: Kind = kind(RBAC, "ClusterRole", "clusterroles");
pub const CLUSTER_ROLE_BINDING: Kind = kind(RBAC, "ClusterRoleBinding", "clusterrolebindings");
pub const POLICY: Kind = kind(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
pub const POLICY_BINDING: Kind =
    kind(ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");
pub const MUTATING_WEBHOOKS: Kind = kind(ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations");
pub const REPLICA_SET: Kind = kind("apps/v1", "ReplicaSet", "replicasets");
pub const STATEFUL_SET: Kind = kind("apps/v1", "StatefulSet", "statefulsets");
pub const VOLUME: Kind = kind("v1", "PersistentVolume", "persistentvolumes");
pub const CLAIM: Kind = kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const VOLUME_ATTACHMENT: Kind = kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments");
pub const IP_POOL: Kind = kind("crd.projectcalico.org/v1", "IPPool", "ippools");
