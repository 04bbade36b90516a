//! The loop for bootstrap tokens.

use super::{Shared, queue::Outcome};
use crate::{
    api::object::Key,
    plan::token::{self, Step},
    process::now,
};

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let cache = &shared.cache;
    let mut has_caught_up = false;
    loop {
        let decided =
            cache.read(|snapshot| Some(token::decide(snapshot, snapshot.tokens.get(key)?, has_caught_up, now())));
        let (step, recheck) = decided.unwrap_or_default();
        match step {
            None => return Ok(recheck),
            Some(Step::Write(write)) => return cache.apply(write).await.map(|()| recheck),
            Some(Step::CatchUp) => cache.catch_up_on_launches().await?,
        }
        has_caught_up = true;
    }
}
