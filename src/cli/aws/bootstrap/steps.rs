//! The changes that `drover aws bootstrap` and `teardown` can ask for.

use ipnet::Ipv4Net;

use super::{EventSource, Ingress, Tier};

#[derive(Clone, Debug, PartialEq)]
pub enum Creation {
    Vpc(Ipv4Net),
    DnsHostnames,
    Gateway,
    AttachGateway,
    RouteTable,
    DefaultRoute,
    Subnet { zone: String, cidr: Ipv4Net },
    RouteSubnet { zone: String },
    Group(Tier),
    Admit(Tier, Ingress),
    Role,
    RolePolicy,
    Profile,
    AddRoleToProfile,
    Key(String),
    Queue,
    QueuePolicy,
    Rule(EventSource),
    RuleTarget(EventSource),
}

/// One step of a teardown. It holds the resource's id, unless the resource is deleted by its name.
#[derive(Clone, Debug, PartialEq)]
pub enum Removal {
    Rule {
        source: EventSource,
        has_target: bool,
    },
    Queue(String),
    Key,
    Profile {
        role: Option<String>,
    },
    Role {
        has_policy: bool,
    },
    /// Two groups that admit each other cannot be deleted.
    Ingress {
        group: String,
        tier: Tier,
        from: Vec<String>,
    },
    Group(String, Tier),
    Subnet {
        id: String,
        association: Option<String>,
    },
    RouteTable(String),
    Gateway {
        id: String,
        attached_to: Option<String>,
    },
    Vpc(String),
}
