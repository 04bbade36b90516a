//! `providerSpec.value`, read into typed values.

use super::{
    config_var::Sensitive,
    fields::Fields,
    host::IpFamily,
    instance_spec::{AccountSpec, InstanceSpec},
    provider_fields::{network, os, top_level},
    system::{OperatingSystem, SystemSpec},
    volume::{INSTANCE_STORE_PATHS, Mount},
};

/// A field has its default here if it is absent or invalid, or if it is a reference that has not been read.
#[derive(Clone, Debug, Default)]
pub struct ProviderSpec {
    pub account: AccountSpec,
    pub instance: InstanceSpec,
    pub system: Option<OperatingSystem>,
    pub system_spec: SystemSpec,
    /// Also if the template is behind a reference that has not been read.
    pub has_userdata_template: bool,
    pub ssh_public_keys: Vec<String>,
    pub ca_public_key: Option<String>,
    pub ip_family: IpFamily,
    pub cloud_config: Option<Sensitive>,
    /// The texts that the spec's references have taken from Secrets.
    pub from_secrets: Vec<Sensitive>,
}

impl ProviderSpec {
    /// The setting that rules out stopped instances which become nodes later, and why.
    pub fn why_no_spares(&self) -> Option<&'static str> {
        let boots_once = matches!(self.system, Some(OperatingSystem::Flatcar | OperatingSystem::Bottlerocket));
        let obstacles = [
            (self.instance.spot.is_some(), "isSpotInstance, because a spot instance cannot stop itself"),
            (self.instance.placement.capacity_reservation.is_some(), "a capacity reservation, which a stop gives up"),
            (boots_once, "flatcar or bottlerocket, which read their userdata only once"),
            (self.has_userdata_template, "userdataTemplate, which decides for itself when the node joins"),
        ];
        obstacles.into_iter().find_map(|(applies, why)| applies.then_some(why))
    }

    pub fn read(fields: &Fields) -> Self {
        // It has only one valid value, so it is read only to check it.
        fields.get(&top_level::CLOUD_PROVIDER);

        let system = fields.get(&top_level::OPERATING_SYSTEM);
        let system_fields = fields.object(&top_level::OPERATING_SYSTEM_SPEC);

        let cloud = fields.object(&top_level::CLOUD_PROVIDER_SPEC);
        let (account, instance) = (AccountSpec::read(&cloud), InstanceSpec::read(&cloud));
        cloud.refuse_unknown();

        let system_spec = SystemSpec::read(&system_fields, system.unwrap_or(OperatingSystem::Ubuntu));
        let is_on_store = |mount: &&Mount| INSTANCE_STORE_PATHS.iter().any(|path| mount.overlaps(path));
        if let Some(mount) = instance.mounts.iter().find(is_on_store).filter(|_| system_spec.uses_instance_store) {
            let message = format!("would hide the volume at {}; remove it, or change that mountPath", mount.path);
            system_fields.problem(os::INSTANCE_STORE_POLICY.name, message);
        }
        let key_items = fields.list(&top_level::SSH_PUBLIC_KEYS);
        let spec = Self {
            account,
            instance,
            system,
            system_spec,
            has_userdata_template: system_fields.has(&os::USERDATA_TEMPLATE),
            ssh_public_keys: key_items.iter().flat_map(|item| item.lines()).map(str::to_owned).collect(),
            ca_public_key: fields.get(&top_level::CA_PUBLIC_KEY),
            ip_family: read_network(&fields.object(&top_level::NETWORK)),
            cloud_config: fields.get(&top_level::OVERWRITE_CLOUD_CONFIG).map(Sensitive::new),
            from_secrets: Vec::new(),
        };
        fields.refuse_unknown();
        spec
    }
}

fn read_network(fields: &Fields) -> IpFamily {
    let family = fields.get(&network::IP_FAMILY).unwrap_or_default();
    fields.refuse_unknown();
    family
}
