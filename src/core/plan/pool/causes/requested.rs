//! `drover/replace`

use super::{Found, Method, Pool};
use crate::api::{machine::Machine, names::annotation};

pub(super) fn find(pool: &mut Pool) -> Found {
    pool.each(|member, _| Some((Method::ReplaceFirst, reason(member.machine)?.to_owned())))
}

pub fn reason(machine: &Machine) -> Option<&str> {
    let why = machine.meta.annotation(annotation::REPLACE).filter(|why| *why != "false")?;
    Some(if why == "true" { "an admin asked for its replacement" } else { why })
}
