//! The reconciler for certificate requests.

use std::{sync::Arc, time::Duration};

use super::{Shared, error::Error, queue::Outcome};
use crate::{
    api::{machine::Machine, object::Key, reason::Reason, status::Cause, time::seconds},
    kube::http::ApiError,
    plan::{
        RequeueAt,
        certificates::{self, CertificateRequest, Facts, Signer, Verdict},
        proof::Proof,
    },
    process::{
        metrics::{METRICS, labels},
        now, random,
    },
};

/// One call that STS does not answer is normal, so a Machine shows the failure only once it has lasted.
const STALLED_AFTER: Duration = seconds(5);

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let Some(request) = shared.cache.get::<CertificateRequest>(key) else { return Ok(RequeueAt::default()) };
    let serving = shared.cache.read(|snapshot| certificates::serving_machine(snapshot, &request).cloned());
    let source = serving.and_then(|it| Some((shared.accounts.of_machine(&it.meta.key)?, it.instance_id()?.to_owned())));
    let observation =
        source.as_ref().and_then(|(account, id)| Some(account.inventory.lock().entry(id)?.observation.clone()));
    let mut facts = Facts { observation: observation.unwrap_or_default(), signer: None, random: random::bytes() };
    let age = || now().since(request.meta.created);
    let later = || Ok(RequeueAt(Some(now() + (age() / 2).clamp(seconds(1), seconds(60)))));

    let (denial, why, files) = loop {
        match shared.cache.read(|snapshot| certificates::decide(snapshot, &request, &facts)) {
            Verdict::NotOurs => return Ok(RequeueAt::default()),
            Verdict::Wait => {
                if let Some((account, id)) = &source {
                    account.request(|inventory| inventory.refresh(id));
                }
                return later();
            }
            Verdict::AskSts(machine, proof) => match ask_sts(shared, &machine, &proof).await? {
                Ok(signer) => facts.signer = Some(signer),
                Err(cause) => {
                    tracing::warn!(request = key.name, error = %cause, "cannot check a proof of identity");
                    if age() >= STALLED_AFTER {
                        note_on_instance(shared, &machine, Some(certificates::unchecked(cause)));
                    }
                    return later();
                }
            },
            Verdict::Approve { why, files } => break (None, why, files),
            Verdict::Deny(why) => break (Some(why.clone()), why, None),
        }
    };
    shared.cache.approve_or_deny(&request, denial.is_none(), &why, files).await?;
    match denial {
        None => tracing::info!(request = key.name, "approved a certificate: {why}"),
        Some(_) => tracing::warn!(request = key.name, "denied a certificate: {why}"),
    }
    let verdict = if denial.is_none() { "approved" } else { "denied" };
    METRICS.certificates.get_or_create(&labels([("verdict", verdict)])).inc();
    if let Some(machine) = shared.cache.read(|snapshot| certificates::joining_machine(snapshot, &request).cloned()) {
        let cause = |why| Cause::new(Reason::CertificateRefused, format!("its certificate request was denied: {why}"));
        note_on_instance(shared, &machine, denial.as_ref().map(cause));
    }
    shared.cache.apply_current(|snapshot| certificates::note_verdict(snapshot, &request, denial.as_deref())).await?;
    Ok(RequeueAt::default())
}

/// What STS says of the proof, or why it has said nothing.
async fn ask_sts(shared: &Shared, machine: &Machine, proof: &Proof) -> Result<Result<Signer, Cause>, ApiError> {
    let account = match shared.accounts.of_machine(&machine.meta.key) {
        Some(account) => account,
        None => match shared.account(&machine.spec.provider.account, machine.zone()).await {
            Ok(account) => account,
            Err(Error::Blocked(cause)) => return Ok(Err(cause)),
            Err(Error::Api(error)) => return Err(error),
        },
    };
    Ok(Signer::of(account.ec2.signer(proof).await))
}

fn note_on_instance(shared: &Shared, machine: &Arc<Machine>, cause: Option<Cause>) {
    if let Some((account, id)) = shared.accounts.of_machine(&machine.meta.key).zip(machine.instance_id()) {
        account.update(|inventory| inventory.record_certificate(id, cause, now()));
    }
}
