//! Runs a node's script in `sandbox.sh`, on a folder that stands for its disk.

use rcgen::{KeyPair, PublicKeyData};

use super::{diagnosis::Diagnosis, *};
use crate::api::reason::Reason;

pub const KUBELET: &str = "var/mirror/dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet";
pub const CERTIFICATE: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";
const IDENTITY_KEYS: &str = r#"{
  "Code" : "Success",
  "AccessKeyId" : "ASIAKEY",
  "SecretAccessKey" : "the/secret",
  "Token" : "a/session+token=",
  "Expiration" : "2027-01-01T06:00:00Z"
}"#;

pub struct Node(pub tempfile::TempDir);

impl Node {
    /// A node whose boot succeeds. `None` if this host does not allow the sandbox's namespaces.
    pub fn new(mut pool: Pool) -> Option<Self> {
        tools::isolated()?;
        pool.spec.environment.download_mirror = Some(Sensitive::new("file:///var/mirror"));
        let node = Self(tempfile::tempdir().unwrap());
        node.launch(&pool);
        for (path, content) in [
            ("var/metadata/instance-id", "i-0abc"),
            ("var/metadata/availability-zone", "zone-a"),
            ("var/metadata/local-ipv4", "10.0.1.5"),
            ("var/metadata/mac", "0a:00:00:00:00:05"),
            ("sys/class/net/ens5/address", "0a:00:00:00:00:05\n"),
            ("sys/class/net/ens5/ifindex", "2\n"),
            ("var/metadata/ipv6", "fd00::5"),
            ("var/containerd-version", "containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+b1"),
            ("var/node", r#"{"type":"Ready","reason":"KubeletReady"}"#),
            ("var/journal", ""),
            ("etc/ssh/sshd_config", "Match User nobody\n"),
            ("etc/yum/yum-cron.conf", "apply_updates = no\n"),
            ("var/metadata/ec2-instance", IDENTITY_KEYS),
        ] {
            node.write(path, content);
        }
        let containerd = pool.spec.containerd_version.unwrap_or(versions::containerd(&pool.kubelet).release);
        node.publish(&pool.kubelet, containerd, pool.spec.runc_version.unwrap_or(versions::RUNC));
        Some(node)
    }

    /// Writes the pool's userdata, and the API server's answer to the request that the node will make with its next key.
    pub fn launch(&self, pool: &Pool) {
        Disk::of(&pool.document()).write_below(self.0.path());
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        self.write("var/key", &key.serialize_pem());
        let files = pool.withheld().map(|files| files.encrypt(&key.subject_public_key_info(), &[7; 32]).unwrap());
        let files = files.map(|text| format!(r#",{{"type":"WithheldFiles","status":"True","message":"{text}"}}"#));
        let conditions = format!(r#"[{{"type":"Approved","message":"it is"}}{}]"#, files.unwrap_or_default());
        let certificate = STANDARD.encode("the certificate\n");
        self.write(
            "var/answer",
            &format!(r#"{{"status":{{"conditions":{conditions},"certificate":"{certificate}"}}}}"#),
        );
    }

    /// Fills the mirror, with each checksum file in the form that its project uses.
    pub fn publish(&self, kubelet: &KubeVersion, containerd: Release, runc: Release) {
        let (cni, ecr) = (versions::CNI_PLUGINS, versions::ECR_PROVIDER);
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
            for f in amd64 arm64 s390x; do echo {runc} $f >runc.$f; done
            sums=$(sha256sum runc.*)
            printf -- '-----BEGIN PGP SIGNED MESSAGE-----\n\n%s\n--\n' "$sums" >runc.sha256sum"#
        );
        let (passed, output) = tools::run(tools::command("bash").args(["-ec", &script]).arg(self.0.path()));
        assert!(passed, "{output}");
    }

    pub fn write(&self, path: &str, content: &str) {
        write(&self.0.path().join(path), 0o644, content);
    }

    pub fn remove(&self, path: &str) {
        let path = self.0.path().join(path);
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default()
    }

    pub fn boot(&self) -> (bool, String) {
        self.run(files::SCRIPT_PATH, "bootstrap")
    }

    /// Calls a function of the script at this path on the node.
    pub fn run(&self, script: &str, function: &str) -> (bool, String) {
        let mut command = tools::isolated().unwrap();
        command.args(["bash", "-c", include_str!("sandbox.sh"), "sandbox"]).arg(self.0.path());
        tools::run(command.args([script, function]))
    }

    /// Forgets what a reboot would, and the calls so far.
    pub fn shut_down(&self) {
        self.remove("run");
        self.remove("var/calls");
    }

    pub fn joins(&self) {
        let (passed, output) = self.boot();
        assert!(passed, "{output}");
        assert_eq!(self.diagnosis().reason, Reason::BootstrapFinished);
    }

    pub fn fails_with(&self, reason: Reason, evidence: &str) {
        let (passed, output) = self.boot();
        let found = self.diagnosis();
        assert!(!passed && found.reason == reason && found.message.contains(evidence), "{found:?}\n{output}");
    }

    pub fn diagnosis(&self) -> Diagnosis {
        diagnosis::diagnose(&self.read("var/console")).unwrap()
    }
}
