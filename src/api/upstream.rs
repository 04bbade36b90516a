//! Where kubermatic/machine-controller differs from drover: its flags, and the specs that it takes.

use serde_json::Value;

/// Upstream's flags that drover accepts and ignores, each with the reason.
pub const IGNORED_FLAGS: [(&str, &str); 17] = [
    ("worker-count", "drover sets its own concurrency"),
    ("cluster-dns", "nodes use the address of Service kube-system/kube-dns, or --node-cluster-dns"),
    ("ca-bundle", "set SSL_CERT_FILE and SSL_CERT_DIR for drover itself, and --node-extra-ca-file for nodes"),
    ("name", "drover manages the Machines that have no label machine.k8s.io/controller"),
    ("master", "the API server's address comes from the kubeconfig"),
    ("bootstrap-token-service-account-name", "each launch gets a bootstrap token"),
    ("node-registry-credentials-secret", "mount a Docker config and use --node-registry-credentials-file"),
    ("node-container-runtime", "nodes run containerd"),
    ("node-containerd-version", "drover picks a containerd that suits the kubelet"),
    ("node-kubelet-repository", "nodes download the kubelet as a file"),
    ("node-port-range", "drover does not change security groups"),
    ("enable-profiling", "drover has no profiler"),
    ("use-external-bootstrap", "drover writes the userdata itself"),
    ("use-osm", "drover writes the userdata itself"),
    ("logtostderr", "the log always goes to standard error"),
    ("v", "use --log-debug"),
    ("internal-listen-address", "use --metrics-address and --health-probe-address"),
];

const SYSTEMS: [&str; 5] = ["ubuntu", "amzn2", "rhel", "flatcar", "rockylinux"];

const CLOUD_KEYS: [&str; 20] = [
    "accessKeyId",
    "secretAccessKey",
    "assumeRoleARN",
    "assumeRoleExternalID",
    "region",
    "availabilityZone",
    "vpcId",
    "subnetId",
    "securityGroupIDs",
    "instanceProfile",
    "instanceType",
    "ami",
    "diskSize",
    "diskType",
    "diskIops",
    "ebsVolumeEncrypted",
    "tags",
    "assignPublicIP",
    "isSpotInstance",
    "spotInstanceConfig",
];

/// The URL of an API server that upstream's flags may name without a scheme.
pub fn api_server(text: &str) -> Result<String, String> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let is_valid = url.parse::<http::Uri>().is_ok_and(|url| url.scheme_str() == Some("https") && url.host().is_some());
    if is_valid { Ok(url) } else { Err("give a URL such as https://api.example.com:6443".to_owned()) }
}

/// The parts of a `providerSpec.value` that upstream refuses. With any of them, it cannot even delete the Machine.
pub fn refusals(provider_spec: &Value) -> Vec<String> {
    let field = |name: &str| {
        let mut fields = provider_spec.as_object().into_iter().flatten();
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
    };
    let system = field("operatingSystem").as_str().filter(|system| !SYSTEMS.contains(system));
    let keys = field("cloudProviderSpec").as_object().into_iter().flat_map(|fields| fields.keys());
    let unknown = keys.filter(|key| !CLOUD_KEYS.iter().any(|known| known.eq_ignore_ascii_case(key)));
    let system = system.map(|system| format!("operatingSystem {system}"));
    system.into_iter().chain(unknown.map(|key| format!("cloudProviderSpec.{key}"))).collect()
}
