//! Runs the node's script for every system in `sandbox.sh`, and diagnoses the console that it writes.

use OperatingSystem::{Amzn2023, Debian, Flatcar, Rhel, Ubuntu};

use super::{
    simulated_node::{KUBELET, Node},
    *,
};
use crate::api::reason::Reason;

#[test]
fn every_system_joins_and_a_second_run_changes_nothing() {
    for system in scripted_systems() {
        let mut pool = Pool::elaborate(system, "1.34.3");
        pool.spec.unattended_upgrades = true;
        let Some(node) = Node::new(pool) else { return };
        node.joins();
        let calls = node.read("var/calls");
        node.joins();
        assert_eq!(node.read("var/calls"), calls);

        let name = "ip-10-0-1-5.eu-central-1.compute.internal";
        let instance = format!("NODE_NAME={name}\nNODE_IP=10.0.1.5\nPROVIDER_ID=aws:///zone-a/i-0abc\n");
        assert_eq!(node.read("etc/drover/instance.env"), instance);
        assert_eq!(node.read("var/commands"), format!("pre {name}\npost\n"));
        assert_eq!(node.read("opt/drover/bin/kubelet") + &node.read("opt/cni/bin/loopback"), "kubelet\ncni\n");
        assert_eq!(node.read("opt/drover/bin/ecr-credential-provider"), "ecr\n");
        assert!(node.read("etc/ssh/sshd_config").starts_with("TrustedUserCAKeys "));
        assert!(calls.contains("update-ca-") && calls.contains("start --no-block kubelet.service"), "{calls}");
        assert_eq!(calls.contains(" nfs-"), system != Flatcar, "{calls}");
        let masks_rpcbind = calls.split(" nfs-").next().unwrap().contains("mask --no-reload rpcbind.socket");
        assert_eq!(masks_rpcbind, system != Flatcar, "{calls}");
        let rule = node.read("run/systemd/network/00-drover.network");
        assert_eq!(
            rule.contains("\nProperty=!IFINDEX=2\n"),
            [Amzn2023, OperatingSystem::Amzn2, Debian, Flatcar].contains(&system),
            "{rule}"
        );
        assert_eq!(calls.contains("--activationkey=a key --org=Example, Inc."), system == Rhel, "{calls}");
    }
}

#[test]
fn a_reboot_starts_the_kubelet_again_and_an_image_of_the_node_does_not_keep_its_identity() {
    let pool = || Pool::new(Ubuntu, "1.34.3");
    let source =
        pool().with(json!({"preJoinCommands": ["true", "echo ran >>/var/commands"], "httpProxy": "me:pw@proxy:80"}));
    let Some(node) = Node::new(source) else { return };
    node.joins();
    node.write("var/lib/kubelet/kubeconfig", "the node's own");
    node.shut_down();
    node.joins();
    let calls = node.read("var/calls");
    assert!(calls.contains("start --no-block kubelet.service") && !calls.contains("apt-get"), "{calls}");
    assert_eq!(node.read("var/lib/kubelet/kubeconfig") + &node.read("var/commands"), "the node's ownran\n");

    node.shut_down();
    node.launch(&pool().with(json!({"preJoinCommands": ["echo new >>/var/commands"]})));
    node.write("var/answer", "{}");
    node.write("var/metadata/instance-id", "i-0def");
    node.write("var/metadata/local-ipv4", "10.0.1.6");
    node.fails_with(Reason::CertificatePending, "certificate");
    let of_source = ["var/lib/kubelet/kubeconfig", "etc/drover/proxy.env", "etc/drover/client.pem"];
    assert_eq!(of_source.map(|path| node.read(path)), [""; 3]);
    assert!(node.read("etc/drover/instance.env").starts_with("NODE_NAME=ip-10-0-1-6."));
    assert_eq!(node.read("var/commands"), "ran\nnew\n");
}

#[test]
fn a_long_wait_is_reported_only_when_something_other_than_a_number_changes() {
    let script = r#"source <(printf %s "$0"); console=/dev/null pause=0 round=0
        sleep() { round=$((round + 1)); }
        check() { echo "api-server: timed out after $RANDOM ms"; ((round == 20)); }
        kubelet_errors() { echo "| E$RANDOM refused"; ((round < 10)) || echo "| Unauthorized"; }
        wait_for check"#;
    let disk = Pool::new(Ubuntu, "1.34.3").disk();
    let (passed, output) = tools::run(tools::command("bash").args(["-c", script, disk.read(files::SCRIPT_PATH)]));
    assert!(passed && output.matches("waiting").count() == 2 && output.ends_with("Unauthorized\n"), "{output}");
}

#[test]
fn the_name_and_addresses_follow_the_region_and_families() {
    for (ip_family, addresses) in [(IpFamily::V6, "fd00::5"), (IpFamily::V6ThenV4, "fd00::5,10.0.1.5")] {
        let (region, hostname_type) = ("us-east-1".to_owned(), HostnameType::ResourceName);
        let pool = Pool { ip_family, region, hostname_type, ..Pool::new(Ubuntu, "1.34.3") };
        let Some(node) = Node::new(pool) else { return };
        node.remove("var/metadata/ipv6");
        node.fails_with(Reason::MetadataUnavailable, "no answer for ipv6");
        node.write("var/metadata/ipv6", "fd00::5\nfd00::6");
        node.joins();
        let expected = format!("NODE_NAME=i-0abc.ec2.internal\nNODE_IP={addresses}\n");
        assert!(node.read("etc/drover/instance.env").starts_with(&expected));
    }
}

