//! The choices of the node's script about disks. `hack/test --vm` tries them on real ones.

use super::{simulated_node::Node, *};
use crate::api::reason::Reason;

/// The NVMe disk is attached as /dev/sdf, and /var/blkid-status says what is on it.
const STAND_INS: &str = r#"
    for tool in mkfs.xfs mkfs.ext4 mount umount mdadm udevadm; do eval "$tool() { echo $tool \"\$@\" >>/var/calls; }"; done
    nvme() { head -c 3072 /dev/zero; printf '%-32s' sdf; }
    blkid() { return "$(</var/blkid-status)"; }
    mountpoint() { false; }
    realpath() { cat /var/instance-store; }"#;

fn node(pool: Pool, blkid_status: u8) -> Option<Node> {
    let node = Node::new(pool)?;
    node.write("var/more-stand-ins", STAND_INS);
    node.write("var/blkid-status", &blkid_status.to_string());
    Some(node)
}

fn with_volume(device: &str) -> Pool {
    let mount = Mount { device: device.to_owned(), path: "/var/data".to_owned(), file_system: "xfs" };
    Pool { mounts: vec![mount], ..Pool::new(OperatingSystem::Ubuntu, "1.34.3") }
}

#[test]
fn a_volume_is_formatted_only_if_blkid_finds_nothing_at_all() {
    // The statuses are for a signature, none, an error, and several signatures.
    for status in [0, 2, 4, 8] {
        let Some(node) = node(with_volume("/dev/sdf"), status) else { return };
        node.joins();
        let calls = node.read("var/calls");
        assert_eq!(calls.contains("mkfs.xfs -q /dev/nvme"), status == 2, "{calls}");
        assert!(calls.split("restart containerd").next().unwrap().contains("n1 /var/data\n"), "{calls}");
    }
}

#[test]
fn a_volume_that_is_not_there_keeps_the_kubelet_from_starting() {
    let Some(node) = node(with_volume("/dev/sdz"), 2) else { return };
    node.fails_with(Reason::DiskSetupFailed, "no volume is attached as /dev/sdz");
    let calls = node.read("var/calls");
    assert!(!calls.contains("mkfs") && !calls.contains("kubelet.service"), "{calls}");
}

#[test]
fn the_instance_store_is_an_array_only_if_it_has_several_disks_and_never_holds_the_kubelets_key() {
    let two = "/dev/nvme2n1\n/dev/nvme1n1\n/dev/nvme1n1\n/dev/nvme1n1p1\n";
    for (disks, status, expected, unexpected) in [
        ("", 2, "kubelet.service", "mount"),
        ("/dev/nvme1n1\n/dev/nvme1n1\n", 2, "nodiscard /dev/nvme1n1", "mdadm --"),
        (two, 2, "--level=0 --raid-devices=2 /dev/nvme1n1 /dev/nvme2n1\n", "--assemble"),
        (two, 0, "--assemble /dev/md/drover /dev/nvme1n1 /dev/nvme2n1\n", "mkfs"),
    ] {
        let pool = Pool::new(OperatingSystem::Amzn2023, "1.34.3").with(json!({"instanceStorePolicy": "RAID0"}));
        let Some(node) = node(pool, status) else { return };
        node.write("var/instance-store", disks);
        node.write("sys/class/block/nvme1n1/holders/.none", "");
        node.joins();
        let calls = node.read("var/calls");
        assert!(calls.contains(expected) && !calls.contains(unexpected), "{calls}");
        assert_eq!(calls.matches("mount --bind").count(), if disks.is_empty() { 0 } else { 3 });
        assert_eq!(node.0.path().join("var/lib/kubelet/pki").is_symlink(), !disks.is_empty());
    }
}

#[test]
fn a_key_that_is_made_before_the_instance_store_is_mounted_stays_on_the_root_volume() {
    let settings = json!({"instanceStorePolicy": "RAID0", "httpProxy": "http://me:secret@proxy.invalid:3128"});
    let Some(node) = node(Pool::new(OperatingSystem::Amzn2023, "1.34.3").with(settings), 2) else { return };
    node.write("var/instance-store", "/dev/nvme1n1\n");
    node.joins();
    assert!(node.0.path().join("var/lib/kubelet-pki/kubelet-client-current.pem").is_symlink());
    assert!(!node.0.path().join("var/lib/instance-store/kubelet/pki/kubelet-client-current.pem").is_symlink());
}
