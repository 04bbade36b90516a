//! The provider spec's fields, for `kubectl explain` and the reference. They have no types in the schema, because keys
//! match without regard to case and most values may be references; `provider` does the checking.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

pub const TOP_LEVEL: &[(&str, &str)] = &[
    ("cloudProvider", "Must be aws. Required."),
    ("cloudProviderSpec", "The EC2 instance."),
    ("operatingSystem", "ubuntu, debian, amzn2023, amzn2, rockylinux, rhel or flatcar. Required."),
    ("operatingSystemSpec", "Settings for the node's software: upgrades, proxy, registries, your own commands."),
    ("sshPublicKeys", "A list of authorized_keys lines for the image's default user."),
    ("caPublicKey", "The key of an SSH certificate authority whose users may log in."),
    (
        "network",
        "Its ipFamily is IPv4 (the default), IPv6, IPv4+IPv6 or IPv6+IPv4. Its cidr, gateway and dns are not used.",
    ),
    ("overwriteCloudConfig", "The cloud config file of a kubelet that uses the in-tree provider."),
];

pub const CLOUD_PROVIDER_SPEC: &[(&str, &str)] = &[
    ("region", "The AWS region. Required."),
    ("instanceType", "The instance type. Required."),
    ("fallbackInstanceTypes", "Types to try, in order, when EC2 has no capacity for instanceType."),
    ("ami", "The image. Default: the newest for the system and architecture, pinned for the MachineSet."),
    ("vpcId", "The VPC. Default: the subnet's."),
    ("availabilityZone", "The zone. Default: the subnet's."),
    ("subnetId", "The subnet. Default: one found by VPC, zone and cluster tag, pinned for the MachineSet."),
    ("subnetIds", "Subnets to spread the pool over, evenly by zone. Use it in place of subnetId."),
    (
        "securityGroupIDs",
        "The security groups. Default: those of the cluster's workers, else the one with the cluster tag, else \
         the VPC's default; pinned for the MachineSet.",
    ),
    ("instanceProfile", "The name or ARN of the IAM instance profile. Default: none, with a warning."),
    ("keyName", "An EC2 key pair."),
    ("assignPublicIP", "Whether the instance gets a public IPv4 address. Default true."),
    ("sourceDestCheck", "Set it to false for a CNI that routes pod addresses, such as Calico. Default true."),
    ("diskSize", "The root volume's size in GiB. Default 50."),
    ("diskType", "gp3, gp2, io1, io2 or standard. Default standard, as upstream has it; gp3 suits most."),
    ("diskIops", "The root volume's IOPS. Required for io1 and io2, optional for gp3, otherwise ignored."),
    ("diskThroughput", "A gp3 root volume's throughput in MiB/s."),
    ("ebsVolumeEncrypted", "Whether volumes are encrypted. Default: the account's setting."),
    ("kmsKeyId", "The KMS key for volumes. It implies encryption."),
    (
        "extraVolumes",
        "More disks. Each has deviceName, and either virtualName (instance store, such as ephemeral0) or \
         diskSize with optional diskType (default gp3), diskIops, diskThroughput, ebsVolumeEncrypted and kmsKeyId.",
    ),
    ("tags", "Tags for the instance, its volumes, its network interface and its spot request."),
    ("isSpotInstance", "Whether to launch spot instances. Default false."),
    (
        "spotInstanceConfig",
        "maxPrice (US dollars an hour; default no limit), fallbackToOnDemand (default false), persistentRequest \
         (default false) and, with that, interruptionBehavior (stop, the default, or hibernate).",
    ),
    ("spotInstanceMaxPrice", "The same as spotInstanceConfig.maxPrice."),
    ("spotInstancePersistentRequest", "The same as spotInstanceConfig.persistentRequest."),
    ("spotInstanceInterruptionBehavior", "The same as spotInstanceConfig.interruptionBehavior."),
    (
        "instanceMetadataOptions",
        "httpTokens (required or optional; default required where the kubelet allows it) and \
         httpPutResponseHopLimit (default 3).",
    ),
    ("accessKeyId", "An access key for this pool. Default: the controller's own credentials."),
    ("secretAccessKey", "The access key's secret. Give it by secretKeyRef."),
    ("assumeRoleARN", "A role to assume for this pool."),
    ("assumeRoleExternalID", "The external id that the role asks for."),
];

