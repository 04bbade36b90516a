//! One entry for each provider field. `CONTRIBUTING.md` says how to add one.
//!
//! An entry's doc comment is what `kubectl explain` and the reference show. "Required." or "Default x." is appended to
//! it, unless it places the default itself. It may use these placeholders:
//!
//! | Placeholder | Becomes |
//! |---|---|
//! | `{default}` | The field's default |
//! | `{choices}` | The words of a choice, as in "a, b or c" |
//! | `{key.default}`, `{key.choices}` | The same for a field inside this map, or inside this list's items |

use super::{
    Field, Section,
    types::{
        Choice, Document, Flag, List, Number, Object, Tags, Text, Unused, alias, any_text, choice, document, flag,
        number, object, secret, tags, text, unused,
    },
};
use crate::api::{
    config_var::Sensitive,
    host::{Architecture, IpFamily},
    instance_choices::{Allocation, Range, type_pattern},
    instance_spec::{Tenancy, instance_type, region, resource_id, spot_price, zone},
    limits,
    selector::{image_owner, parameter_name},
    ssh,
    system::{
        MaxPods,
        OperatingSystem::{self, Flatcar, Rhel},
        environment,
        registry::{self, RegistryLogin},
        runtime, satellite_host, single_line,
    },
    volume::{EbsType, mount_path},
};

