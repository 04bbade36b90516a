//! Evicts and deletes pods. An admission webhook can make these requests hang, so each pool has its own share of them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use kube::core::Status;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::http::{ApiError, Http, path};
use crate::{
    api::builtin::POD,
    plan::{
        machine::requests::{Refusal, RefusalKind, Removal},
        pods::Pod,
    },
};

/// How many evictions of one MachineSet are in flight at once. Its deletions of pods have a share of the same size.
const SHARE: usize = 8;
/// A round starts no request after this long, so that the drain can report on itself and see its timeout.
const LONGEST_ROUND: Duration = Duration::from_secs(5);
/// How long a granted eviction shows that nothing lasting keeps the pods of its ReplicaSet in place.
const GRANT_LASTS: Duration = Duration::from_secs(60);

type Outcome = Result<(), Refusal>;

#[derive(Default)]
pub struct Evictor {
    /// By the UID of the MachineSet or lone Machine, and whether the share is for deletions.
    shares: Mutex<BTreeMap<(String, bool), Weak<Semaphore>>>,
    /// When each ReplicaSet, by its UID, was last allowed to lose a Ready pod.
    grants: Mutex<BTreeMap<String, Instant>>,
}

impl Evictor {
    fn share(&self, owner: &str, removal: Removal) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        shares.retain(|_, share| share.strong_count() > 0);
        let known = shares.entry((owner.to_owned(), removal == Removal::Delete)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(SHARE));
            *known = Arc::downgrade(&share);
            share
        })
    }

    /// Takes one round of removals. Returns the outcome of each, by the pod's UID and the kind of removal.
    pub async fn remove(
        &self,
        http: &Http,
        owner: &str,
        removals: Vec<(Pod, Removal)>,
    ) -> Result<Vec<((String, Removal), Outcome)>, ApiError> {
        let end_of_round = Instant::now() + LONGEST_ROUND;
        self.grants.lock().retain(|_, time| time.elapsed() < GRANT_LASTS);
        // The Ready pods of one workload share a budget, so once it has refused one of them, the rest are not tried.
        let refused_workloads = &Mutex::new(BTreeMap::<String, Refusal>::new());
        let remove = move |(pod, removal): (Pod, Removal)| async move {
            let workload = pod.owner.as_ref().filter(|_| pod.is_serving() && removal != Removal::Delete);
            let earlier_refusal = workload.and_then(|it| refused_workloads.lock().get(&it.uid).cloned());
            // The pods of other controllers may differ in their roles, and so in their budgets.
            let replica_set = workload.filter(|_| pod.is_owned_by(&["ReplicaSet"])).map(|it| it.uid.clone());
            let is_granted = replica_set.as_ref().is_some_and(|uid| self.grants.lock().contains_key(uid));
            let outcome = match earlier_refusal {
                Some(refusal) => Err(refusal),
                None if is_granted && removal == Removal::Probe => return Ok(((pod.uid, removal), Ok(()))),
                None => self.send_in_turn(http, owner, &pod, removal, end_of_round).await?,
            };
            match (replica_set, &outcome) {
                (Some(uid), Ok(())) => _ = self.grants.lock().insert(uid, Instant::now()),
                (Some(uid), Err(_)) => _ = self.grants.lock().remove(&uid),
                (None, _) => {}
            }
            if let (Some(workload), Err(refusal @ Refusal { kind: RefusalKind::NotNow, .. })) = (workload, &outcome) {
                refused_workloads.lock().insert(workload.uid.clone(), refusal.clone());
            }
            Ok(((pod.uid, removal), outcome))
        };
        stream::iter(removals).map(remove).buffer_unordered(SHARE).try_collect().await
    }

    async fn send_in_turn(
        &self,
        http: &Http,
        owner: &str,
        pod: &Pod,
        removal: Removal,
        end_of_round: Instant,
    ) -> Result<Outcome, ApiError> {
        let share = self.share(owner, removal);
        let turn = timeout_at(end_of_round, share.acquire()).await;
        if turn.is_err() || Instant::now() >= end_of_round {
            let why = "the pool's earlier eviction requests are slow; check the admission webhooks for pods/eviction"
                .to_owned();
            return Ok(Err(Refusal { kind: RefusalKind::NotTried, why }));
        }
        send(http, pod, removal).await
    }
}

