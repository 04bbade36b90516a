//! The reconciler for bootstrap tokens.

use super::{Shared, queue::Outcome};
use crate::{
    api::object::Key,
    plan::token::{self, TokenStep},
    process::now,
};

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let cache = &shared.cache;
    let mut live_reads = Vec::new();
    loop {
        let decided =
            cache.read(|snapshot| Some(token::decide(snapshot, snapshot.tokens.get(key)?, &live_reads, now())));
        let (step, requeue) = decided.unwrap_or_default();
        match step {
            None => return Ok(requeue),
            Some(TokenStep::Write(write)) => return cache.apply(write).await.map(|()| requeue),
            // The token then lasts until it expires.
            Some(TokenStep::ReadLive(_)) if shared.has_unreadable_namespace => return Ok(requeue),
            Some(TokenStep::ReadLive(read)) => {
                cache.read_live(&read).await?;
                live_reads.push(read);
            }
        }
    }
}
