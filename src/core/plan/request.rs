//! The RunInstances request and its userdata.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

use super::{
    images::Image, launch_config::ResolvedLaunchConfig, machine::node_metadata::own_labels, placement::Batch,
    routes::Egress, snapshot::Snapshot, store::Index,
};
use crate::{
    api::{
        config_var::Sensitive,
        host::{CloudProvider, HostnameType, IpFamily},
        instance_spec::{Placement, Spot},
        joining::Family,
        kubelet_settings::KubeletSettings,
        names::{annotation, label, tag},
        node::Node,
        node_spec::NodeSpec,
        object::{Key, StringMap},
        problem::{Problem, Problems},
        provider::ProviderSpec,
        reason::Reason,
        status::Cause,
        version::KubeVersion,
        volume::{Disk, Ebs, ExtraVolume},
    },
    userdata::{
        self, Admission, Boot, ClusterAccess, ExpandTemplate, NodeDefaults, kubelet_config::InstanceSize, versions,
    },
};

/// The parameters of a RunInstances call. They are stored in the launch record, because EC2 treats a call as a repeat
/// only if it is identical.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LaunchRequest {
    pub region: String,
    pub image: String,
    pub instance_type: String,
    pub zone: String,
    pub subnet: String,
    pub security_groups: Vec<String>,
    pub profile: Option<String>,
    pub key_name: Option<String>,
    /// The root volume first.
    pub volumes: Vec<ExtraVolume>,
    /// `None` in a subnet without IPv4, and with several interfaces.
    pub public_ip: Option<bool>,
    pub ipv6: bool,
    pub hostname_type: HostnameType,
    pub spot: Option<Spot>,
    #[serde(default, skip_serializing_if = "Placement::is_default")]
    pub placement: Placement,
    /// The market type that the capacity reservation needs, if it needs one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub market_type: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub efa_interfaces: Option<i32>,
    pub require_imdsv2: bool,
    pub metadata_hop_limit: i32,
    /// `None` in a launch that 0.1.0 stored, which left the endpoint to the account's defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata_endpoint: Option<MetadataEndpoint>,
    /// Whether the cluster's CNI needs the source/destination check off. RunInstances has no parameter for that, so it
    /// is done after the launch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub routes_pod_addresses: bool,
    pub tags: StringMap,
    /// In base64.
    pub userdata: Sensitive,
}

/// The instance metadata service is turned on, since the userdata needs it. Tags are kept out of it, since EC2 would
/// otherwise refuse every tag key with a slash.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MetadataEndpoint {
    /// Whether it is also served over IPv6, which Xen instance types refuse.
    pub ipv6: bool,
}

impl LaunchRequest {
    /// The values that come from the spec without any check of their form.
    pub fn free_text(&self) -> impl Iterator<Item = &String> {
        let of_volumes = self.volumes.iter().flat_map(|volume| match &volume.disk {
            Disk::Ebs(ebs) => [Some(&volume.device), ebs.kms_key.as_ref()],
            Disk::InstanceStore(name) => [Some(&volume.device), Some(name)],
        });
        self.profile.iter().chain(&self.key_name).chain(&self.placement.group).chain(of_volumes.flatten())
    }
}

/// Everything that a launch request is built from, with the spec's references resolved.
pub struct LaunchInputs<'a> {
    pub spec: &'a NodeSpec,
    pub provider: &'a ProviderSpec,
    /// The name of the MachineDeployment or lone MachineSet.
    pub pool: Option<&'a str>,
    /// The Machine's annotations, for the kubelet settings among them.
    pub annotations: &'a StringMap,
    pub defaults: &'a NodeDefaults,
    pub cluster: &'a ClusterAccess,
    pub cloud_provider: CloudProvider,
    pub expand_template: ExpandTemplate,
}

