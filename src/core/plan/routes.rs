//! Whether a subnet is public or private, judged by the route tables of its VPC.

/// How the instances in a subnet reach the internet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Egress {
    /// Through an internet gateway, which carries IPv4 only for an instance with a public address.
    Public,
    /// Through a NAT gateway, a transit gateway or the like.
    Private,
    /// Not at all, unless through a proxy.
    #[default]
    Isolated,
}

#[derive(Clone, Debug, Default)]
pub struct RouteTable {
    pub vpc: String,
    pub is_main: bool,
    /// The ids of the subnets and gateways that are explicitly associated with it.
    pub associated: Vec<String>,
    /// The routes that work. One whose target is gone is left out.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug)]
pub struct Route {
    /// A CIDR block, or the id of a prefix list.
    pub destination: String,
    /// The id of a gateway or an endpoint. It is empty for other kinds of target.
    pub gateway: String,
}

fn is_internet_gateway(id: &str) -> bool {
    id.starts_with("igw-")
}

impl Egress {
    /// `cidr` is the subnet's IPv4 block, if it has one. The result is `None` if EC2 shows no table for the subnet, as it
    /// may in a VPC that another account shares.
    pub fn of(subnet: &str, vpc: &str, cidr: Option<&str>, tables: &[RouteTable]) -> Option<Self> {
        let tables = || tables.iter().filter(|table| table.vpc == vpc);
        let own = tables().find(|table| table.associated.iter().any(|id| id == subnet));
        let table = own.or_else(|| tables().find(|table| table.is_main))?;
        let routes = || table.routes.iter().filter(|route| route.destination.contains(':') == cidr.is_none());
        // Two routes for half of all addresses each are a common way to override a default route.
        let default = ["/1", "/0"].iter().find_map(|length| routes().find(|it| it.destination.ends_with(length)));
        // A firewall between a public subnet and the internet gateway shows in the gateway's own route table.
        let is_behind_firewall = || {
            let at_gateway = tables().filter(|table| table.associated.iter().any(|id| is_internet_gateway(id)));
            at_gateway.flat_map(|table| &table.routes).any(|route| Some(route.destination.as_str()) == cidr)
        };
        Some(match default {
            Some(route) if is_internet_gateway(&route.gateway) || is_behind_firewall() => Self::Public,
            Some(_) => Self::Private,
            None if routes().any(|route| is_internet_gateway(&route.gateway)) => Self::Public,
            None => Self::Isolated,
        })
    }

    /// How well such a subnet suits a spec with this `assignPublicIP`. A higher value is better: a way out counts first,
    /// and then being private, unless the spec asks for an address.
    pub fn fit(self, public_ip: Option<bool>) -> Fit {
        let is_public = self == Self::Public;
        Fit {
            has_way_out: self == Self::Private || (is_public && public_ip != Some(false)),
            is_wanted_kind: is_public == (public_ip == Some(true)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    pub has_way_out: bool,
    is_wanted_kind: bool,
}

impl Fit {
    pub const BEST: Self = Self { has_way_out: true, is_wanted_kind: true };
}

#[cfg(test)]
mod tests {
    use super::{Egress::*, *};

    fn table(associated: &str, routes: &[(&str, &str)]) -> RouteTable {
        let route = |(destination, gateway): &(&str, &str)| Route {
            destination: (*destination).to_owned(),
            gateway: (*gateway).to_owned(),
        };
        RouteTable {
            vpc: "vpc-1".to_owned(),
            is_main: associated.is_empty(),
            associated: vec![associated.to_owned()],
            routes: [("10.0.0.0/16", "local")].iter().chain(routes).map(route).collect(),
        }
    }

    #[test]
    fn a_subnet_is_judged_by_its_own_table_or_else_the_main_one() {
        let main = table("", &[("0.0.0.0/0", "igw-1")]);
        let own = |routes| vec![main.clone(), table("subnet-1", routes)];
        let firewall = vec![table("", &[("0.0.0.0/0", "vpce-1")]), table("igw-1", &[("10.0.1.0/24", "vpce-1")])];
        for (tables, expected) in [
            (vec![main.clone(), table("subnet-2", &[])], Some(Public)),
            (own(&[("0.0.0.0/0", "")]), Some(Private)),
            (own(&[("0.0.0.0/0", ""), ("::/0", "igw-1"), ("192.0.2.0/24", "igw-1")]), Some(Private)),
            (own(&[("0.0.0.0/0", "igw-1"), ("0.0.0.0/1", "vgw-1"), ("128.0.0.0/1", "vgw-1")]), Some(Private)),
            (own(&[("192.0.2.0/24", "igw-1")]), Some(Public)),
            (own(&[("pl-1", "vpce-1")]), Some(Isolated)),
            (firewall, Some(Public)),
            (vec![RouteTable { vpc: "vpc-2".to_owned(), ..main.clone() }], None),
        ] {
            assert_eq!(Egress::of("subnet-1", "vpc-1", Some("10.0.1.0/24"), &tables), expected, "{tables:?}");
        }
        assert_eq!(Egress::of("subnet-1", "vpc-1", None, &own(&[("0.0.0.0/0", "igw-1"), ("::/0", "")])), Some(Private));
    }
}
