//! Choosing the cluster id, subnets, security groups and image from what EC2 lists.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    capacity::Shape,
    images::Image,
    instance::Instance,
    listed,
    placement::Market,
    routes::{Egress, Fit, RouteTable},
    saved_lookups::SavedLookups,
};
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
    /// In order of preference, as far as prices do not decide.
    pub instance_types: Vec<Shape>,
    pub market: Market,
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
    pub egress: Egress,
    /// Its IPv4 block.
    pub cidr: Option<String>,
    pub is_ipv6_only: bool,
    pub tags: StringMap,
}

impl Subnet {
    pub fn is_full(&self) -> bool {
        self.free_addresses <= 0 && !self.is_ipv6_only
    }

    pub fn routed_by(self, tables: &[RouteTable]) -> Self {
        Self { egress: Egress::of(&self.id, &self.vpc, self.cidr.as_deref(), tables).unwrap_or(self.egress), ..self }
    }

    /// Whether an instance of the spec gets a public address here. `None` where EC2 takes no such setting.
    pub fn public_ip(&self, spec: &InstanceSpec) -> Option<bool> {
        let can_have_one = !self.is_ipv6_only && spec.efa_interfaces <= 1;
        can_have_one.then(|| spec.written.public_ip.unwrap_or(self.egress == Egress::Public))
    }

