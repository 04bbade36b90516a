//! The known causes of a failed boot, each with advice on how to fix it. The first match in a list wins.

use crate::api::reason::Reason;

pub struct Cause {
    pub reason: Reason,
    /// The cause applies if any of these matches. `*` stands for any text.
    patterns: &'static [&'static str],
    pub what: &'static str,
    pub advice: &'static str,
    /// Whether this can also be the result of another cause.
    pub is_symptom: bool,
    /// Whether the message also quotes the log lines below the report.
    pub quotes_logs: bool,
}

impl Cause {
    const fn new(reason: Reason, patterns: &'static [&'static str], what: &'static str, advice: &'static str) -> Self {
        Self { reason, patterns, what, advice, is_symptom: false, quotes_logs: true }
    }

    const fn symptom(mut self) -> Self {
        self.is_symptom = true;
        self
    }

    const fn report_only(mut self) -> Self {
        self.quotes_logs = false;
        self
    }

    const fn matching(mut self, patterns: &'static [&'static str]) -> Self {
        self.patterns = patterns;
        self
    }

    pub fn matches(&self, text: &str) -> bool {
        let follows = |pattern: &str| pattern.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1));
        self.patterns.iter().any(|pattern| follows(pattern).is_some())
    }
}

const UNREACHABLE: Cause = Cause::new(
    Reason::APIServerUnreachable,
    &[],
    "The node cannot reach the API server",
    "Check that routes and security groups let the subnet reach it and, outside EKS, the address in the cluster-info \
     ConfigMap",
);
const UNTRUSTED: Cause = Cause::new(
    Reason::APIServerUntrusted,
    &[],
    "The node does not trust the API server's certificate",
    "Check that the CA in the cluster-info ConfigMap signed the certificate, and that the certificate is valid for the \
     address in that ConfigMap",
);
const NO_CNI: Cause = Cause::new(
    Reason::CNIMissing,
    &[],
    "The node has no pod network",
    "Install a CNI plugin, or see why its pod does not run on this node; it must tolerate the node's taints",
);
const CHECKSUM: Cause = Cause::new(
    Reason::ChecksumMismatch,
    &[],
    "A download does not match its published checksum",
    "Refresh the file and its checksum on the download mirror, and check that no proxy alters them",
);
const DOWNLOAD: Cause = Cause::new(
    Reason::DownloadFailed,
    &[],
    "A download failed",
    "Check that the kubelet version exists, that the download mirror has the file if there is one, and that the subnet \
     reaches the host by a public address, a NAT gateway or httpProxy",
);
const TOKEN_REJECTED: Cause = Cause::new(
    Reason::TokenRejected,
    &[],
    "The API server rejects the bootstrap token",
    "Check that the API server runs with --enable-bootstrap-token-auth, and that the token's Secret is in kube-system",
);
const MAY_NOT_ASK: Cause = Cause::new(
    Reason::CertificateRefused,
    &[],
    "The bootstrap token may not request a certificate",
    "Bind the group system:bootstrappers:drover to the ClusterRole system:node-bootstrapper, as drover's manifests do",
);
const DENIED: Cause = Cause::new(
    Reason::CertificateRefused,
    &[],
    "The kubelet's certificate request was denied",
    "See kubectl describe csr for the reason",
);

