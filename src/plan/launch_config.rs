//! Choosing the cluster id, subnets, security groups and image from what EC2 lists.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{capacity::Shape, images::Image, instance::Instance, listed, saved_lookups::SavedLookups};
use crate::api::{
    config_var::Referenced,
    host::Architecture,
    instance_spec::{AccountSpec, Identity, InstanceSpec},
    names::tag,
    object::StringMap,
    reason::Reason,
    selector::TagSelector,
    status::Cause,
};

/// The parts of a launch that are looked up in EC2.
#[derive(Clone, Debug, Default)]
pub struct ResolvedLaunchConfig {
    pub cluster_id: String,
    pub image: Image,
    pub instance_types: Vec<Shape>,
    pub subnets: Vec<Subnet>,
    pub security_groups: Vec<String>,
    pub saved_lookups: SavedLookups,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subnet {
    pub id: String,
    pub vpc: String,
    pub zone: String,
    pub free_addresses: i32,
    pub is_public: bool,
    pub is_ipv6_only: bool,
    pub tags: StringMap,
}

impl Subnet {
    pub fn is_full(&self) -> bool {
        self.free_addresses <= 0 && !self.is_ipv6_only
    }
}

#[derive(Clone, Debug, Default)]
pub struct SecurityGroup {
    pub id: String,
    pub name: String,
    pub tags: StringMap,
}

pub fn cluster_ids(tags: &StringMap) -> impl Iterator<Item = &str> {
    tags.iter().filter_map(|(key, value)| tag::cluster_id(key, value))
}

pub fn is_tagged_for(tags: &StringMap, cluster_id: &str) -> bool {
    cluster_ids(tags).any(|id| id == cluster_id)
}

/// The cluster id that the flag or the spec's tags give, if either does.
pub fn stated_cluster_id(flag: Option<&str>, spec: &InstanceSpec) -> Result<Option<String>, Cause> {
    let ids: BTreeSet<_> = flag.into_iter().chain(cluster_ids(&spec.tags)).collect();
    if ids.len() > 1 {
        let sources =
            flag.map_or_else(|| "the spec's tags".to_owned(), |id| format!("--cluster-id={id} and the spec's tags"));
        let message = format!("{sources} name different clusters ({}); correct cloudProviderSpec.tags", listed(ids));
        return Err(Cause::new(Reason::ClusterIDConflict, message));
    }
    Ok(ids.first().map(|id| (*id).to_owned()))
}

/// The region and credentials that a spec names. `place` is the zone or region of an existing instance, which must be
/// in the spec's region.
pub fn identity(spec: &AccountSpec, referenced: &Referenced, place: Option<&str>) -> Result<Identity, Cause> {
    let identity = spec.resolve(referenced).map_err(|problem| Cause::new(Reason::CredentialsMissing, problem))?;
    let Some(place) = place.filter(|place| !place.starts_with(&identity.region)) else { return Ok(identity) };
    let message =
        format!("cloudProviderSpec.region is {}, but the instance is in {place}; change it back", identity.region);
    Err(Cause::new(Reason::RegionChanged, message))
}

/// The only cluster id on the subnets and the VPC.
pub fn discovered_cluster_id(subnets: &[Subnet], vpc_tags: &StringMap) -> Result<String, Cause> {
    let on_subnets: BTreeSet<_> = subnets.iter().flat_map(|subnet| cluster_ids(&subnet.tags)).collect();
    let ids: BTreeSet<_> = on_subnets.into_iter().chain(cluster_ids(vpc_tags)).collect();
    let fix = "start drover with --cluster-id, or add kubernetes.io/cluster/<id> to cloudProviderSpec.tags";
    match (ids.first(), ids.len()) {
        (Some(id), 1) => Ok((*id).to_owned()),
        (None, _) => {
            let message = format!("no cluster id is known, and a node without the cluster tag cannot join; {fix}");
            Err(Cause::new(Reason::ClusterIDUnknown, message))
        }
        _ => Err(Cause::new(
            Reason::ClusterIDConflict,
            format!("the subnet and VPC name several clusters ({}); {fix}", listed(ids)),
        )),
    }
}

/// The subnets that `ids` name, in that order, if they exist and agree with the spec.
pub fn named_subnets(spec: &InstanceSpec, ids: &[String], found: &[Subnet]) -> Result<Vec<Subnet>, Cause> {
    let mut subnets: Vec<Subnet> = Vec::new();
    for id in ids {
        let Some(subnet) = found.iter().find(|subnet| subnet.id == *id) else {
            let message = format!("subnet {id} does not exist in {}; correct cloudProviderSpec.subnetId", spec.region);
            return Err(Cause::new(Reason::SubnetNotFound, message));
        };
        let mismatch = |actual: &str, wanted: &str, field: &str| {
            let message =
                format!("subnet {id} is in {actual}, not {wanted}; correct the subnet or cloudProviderSpec.{field}");
            Err(Cause::new(Reason::SubnetMismatch, message))
        };
        if let Some(vpc) =
            spec.vpc.as_ref().or(subnets.first().map(|first| &first.vpc)).filter(|vpc| **vpc != subnet.vpc)
        {
            return mismatch(&subnet.vpc, vpc, "vpcId");
        }
        if let Some(zone) = spec.zone.as_ref().filter(|zone| **zone != subnet.zone) {
            return mismatch(&subnet.zone, zone, "availabilityZone");
        }
        subnets.push(subnet.clone());
    }
    Ok(subnets)
}

/// Those of the candidates that the selector selects in the spec's VPC and zone. The emptiest come first, so that the
/// subnets of one zone fill evenly.
pub fn selected_subnets(
    spec: &InstanceSpec,
    selector: &TagSelector,
    mut candidates: Vec<Subnet>,
) -> Result<Vec<Subnet>, Cause> {
    let is_allowed = |wanted: &Option<String>, actual: &String| wanted.as_ref().is_none_or(|wanted| wanted == actual);
    candidates
        .retain(|it| selector.selects(&it.tags) && is_allowed(&spec.vpc, &it.vpc) && is_allowed(&spec.zone, &it.zone));
    candidates.sort_by_key(|subnet| (Reverse(subnet.free_addresses), subnet.id.clone()));
    let vpcs: BTreeSet<_> = candidates.iter().map(|subnet| &subnet.vpc).collect();
    match vpcs.len() {
        1 => Ok(candidates),
        0 => {
            let fix = "tag one, or correct cloudProviderSpec.subnetSelector";
            let message = format!("no subnet in {} has the tags {selector}; {fix}", place(spec));
            Err(Cause::new(Reason::SubnetNotFound, message))
        }
        _ => {
            let fix = "add a tag to cloudProviderSpec.subnetSelector, or set vpcId";
            Err(Cause::new(
                Reason::SubnetUnclear,
                format!("subnets in {} have the tags {selector}; {fix}", listed(vpcs)),
            ))
        }
    }
}

fn place(spec: &InstanceSpec) -> String {
    listed([&spec.vpc, &spec.zone].into_iter().flatten().chain([&spec.region]))
}

/// `candidates` are the subnets in the spec's VPC and zone, as far as it names those. `offering_zones` has the zones
/// that offer each of its instance types, as far as those are known.
pub fn choose_subnet(
    spec: &InstanceSpec,
    cluster_id: &str,
    candidates: Vec<Subnet>,
    offering_zones: &[Vec<String>],
) -> Result<Subnet, Cause> {
    let is_only_choice = spec.vpc.is_some() && candidates.len() == 1;
    let usable: Vec<_> =
        candidates.into_iter().filter(|it| is_only_choice || is_tagged_for(&it.tags, cluster_id)).collect();
    let vpcs: BTreeSet<_> = usable.iter().map(|subnet| &subnet.vpc).collect();
    if vpcs.len() > 1 {
        let message =
            format!("subnets in {} have the cluster tag; set cloudProviderSpec.vpcId or subnetId", listed(vpcs));
        return Err(Cause::new(Reason::SubnetUnclear, message));
    }
    // A public address works only in a public subnet, and a node without one needs a private subnet's NAT.
    let rank = |subnet: &Subnet| {
        let offered_types: Vec<_> = offering_zones.iter().map(|zones| zones.contains(&subnet.zone)).collect();
        let can_launch = !subnet.is_full() && (offered_types.is_empty() || offered_types.contains(&true));
        (subnet.is_public == spec.public_ip, can_launch, offered_types, subnet.free_addresses, subnet.id.clone())
    };
    let best = usable.into_iter().max_by_key(rank);
    best.ok_or_else(|| {
        let message = format!(
            "no subnet in {} has the tag {}{cluster_id}; tag one, or set cloudProviderSpec.subnetId",
            place(spec),
            tag::CLUSTER_PREFIX
        );
        Cause::new(Reason::SubnetNotFound, message)
    })
}

/// The subnet to use when the one that drover chose is full. `neighbours` are those in its VPC and zone: a pool does not
/// change zone by itself, because its volumes cannot.
pub fn in_place_of_full(full: &Subnet, cluster_id: &str, neighbours: Vec<Subnet>) -> Subnet {
    let is_usable =
        |it: &Subnet| it.is_public == full.is_public && it.free_addresses > 0 && is_tagged_for(&it.tags, cluster_id);
    let best = neighbours.into_iter().filter(is_usable).max_by_key(|it| (it.free_addresses, it.id.clone()));
    best.unwrap_or_else(|| full.clone())
}

pub fn check_named_groups(ids: &[String], region: &str, found: &[SecurityGroup]) -> Result<(), Cause> {
    match ids.iter().find(|id| !found.iter().any(|group| group.id == **id)) {
        Some(id) => {
            let message =
                format!("security group {id} does not exist in {region}; correct cloudProviderSpec.securityGroupIDs");
            Err(Cause::new(Reason::SecurityGroupNotFound, message))
        }
        None => Ok(()),
    }
}

pub fn selected_groups(selector: &TagSelector, vpc: &str, in_vpc: &[SecurityGroup]) -> Result<Vec<String>, Cause> {
    let ids: BTreeSet<_> = in_vpc.iter().filter(|it| selector.selects(&it.tags)).map(|it| it.id.clone()).collect();
    if ids.is_empty() {
        let fix = "tag one, or correct cloudProviderSpec.securityGroupSelector";
        let message = format!("no security group in {vpc} has the tags {selector}; {fix}");
        return Err(Cause::new(Reason::SecurityGroupNotFound, message));
    }
    Ok(ids.into_iter().collect())
}

fn belongs_to_load_balancer(group: &SecurityGroup) -> bool {
    let keys = ["elbv2.k8s.aws/", "service.k8s.aws/", "ingress.k8s.aws/", "kubernetes.io/service-name"];
    ["k8s-elb-", "k8s-traffic-"].iter().any(|prefix| group.name.starts_with(prefix))
        || group.tags.keys().any(|key| keys.iter().any(|prefix| key.starts_with(prefix)))
}

/// The groups for a spec that names none, and whether they are merely the VPC's default.
pub fn choose_groups(
    cluster_id: &str,
    vpc: &str,
    workers: &[Instance],
    in_vpc: &[SecurityGroup],
) -> Result<(Vec<String>, bool), Cause> {
    let unclear = |what: String| {
        Cause::new(Reason::SecurityGroupUnclear, format!("{what}; set cloudProviderSpec.securityGroupIDs"))
    };
    let default = in_vpc.iter().find(|group| group.name == "default").map(|group| vec![group.id.clone()]);

    let running = workers.iter().filter(|it| it.vpc == vpc && !it.state.is_ending() && !it.security_groups.is_empty());
    let in_use: BTreeSet<_> = running.map(|worker| &worker.security_groups).collect();
    match (in_use.first(), in_use.len()) {
        (Some(groups), 1) => return Ok(((*groups).clone(), Some(*groups) == default.as_ref())),
        (Some(_), _) => {
            let choices = listed(in_use.iter().map(|groups| groups.join("+")));
            return Err(unclear(format!("the cluster's workers use different security groups ({choices})")));
        }
        (None, _) => {}
    }
    let tagged =
        in_vpc.iter().filter(|group| is_tagged_for(&group.tags, cluster_id) && !belongs_to_load_balancer(group));
    let mut tagged: Vec<_> = tagged.map(|group| group.id.clone()).collect();
    tagged.sort();
    match tagged.len() {
        0 => {
            default.map(|groups| (groups, true)).ok_or_else(|| unclear(format!("{vpc} has no default security group")))
        }
        1 => Ok((tagged, false)),
        _ => Err(unclear(format!(
            "several security groups have the cluster tag ({}), and two on one instance would break load balancers",
            listed(tagged)
        ))),
    }
}

/// The first of the spec's instance types, if all are `offered` and have one architecture.
pub fn preferred_type(spec: &InstanceSpec, offered: &[Shape]) -> Result<Shape, Cause> {
    let of = |name: &String| {
        offered.iter().find(|shape| shape.instance_type == *name).ok_or_else(|| {
            let message =
                format!("{} has no instance type {name}; correct cloudProviderSpec.instanceType", spec.region);
            Cause::new(Reason::InstanceTypeNotFound, message)
        })
    };
    let shapes = spec.instance_types.iter().map(of).collect::<Result<Vec<_>, _>>()?;
    match shapes.first() {
        Some(first) if shapes.iter().all(|other| other.architecture == first.architecture) => Ok((*first).clone()),
        _ => {
            let message = "the instance types differ in architecture, so no image suits them all; \
                           correct cloudProviderSpec.fallbackInstanceTypes";
            Err(Cause::new(Reason::ArchitectureMismatch, message))
        }
    }
}

pub fn check_image(spec: &InstanceSpec, image: &Image, architecture: Architecture) -> Result<(), Cause> {
    let (id, wanted) = (&image.id, architecture.ec2_name());
    if image.architecture != wanted {
        let field = if spec.image_selector.is_some() { "amiSelector" } else { "ami" };
        let message = format!(
            "image {id} is for {}, but the instance type is {wanted}; correct cloudProviderSpec.{field}",
            image.architecture
        );
        return Err(Cause::new(Reason::ArchitectureMismatch, message));
    }
    if spec.root_volume.gib < image.root_gib {
        let message = format!("image {id} needs {} GiB; raise cloudProviderSpec.diskSize", image.root_gib);
        return Err(Cause::new(Reason::DiskTooSmall, message));
    }
    if spec.extra_volumes.iter().any(|volume| volume.device == image.root_device) {
        let message =
            format!("{} is the root device of image {id}; give the extra volume another deviceName", image.root_device);
        return Err(Cause::new(Reason::InvalidSpec, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{
        machine::Machine,
        tests::{decode, machine_spec},
    };

    #[test]
    fn an_instance_is_not_looked_for_in_another_region() {
        let machine: Machine = decode(&json!({"spec": machine_spec(json!({"region": "eu-central-1"}))}));
        let region_for = |zone| {
            let identity = identity(&machine.spec.provider.account, &Referenced::new(), Some(zone));
            identity.map(|identity| identity.region).map_err(|cause| cause.reason)
        };
        assert_eq!(region_for("eu-central-1b"), Ok("eu-central-1".to_owned()));
        assert_eq!(region_for("us-east-1a"), Err(Reason::RegionChanged));
    }
}