    pub fn fit(&self, spec: &InstanceSpec) -> Fit {
        self.egress.fit(spec.written.public_ip)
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

/// Leaves out the matches of a selector that another cluster owns, unless that would leave none.
fn drop_those_of_other_clusters<T>(matches: &mut Vec<T>, tags: impl Fn(&T) -> &StringMap, cluster_id: &str) {
    let is_owned = |(key, value): (&String, &String)| key.starts_with(tag::CLUSTER_PREFIX) && value == "owned";
    let is_usable = |it: &T| is_tagged_for(tags(it), cluster_id) || !tags(it).iter().any(is_owned);
    if matches.iter().any(is_usable) {
        matches.retain(is_usable);
    }
}

/// The cluster id that the flag or the spec's tags give, if either does.
pub fn stated_cluster_id(flag: Option<&str>, spec: &InstanceSpec) -> Result<Option<String>, Cause> {
    let ids: BTreeSet<_> = flag.into_iter().chain(cluster_ids(&spec.tags)).collect();
    if ids.len() > 1 {
        let (sources, fix) = match flag {
            Some(id) => (format!("drover's cluster id {id} and the spec's tags"), ", or --cluster-id or --eks-cluster"),
            None => ("the spec's tags".to_owned(), ""),
        };
        let message =
            format!("{sources} name different clusters ({}); correct cloudProviderSpec.tags{fix}", listed(ids));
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

/// Those of a selector's matches that new nodes go to: in each zone, the ones that suit the spec best. A zone with only a
/// public subnet stays, because volumes may be tied to it. One from which a node could not download its software does
/// not, unless all are like that.
pub fn best_of_selected(spec: &InstanceSpec, cluster_id: &str, mut matches: Vec<Subnet>) -> Vec<Subnet> {
    drop_those_of_other_clusters(&mut matches, |subnet| &subnet.tags, cluster_id);
    let is_outdone = |it: &Subnet, other: &Subnet| {
        let (own, others) = (it.fit(spec), other.fit(spec));
        others > own && (other.zone == it.zone || others.has_way_out != own.has_way_out)
    };
    matches.iter().filter(|it| !matches.iter().any(|other| is_outdone(it, other))).cloned().collect()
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
    let rank = |subnet: &Subnet| {
        let offered_types: Vec<_> = offering_zones.iter().map(|zones| zones.contains(&subnet.zone)).collect();
        let can_launch = !subnet.is_full() && (offered_types.is_empty() || offered_types.contains(&true));
        (subnet.fit(spec), can_launch, offered_types, subnet.free_addresses, subnet.id.clone())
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

/// The subnet to use in place of the one that drover chose, if that is full or not of the best kind. `neighbours` are
/// those in its VPC and zone: a pool does not change zone by itself, because its volumes cannot. It never moves to a
/// second-best kind, so a NAT gateway that is gone for a while makes no node public.
pub fn in_place_of(chosen: &Subnet, spec: &InstanceSpec, cluster_id: &str, neighbours: Vec<Subnet>) -> Subnet {
    let is_better = |it: &Subnet| it.fit(spec) == Fit::BEST || (chosen.is_full() && it.egress == chosen.egress);
    let is_usable = |it: &Subnet| is_better(it) && it.free_addresses > 0 && is_tagged_for(&it.tags, cluster_id);
    let best =
        neighbours.into_iter().filter(is_usable).max_by_key(|it| (it.fit(spec), it.free_addresses, it.id.clone()));
    best.unwrap_or_else(|| chosen.clone())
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

/// Those of a selector's matches that a node may have.
pub fn selected_groups(
    selector: &TagSelector,
    cluster_id: &str,
    vpc: &str,
    matches: &[SecurityGroup],
) -> Result<Vec<String>, Cause> {
    let (of_load_balancers, mut groups): (Vec<_>, Vec<_>) = matches.iter().partition(|it| belongs_to_load_balancer(it));
    drop_those_of_other_clusters(&mut groups, |group| &group.tags, cluster_id);
    if groups.is_empty() {
        let except = match listed(of_load_balancers.iter().map(|group| &group.id)) {
            ids if ids.is_empty() => ids,
            ids => format!(", apart from those of load balancers ({ids})"),
        };
        let fix = "tag one, or correct cloudProviderSpec.securityGroupSelector";
        let message = format!("no security group in {vpc} has the tags {selector}{except}; {fix}");
        return Err(Cause::new(Reason::SecurityGroupNotFound, message));
    }
    let fix = "add a tag to cloudProviderSpec.securityGroupSelector, or remove the cluster tag from all but one";
    only_tagged(groups.iter().copied(), cluster_id, fix)?;
    let ids: BTreeSet<_> = groups.iter().map(|group| group.id.clone()).collect();
    Ok(ids.into_iter().collect())
}

/// The id of the group that has the cluster tag, if one has.
fn only_tagged<'a>(
    groups: impl Iterator<Item = &'a SecurityGroup>,
    cluster_id: &str,
    fix: &str,
) -> Result<Option<String>, Cause> {
    let tagged: BTreeSet<_> = groups.filter(|it| is_tagged_for(&it.tags, cluster_id)).map(|it| &it.id).collect();
    if tagged.len() > 1 {
        let message = format!(
            "several security groups have the cluster tag ({}), and two on one instance would break load balancers; {fix}",
            listed(tagged)
        );
        return Err(Cause::new(Reason::SecurityGroupUnclear, message));
    }
    Ok(tagged.first().map(|id| (*id).clone()))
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
    let fix = "set cloudProviderSpec.securityGroupIDs";
    let unclear = |what: String| Cause::new(Reason::SecurityGroupUnclear, format!("{what}; {fix}"));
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
    match only_tagged(in_vpc.iter().filter(|group| !belongs_to_load_balancer(group)), cluster_id, fix)? {
        Some(id) => Ok((vec![id], false)),
        None => {
            default.map(|groups| (groups, true)).ok_or_else(|| unclear(format!("{vpc} has no default security group")))
        }
    }
}

/// The spec's instance types in its order, if all are `offered`, have one architecture and take its EFA interfaces.
pub fn named_types(spec: &InstanceSpec, offered: &[Shape]) -> Result<Vec<Shape>, Cause> {
    let of = |name: &String| {
        offered.iter().find(|shape| shape.instance_type == *name).ok_or_else(|| {
            let message =
                format!("{} has no instance type {name}; correct cloudProviderSpec.instanceType", spec.region);
            Cause::new(Reason::InstanceTypeNotFound, message)
        })
    };
    let shapes = spec.instance_types.iter().map(of).collect::<Result<Vec<_>, _>>()?;
    if let Some(Shape { instance_type, efa_interfaces: most, .. }) =
        shapes.iter().find(|shape| shape.efa_interfaces < spec.efa_interfaces)
    {
        let message = format!("{instance_type} takes {most} EFA interfaces; lower cloudProviderSpec.efaInterfaces");
        return Err(Cause::new(Reason::InvalidSpec, message));
    }
    match shapes.first() {
        Some(first) if shapes.iter().all(|other| other.architecture == first.architecture) => {
            Ok(shapes.into_iter().cloned().collect())
        }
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
mod tests;