async fn send(http: &Http, pod: &Pod, removal: Removal) -> Result<Outcome, ApiError> {
    let (target, mut options) = (path(POD, &pod.key), json!({ "preconditions": { "uid": pod.uid } }));
    let reply = if removal == Removal::Delete {
        // The pod must be as it was read, so that one which has become Ready since is not deleted past its budget.
        options["preconditions"]["resourceVersion"] = pod.resource_version.to_string().into();
        http.write::<IgnoredAny>(Method::DELETE, POD, &target, &options).await
    } else {
        let mut target = target + "/eviction";
        if removal != Removal::Evict {
            // The eviction reads the body, and admission webhooks are told only what the query says.
            options["dryRun"] = json!(["All"]);
            target += "?dryRun=All";
        }
        let eviction =
            json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": pod.key, "deleteOptions": options });
        http.write(Method::POST, POD, &target, &eviction).await
    };
    match reply {
        Ok(_) => Ok(Ok(())),
        // The pod is gone, has changed, or was replaced under the same name. The next listing shows which.
        Err(error) if error.is_conflict() => Ok(Ok(())),
        Err(ApiError::Refused(status)) => {
            let kind = if status.code == 429 { RefusalKind::NotNow } else { RefusalKind::Denied };
            Ok(Err(Refusal { kind, why: explain(&status, &pod.key.namespace) }))
        }
        Err(error @ ApiError::Unanswered(_)) => {
            let why = format!("{error}; if that lasts, check the admission webhooks for pods/eviction");
            Ok(Err(Refusal { kind: RefusalKind::Unanswered, why }))
        }
        Err(error @ ApiError::NotLeader) => Err(error),
    }
}

fn explain(status: &Status, namespace: &str) -> String {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    let budget = causes.find(|cause| cause.reason == "DisruptionBudget").map(|cause| cause.message.as_str());
    match budget.map(|message| message.strip_prefix("The disruption budget ").ok_or(message)) {
        // "needs 1 healthy pods and has 1 currently" alone reads as if the budget were satisfied.
        Some(Ok(rest)) if rest.ends_with(" currently") => {
            format!("disruption budget {namespace}/{rest}, so it allows no eviction")
        }
        Some(Ok(rest)) => format!("disruption budget {namespace}/{rest}"),
        Some(Err(message)) => message.to_owned(),
        None => status.message.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        convert::Infallible,
        sync::atomic::{AtomicU16, Ordering},
    };

    use kube::{Client, client::Body};

    use super::*;
    use crate::{api::time::Time, plan::pods::PodOwner};

    #[tokio::test(start_paused = true)]
    async fn only_a_recent_grant_for_its_replica_set_answers_a_probe() {
        let code = Arc::new(AtomicU16::new(201));
        let answered = Arc::clone(&code);
        let answer = move |_: http::Request<Body>| {
            let code = answered.load(Ordering::Relaxed);
            let body = Body::from(json!({"status": "Failure", "code": code}).to_string().into_bytes());
            async move { Ok::<_, Infallible>(http::Response::builder().status(code).body(body).unwrap()) }
        };
        let client = Client::new(tower::service_fn(answer), "default");
        let (http, evictor) = (Http::for_command(client).with_patience(Duration::ZERO), Evictor::default());
        let is_allowed = async |kind: &str, uid: &str, removal| {
            let owner = Some(PodOwner { kind: kind.to_owned(), uid: uid.to_owned(), ..PodOwner::default() });
            let pod = Pod { owner, ready_since: Some(Time(1)), ..Pod::default() };
            evictor.remove(&http, "set", vec![(pod, removal)]).await.unwrap()[0].1.is_ok()
        };
        for (kind, uid) in [("ReplicaSet", "web"), ("ReplicaSet", "api"), ("StatefulSet", "db")] {
            assert!(is_allowed(kind, uid, Removal::Evict).await);
        }

        code.store(429, Ordering::Relaxed);
        assert!(is_allowed("ReplicaSet", "web", Removal::Probe).await);
        assert!(!is_allowed("ReplicaSet", "other", Removal::Probe).await);
        assert!(!is_allowed("StatefulSet", "db", Removal::Probe).await);
        assert!(!is_allowed("ReplicaSet", "web", Removal::DryRun).await);
        assert!(!is_allowed("ReplicaSet", "web", Removal::Probe).await, "a refusal ends the grant");

        tokio::time::sleep(GRANT_LASTS / 2).await;
        assert!(is_allowed("ReplicaSet", "api", Removal::Probe).await);
        tokio::time::sleep(GRANT_LASTS / 2).await;
        assert!(!is_allowed("ReplicaSet", "api", Removal::Probe).await, "a probe does not renew the grant");
    }
}
