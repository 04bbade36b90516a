//! What a node installs, and what it skips.

use OperatingSystem::{Amzn2, Debian, Flatcar, RockyLinux, Ubuntu};

use super::{simulated_node::Node, *};
use crate::api::reason::Reason;

/// The versions of the containerd and the runc that the node has downloaded.
fn downloaded_runtime(node: &Node) -> [String; 2] {
    ["containerd", "runc"]
        .map(|name| node.read(&format!("opt/drover/bin/{name}")).replace("arm64", "").trim().to_owned())
}

fn has_installed_packaged_containerd(node: &Node) -> bool {
    node.read("var/calls").lines().any(|call| call.contains(" install ") && call.contains(" containerd"))
}

#[test]
fn the_runtime_is_downloaded_on_debian_or_if_it_is_chosen_or_the_systems_does_not_suit() {
    for (system, kubelet, spec, installed, downloaded) in [
        (Debian, "1.34.3", json!({}), "containerd 1.7.24~ds1", ["2.3.7", "1.4.4"]),
        (Debian, "1.29.0", json!({}), "", ["1.7.36", "1.4.4"]),
        (Ubuntu, "1.35.0", json!({}), "containerd 1.7.28", ["", ""]),
        (Ubuntu, "1.36.0", json!({}), "containerd 2.1.5", ["2.3.7", "1.4.4"]),
        (Ubuntu, "1.34.3", json!({"runcVersion": "1.4.9"}), "containerd 1.7.28", ["", "1.4.9"]),
        (Flatcar, "1.34.3", json!({}), "containerd 2.0.7", ["", ""]),
        (Flatcar, "1.34.3", json!({"containerdVersion": "2.3.9"}), "containerd 2.0.7", ["2.3.9", "1.4.4"]),
        (Amzn2, "1.12.2", json!({}), "containerd github.com/containerd/containerd/v2 v2.0.0 abc", ["1.7.36", "1.4.4"]),
        (RockyLinux, "1.34.3", json!({}), "", ["2.3.7", "1.4.4"]),
    ] {
        let Some(node) = Node::new(Pool::new(system, kubelet).with(spec)) else { return };
        node.write("var/containerd-version", installed);
        node.joins();
        assert_eq!(downloaded_runtime(&node), downloaded, "{system:?} {kubelet}");
        assert_eq!(has_installed_packaged_containerd(&node), system == Ubuntu, "{system:?}");
    }
}

#[test]
fn a_mirror_that_lacks_the_runtime_stops_the_node_which_names_the_file() {
    for (system, containerd, runc, lacking) in [
        (Debian, Release(2, 3, 4), versions::RUNC, "containerd-static-2.3.7-linux-arm64.tar.gz"),
        (RockyLinux, Release(2, 3, 7), Release(1, 3, 4), "v1.4.4/runc.arm64"),
    ] {
        let Some(node) = Node::new(Pool::new(system, "1.34.3")) else { return };
        node.write("var/containerd-version", "");
        node.remove("var/mirror");
        node.publish(&"1.34.3".parse().unwrap(), containerd, runc);
        node.fails_with(Reason::DownloadFailed, lacking);
        assert!(!has_installed_packaged_containerd(&node));
    }
}

#[test]
fn a_node_of_a_prepared_image_needs_no_mirror_and_the_image_has_no_secret() {
    for system in scripted_systems() {
        let pool = || {
            let mut pool = Pool::elaborate(system, "1.34.3");
            pool.spec.environment.download_mirror = Some(Sensitive::new("file:///var/mirror"));
            pool
        };
        let Some(node) = Node::new(pool()) else { return };
        Disk::of(&pool().document()).0.keys().for_each(|path| node.remove(&path[1..]));
        let script = prepare_script(&pool().boot()).unwrap();
        for secret in [TOKEN, "bWU6cHc=", "a key", "echo pre", "api.example"] {
            assert!(!script.expose().contains(secret), "{secret}");
        }
        node.write("var/prepare", script.expose());
        node.write("etc/machine-id", "0123");
        let (passed, output) = node.run("/var/prepare", "prepare");
        assert!(passed, "{output}");
        node.remove("var/prepare");
        node.shut_down();
        assert!(!tools::run(tools::command("grep").args(["-r", "hunter2"]).arg(node.0.path())).0);
        assert_eq!(node.read("etc/machine-id"), "");

        node.remove("var/mirror");
        node.write("var/package-status", "installed\n");
        node.launch(&pool());
        node.joins();
        let calls = node.read("var/calls");
        assert!(!calls.contains("apt-get") && !calls.contains("yum -y"), "{calls}");
        assert_eq!(node.read("opt/drover/bin/kubelet"), "kubelet\n");
    }
}

#[test]
fn a_node_whose_image_lacks_a_module_installs_those_of_its_own_kernel() {
    let Some(node) = Node::new(Pool::new(RockyLinux, "1.34.3")) else { return };
    node.write(
        "var/more-stand-ins",
        "modprobe() { grep -q kernel-modules-extra /var/calls && echo loaded $1 >>/var/calls; }",
    );
    node.joins();
    let calls = node.read("var/calls");
    assert_eq!(calls.matches("yum -y install kernel-modules-extra-aarch64").count(), 1, "{calls}");
    assert!(calls.contains("loaded br_netfilter") && calls.contains("loaded nf_conntrack"), "{calls}");
}