#[test]
fn an_upgrade_with_a_new_kernel_reboots_once_before_the_join() {
    let Some(node) = Node::new(Pool::new(Ubuntu, "1.34.3").with(json!({"distUpgradeOnBoot": true}))) else { return };
    node.write("boot/vmlinuz-new", "");
    assert!(node.boot().0 && node.read("var/calls").ends_with("dist-upgrade\nsystemctl reboot\n"));
    node.joins();
    assert_eq!(node.read("var/calls").matches("reboot").count(), 1);
}

#[test]
fn each_failure_is_reported_until_it_is_fixed() {
    let pool = Pool::new(Ubuntu, "1.34.3").with(json!({"preJoinCommands": ["true", "echo hunter2; cat /var/go"]}));
    let Some(node) = Node::new(pool) else { return };
    node.fails_with(Reason::CommandFailed, "preJoinCommands[1]: exit status 1");
    node.write("var/go", "");
    node.write("opt/cni", "a file in the way");
    node.fails_with(Reason::BootstrapFailed, "mkdir in unpack");
    node.remove("opt/cni");
    node.remove("opt/drover/installed");
    node.remove("opt/drover/bin/kubelet");
    node.remove(KUBELET);
    node.fails_with(Reason::DownloadFailed, "v1.34.3/bin/linux/arm64/kubelet");
    node.write(KUBELET, "tampered");
    node.fails_with(Reason::ChecksumMismatch, "checksum mismatch");
    assert_eq!(node.read("opt/drover/bin/kubelet"), "");
    node.write(KUBELET, "kubelet\n");
    node.joins();
    assert!(!node.read("var/console").contains("hunter2"));
}

#[test]
fn a_kubelet_that_does_not_get_ready_is_explained() {
    let rejected = format!(
        "E0101 00:00:01.0 1 certificate_manager.go:1] Failed while requesting a signed certificate for {TOKEN} by \
         http://me:hunter2@proxy: cannot create certificate signing request: Unauthorized\n{}",
        "E0101 00:00:02.0 1 reflector.go:1] nodes is forbidden: User \"system:anonymous\" cannot list\n".repeat(50)
    );
    let fatal =
        format!("F0101 00:00:01.0 1 server.go:1] AWS cloud failed to find ClusterID\n{}", "\tfail.go:1\n".repeat(50));
    let tainted = r#"{"key":"node.cloudprovider.kubernetes.io/uninitialized","reason":"KubeletReady"}"#;
    let no_network = r#"{"reason":"KubeletNotReady","message":"\"a\" reason:NetworkPluginNotReady"},{"b":"c"}"#;
    let no_node = ("var/node", "");
    for (files, reason, evidence) in [
        (&[no_node, ("var/journal", &rejected)][..], Reason::TokenRejected, "Unauthorized"),
        (&[no_node, ("var/journal", &fatal), ("var/kubelet-down", "")], Reason::ClusterIDMissing, "server.go:1] AWS"),
        (&[no_node, ("var/journal", "panic: new\n"), ("var/kubelet-down", "")], Reason::KubeletFailed, "panic: new"),
        (&[no_node], Reason::RegistrationFailed, "waiting registration"),
        (&[("var/node", tainted)], Reason::CloudControllerMissing, "waiting cloud-controller"),
        (&[("var/node", no_network), ("var/journal", &rejected)], Reason::CNIMissing, "NetworkPluginNotReady. "),
    ] {
        let Some(node) = Node::new(Pool::new(Ubuntu, "1.34.3")) else { return };
        files.iter().for_each(|(path, content)| node.write(path, content));
        node.fails_with(reason, evidence);
        let console = node.read("var/console");
        assert!(!console.contains(TOKEN) && !console.contains("hunter2"), "{console}");
    }
}

#[test]
fn the_health_check_restarts_only_a_kubelet_that_was_healthy_and_stays_unhealthy() {
    let restarts = |probes: &str| {
        let script = r#"source <(printf %s "$0"); console=/dev/null pause=0 probes=$1
            healthy() { [[ $probes ]] || exit 0; local next=${probes:0:1}; probes=${probes:1}; [[ $next == + ]]; }
            journalctl() { :; }
            systemctl() { echo "$@"; }
            health_check"#;
        let disk = Pool::new(Ubuntu, "1.34.3").disk();
        let (passed, output) =
            tools::run(tools::command("bash").args(["-c", script, disk.read(files::SCRIPT_PATH), probes]));
        assert!(passed, "{output}");
        output.matches("try-restart kubelet.service").count()
    };
    assert_eq!(restarts("--------+-----+-----+"), 0);
    assert_eq!(restarts("+--------------+------"), 2);
}
