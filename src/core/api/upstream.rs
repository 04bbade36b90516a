//! Where kubermatic/machine-controller differs from drover: its flags, and the specs that it takes.

pub mod spec;
#[cfg(test)]
mod tests;

use super::fields::go_bool;

/// Upstream's flags that drover accepts and ignores, each with the reason.
pub const IGNORED_FLAGS: [(&str, &str); 15] = [
    ("worker-count", "drover sets its own concurrency"),
    ("cluster-dns", "nodes use the address of Service kube-system/kube-dns, or --node-cluster-dns"),
    ("ca-bundle", "set SSL_CERT_FILE and SSL_CERT_DIR for drover itself, and --node-extra-ca-file for nodes"),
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

/// Upstream's flags that limit what it acts on. drover would act beyond that limit if it ignored one.
pub const LIMITING_FLAGS: [&str; 3] = ["name", "master", "node-csr-approver"];

/// Refuses a value of one of [`LIMITING_FLAGS`] that asks for what drover cannot do. The error does not show the value.
pub fn check_limit(name: &str, value: &str) -> Result<(), &'static str> {
    match name {
        "name" if !value.is_empty() => Err(
            "drover manages exactly the Machines that have no label machine.k8s.io/controller; remove the flag, and \
             remove that label from the Machines and templates that drover is to manage",
        ),
        "master" if !value.is_empty() => {
            Err("drover takes the API server's address from its kubeconfig or its pod; remove the flag, and use \
             --kubeconfig for another address")
        }
        "node-csr-approver" if !value.is_empty() && go_bool(value) != Some(true) => Err(
            "drover always approves or denies the certificate requests of its own nodes; remove the flag, and make \
             any other approver leave those requests alone",
        ),
        _ => Ok(()),
    }
}

/// The URL of an API server that upstream's flags may name without a scheme.
pub fn api_server(text: &str) -> Result<String, String> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let is_valid = url.parse::<http::Uri>().is_ok_and(|url| url.scheme_str() == Some("https") && url.host().is_some());
    if is_valid { Ok(url) } else { Err("give a URL such as https://api.example.com:6443".to_owned()) }
}
