//! Carries out the writes that decisions ask for, and puts the results in the cache.

use futures::{StreamExt, stream};
use http::Method;
use serde_json::{Value, json};

use super::{
    cache::{Cache, PARALLEL_REQUESTS, WireOf},
    http::{ApiError, path},
    managed_fields,
};
use crate::{
    api::{
        machine::Machine,
        object::{Key, Meta, Object, merge_patch},
        reason::Reason,
    },
    plan::{
        certificates::CertificateRequest,
        snapshot::Snapshot,
        wake::Wakes,
        write::{Change, Write},
    },
};

/// How often a write is tried when it meets conflicts. A set's status is written often while the set grows, so a few
/// tries would not do.
const TRIES: u32 = 10;

impl Cache {
    pub async fn apply(&self, write: Write) -> Result<(), ApiError> {
        match write {
            Write::Deployment(change) => self.make(change).await,
            Write::Set(change) => self.make(change).await,
            Write::Machine(change) => {
                let key = change.subject().meta.key.clone();
                let outcome = self.make(change).await;
                if outcome.as_ref().is_err_and(ApiError::is_unconfirmed) {
                    self.unconfirmed_writes.lock().insert(key);
                }
                outcome
            }
            Write::Node(change) => self.make(change).await,
            Write::Record(change) => self.make(change).await,
            Write::Token(change) => self.make(change).await,
        }
    }

    /// Makes the write that `decide` asks for, and asks again after a conflict. Returns whether a write was made.
    pub async fn apply_current(&self, decide: impl Fn(&Snapshot) -> Option<Write>) -> Result<bool, ApiError> {
        let mut tries_left = TRIES;
        while let Some(write) = self.read(&decide) {
            tries_left -= 1;
            match self.apply(write).await {
                Err(error) if error.is_conflict() && tries_left > 0 => {}
                outcome => return outcome.map(|()| true),
            }
        }
        Ok(false)
    }

    /// Makes the writes concurrently, and starts no more after a failure other than a conflict.
    pub async fn apply_all(&self, writes: Vec<Write>) -> Result<(), ApiError> {
        let failure = parking_lot::Mutex::new(None::<ApiError>);
        let is_healthy = || failure.lock().as_ref().is_none_or(ApiError::is_conflict);
        let attempt = |write| async {
            if is_healthy()
                && let Err(error) = self.apply(write).await
                && is_healthy()
            {
                *failure.lock() = Some(error);
            }
        };
        stream::iter(writes).for_each_concurrent(PARALLEL_REQUESTS, attempt).await;
        failure.into_inner().map_or(Ok(()), Err)
    }

    async fn make<K: Wakes>(&self, change: Change<K>) -> Result<(), ApiError> {
        let key = change.subject().meta().key.clone();
        let outcome = match &change {
            Change::Create(object) => self.create::<K>(object).await,
            Change::Update { before, after } => self.update::<K>(before, after).await,
            Change::Delete(object) => self.delete::<K>(object.meta(), false).await,
            Change::DeleteIfUnchanged(object) => self.delete::<K>(object.meta(), true).await,
        };
        // The watch has often brought the other party's write by now.
        let has_caught_up = || match &change {
            Change::Update { before, .. } => {
                self.get::<K>(&key).is_some_and(|it| it.meta().version.0 > before.meta().version.0)
            }
            _ => false,
        };
        if outcome.as_ref().is_err_and(ApiError::is_conflict) && !has_caught_up() {
            self.refresh::<K>(&key).await?;
        }
        outcome
    }

    async fn create<K: Wakes>(&self, object: &K) -> Result<(), ApiError> {
        let collection = path(K::KIND, &Key::new(&object.meta().key.namespace, ""));
        self.observe_reply::<K>(self.http.write(Method::POST, K::KIND, &collection, &object.document()).await?);
        Ok(())
    }

    async fn update<K: Wakes>(&self, before: &K, after: &K) -> Result<(), ApiError> {
        let (old, new) = (before.stored_document(), after.document());
        let Some(Value::Object(mut patch)) = merge_patch(&old, &new) else { return Ok(()) };
        let fills_in_replicas = old["spec"]["replicas"].is_null() && !new["spec"]["replicas"].is_null();
        drop((old, new));
        let meta = before.meta();
        let status = K::HAS_STATUS_SUBRESOURCE.then(|| patch.remove("status")).flatten();
        let parts = [
            ("", (!patch.is_empty()).then_some(Value::Object(patch))),
            ("/status", status.map(|it| json!({ "status": it }))),
        ];

        let mut version = meta.version.0.to_string();
        for (subresource, patch) in parts {
            let Some(mut patch) = patch else { continue };
            patch["metadata"]["resourceVersion"] = version.into();
            let target = path(K::KIND, &meta.key) + subresource;
            let reply: WireOf<K> = self.http.write(Method::PATCH, K::KIND, &target, &patch).await?;
            version = reply.metadata.resource_version.clone().unwrap_or_default();
            // Removing the last finalizer deletes the object, and the reply does not show that.
            if K::KIND.name == Machine::KIND.name && meta.deleted.is_some() && after.meta().finalizers.is_empty() {
                self.forget::<K>(&meta.key, &meta.uid);
            } else {
                self.observe_reply::<K>(reply);
            }
        }
        if fills_in_replicas {
            Box::pin(managed_fields::disown_replicas(&self.http, K::KIND, &meta.key)).await;
        }
        Ok(())
    }

    async fn delete<K: Wakes>(&self, meta: &Meta, only_if_unchanged: bool) -> Result<(), ApiError> {
        let version = only_if_unchanged.then(|| meta.version.0.to_string());
        let options = json!({ "preconditions": { "uid": meta.uid, "resourceVersion": version } });
        // The reply is the object if it stays for now, and otherwise a Status.
        let reply =
            match self.http.write::<WireOf<K>>(Method::DELETE, K::KIND, &path(K::KIND, &meta.key), &options).await {
                Err(error) if error.code() == Some(404) && !only_if_unchanged => None,
                reply => Some(reply?),
            };
        match reply.filter(|wire| wire.metadata.finalizers.as_ref().is_some_and(|names| !names.is_empty())) {
            Some(wire) => self.observe::<K>(wire),
            None => self.forget::<K>(&meta.key, &meta.uid),
        }
        Ok(())
    }

    /// `files` are encrypted. A node reads them from a condition of their own.
    pub async fn approve_or_deny(
        &self,
        request: &CertificateRequest,
        approve: bool,
        why: &str,
        files: Option<String>,
    ) -> Result<(), ApiError> {
        let (kind, reason) =
            if approve { ("Approved", Reason::DroverApproved) } else { ("Denied", Reason::DroverDenied) };
        let condition =
            |kind, message: &str| json!({ "type": kind, "status": "True", "reason": reason, "message": message });
        let mut conditions = vec![condition(kind, why)];
        conditions.extend(files.map(|files| condition("WithheldFiles", &files)));
        // The version ties the verdict to the request that was read, not to a later one with its name.
        let patch = json!({
            "metadata": { "resourceVersion": request.meta.version.0.to_string() },
            "status": { "conditions": conditions },
        });
        let target = path(CertificateRequest::KIND, &request.meta.key) + "/approval";
        self.observe::<CertificateRequest>(
            self.http.write(Method::PATCH, CertificateRequest::KIND, &target, &patch).await?,
        );
        Ok(())
    }
}
