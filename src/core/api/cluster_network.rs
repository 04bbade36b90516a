//! What the cluster's CNI and DNS ask of a new node, read from the objects that configure them.

use serde::Deserialize;
use serde_json::Value;

use super::{labels, object::StringMap};

pub const DEFAULT_DOMAIN: &str = "cluster.local";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterNetwork {
    /// `None` if the cluster does not publish its DNS domain.
    pub domain: Option<String>,
    pub vpc_cni: Option<VpcCni>,
    /// Why packets leave a node with a pod's own address, which EC2's source/destination check drops.
    pub unencapsulated: Option<String>,
}

/// The VPC CNI in a mode in which each pod takes one of the instance's IPv4 addresses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VpcCni {
    /// With custom networking, pods get no address from the primary interface.
    pub skips_primary_interface: bool,
    node_selector: StringMap,
}

impl VpcCni {
    /// `None` if the DaemonSet `aws-node` hands out prefixes, with which addresses do not run out.
    pub fn of(daemon_set: &Value) -> Option<Self> {
        let pod = &daemon_set["spec"]["template"]["spec"];
        let is_on = |name: &str| {
            let mut variables = items(&pod["containers"]).iter().flat_map(|container| items(&container["env"]));
            variables.any(|it| it["name"] == name && super::fields::go_bool(text(&it["value"])) == Some(true))
        };
        (!is_on("ENABLE_PREFIX_DELEGATION") && !is_on("ENABLE_IPv6")).then(|| Self {
            skips_primary_interface: is_on("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG"),
            node_selector: StringMap::deserialize(&pod["nodeSelector"]).unwrap_or_default(),
        })
    }
}

impl ClusterNetwork {
    pub fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or(DEFAULT_DOMAIN)
    }

    /// The VPC CNI, if it would run on a Node that a spec gives these labels. Clusters that have moved to another CNI
    /// often keep its DaemonSet, with a selector that matches no Node.
    pub fn vpc_cni_on(&self, node_labels: &StringMap) -> Option<&VpcCni> {
        let is_set_by_kubernetes = |key: &str| key.split('/').next().is_some_and(|it| it.ends_with("kubernetes.io"));
        let matches = |(key, value): (&String, &String)| {
            node_labels.get(key).map_or_else(|| is_set_by_kubernetes(key), |own| own == value)
        };
        self.vpc_cni.as_ref().filter(|cni| cni.node_selector.iter().all(matches))
    }
}

/// The DNS domain in the ConfigMap `kubelet-config`, `kubeadm-config` or `coredns`.
pub fn domain_in(config_map: &Value) -> Option<String> {
    let data = &config_map["data"];
    let in_yaml = |key: &str, pointer: &str| {
        let document: Value = serde_saphyr::from_str(data[key].as_str()?).ok()?;
        Some(document.pointer(pointer)?.as_str()?.to_owned())
    };
    let in_corefile = || {
        let plugin = text(&data["Corefile"]).lines().find(|it| it.split_whitespace().next() == Some("kubernetes"))?;
        let mut zones = plugin.split_whitespace().skip(1).map(|zone| zone.trim_end_matches('.'));
        zones.find(|zone| !zone.ends_with("in-addr.arpa") && !zone.ends_with("ip6.arpa")).map(str::to_owned)
    };
    let domain = in_yaml("kubelet", "/clusterDomain")
        .or_else(|| in_yaml("ClusterConfiguration", "/networking/dnsDomain"))
        .or_else(in_corefile)?;
    Some(domain.trim_end_matches('.').to_ascii_lowercase()).filter(|domain| labels::is_dns_name(domain))
}