/// Causes to look for in the reports of the node's script.
pub const IN_REPORTS: &[Cause] = &[
    CHECKSUM.matching(&["failed download*checksum mismatch"]),
    DOWNLOAD.matching(&["failed download"]),
    Cause::new(
        Reason::PackageInstallFailed,
        &["failed packages"],
        "Packages could not be installed",
        "Check that the subnet reaches the image's package repositories by a public address, a NAT gateway \
         or httpProxy, and that operatingSystem matches the image",
    ),
    Cause::new(
        Reason::MetadataUnavailable,
        &["failed metadata", "failed certificate*no answer for"],
        "The node cannot read its instance metadata",
        "Check that the metadata service is on, and that the instance has an address of each family in ipFamily",
    ),
    Cause::new(
        Reason::SubscriptionFailed,
        &["failed subscription"],
        "The node could not register its RHEL subscription",
        "Check the rhel settings in operatingSystemSpec",
    ),
    Cause::new(
        Reason::CommandFailed,
        &["failed command"],
        "One of the pool's commands failed",
        "Correct the command; its output is in journalctl -u drover-bootstrap on the node",
    ),
    Cause::new(
        Reason::ContainerRuntimeFailed,
        &["failed containerd"],
        "containerd does not start",
        "Check containerdConfig, the registry settings, and any command that changes containerd",
    ),
    Cause::new(
        Reason::DiskSetupFailed,
        &["failed disks"],
        "The node cannot set up its disks",
        "Check extraVolumes; a volume that has data must hold one file system and no partition table",
    ),
    Cause::new(
        Reason::BootstrapFailed,
        &["failed script"],
        "The node's setup failed",
        "Check that operatingSystem matches the image, and see journalctl -u drover-bootstrap on the node",
    ),
    DENIED.matching(&["failed certificate*denied: "]),
    Cause::new(
        Reason::CertificateRefused,
        &["failed certificate*approved without its files"],
        "Somebody other than drover approved the node's certificate request, so the node did not get its passwords",
        "Leave these requests to drover; drover doctor names any binding that makes Kubernetes approve them",
    ),
    TOKEN_REJECTED.matching(&["failed certificate*api-server*error: 401"]),
    MAY_NOT_ASK.matching(&["failed certificate*api-server*error: 403"]),
    UNTRUSTED.matching(&[
        "failed certificate*curl: (60)",
        "failed certificate*curl: (51)",
        "failed certificate*curl: (77)",
    ]),
    UNREACHABLE.matching(&["failed certificate*api-server"]),
    Cause::new(
        Reason::BootstrapFailed,
        &["failed certificate*openssl"],
        "The node cannot make its key",
        "Check that the image has the openssl command",
    ),
    UNTRUSTED
        .matching(&["waiting api-server*(60)", "waiting api-server*(51)", "waiting api-server*(77)"])
        .report_only(),
    UNREACHABLE.matching(&["waiting api-server"]).report_only(),
    Cause::new(
        Reason::CloudControllerMissing,
        &["waiting cloud-controller"],
        "The Node has registered, but no cloud controller has removed its uninitialized taint",
        "Run the AWS cloud controller manager and read its log, or pass --node-external-cloud-provider=false",
    )
    .report_only(),
    NO_CNI.matching(&["waiting ready*NetworkPluginNotReady", "waiting ready*cni plugin not initialized"]).report_only(),
    Cause::new(
        Reason::NodeNotReady,
        &["waiting ready"],
        "The Node has registered and is not ready",
        "See the Node's conditions",
    ),
    Cause::new(
        Reason::KubeletFailed,
        &["waiting kubelet"],
        "The kubelet does not stay up",
        "Check the pool's kubeletConfig and kubelet annotations, and see journalctl -u kubelet on the node",
    ),
    Cause::new(
        Reason::CertificatePending,
        &["waiting certificate", "failed certificate"],
        "The kubelet has no client certificate yet",
        "See kubectl get csr: drover must approve the request, and kube-controller-manager must sign it",
    ),
    Cause::new(
        Reason::RegistrationFailed,
        &["waiting registration"],
        "The kubelet has its certificate and no Node",
        "Check that the API server has the Node authorizer on, and that no admission rule refuses the Node",
    ),
    Cause::new(
        Reason::BootstrapFinished,
        &["done "],
        "The node reports that it joined and became ready",
        "Check that it joined this cluster, and whether its Node has since been deleted or changed",
    )
    .report_only(),
];

