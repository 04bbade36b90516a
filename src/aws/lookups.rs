//! Asks EC2 what `plan::launch_config` needs in order to choose.

use super::{Ec2, api::Filter};
use crate::{
    api::{
        host::Architecture, instance_spec::InstanceSpec, names::annotation, object::StringMap, provider::ProviderSpec,
        reason::Reason, status::Cause, system::OperatingSystem,
    },
    plan::{
        capacity::Shape,
        failure::{AwsFailure, Class},
        images::{self, Image},
        launch_config::{self, ResolvedLaunchConfig, SecurityGroup, Subnet},
        saved_lookups::{SavedLookup, SavedLookups, value_for},
    },
};

pub struct LaunchConfigQuery<'a> {
    pub provider: &'a ProviderSpec,
    pub cluster_id_flag: Option<&'a str>,
    pub saved: &'a SavedLookups,
    /// Instances of the cluster's workers, at most 200.
    pub workers: &'a [String],
}

fn with_saved_lookup_advice(cause: Cause) -> Cause {
    let advice =
        format!("drover chose it, and chooses again if you remove the MachineSet's annotation {}", annotation::PINNED);
    Cause::new(cause.reason.clone(), format!("{cause} ({advice})"))
}

fn image_inputs(system: OperatingSystem, architecture: Architecture, region: &str) -> String {
    format!("{}/{}/{region}", system.name(), architecture.go_name())
}

impl Ec2 {
    pub async fn resolve_launch_config(&self, query: &LaunchConfigQuery<'_>) -> Result<ResolvedLaunchConfig, Cause> {
        let mut config = ResolvedLaunchConfig::default();
        self.find_subnets(query, &mut config).await?;
        self.find_groups(query, &mut config).await?;
        self.find_image(query, &mut config).await?;
        Ok(config)
    }

    pub async fn find_subnets(
        &self,
        query: &LaunchConfigQuery<'_>,
        config: &mut ResolvedLaunchConfig,
    ) -> Result<(), Cause> {
        let spec = &query.provider.instance;
        let stated_id = launch_config::stated_cluster_id(query.cluster_id_flag, spec)?;
        let place =
            [Some(&spec.region), spec.vpc.as_ref(), spec.zone.as_ref()].into_iter().flatten().chain(&spec.subnets);
        let inputs = place.map(String::as_str).collect::<Vec<_>>().join("/");
        let saved = value_for(&query.saved.subnet, &inputs).filter(|_| spec.subnets.is_empty()).cloned();
        let named: Vec<_> = spec.subnets.iter().cloned().chain(saved.clone()).collect();

        let candidates = if named.is_empty() {
            self.subnets_within(spec.vpc.as_deref(), spec.zone.as_deref()).await?
        } else {
            let found = self.subnets(vec![Filter::new("subnet-id", &named)]).await?;
            launch_config::named_subnets(spec, &named, &found)
                .map_err(|cause| if saved.is_some() { with_saved_lookup_advice(cause) } else { cause })?
        };
        config.cluster_id = match (stated_id, value_for(&query.saved.cluster_id, &inputs)) {
            (Some(id), _) => id,
            (None, saved) => {
                let id = match saved {
                    Some(id) => id.clone(),
                    None => self.discover_cluster_id(spec, &candidates).await?,
                };
                config.saved_lookups.cluster_id = Some(SavedLookup { value: id.clone(), inputs: inputs.clone() });
                id
            }
        };
        config.subnets = match &candidates[..] {
            _ if named.is_empty() => {
                let offering_zones = self.zones_for(spec).await?;
                vec![launch_config::choose_subnet(spec, &config.cluster_id, candidates, &offering_zones)?]
            }
            [full] if saved.is_some() && full.is_full() => {
                let neighbours = self.subnets_within(Some(&full.vpc), Some(&full.zone)).await?;
                vec![launch_config::in_place_of_full(full, &config.cluster_id, neighbours)]
            }
            _ => candidates,
        };
        config.saved_lookups.subnet = config
            .subnets
            .first()
            .filter(|_| spec.subnets.is_empty())
            .map(|it| SavedLookup { value: it.id.clone(), inputs });
        Ok(())
    }