/// Why the Cilium, Flannel or Canal that this ConfigMap configures sends packets with pods' own addresses, if it does.
pub fn unencapsulated_by(config_map: &Value) -> Option<String> {
    let data = &config_map["data"];
    let flannel: Value = serde_json::from_str(text(&data["net-conf.json"])).unwrap_or_default();
    let backend = &flannel["Backend"];
    if backend["Type"] == "host-gw" || backend["Type"] == "aws-vpc" || backend["DirectRouting"] == true {
        return Some("Flannel routes pod traffic directly".to_owned());
    }
    // With ENI addressing, the pods' addresses belong to the instance, so the source check lets them pass.
    let is_native = (data["routing-mode"] == "native" || data["tunnel"] == "disabled") && data["ipam"] != "eni";
    (is_native && data["cni-chaining-mode"] != "aws-cni").then(|| "Cilium uses native routing".to_owned())
}

/// The same for Calico and one of its IPPools.
pub fn unencapsulated_in(ip_pool: &Value) -> Option<String> {
    let spec = &ip_pool["spec"];
    (spec["disabled"] != true && spec["ipipMode"] != "Always" && spec["vxlanMode"] != "Always")
        .then(|| format!("Calico's IPPool {} does not always encapsulate", text(&ip_pool["metadata"]["name"])))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_domain_is_read_from_kubeadm_or_coredns_and_is_only_ever_a_name() {
        for (key, content, expected) in [
            ("kubelet", "kind: KubeletConfiguration\nclusterDomain: corp.example\n", Some("corp.example")),
            ("ClusterConfiguration", "networking:\n  dnsDomain: Corp.Example.\n", Some("corp.example")),
            ("Corefile", ".:53 {\n  # kubernetes a\n  kubernetes in-addr.arpa corp.example. {\n", Some("corp.example")),
            ("Corefile", ".:53 {\n  kubernetes {\n", None),
            ("kubelet", "clusterDomain: \"a,*\"", None),
            ("kubelet", "[", None),
        ] {
            assert_eq!(domain_in(&json!({"data": {key: content}})).as_deref(), expected, "{content}");
        }
    }

    #[test]
    fn the_vpc_cni_limits_pods_only_where_it_runs_without_prefixes() {
        let limits = |variable: &str, value: &str, selector: Value| {
            let containers = json!([{"env": [{"name": variable, "value": value}]}]);
            let pod = json!({"containers": containers, "nodeSelector": selector});
            let vpc_cni = VpcCni::of(&json!({"spec": {"template": {"spec": pod}}}));
            let network = ClusterNetwork { vpc_cni, ..ClusterNetwork::default() };
            network.vpc_cni_on(&[("cni".to_owned(), "aws".to_owned())].into()).map(|it| it.skips_primary_interface)
        };
        assert_eq!(limits("ENABLE_PREFIX_DELEGATION", "false", Value::Null), Some(false));
        assert_eq!(limits("ENABLE_PREFIX_DELEGATION", "true", Value::Null), None);
        assert_eq!(limits("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "true", Value::Null), Some(true));
        assert_eq!(limits("", "", json!({"cni": "aws", "kubernetes.io/os": "linux"})), Some(false));
        assert_eq!(limits("", "", json!({"io.cilium/aws-node-enabled": "true"})), None);
    }

    #[test]
    fn only_routed_pod_networks_need_the_source_check_off() {
        let by_data = |data: Value| unencapsulated_by(&json!({"data": data})).is_some();
        let flannel = |backend: Value| by_data(json!({"net-conf.json": json!({"Backend": backend}).to_string()}));
        let calico = |spec: Value| unencapsulated_in(&json!({"spec": spec})).is_some();
        assert!(flannel(json!({"Type": "host-gw"})) && !flannel(json!({"Type": "vxlan"})));
        assert!(by_data(json!({"routing-mode": "native"})) && !by_data(json!({"routing-mode": "tunnel"})));
        assert!(!by_data(json!({"routing-mode": "native", "ipam": "eni"})));
        assert!(calico(json!({"ipipMode": "CrossSubnet"})) && !calico(json!({"vxlanMode": "Always"})));
    }
}