impl LaunchInputs<'_> {
    /// Calls one of the functions of [`userdata`] for a node with these properties.
    pub fn render<T>(
        &self,
        renderer: impl FnOnce(&Boot) -> Result<T, Problem>,
        hostname_type: HostnameType,
        size: InstanceSize,
        is_spot: bool,
        token: &Sensitive,
    ) -> Result<T, Problems> {
        self.defaults.joining.check(self.provider)?;
        let required = |field| Problem::new(field, "is required");
        let mut labels = own_labels(self.provider.system, self.pool, is_spot);
        labels.extend(self.spec.labels.clone().into_iter().filter(|(key, _)| key != label::CAPACITY_TYPE));
        let boot = Boot {
            system: self.provider.system.ok_or_else(|| required("operatingSystem"))?,
            system_spec: &self.provider.system_spec,
            defaults: self.defaults,
            kubelet: self.spec.kubelet.as_ref().ok_or_else(|| required("versions.kubelet"))?,
            kubelet_settings: &KubeletSettings::read(self.annotations)?,
            cloud_provider: self.cloud_provider,
            region: &self.provider.instance.region,
            size,
            mounts: &self.provider.instance.mounts,
            hostname_type,
            ip_family: self.provider.ip_family,
            ssh_public_keys: &self.provider.ssh_public_keys,
            ca_public_key: self.provider.ca_public_key.as_deref(),
            cloud_config: self.provider.cloud_config.as_ref(),
            labels: &labels,
            from_secrets: &self.provider.from_secrets,
            taints: &self.spec.taints,
            cluster: self.cluster,
            token,
            expand_template: self.expand_template,
        };
        Ok(renderer(&boot)?)
    }

    pub fn request(
        &self,
        config: &ResolvedLaunchConfig,
        batch: &Batch,
        identity: StringMap,
        token: &Sensitive,
    ) -> Result<(LaunchRequest, Option<Admission>), Cause> {
        let instance = &self.provider.instance;
        let is_ipv6_only = batch.subnet.is_ipv6_only;
        if is_ipv6_only && self.provider.ip_family != IpFamily::V6 {
            let message = format!("subnet {} has no IPv4 addresses; set network.ipFamily to IPv6", batch.subnet.id);
            return Err(Cause::new(Reason::SubnetMismatch, message));
        }
        let needs_address = batch.subnet.egress == Egress::Public && instance.written.public_ip.is_none();
        if instance.efa_interfaces > 1 && needs_address && !is_ipv6_only {
            let why = "EC2 gives no public address to an instance with several interfaces";
            let message = format!("subnet {} is public, and {why}; use a private subnet", batch.subnet.id);
            return Err(Cause::new(Reason::SubnetMismatch, message));
        }
        let hostname_type = if is_ipv6_only { HostnameType::ResourceName } else { HostnameType::IpName };
        let spot = instance.spot.clone().filter(|_| batch.offering.spot);
        let userdata = self
            .render(
                userdata::render,
                hostname_type,
                size_of(config, &batch.offering.instance_type),
                spot.is_some(),
                token,
            )
            .map_err(|problems| Cause::new(Reason::InvalidSpec, problems))?;

        let mut tags = instance.tags.clone();
        tags.entry(format!("{}{}", tag::CLUSTER_PREFIX, config.cluster_id)).or_insert_with(|| "owned".to_owned());
        tags.extend(identity);
        let capacity_reservation = instance.placement.capacity_reservation.clone().filter(|_| batch.offering.reserved);
        let reservation = config.market.reservation.as_ref().filter(|_| batch.offering.reserved);
        let request = LaunchRequest {
            region: instance.region.clone(),
            image: config.image.id.clone(),
            instance_type: batch.offering.instance_type.clone(),
            zone: batch.subnet.zone.clone(),
            subnet: batch.subnet.id.clone(),
            security_groups: config.security_groups.clone(),
            profile: instance.profile.clone(),
            key_name: instance.key_name.clone(),
            volumes: self.volumes(&config.image),
            public_ip: batch.subnet.public_ip(instance),
            ipv6: self.provider.ip_family != IpFamily::V4,
            hostname_type,
            spot,
            placement: Placement { capacity_reservation, ..instance.placement.clone() },
            market_type: reservation.and_then(|it| it.market_type()).map(str::to_owned),
            efa_interfaces: Some(instance.efa_interfaces).filter(|count| *count > 0),
            require_imdsv2: instance
                .require_imdsv2
                .unwrap_or_else(|| self.spec.kubelet.as_ref().is_some_and(versions::supports_imdsv2)),
            metadata_hop_limit: instance.written.metadata_hop_limit.unwrap_or_else(|| self.defaults.hop_limit()),
            metadata_endpoint: Some(MetadataEndpoint { ipv6: is_ipv6_only }),
            routes_pod_addresses: self.cluster.network.unencapsulated.is_some()
                && instance.written.source_dest_check.is_none(),
            tags,
            userdata: Sensitive::new(STANDARD.encode(userdata.document.bytes)),
        };
        Ok((request, userdata.admission))
    }

    /// Makes a request for nodes into one for spares, which pull these images.
    pub fn for_spares(
        &self,
        config: &ResolvedLaunchConfig,
        mut request: LaunchRequest,
        images: &[String],
    ) -> Result<LaunchRequest, Cause> {
        let (size, no_token) = (size_of(config, &request.instance_type), Sensitive::default());
        let document = self
            .render(|boot| userdata::spare::render(boot, images), request.hostname_type, size, false, &no_token)
            .map_err(|problems| Cause::new(Reason::InvalidSpec, problems))?;
        request.userdata = Sensitive::new(STANDARD.encode(document.bytes));
        request.tags.extend(request.tags.get(tag::OWNER).cloned().map(|set| (tag::WARM.to_owned(), set)));
        Ok(request)
    }

    /// The root volume first.
    fn volumes(&self, image: &Image) -> Vec<ExtraVolume> {
        let (spec, on) = (&self.provider.instance, |device: &str, ebs| ExtraVolume {
            device: device.to_owned(),
            disk: Disk::Ebs(ebs),
        });
        let family = self.provider.system.and_then(|system| self.defaults.joining.family(system).ok());
        let sized = spec.root_volume.clone();
        let own = match family.and_then(Family::data_device) {
            None => vec![on(&image.root_device, sized)],
            Some(data) => {
                let (gib, kind) = (image.root_gib, "gp3".to_owned());
                vec![
                    on(&image.root_device, Ebs { gib, kind, iops: None, throughput: None, ..sized.clone() }),
                    on(data, sized),
                ]
            }
        };
        own.into_iter().chain(spec.extra_volumes.clone()).collect()
    }
}

