//! Where kubermatic/machine-controller differs from drover: its flags, and the specs that it takes.

pub mod spec;
#[cfg(test)]
mod tests;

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
    ("node-containerd-version", "use --node-default-containerd-version"),
    ("node-kubelet-repository", "nodes download the kubelet as a file"),
    ("node-port-range", "drover does not change security groups"),
    ("enable-profiling", "drover has no profiler"),
    ("use-external-bootstrap", "drover writes the userdata itself"),
    ("use-osm", "drover writes the userdata itself"),
    ("logtostderr", "the log always goes to standard error"),
    ("v", "use --log-debug"),
    ("internal-listen-address", "use --metrics-address and --health-probe-address"),
];

/// The URL of an API server that upstream's flags may name without a scheme.
pub fn api_server(text: &str) -> Result<String, String> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let is_valid = url.parse::<http::Uri>().is_ok_and(|url| url.scheme_str() == Some("https") && url.host().is_some());
    if is_valid { Ok(url) } else { Err("give a URL such as https://api.example.com:6443".to_owned()) }
}
