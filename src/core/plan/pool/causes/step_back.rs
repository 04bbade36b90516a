//! The health gate has halted the rollout that launched the node.

use super::{Found, Method, Pool};
use crate::plan::gate::Trust;

pub(super) fn find(pool: &mut Pool) -> Found {
    let message = "its template failed the health gate, and pods needed a node of the proven one";
    pool.each(|it, _| {
        (it.trust == Trust::Failed && it.destination.is_none()).then(|| (Method::Roll, message.to_owned()))
    })
}
