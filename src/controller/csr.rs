//! The reconciler for certificate requests.

use std::sync::Arc;

use super::{Shared, queue::Outcome};
use crate::{
    api::{object::Key, time::seconds},
    plan::{
        RequeueAt,
        certificates::{self, Verdict},
    },
    process::{
        metrics::{METRICS, labels},
        now,
    },
};

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let decided = shared.cache.read(|snapshot| {
        let request = snapshot.requests.get(key)?;
        let machine = certificates::serving_machine(snapshot, request);
        let source =
            machine.and_then(|it| Some((shared.accounts.of_machine(&it.meta.key)?, it.instance_id()?.to_owned())));
        let observation =
            source.as_ref().and_then(|(account, id)| Some(account.inventory.lock().entry(id)?.observation.clone()));
        Some((Arc::clone(request), certificates::decide(snapshot, request, &observation.unwrap_or_default()), source))
    });
    let Some((request, verdict, source)) = decided else { return Ok(RequeueAt::default()) };
    let (approve, why) = match verdict {
        Verdict::NotOurs => return Ok(RequeueAt::default()),
        Verdict::Wait => {
            if let Some((account, id)) = source {
                account.request(|inventory| inventory.refresh(&id));
            }
            return Ok(RequeueAt(Some(now() + (now().since(request.meta.created) / 2).clamp(seconds(1), seconds(60)))));
        }
        Verdict::Approve(why) => (true, why),
        Verdict::Deny(why) => (false, why),
    };
    shared.cache.approve_or_deny(&request, approve, &why).await?;
    match approve {
        true => tracing::info!(request = key.name, "approved a certificate: {why}"),
        false => tracing::warn!(request = key.name, "denied a certificate: {why}"),
    }
    METRICS.certificates.get_or_create(&labels([("verdict", if approve { "approved" } else { "denied" })])).inc();
    let denial = (!approve).then_some(why.as_str());
    shared.cache.apply_current(|snapshot| certificates::note_verdict(snapshot, &request, denial)).await?;
    Ok(RequeueAt::default())
}
