//! What a running node stages for an update. The lab switches real nodes.

use OperatingSystem::Debian;

use super::{simulated_node::Node, *};
use crate::userdata::update::{node_files, text};

const NEW: &str = "var/lib/drover/update/new";

fn pool(kubelet: &str, settings: Value) -> Pool {
    let mut pool = Pool::new(Debian, kubelet).with(settings);
    pool.spec.environment.download_mirror = Some(Sensitive::new("file:///var/mirror"));
    pool
}

fn running_node(pool: Pool) -> Option<Node> {
    let node = Node::new(pool)?;
    node.joins();
    node.publish(&"1.34.4".parse().unwrap(), Release(2, 4, 0), Release(1, 4, 9));
    node.write("var/containerd-version", "containerd 2.3.7");
    Some(node)
}

/// Returns the exit code and the output.
fn stage(node: &Node, former: &Pool, wanted: &Pool) -> (String, String) {
    let [former, wanted] = [former, wanted].map(|pool| node_files(&pool.boot()).unwrap());
    let script = text("id", Some(&former), &wanted);
    assert!(!script.contains(TOKEN));
    node.write("var/update", &script);
    node.write("var/more-stand-ins", "trap 'echo $? >/var/status' EXIT; main() { update stage; }");
    let output = node.run("/var/update", "main").1;
    (node.read("var/status").trim().to_owned(), output)
}

#[test]
fn staging_changes_nothing_that_runs_and_tells_whether_pods_may_stay() {
    for (settings, code, staged) in [
        (json!({}), "0", "opt/drover/bin/kubelet"),
        (json!({"registryMirrors": ["https://mirror.example"]}), "0", "etc/containerd/certs.d/docker.io/hosts.toml"),
        (json!({"maxPods": 20}), "4", "etc/kubernetes/kubelet.yaml"),
        (json!({"containerdVersion": "2.4.0"}), "4", "opt/drover/bin/containerd"),
    ] {
        let Some(node) = running_node(pool("1.34.3", json!({}))) else { return };
        let before = node.read(staged);
        let (exited, output) = stage(&node, &pool("1.34.3", json!({})), &pool("1.34.4", settings));
        assert_eq!((exited.as_str(), node.read(staged)), (code, before), "{output}");
        assert_ne!(node.read(&format!("{NEW}/{staged}")), "", "{staged}");
        assert_eq!(node.read("opt/drover/installed/kubelet"), "1.34.3\n");
    }
}

#[test]
fn a_file_that_was_edited_on_the_node_stays_or_stops_the_update() {
    let Some(node) = running_node(pool("1.34.3", json!({}))) else { return };
    node.write("etc/containerd/config.toml", "edited by a command");
    let former = pool("1.34.3", json!({}));
    let (exited, output) = stage(&node, &former, &pool("1.34.4", json!({"containerdConfig": "oom_score = 1"})));
    assert!(exited == "1" && output.contains("/etc/containerd/config.toml was edited"), "{output}");
    assert_eq!(stage(&node, &former, &pool("1.34.4", json!({}))).0, "0");
    assert_eq!(node.read(&format!("{NEW}/etc/containerd/config.toml")), "");
}

#[test]
fn a_download_that_does_not_match_its_checksum_is_never_staged() {
    let Some(node) = running_node(pool("1.34.3", json!({}))) else { return };
    node.write("var/mirror/dl.k8s.io/release/v1.34.4/bin/linux/arm64/kubelet", "something else");
    let (exited, output) = stage(&node, &pool("1.34.3", json!({})), &pool("1.34.4", json!({})));
    assert!(exited == "1" && output.contains("checksum mismatch"), "{output}");
    assert!(!node.0.path().join("var/lib/drover/update/id.staged").exists());
}