fn size_of(config: &ResolvedLaunchConfig, instance_type: &str) -> InstanceSize {
    let shape = config.instance_types.iter().find(|shape| shape.instance_type == instance_type);
    shape.map(|shape| shape.size).unwrap_or_default()
}

/// The value of the tags that name a MachineSet or a lone Machine.
pub fn owner_tag(owner: &Key) -> String {
    owner.to_string().chars().take(256).collect()
}

/// The tags by which drover knows its instances. No spec can set them.
pub fn identity_tags(cluster_uid: &str, owner: &Key) -> StringMap {
    [(tag::CLUSTER_UID.to_owned(), cluster_uid.to_owned()), (tag::OWNER.to_owned(), owner_tag(owner))].into()
}

/// The cloud provider that a new kubelet needs to match the cluster's other Nodes, unless `external` decides it.
pub fn cloud_provider(snapshot: &Snapshot, kubelet: &KubeVersion, external: Option<bool>) -> CloudProvider {
    let has_in_tree = versions::has_in_tree_provider(kubelet);
    let some_node_has = |sign| snapshot.nodes.by(&sign).next().is_some();
    match external {
        Some(true) => CloudProvider::External,
        None if some_node_has(Index::ExternalCloudProvider) => CloudProvider::External,
        None if !has_in_tree && some_node_has(Index::SomeCloudProvider) => CloudProvider::External,
        _ if has_in_tree => CloudProvider::InTree,
        _ => CloudProvider::None,
    }
}

/// What a Node shows of the cluster's cloud provider.
pub fn cloud_provider_sign(node: &Node) -> Option<Index> {
    let has_label = |key: &str| node.meta.labels.contains_key(key);
    // Only a cloud provider sets the instance type.
    let is_initialized = label::INSTANCE_TYPE.iter().any(|key| has_label(key));
    let lacks_in_tree = || node.kubelet.parse().is_ok_and(|version| !versions::has_in_tree_provider(&version));
    let was_told = node.meta.annotations.contains_key(annotation::PROVIDED_NODE_IP);
    if node.is_uninitialized() || has_label(label::ZONE_ID) || (is_initialized && (was_told || lacks_in_tree())) {
        return Some(Index::ExternalCloudProvider);
    }
    is_initialized.then_some(Index::SomeCloudProvider)
}
