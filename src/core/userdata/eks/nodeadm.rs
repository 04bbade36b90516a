//! EKS's Amazon Linux 2023 image. nodeadm reads a NodeConfig from the userdata, and starts the kubelet after cloud-init.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{check_boot, kubelet_settings, refusals};
use crate::{
    api::{
        config_var::Sensitive,
        host::Architecture,
        problem::{Problem, Problems},
        provider::ProviderSpec,
        system::NodeEnvironment,
        version::KubeVersion,
    },
    userdata::{
        Boot, containerd,
        document::{self, Document, gzip},
        family::Accelerator,
        files::{self, File},
        kubelet, kubelet_config, script,
    },
};

/// No text of an admin's can start a line with it: JSON escapes line breaks, and a file's lines are indented.
const BOUNDARY: &str = "drover";
/// cloud-init runs this at every boot, and nodeadm waits for cloud-init.
const AT_EACH_BOOT: &str = "/var/lib/cloud/scripts/per-boot/drover";

pub fn image_parameter(kubelet: &KubeVersion, architecture: Architecture, accelerator: Accelerator) -> String {
    let variant = match accelerator {
        Accelerator::None => "standard",
        Accelerator::Nvidia => "nvidia",
        Accelerator::Neuron => "neuron",
    };
    let (minor, architecture) = (kubelet.minor, architecture.ec2_name());
    format!("/aws/service/eks/optimized-ami/1.{minor}/amazon-linux-2023/{architecture}/{variant}/recommended/image_id")
}

pub fn check(provider: &ProviderSpec) -> Problems {
    refusals(provider, "amzn2023 on EKS").problems
}

/// The document, and the files that it writes.
pub fn render(boot: &Boot) -> Result<(Document, Vec<File>), Problem> {
    let environment = boot.environment();
    check_boot(boot, &environment)?;
    let files = node_files(boot, &environment)?;
    Ok((document(boot, &files)?, files))
}

pub fn document(boot: &Boot, files: &[File]) -> Result<Document, Problem> {
    let parts = [
        ("application/node.eks.aws", in_ascii(&node_config(boot, &boot.environment())?)),
        ("text/cloud-config", document::cloud_config_of_files(boot, files)?),
    ];
    let mut text = format!("MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"{BOUNDARY}\"\n");
    for (kind, content) in parts {
        text += &format!("\n--{BOUNDARY}\nContent-Type: {kind}\n\n{content}");
    }
    text += &format!("\n--{BOUNDARY}--\n");
    Ok(Document { bytes: gzip(&text), text: Sensitive::new(text) })
}

fn node_config(boot: &Boot, environment: &NodeEnvironment) -> Result<Value, Problem> {
    let (cluster, system) = (boot.cluster, boot.system_spec);
    let mut config = kubelet_settings(boot)?;
    if !boot.taints.is_empty() {
        config["registerWithTaints"] = kubelet_config::taints(boot);
    }
    // nodeadm joins the flags with spaces, which no valid label has.
    let labels: Vec<_> = kubelet::own_labels(boot).map(|(key, value)| format!("{key}={value}")).collect();
    let mut spec = json!({
        "cluster": {
            "name": boot.defaults.joining.eks_cluster(),
            "apiServerEndpoint": cluster.api_server,
            "certificateAuthority": STANDARD.encode(&cluster.ca_pem),
            "cidr": cluster.service_cidr,
        },
        "kubelet": {"config": config, "flags": [format!("--node-labels={}", labels.join(","))]},
    });
    if let Some(text) = containerd::overrides(system, environment)? {
        spec["containerd"]["config"] = text.into();
    }
    if system.uses_instance_store {
        spec["instance"]["localStorage"]["strategy"] = "RAID0".into();
    }
    if let Some(proxy) = &environment.http_proxy {
        let variables = files::proxy_variables(boot, proxy, &environment.no_proxy);
        spec["instance"]["environment"]["default"] = variables.into_iter().collect();
    }
    Ok(json!({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec}))
}

pub fn node_files(boot: &Boot, environment: &NodeEnvironment) -> Result<Vec<File>, Problem> {
    let mut files = vec![
        File::new(files::SETTINGS_PATH, script::nodeadm_env(boot)?),
        File::new(files::SCRIPT_PATH, script::beside_nodeadm(boot)).executable(),
        File::new(AT_EACH_BOOT, format!("#!/bin/sh\nexec {}\n", files::SCRIPT_PATH)).executable(),
    ];
    files.extend(containerd::registry_hosts(environment)?);
    files.extend(files::of_admin(boot, environment));
    // The commands run from cloud-init, which has started before nodeadm gave systemd the proxy.
    files.extend(files::proxy(boot, environment));
    Ok(files)
}

/// cloud-init does not keep other characters in a MIME document.
fn in_ascii(document: &Value) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    format!("{document:#}\n").encode_utf16().map(escape).collect()
}