    async fn discover_cluster_id(&self, spec: &InstanceSpec, subnets: &[Subnet]) -> Result<String, Cause> {
        let only_vpc = subnets.first().map(|first| &first.vpc).filter(|vpc| subnets.iter().all(|it| it.vpc == **vpc));
        let vpc_tags = match spec.vpc.as_ref().or(only_vpc) {
            Some(vpc) => self.existing_vpc_tags(vpc).await?,
            None => StringMap::new(),
        };
        launch_config::discovered_cluster_id(subnets, &vpc_tags)
    }

    async fn subnets_within(&self, vpc: Option<&str>, zone: Option<&str>) -> Result<Vec<Subnet>, Cause> {
        let within = [("vpc-id", vpc), ("availability-zone", zone)].into_iter();
        let subnets =
            self.subnets(within.filter_map(|(name, value)| Some(Filter::new(name, [value?]))).collect()).await?;
        if let Some(vpc) = vpc.filter(|_| subnets.is_empty()) {
            self.existing_vpc_tags(vpc).await?;
        }
        Ok(subnets)
    }

    /// For each of the spec's instance types, the zones that offer it. It is empty if the policy does not allow asking.
    async fn zones_for(&self, spec: &InstanceSpec) -> Result<Vec<Vec<String>>, AwsFailure> {
        let mut zones = Vec::new();
        for instance_type in spec.instance_types.iter().filter(|_| spec.zone.is_none()) {
            let page = |token| self.api.describe_offerings(instance_type, token);
            match self.pages("DescribeInstanceTypeOfferings", page).await {
                Err(failure) if failure.class == Class::Denied => break,
                offering => zones.push(offering?),
            }
        }
        Ok(zones)
    }

    async fn existing_vpc_tags(&self, vpc: &str) -> Result<StringMap, Cause> {
        let message = format!("{vpc} does not exist in {}; correct cloudProviderSpec.vpcId", self.region);
        self.vpc_tags(vpc).await?.ok_or_else(|| Cause::new(Reason::VPCNotFound, message))
    }

    /// `None` if the VPC does not exist.
    pub async fn vpc_tags(&self, vpc: &str) -> Result<Option<StringMap>, AwsFailure> {
        self.call("DescribeVpcs", self.api.describe_vpc(vpc)).await
    }

    pub async fn find_groups(
        &self,
        query: &LaunchConfigQuery<'_>,
        config: &mut ResolvedLaunchConfig,
    ) -> Result<(), Cause> {
        let named = &query.provider.instance.security_groups;
        let vpc = config.subnets.first().map(|subnet| subnet.vpc.clone()).unwrap_or_default();
        if !named.is_empty() {
            config.security_groups.clone_from(named);
            return launch_config::check_named_groups(named, &self.region, &self.groups_by_id(named).await?);
        }
        (config.security_groups, config.saved_lookups.is_default_group) =
            match value_for(&query.saved.security_groups, &vpc) {
                Some(saved) => {
                    let found = self.groups_by_id(saved).await?;
                    launch_config::check_named_groups(saved, &self.region, &found).map_err(with_saved_lookup_advice)?;
                    (saved.clone(), query.saved.is_default_group)
                }
                None => launch_config::choose_groups(
                    &config.cluster_id,
                    &vpc,
                    &self.instances_by_id(query.workers).await?,
                    &self.security_groups(&vpc).await?,
                )?,
            };
        config.saved_lookups.security_groups = Some(SavedLookup { value: config.security_groups.clone(), inputs: vpc });
        Ok(())
    }

