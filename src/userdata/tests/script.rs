//! Runs the node's script for every system in `sandbox.sh`, and diagnoses the console that it writes.

use OperatingSystem::{Amzn2, Debian, Flatcar, Rhel, RockyLinux, Ubuntu};

use super::{diagnosis::Diagnosis, *};
use crate::api::reason::Reason;

const KUBELET: &str = "var/mirror/dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet";
const CERTIFICATE: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";

struct Node(tempfile::TempDir);

impl Node {
    /// A node whose boot succeeds. `None` if this host does not allow the sandbox's namespaces.
    fn new(mut pool: Pool) -> Option<Self> {
        tools::isolated()?;
        pool.spec.environment.download_mirror = Some(Sensitive::new("file:///var/mirror"));
        let node = Self(tempfile::tempdir().unwrap());
        pool.disk().write_below(node.0.path());
        for (path, content) in [
            ("var/metadata/instance-id", "i-0abc"),
            ("var/metadata/availability-zone", "zone-a"),
            ("var/metadata/local-ipv4", "10.0.1.5"),
            ("var/metadata/ipv6", "fd00::5"),
            ("var/containerd-version", "containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+b1"),
            ("var/node", r#"{"type":"Ready","reason":"KubeletReady"}"#),
            ("var/journal", ""),
            ("etc/ssh/sshd_config", "Match User nobody\n"),
            ("etc/yum/yum-cron.conf", "apply_updates = no\n"),
            (CERTIFICATE, ""),
        ] {
            node.write(path, content);
        }
        node.publish(&pool.kubelet);
        Some(node)
    }

    /// Fills the mirror, with each checksum file in the form that its project uses.
    fn publish(&self, kubelet: &KubeVersion) {
        let (cni, ecr, runc) = (versions::CNI_PLUGINS, versions::ECR_PROVIDER, versions::RUNC);
        let containerd = versions::containerd(kubelet).release;
        let script = format!(
            r#"at() {{ mkdir -p "$0/var/mirror/$1" && cd "$0/var/mirror/$1"; }}
            at dl.k8s.io/release/v{kubelet}/bin/linux/arm64
            echo kubelet >kubelet
            for sum in sha1 sha256; do ${{sum}}sum kubelet | cut -d' ' -f1 | tr -d '\n' >kubelet.$sum; done
            at artifacts.k8s.io/binaries/cloud-provider-aws/v{ecr}/linux/arm64
            f=ecr-credential-provider-linux-arm64; echo ecr >$f; sha256sum $f | cut -d' ' -f1 >$f.sha256
            at github.com/containernetworking/plugins/releases/download/v{cni}
            f=cni-plugins-linux-arm64-v{cni}.tgz; echo cni >loopback; tar czf $f loopback; sha256sum $f >$f.sha256
            at github.com/containerd/containerd/releases/download/v{containerd}
            mkdir bin; echo {containerd} >bin/containerd
            f=containerd-static-{containerd}-linux-arm64.tar.gz; tar czf $f bin; sha256sum $f >$f.sha256sum
            at github.com/opencontainers/runc/releases/download/v{runc}
            for f in amd64 arm64 s390x; do echo $f >runc.$f; done
            sums=$(sha256sum runc.*)
            printf -- '-----BEGIN PGP SIGNED MESSAGE-----\n\n%s\n--\n' "$sums" >runc.sha256sum"#
        );
        let (passed, output) = tools::run(tools::command("bash").args(["-ec", &script]).arg(self.0.path()));
        assert!(passed, "{output}");
    }

    fn write(&self, path: &str, content: &str) {
        write(&self.0.path().join(path), 0o644, content);
    }

    fn remove(&self, path: &str) {
        fs::remove_file(self.0.path().join(path)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default()
    }

    fn boot(&self) -> (bool, String) {
        let mut command = tools::isolated().unwrap();
        tools::run(command.args(["bash", "-c", include_str!("sandbox.sh"), "sandbox"]).arg(self.0.path()))
    }

    fn joins(&self) {
        let (passed, output) = self.boot();
        assert!(passed, "{output}");
        assert_eq!(self.diagnosis().reason, Reason::BootstrapFinished);
    }

    fn fails_with(&self, reason: Reason, evidence: &str) {
        let (passed, output) = self.boot();
        let found = self.diagnosis();
        assert!(!passed && found.reason == reason && found.message.contains(evidence), "{found:?}\n{output}");
    }

    fn diagnosis(&self) -> Diagnosis {
        diagnosis::diagnose(&self.read("var/console")).unwrap()
    }
}

#[test]
fn every_system_joins_and_a_second_run_changes_nothing() {
    for system in OperatingSystem::ALL {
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
        assert_eq!(calls.contains("--activationkey=a key --org=Example, Inc."), system == Rhel, "{calls}");
    }
}

#[test]
fn containerd_is_downloaded_only_if_the_systems_does_not_suit() {
    for (system, kubelet, installed, downloaded) in [
        (Debian, "1.35.0", "containerd 1.6.20~ds1", ""),
        (Debian, "1.36.0", "containerd 1.6.20~ds1", "2.3.4\n"),
        (Debian, "1.30.0", "containerd 1.6.9", "2.3.4\n"),
        (Amzn2, "1.12.2", "containerd github.com/containerd/containerd/v2 v2.0.0 abc", "1.7.34\n"),
        (RockyLinux, "1.34.3", "", "2.3.4\n"),
    ] {
        let Some(node) = Node::new(Pool::new(system, kubelet)) else { return };
        node.write("var/containerd-version", installed);
        node.joins();
        assert_eq!(node.read("opt/drover/bin/containerd"), downloaded, "{kubelet} {installed}");
        assert_eq!(node.read("opt/drover/bin/runc") == "arm64\n", !downloaded.is_empty());
    }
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
    for (files, has_certificate, reason, evidence) in [
        (&[("var/api-error", "curl: (28) timed out")][..], false, Reason::APIServerUnreachable, "6443: curl: (28)"),
        (&[("var/api-error", "curl: (60) unknown issuer")], false, Reason::APIServerUntrusted, "unknown issuer"),
        (&[("var/journal", &rejected)], false, Reason::TokenRejected, "Unauthorized"),
        (&[("var/journal", &fatal), ("var/kubelet-down", "")], false, Reason::ClusterIDMissing, "server.go:1] AWS"),
        (&[("var/journal", "panic: new\n"), ("var/kubelet-down", "")], false, Reason::KubeletFailed, "panic: new"),
        (&[], false, Reason::CertificatePending, "waiting certificate"),
        (&[("var/node", tainted)], true, Reason::CloudControllerMissing, "waiting cloud-controller"),
        (&[("var/node", no_network), ("var/journal", &rejected)], true, Reason::CNIMissing, "NetworkPluginNotReady. "),
    ] {
        let Some(node) = Node::new(Pool::new(Ubuntu, "1.34.3")) else { return };
        files.iter().for_each(|(path, content)| node.write(path, content));
        if !has_certificate {
            node.remove(CERTIFICATE);
        }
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