pub const OPERATING_SYSTEM_SPEC: &[(&str, &str)] = &[
    ("distUpgradeOnBoot", "Whether to upgrade all packages before the join. Default false. Not on Flatcar."),
    ("unattendedUpgrades", "Whether the system updates itself while it runs. Default false."),
    ("preJoinCommands", "A list of bash scripts, run before any package is installed."),
    ("postJoinCommands", "A list of bash scripts, run once the Node has registered. It may not be Ready yet."),
    ("userdataTemplate", "A MiniJinja template whose output replaces drover's userdata."),
    ("httpProxy", "The proxy for the setup, containerd and the kubelet. Default: --node-http-proxy."),
    (
        "noProxy",
        "Hosts, domains and ranges to reach directly, separated by commas. Loopback, the metadata service, the API \
         server, .svc and .cluster.local are always added. Default: --node-no-proxy.",
    ),
    ("caCertificates", "PEM certificates for the system's trust store. Default: --node-extra-ca-file."),
    (
        "registryMirrors",
        "A list of `[REGISTRY=]URL`. Without REGISTRY it is docker.io; `*` means all others, from containerd 1.7. \
         Default: --node-registry-mirrors and --node-containerd-registry-mirrors.",
    ),
    (
        "insecureRegistries",
        "A list of `HOST[:PORT]` to reach without verifying the certificate, or else by plain HTTP. \
         Default: --node-insecure-registries.",
    ),
    (
        "registryCredentials",
        "A Docker config.json, for pods' images, mirrors and the pause image. \
         Default: --node-registry-credentials-file.",
    ),
    (
        "pauseImage",
        "The sandbox image. containerd pulls it itself, so one in private ECR does not work. \
         Default: --node-pause-image, else containerd's own.",
    ),
    ("downloadMirror", "Nodes fetch `https://HOST/PATH` from `MIRROR/HOST/PATH`. Default: --node-download-mirror."),
    ("disableUpdateEngine", "Flatcar: no updates, even with unattendedUpgrades."),
    ("disableAutoUpdate", "Flatcar: the same as disableUpdateEngine."),
    ("disableLocksmithD", "Flatcar: no reboots into updates, even with unattendedUpgrades."),
    ("provisioningUtility", "Flatcar: ignition or cloud-init. Both give Ignition, for release 3185 or later."),
    ("rhelSubscriptionManagerUser", "RHEL: the account to register with. Pay-as-you-go images need no registration."),
    ("rhelSubscriptionManagerPassword", "RHEL: that account's password."),
    ("attachSubscription", "RHEL: whether to attach one of that account's subscriptions. Default false."),
    ("rhelActivationKey", "RHEL: the activation key to register with, in place of an account."),
    ("rhelOrganizationName", "RHEL: the organization. Required with rhelActivationKey."),
    ("rhelUseSatelliteServer", "RHEL: whether to register with Satellite. Default false."),
    ("rhelSatelliteServer", "RHEL: that server's host. Put its CA in caCertificates."),
    ("rhsmOfflineToken", "RHEL: not used. drover does not unregister a terminated instance."),
];

fn properties(fields: &[(&str, &str)]) -> Map<String, Value> {
    let property =
        |about| json!({ "description": about, "nullable": true, "x-kubernetes-preserve-unknown-fields": true });
    fields.iter().map(|(name, about)| ((*name).to_owned(), property(about))).collect()
}

pub fn schema(_: &mut SchemaGenerator) -> Schema {
    let mut top_level = Value::Object(properties(TOP_LEVEL));
    top_level["cloudProviderSpec"]["type"] = "object".into();
    top_level["cloudProviderSpec"]["properties"] = properties(CLOUD_PROVIDER_SPEC).into();
    top_level["operatingSystemSpec"]["properties"] = properties(OPERATING_SYSTEM_SPEC).into();
    json_schema!({
        "type": "object",
        "nullable": true,
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": top_level,
    })
}