    pub async fn find_image(
        &self,
        query: &LaunchConfigQuery<'_>,
        config: &mut ResolvedLaunchConfig,
    ) -> Result<(), Cause> {
        let spec = &query.provider.instance;
        let architecture = self.preferred_type(spec).await?.architecture;
        if let Some(id) = &spec.image {
            let message = format!(
                "image {id} does not exist in {}, or this account may not use it; correct cloudProviderSpec.ami",
                spec.region
            );
            config.image = self.image(id).await?.ok_or_else(|| Cause::new(Reason::ImageNotFound, message))?;
        } else {
            let system = query.provider.system.unwrap_or(OperatingSystem::Ubuntu);
            let inputs = image_inputs(system, architecture, &spec.region);
            // Publishers withdraw old images. Taking a newer one then replaces no node, and keeps the pool able to grow.
            let saved = match value_for(&query.saved.image, &inputs) {
                Some(id) => self.image(id).await?,
                None => None,
            };
            config.saved_lookups.newer_image = query.saved.newer_image.clone().filter(|_| saved.is_some());
            config.image = match saved {
                Some(image) => image,
                None => self.newest_image(system, architecture, &spec.region).await?,
            };
            config.saved_lookups.image = Some(SavedLookup { value: config.image.id.clone(), inputs });
        }
        launch_config::check_image(spec, &config.image, architecture)
    }

    /// The image that a look-up would find today, if it is not the saved one.
    pub async fn image_newer_than(
        &self,
        saved: &SavedLookup<String>,
        system: OperatingSystem,
    ) -> Result<Option<String>, Cause> {
        let region = &self.region;
        let asked = [Architecture::Amd64, Architecture::Arm64]
            .into_iter()
            .find(|it| image_inputs(system, *it, region) == saved.inputs);
        let Some(architecture) = asked else { return Ok(None) };
        Ok(Some(self.newest_image(system, architecture, region).await?.id).filter(|id| *id != saved.value))
    }

    async fn newest_image(
        &self,
        system: OperatingSystem,
        architecture: Architecture,
        region: &str,
    ) -> Result<Image, Cause> {
        let none = || {
            let (system, architecture) = (system.name(), architecture.go_name());
            Cause::new(
                Reason::ImageNotFound,
                format!("found no official {system} image for {architecture} in {region}; set cloudProviderSpec.ami"),
            )
        };
        let query = images::query(system, architecture, region).ok_or_else(none)?;
        let found =
            self.pages("DescribeImages", |token| self.api.search_images(&query, architecture.ec2_name(), token));
        images::newest(found.await?).ok_or_else(none)
    }

    async fn image(&self, id: &str) -> Result<Option<Image>, AwsFailure> {
        self.call("DescribeImages", self.api.describe_image(id)).await
    }

    /// The spec's preferred type, once all its types are known to exist and to have one architecture.
    async fn preferred_type(&self, spec: &InstanceSpec) -> Result<Shape, Cause> {
        let offered = self.pages("DescribeInstanceTypes", |token| self.api.describe_instance_types(spec, token));
        launch_config::preferred_type(spec, &offered.await?)
    }

    pub async fn shape(&self, spec: &InstanceSpec) -> Result<Shape, Cause> {
        let mut shape = self.preferred_type(spec).await?;
        if shape.zone.is_none() && !spec.subnets.is_empty() {
            let subnets = self.subnets(vec![Filter::new("subnet-id", &spec.subnets)]).await?;
            let zone = subnets.first().map(|first| &first.zone);
            shape.zone = zone.filter(|zone| subnets.iter().all(|subnet| subnet.zone == **zone)).cloned();
        }
        Ok(shape)
    }

    async fn subnets(&self, filters: Vec<Filter>) -> Result<Vec<Subnet>, AwsFailure> {
        self.pages("DescribeSubnets", |token| self.api.describe_subnets(&filters, token)).await
    }

    pub async fn security_groups(&self, vpc: &str) -> Result<Vec<SecurityGroup>, AwsFailure> {
        self.groups(Filter::new("vpc-id", [vpc])).await
    }

    /// A group may belong to another VPC and be associated with the pool's, so its VPC is not checked.
    async fn groups_by_id(&self, ids: &[String]) -> Result<Vec<SecurityGroup>, AwsFailure> {
        self.groups(Filter::new("group-id", ids)).await
    }

    async fn groups(&self, filter: Filter) -> Result<Vec<SecurityGroup>, AwsFailure> {
        self.pages("DescribeSecurityGroups", |token| self.api.describe_security_groups(&filter, token)).await
    }
}
