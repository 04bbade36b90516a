//! `providerSpec.value`, read into typed values.

use super::{
    config_var::Sensitive,
    fields::Fields,
    host::IpFamily,
    instance_spec::{AccountSpec, InstanceSpec},
    limits, ssh,
    system::{OperatingSystem, SystemSpec},
};

/// A field that is missing, wrong, or behind an unread reference has its default here.
#[derive(Clone, Debug, Default)]
pub struct ProviderSpec {
    pub account: AccountSpec,
    pub instance: InstanceSpec,
    pub system: Option<OperatingSystem>,
    pub system_spec: SystemSpec,
    pub ssh_public_keys: Vec<String>,
    pub ca_public_key: Option<String>,
    pub ip_family: IpFamily,
    pub cloud_config: Option<Sensitive>,
}

impl ProviderSpec {
    pub fn read(fields: &Fields) -> Self {
        fields.require("cloudProvider", "set it to aws");
        fields.choice("cloudProvider", &[("aws", ())]);

        fields.require("operatingSystem", "name the system, such as ubuntu");
        let system = fields.parsed("operatingSystem", OperatingSystem::parse);
        let system_fields = fields.object("operatingSystemSpec");

        let cloud = fields.object("cloudProviderSpec");
        let (account, instance) = (AccountSpec::read(&cloud), InstanceSpec::read(&cloud));
        cloud.refuse_unknown();

        let spec = Self {
            account,
            instance,
            system,
            system_spec: SystemSpec::read(&system_fields, system.unwrap_or(OperatingSystem::Ubuntu)),
            ssh_public_keys: fields.distinct_list("sshPublicKeys", limits::SSH_KEYS, ssh::public_key),
            ca_public_key: fields.parsed("caPublicKey", ssh::public_key),
            ip_family: read_network(&fields.object("network")),
            cloud_config: fields.sensitive("overwriteCloudConfig"),
        };
        fields.refuse_unknown();
        spec
    }
}

fn read_network(network: &Fields) -> IpFamily {
    let families = [
        ("IPv4", IpFamily::V4),
        ("IPv6", IpFamily::V6),
        ("IPv4+IPv6", IpFamily::V4ThenV6),
        ("IPv6+IPv4", IpFamily::V6ThenV4),
    ];
    let family = network.choice("ipFamily", &families).unwrap_or_default();
    // Static addressing, for upstream's other clouds. EC2 assigns addresses itself.
    network.ignore(&["cidr", "gateway", "dns"]);
    network.refuse_unknown();
    family
}