/// Makes a module with a constant for each entry, and with `FIELDS`, which lists them all.
macro_rules! section {
    ($(#[$about:meta])* mod $section:ident; $($(#[doc = $doc:literal])+ $id:ident: $type:ty = $entry:expr;)+) => {
        $(#[$about])*
        pub mod $section {
            use super::*;

            $($(#[doc = $doc])+ pub const $id: Field<$type> = $entry.documented(concat!($($doc),+));)+

            pub const FIELDS: Section = &[$(&$id),+];
        }
    };
}

section! {
    /// `providerSpec.value`.
    mod top_level;

    /// Must be {choices}.
    CLOUD_PROVIDER: Choice<()> = choice("cloudProvider", &[("aws", ())]).required("set it to aws");
    /// The EC2 instance.
    CLOUD_PROVIDER_SPEC: Object = object("cloudProviderSpec", cloud::FIELDS);
    /// {choices}. EKS takes only amzn2023 and bottlerocket, and only EKS takes bottlerocket.
    OPERATING_SYSTEM: Text<OperatingSystem> = text("operatingSystem", OperatingSystem::parse)
        .one_of(|| OperatingSystem::ALL.map(OperatingSystem::name).into())
        .required("name the system, such as ubuntu");
    /// Settings for the node's software: upgrades, proxy, registries, your own commands.
    OPERATING_SYSTEM_SPEC: Object = object("operatingSystemSpec", os::FIELDS);
    /// A list of authorized_keys lines for the image's default user. An item may hold several lines.
    SSH_PUBLIC_KEYS: List = text("sshPublicKeys", ssh::public_keys).list().at_most(32).distinct().unordered();
    /// The key of an SSH certificate authority whose users may log in.
    CA_PUBLIC_KEY: Text = text("caPublicKey", ssh::public_key);
    /// The node's address families: ipFamily is {ipFamily.default} (the default), IPv6, IPv4+IPv6 or IPv6+IPv4. The
    /// keys cidr, gateway and dns are not used.
    NETWORK: Object = object("network", network::FIELDS);
    /// The cloud config file of a kubelet that uses the in-tree provider.
    OVERWRITE_CLOUD_CONFIG: Text = secret("overwriteCloudConfig", any_text);
}

section! {
    /// `network`. Upstream's other clouds use it for static addresses, but EC2 assigns addresses itself.
    mod network;

    /// The node's address families, the primary one first: {choices}.
    IP_FAMILY: Choice<IpFamily> = choice("ipFamily", &[
        ("IPv4", IpFamily::V4),
        ("IPv6", IpFamily::V6),
        ("IPv4+IPv6", IpFamily::V4ThenV6),
        ("IPv6+IPv4", IpFamily::V6ThenV4),
    ]).default("IPv4");
    /// Not used.
    CIDR: Unused = unused("cidr");
    /// Not used.
    GATEWAY: Unused = unused("gateway");
    /// Not used.
    DNS: Unused = unused("dns");
}

section! {
    /// `cloudProviderSpec`.
    mod cloud;

    /// The AWS region.
    REGION: Text = text("region", region).required("name one, such as eu-central-1");
    /// The instance type. Required, unless there are instanceRequirements.
    INSTANCE_TYPE: Text = text("instanceType", instance_type);
    /// Chooses the instance types in place of instanceType, by cpu, memory, gpus and localStorage (each a size such as 4 or
    /// 16Gi, or a range such as 4-8 or 16Gi-), architecture ({architecture.choices}; default {architecture.default}), and
    /// the lists families and exclude. The cheapest types go first, and spot instances are spread over several.
    INSTANCE_REQUIREMENTS: Object = object("instanceRequirements", requirements::FIELDS);
    /// Types to try, in order, when EC2 has no capacity for instanceType.
    FALLBACK_INSTANCE_TYPES: List = text("fallbackInstanceTypes", instance_type).list().at_most(32).distinct();
    /// The image. Default: the newest for the system and architecture, pinned for the MachineSet.
    AMI: Text = text("ami", |id| resource_id("ami", id));
    /// Chooses the image in place of ami: the newest image that matches owner and name, or the one whose id is in
    /// ssmParameter. The image is pinned for the MachineSet.
    AMI_SELECTOR: Object = object("amiSelector", ami_selector::FIELDS);
    /// The VPC. Default: the subnet's.
    VPC_ID: Text = text("vpcId", |id| resource_id("vpc", id));
    /// The zone. Default: the subnet's.
    AVAILABILITY_ZONE: Text = text("availabilityZone", zone);
    /// The subnet. Default: one found by VPC, zone and cluster tag, and a private one if there is a choice. Its zone is
    /// pinned for the MachineSet.
    SUBNET_ID: Text = text("subnetId", |id| resource_id("subnet", id));
    /// Subnets to spread the pool over, evenly by zone. Use it in place of subnetId.
    SUBNET_IDS: List = text("subnetIds", |id| resource_id("subnet", id)).list().at_most(32).distinct().unordered();
    /// Spreads the pool over the subnets that have these tags, in place of subnetId. In a zone that has both kinds, only
    /// the private ones are used. A subnet that is tagged later is used for new nodes.
    SUBNET_SELECTOR: Object = object("subnetSelector", tag_selector::FIELDS);
    /// The security groups. Default: on EKS the cluster's; elsewhere those of the cluster's workers, else the one with the
    /// cluster tag, else the VPC's default; pinned for the MachineSet.
    SECURITY_GROUP_IDS: List =
        text("securityGroupIDs", |id| resource_id("sg", id)).list().at_most(16).distinct().unordered();
    /// Selects the security groups in the VPC that have these tags, in place of securityGroupIDs. Those of load balancers
    /// are left out. The groups are pinned for the MachineSet.
    SECURITY_GROUP_SELECTOR: Object = object("securityGroupSelector", tag_selector::FIELDS);
    /// The name or ARN of the IAM instance profile. Default: none, with a warning.
    INSTANCE_PROFILE: Text = text("instanceProfile", any_text);
    /// An EC2 key pair.
    KEY_NAME: Text = text("keyName", any_text);
    /// Whether the instance gets a public IPv4 address. Default: only in a subnet that is routed to an internet gateway.
    ASSIGN_PUBLIC_IP: Flag = flag("assignPublicIP").compared_as("true");
    /// EC2's source/destination check. Default: on, unless the cluster's Calico, Cilium or Flannel routes pod addresses.
    SOURCE_DEST_CHECK: Flag = flag("sourceDestCheck").compared_as("true");

    /// A capacity reservation or Capacity Block to launch into. It cannot be combined with spot instances.
    CAPACITY_RESERVATION_ID: Text = text("capacityReservationId", |id| resource_id("cr", id));
    /// Whether to launch ordinary on-demand instances while the reservation is full or not active. Otherwise the pool waits.
    CAPACITY_RESERVATION_FALLBACK: Flag = flag("capacityReservationFallback").default("false");
    /// How many Elastic Fabric Adapters the instance has, one on each network card.
    EFA_INTERFACES: Number = number("efaInterfaces", 1..=32);
    /// The name of a placement group.
    PLACEMENT_GROUP: Text = text("placementGroup", any_text);
    /// {choices}. With {default}, the VPC's tenancy applies.
    TENANCY: Choice<Option<Tenancy>> =
        choice("tenancy", &[("default", None), ("dedicated", Some(Tenancy::Dedicated)), ("host", Some(Tenancy::Host))])
            .default("default");

    /// The root volume's size in GiB. On Bottlerocket, this and the other disk fields describe the data volume.
    DISK_SIZE: Number = number("diskSize", 1..=65_536).default("50");
    /// {choices}.
    DISK_TYPE: Text<&EbsType> =
        text("diskType", EbsType::parse).one_of(EbsType::bootable_names).default("gp3").compared_as("standard");
    /// The root volume's IOPS. Required for io1 and io2, optional for gp3, otherwise ignored.
    DISK_IOPS: Number = number("diskIops", 100..=256_000);
    /// A gp3 root volume's throughput in MiB/s.
    DISK_THROUGHPUT: Number = number("diskThroughput", 125..=2000);
    /// Whether volumes are encrypted. With false, the account's setting applies.
    EBS_VOLUME_ENCRYPTED: Flag = flag("ebsVolumeEncrypted").default("true").compared_as("false");
    /// The KMS key for volumes. It implies encryption.
    KMS_KEY_ID: Text = text("kmsKeyId", any_text);
    /// More disks. Each has deviceName, and either virtualName (instance store, such as ephemeral0) or diskSize with
    /// optional diskType (default {diskType.default}), diskIops, diskThroughput, ebsVolumeEncrypted and kmsKeyId. If
    /// mountPath is set, the node mounts the volume, and first formats a blank one with fileSystem
    /// ({fileSystem.choices}).
    EXTRA_VOLUMES: List<Object> = object("extraVolumes", extra_volume::FIELDS).list().at_most(26);

    // EC2 allows 50 tags, and drover adds up to five.
    /// Tags for the instance, its volumes, its network interface and its spot request.
    TAGS: Tags = tags("tags", 45);

    /// Whether to launch spot instances.
    IS_SPOT_INSTANCE: Flag = flag("isSpotInstance").default("false");
    /// maxPrice (US dollars an hour; default no limit), fallbackToOnDemand (default {fallbackToOnDemand.default}),
    /// onDemandBase (how many of the pool's nodes are always on demand; default {onDemandBase.default}),
    /// onDemandPercent (the share of the others that is on demand; default {onDemandPercent.default}),
    /// allocationStrategy ({allocationStrategy.default}, the default, tries the listed types in order; diversified spreads
    /// the nodes over the cheapest), persistentRequest (default {persistentRequest.default}) and, for a persistent request, interruptionBehavior
    /// ({interruptionBehavior.default}, the default, or hibernate).
    SPOT_INSTANCE_CONFIG: Object = object("spotInstanceConfig", spot::FIELDS);
    /// The same as spotInstanceConfig.maxPrice.
    SPOT_MAX_PRICE: Text<Option<String>> = alias("spotInstanceMaxPrice", spot::MAX_PRICE);
    /// The same as spotInstanceConfig.persistentRequest.
    SPOT_PERSISTENT_REQUEST: Flag = alias("spotInstancePersistentRequest", spot::PERSISTENT_REQUEST);
    /// The same as spotInstanceConfig.interruptionBehavior.
    SPOT_INTERRUPTION_BEHAVIOR: Choice<&str> = alias("spotInstanceInterruptionBehavior", spot::INTERRUPTION_BEHAVIOR);

    /// httpTokens ({httpTokens.choices}; default required where the kubelet allows it) and httpPutResponseHopLimit
    /// (default --default-metadata-hop-limit, else {httpPutResponseHopLimit.default}, which keeps pods from the node's
    /// credentials). A change of the limit applies to the running instances, and replaces no node.
    INSTANCE_METADATA_OPTIONS: Object = object("instanceMetadataOptions", metadata_options::FIELDS);

    /// An access key for this pool. Default: the controller's own credentials.
    ACCESS_KEY_ID: Text = secret("accessKeyId", any_text);
    /// The access key's secret. Give it by secretKeyRef.
    SECRET_ACCESS_KEY: Text = secret("secretAccessKey", any_text);
    /// A role to assume for this pool.
    ASSUME_ROLE_ARN: Text = text("assumeRoleARN", any_text);
    /// The external id that the role asks for.
    ASSUME_ROLE_EXTERNAL_ID: Text = secret("assumeRoleExternalID", any_text);
}

section! {
    /// An item of `cloudProviderSpec.extraVolumes`.
    mod extra_volume;

    /// The name of the block device, such as /dev/sdf.
    DEVICE_NAME: Text = text("deviceName", any_text).required("name one, such as /dev/sdf");
    /// The name of an instance store volume, such as ephemeral0. Set either this or diskSize.
    VIRTUAL_NAME: Text = text("virtualName", any_text);
    /// The size of an EBS volume in GiB. 0 means {default}. Set either this or virtualName.
    DISK_SIZE: Number = number("diskSize", 1..=65_536).default("50");
    /// {choices}.
    DISK_TYPE: Text<&EbsType> = text("diskType", EbsType::parse).one_of(EbsType::names).default("gp3");
    /// The volume's IOPS. Required for io1 and io2, optional for gp3, otherwise ignored.
    DISK_IOPS: Number = number("diskIops", 100..=256_000);
    /// A gp3 volume's throughput in MiB/s.
    DISK_THROUGHPUT: Number = number("diskThroughput", 125..=2000);
    /// Whether the volume is encrypted. Without this and kmsKeyId, it is encrypted like the root volume.
    EBS_VOLUME_ENCRYPTED: Flag = flag("ebsVolumeEncrypted");
    /// The KMS key for the volume. It implies encryption.
    KMS_KEY_ID: Text = text("kmsKeyId", any_text);
    /// The folder at which the node mounts this EBS volume.
    MOUNT_PATH: Text = text("mountPath", mount_path);
    /// {choices}, for a volume that has a mountPath and is blank.
    FILE_SYSTEM: Choice<&str> = choice("fileSystem", &[("ext4", "ext4"), ("xfs", "xfs")]).default("ext4");
}

section! {
    /// `cloudProviderSpec.spotInstanceConfig`.
    mod spot;

    // KubeOne writes zero in this form.
    /// The highest price, in US dollars an hour. Zero means no limit.
    MAX_PRICE: Text<Option<String>> = text("maxPrice", spot_price).default("0.000000");
    /// Whether the spot request is persistent.
    PERSISTENT_REQUEST: Flag = flag("persistentRequest").default("false");
    /// What EC2 does when it interrupts an instance of a persistent request: {choices}.
    INTERRUPTION_BEHAVIOR: Choice<&str> =
        choice("interruptionBehavior", &[("stop", "stop"), ("hibernate", "hibernate")]).default("stop");
    /// Whether to launch on-demand instances when EC2 has no spot capacity.
    FALLBACK_TO_ON_DEMAND: Flag = flag("fallbackToOnDemand").default("false");
    /// How many of the pool's nodes are always on demand.
    ON_DEMAND_BASE: Number = number("onDemandBase", 0..=limits::REPLICAS).default("0");
    /// The percentage of the nodes above the base that is on demand, rounded up.
    ON_DEMAND_PERCENT: Number = number("onDemandPercent", 0..=100).default("0");
    /// How a pool chooses among the types that it lists: {choices}. With instanceRequirements it is always diversified.
    ALLOCATION_STRATEGY: Choice<Allocation> = choice("allocationStrategy", &[
        ("prioritized", Allocation::Prioritized),
        ("diversified", Allocation::Diversified),
    ]).default("prioritized");
}

section! {
    /// `cloudProviderSpec.instanceRequirements`.
    mod requirements;

    /// The number of vCPUs, or a range.
    CPU: Text<Option<Range>> = text("cpu", Range::of_count).or_number();
    /// The memory as a quantity, or a range.
    MEMORY: Text<Option<Range>> = text("memory", Range::of_memory).or_number();
    /// The number of NVIDIA GPUs, or a range.
    GPUS: Text<Option<Range>> = text("gpus", Range::of_count).or_number();
    /// The size of the NVMe instance store as a quantity, or a range.
    LOCAL_STORAGE: Text<Option<Range>> = text("localStorage", Range::of_bytes).or_number();
    /// {choices}.
    ARCHITECTURE: Choice<Architecture> =
        choice("architecture", &[("amd64", Architecture::Amd64), ("arm64", Architecture::Arm64)]).default("amd64");
    /// The only families or types to use. `*` stands for any text.
    FAMILIES: List = text("families", type_pattern).list().at_most(64).distinct().unordered();
    /// Families or types not to use. `*` stands for any text.
    EXCLUDE: List = text("exclude", type_pattern).list().at_most(64).distinct().unordered();
}

section! {
    /// `cloudProviderSpec.amiSelector`.
    mod ami_selector;

    /// Whose image it is: self, amazon or an account id.
    OWNER: Text = text("owner", image_owner);
    /// The image's name, in which `*` stands for any text and `?` for one character.
    NAME: Text = text("name", any_text);
    /// An SSM parameter that holds the image's id.
    SSM_PARAMETER: Text = text("ssmParameter", parameter_name);
}

section! {
    /// `cloudProviderSpec.subnetSelector` and `securityGroupSelector`.
    mod tag_selector;

    /// The tags that a resource must all have. The value `*` matches any value.
    TAGS: Tags = tags("tags", 50);
}

section! {
    /// `cloudProviderSpec.instanceMetadataOptions`.
    mod metadata_options;

    /// Whether IMDSv2 is {choices}. Default: required where the kubelet allows it.
    HTTP_TOKENS: Choice<bool> = choice("httpTokens", &[("required", true), ("optional", false)]);
    /// How many network hops the metadata service's reply with a token may travel.
    HOP_LIMIT: Number = number("httpPutResponseHopLimit", 1..=64).default("1").compared_as("3");
}

section! {
    /// `operatingSystemSpec`.
    mod os;

    /// Whether to upgrade all packages before the node joins. Default {default}. It does not apply to Flatcar.
    DIST_UPGRADE_ON_BOOT: Flag = flag("distUpgradeOnBoot").default("false");
    /// Whether the system updates itself while it runs.
    UNATTENDED_UPGRADES: Flag = flag("unattendedUpgrades").default("false");
    /// A list of bash scripts, run before any package is installed.
    PRE_JOIN_COMMANDS: List = secret("preJoinCommands", any_text).list();
    /// A list of bash scripts, run once the Node has registered. The Node may not be Ready yet.
    POST_JOIN_COMMANDS: List = secret("postJoinCommands", any_text).list();
    /// The images that the spares of `drover/warm-replicas` pull. A change replaces the spares, and no node.
    PRE_PULL_IMAGES: List = text("prePullImages", registry::image).list();
    /// A MiniJinja template whose output replaces drover's userdata.
    USERDATA_TEMPLATE: Text = secret("userdataTemplate", any_text);

    /// Any part of a KubeletConfiguration. Its values override drover's defaults and the kubelet annotations.
    KUBELET_CONFIG: Document = document("kubeletConfig");
    /// A number, or auto for as many pods as the VPC CNI has addresses on the instance type. Default: auto if the
    /// cluster runs the VPC CNI without prefix delegation, else the kubelet's 110.
    MAX_PODS: Text<MaxPods> = text("maxPods", MaxPods::parse);
    /// With {choices}, the reserved CPU and memory are calculated from the instance type and maxPods, as on EKS.
    RESERVED_RESOURCES: Choice<()> = choice("reservedResources", &[("auto", ())]);
    /// TOML in version 2 of containerd's format. It is merged into drover's configuration, and its values take
    /// precedence.
    CONTAINERD_CONFIG: Text<Sensitive> = secret("containerdConfig", runtime::containerd_config);
    /// The release of containerd to download. Default: --node-default-containerd-version, else it depends on the system.
    CONTAINERD_VERSION: Text<runtime::Release> = text("containerdVersion", runtime::Release::parse);
    /// The release of runc to download. Default: --node-default-runc-version, else it depends on the system.
    RUNC_VERSION: Text<runtime::Release> = text("runcVersion", runtime::Release::parse);
    /// With {choices}, the kubelet, containerd and the pods' logs use the instance's NVMe disks, if it has any.
    INSTANCE_STORE_POLICY: Choice<()> = choice("instanceStorePolicy", &[("RAID0", ())]);

    /// The proxy for the node's setup script, containerd and the kubelet. Default: --node-http-proxy.
    HTTP_PROXY: Text<Sensitive> = secret("httpProxy", environment::proxy_url);
    /// Hosts, domains and ranges to reach directly, separated by commas. Loopback, the metadata service, the API
    /// server and its Service, .svc and the cluster domain are always added. Default: --node-no-proxy.
    NO_PROXY: Text<Vec<String>> = text("noProxy", environment::no_proxy);
    /// PEM certificates for the system's trust store. Default: --node-extra-ca-file.
    CA_CERTIFICATES: Text<Vec<String>> = secret("caCertificates", environment::certificates);
    /// A list of `[REGISTRY=]URL`. REGISTRY defaults to docker.io; `*` means all other registries, and needs containerd
    /// 1.7 or later. Default: --node-registry-mirrors and --node-containerd-registry-mirrors.
    REGISTRY_MIRRORS: List = secret("registryMirrors", any_text).list();
    /// A list of `HOST[:PORT]` to reach without verifying the certificate, or else by plain HTTP.
    /// Default: --node-insecure-registries.
    INSECURE_REGISTRIES: List = text("insecureRegistries", registry::host).list();
    /// A Docker config.json, for pods' images, mirrors and the pause image. Default: --node-registry-credentials-file.
    REGISTRY_CREDENTIALS: Text<Vec<RegistryLogin>> = secret("registryCredentials", registry::logins);
    /// The sandbox image. An image in a private ECR repository does not work, because containerd pulls it without the
    /// kubelet. Default: --node-pause-image, else containerd's own.
    PAUSE_IMAGE: Text = text("pauseImage", registry::image);
    /// Nodes fetch `https://HOST/PATH` from `MIRROR/HOST/PATH`. Default: --node-download-mirror.
    DOWNLOAD_MIRROR: Text<Sensitive> = secret("downloadMirror", environment::mirror_url);

    /// Bottlerocket: the content of its settings table. It cannot have a key that drover sets.
    SETTINGS: Document = document("settings");

    /// Flatcar: with unattendedUpgrades, whether nodes reboot into an update. They reboot without a drain, and all at
    /// once.
    UNATTENDED_REBOOTS: Flag = flag("unattendedReboots").default("false").only_on(Flatcar);
    /// Flatcar: the same as disableUpdateEngine.
    DISABLE_AUTO_UPDATE: Flag = alias("disableAutoUpdate", DISABLE_UPDATE_ENGINE);
    /// Flatcar: no reboots into updates, even with unattendedReboots.
    DISABLE_LOCKSMITHD: Flag = flag("disableLocksmithD").only_on(Flatcar);
    /// Flatcar: no updates, even with unattendedUpgrades.
    DISABLE_UPDATE_ENGINE: Flag = flag("disableUpdateEngine").only_on(Flatcar);
    /// Flatcar: {default} or cloud-init. With either value the userdata is an Ignition config, which needs Flatcar 3185
    /// or later.
    PROVISIONING_UTILITY: Choice<()> =
        choice("provisioningUtility", &[("ignition", ()), ("cloud-init", ())]).default("ignition").only_on(Flatcar);

    /// RHEL: whether to attach one of the Red Hat account's subscriptions.
    ATTACH_SUBSCRIPTION: Flag = flag("attachSubscription").default("false").only_on(Rhel);
    /// RHEL: whether to register with Satellite.
    RHEL_USE_SATELLITE_SERVER: Flag = flag("rhelUseSatelliteServer").default("false").only_on(Rhel);
    /// RHEL: the account to register with. Pay-as-you-go images need no registration.
    RHEL_USER: Text = secret("rhelSubscriptionManagerUser", single_line).only_on(Rhel);
    /// RHEL: the password of rhelSubscriptionManagerUser.
    RHEL_PASSWORD: Text = secret("rhelSubscriptionManagerPassword", single_line).only_on(Rhel);
    /// RHEL: not used. drover does not unregister a terminated instance.
    RHSM_OFFLINE_TOKEN: Unused = unused("rhsmOfflineToken");
    /// RHEL: the Satellite server's host. Put its CA in caCertificates.
    RHEL_SATELLITE_SERVER: Text = text("rhelSatelliteServer", satellite_host).only_on(Rhel);
    /// RHEL: the organization. Required with rhelActivationKey.
    RHEL_ORGANIZATION_NAME: Text = text("rhelOrganizationName", single_line).only_on(Rhel);
    /// RHEL: the activation key to register with, in place of an account.
    RHEL_ACTIVATION_KEY: Text = secret("rhelActivationKey", single_line).only_on(Rhel);
}