/// Causes to look for in single log lines of the kubelet or the system.
pub const IN_LOGS: &[Cause] = &[
    Cause::new(
        Reason::ClusterIDMissing,
        &["AWS cloud failed to find ClusterID"],
        "The kubelet's AWS provider finds no cluster id",
        "The instance needs the tag kubernetes.io/cluster/<id>: check --cluster-id and the pool's tags",
    ),
    Cause::new(
        Reason::CloudProviderFailed,
        &["could not init cloud provider"],
        "The kubelet's AWS provider does not start",
        "Give the pool an instanceProfile that allows ec2:DescribeInstances, and check overwriteCloudConfig",
    ),
    Cause::new(
        Reason::UnknownKubeletFlag,
        &["unknown flag:", "unknown shorthand flag:"],
        "The kubelet does not know one of its flags",
        "Remove the flag from the pool's commands or template, or choose a kubelet version that has it",
    ),
    Cause::new(
        Reason::UnknownFeatureGate,
        &["unrecognized feature gate", "cannot set feature gate"],
        "The kubelet refuses a feature gate",
        "Remove the gate from the pool's annotations or from --node-kubelet-feature-gates",
    ),
    Cause::new(
        Reason::CgroupVersionUnsupported,
        &["not run on a host using cgroup v1", "mountpoint for cpu not found", "failed to find subsystem mount"],
        "The kubelet cannot use the image's cgroup version",
        "Kubelets before 1.19 need cgroup v1, and the newest need v2: change the version or the image",
    ),
    TOKEN_REJECTED.matching(&[
        "certificate signing request*Unauthorized",
        "certificate signing request*provide credentials",
        "certificatesigningrequests*forbidden*system:anonymous",
    ]),
    Cause::new(
        Reason::TokenRejected,
        &["register node*Unauthorized", "register node*provide credentials", "register node*getting credentials"],
        "The API server does not accept the node's credentials",
        "On EKS, give the role in the pool's instanceProfile an access entry of type EC2_LINUX; drover doctor checks it",
    ),
    Cause::new(
        Reason::RegistrationFailed,
        &["register node*is forbidden"],
        "The API server does not let the kubelet register its Node",
        "Check admission rules for Nodes and, on EKS, that the role's access entry has the type EC2_LINUX",
    ),
    Cause::new(
        Reason::CloudProviderFailed,
        &["DescribeInstances*UnauthorizedOperation", "pluto*private DNS name"],
        "The node cannot ask EC2 for its own name",
        "Attach AmazonEKSWorkerNodePolicy to the role in the pool's instanceProfile, and let the subnet reach EC2's API",
    ),
    Cause::new(
        Reason::BootstrapFailed,
        &["early-boot-config*Error", "early-boot-config*unknown field"],
        "Bottlerocket refuses its settings",
        "Correct operatingSystemSpec.settings, or use a release of Bottlerocket that has the key",
    ),
    DENIED.matching(&["certificate signing request is denied", "certificate signing request is not approved*denied"]),
    MAY_NOT_ASK.matching(&["certificatesigningrequests*forbidden"]),
    CHECKSUM.matching(&["checksum mismatch", "computed checksum did NOT match"]),
    UNTRUSTED.matching(&["certificate signing request*x509: ", "register node*x509: "]),
    UNREACHABLE.matching(&["certificate signing request*dial tcp", "register node*dial tcp"]).symptom(),
    Cause::new(
        Reason::ContainerRuntimeFailed,
        &["validate service connection", "unknown service runtime."],
        "The kubelet cannot use containerd",
        "See journalctl -u containerd on the node, and check any command that changes containerd",
    ),
    Cause::new(
        Reason::KernelPanic,
        &["Kernel panic - not syncing"],
        "The kernel has crashed",
        "Check that the image suits the instance type",
    ),
];

/// Causes to look for only if the script has not reported, because a healthy node also logs these lines as it joins.
pub const IN_BARE_LOGS: &[Cause] = &[
    Cause::new(
        Reason::BootFailureUnknown,
        &["Welcome to*Bottlerocket"],
        "Bottlerocket has booted, and does not show its kubelet's log",
        "Run drover doctor, which checks the access entry, the role and the security groups that the node needs",
    )
    .symptom(),
    Cause::new(
        Reason::BootstrapFailed,
        &["nodeadm*fatal"],
        "nodeadm cannot set the node up",
        "Correct what it names, and check that the image is EKS's Amazon Linux 2023",
    ),
    DOWNLOAD.matching(&["curl: ("]),
    NO_CNI.matching(&["NetworkPluginNotReady", "cni plugin not initialized", "cni config uninitialized"]),
];

pub const STILL_BOOTING: Cause = Cause::new(
    Reason::BootstrapInProgress,
    &[],
    "The node's setup has reported no failure",
    "If the setup does not advance, see journalctl -u drover-bootstrap on the node",
);

pub const NO_REPORT: Cause = Cause::new(
    Reason::BootFailureUnknown,
    &[],
    "drover's setup has not reported from the node",
    "Check that operatingSystem matches the image, and that the image runs cloud-init or Ignition",
);
