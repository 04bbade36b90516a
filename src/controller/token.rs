//! The loop for bootstrap tokens.

use super::{Shared, queue::Outcome};
use crate::{api::object::Key, plan::token, process::now};

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let decided = shared.cache.read(|snapshot| snapshot.tokens.get(key).map(|it| token::decide(snapshot, it, now())));
    let (write, recheck) = decided.unwrap_or_default();
    shared.cache.apply_all(Vec::from_iter(write)).await?;
    Ok(recheck)
}
