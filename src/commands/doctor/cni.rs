//! Whether the cluster's network plugin sends packets with pods' own addresses, which EC2's source check drops.

use serde_json::Value;

use super::finding::Finding;

const CHECK: &str = "source-check";

pub const CONFIG_MAPS: [&str; 3] = ["cilium-config", "kube-flannel-cfg", "canal-config"];

#[derive(Default)]
pub struct Plugins {
    /// Those named in [`CONFIG_MAPS`].
    pub config_maps: Vec<Value>,
    pub calico_pools: Vec<Value>,
    pub felix_configurations: Vec<Value>,
}

impl Plugins {
    fn unencapsulated(&self) -> Option<String> {
        let of_config = |data: &Value| {
            let flannel: Value =
                serde_json::from_str(data["net-conf.json"].as_str().unwrap_or_default()).unwrap_or_default();
            let backend = &flannel["Backend"];
            if backend["Type"] == "host-gw" || backend["Type"] == "aws-vpc" || backend["DirectRouting"] == true {
                return Some("Flannel routes pod traffic directly".to_owned());
            }
            // With ENI addressing, the pods' addresses belong to the instance, so the source check lets them pass.
            let is_native = (data["routing-mode"] == "native" || data["tunnel"] == "disabled") && data["ipam"] != "eni";
            (is_native && data["cni-chaining-mode"] != "aws-cni").then(|| "Cilium uses native routing".to_owned())
        };
        let felix_disables_check = self.felix_configurations.iter().any(|it| it["spec"]["awsSrcDstCheck"] == "Disable");
        let is_plain = |pool: &&Value| {
            let spec = &pool["spec"];
            !felix_disables_check
                && spec["disabled"] != true
                && spec["ipipMode"] != "Always"
                && spec["vxlanMode"] != "Always"
        };
        self.config_maps.iter().find_map(|config| of_config(&config["data"])).or_else(|| {
            let name = self.calico_pools.iter().find(is_plain)?["metadata"]["name"].as_str()?;
            Some(format!("Calico's IPPool {name} does not always encapsulate"))
        })
    }

    pub fn check(&self, source_dest_check: bool) -> Finding {
        match self.unencapsulated() {
            _ if !source_dest_check => Finding::ok(CHECK, "off"),
            None => Finding::ok(CHECK, "on, and no Calico, Cilium or Flannel setting needs it off"),
            Some(why) => Finding::error(
                CHECK,
                format!("{why}, so EC2's source check drops traffic between pods"),
                "set cloudProviderSpec.sourceDestCheck to false",
            ),
        }
    }
}
