//! Gives up drover's ownership of a `replicas` that it has filled in as a default.
//!
//! The API server records each writer as the owner of what it wrote. An admin who later added `replicas` by server-side
//! apply would then get a conflict with drover.

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::http::{ApiError, Http, path};
use crate::api::object::{Key, Kind};

/// The API server takes this name from drover's user agent.
const MANAGER: &str = "drover";
const TRIES: usize = 5;

pub async fn disown_replicas(http: &Http, kind: Kind, key: &Key) {
    for tries_left in (0..TRIES).rev() {
        match try_to_disown(http, kind, key).await {
            Ok(()) => return,
            Err(error) if error.is_conflict() && tries_left > 0 => {}
            Err(error) => {
                let consequence = "a server-side apply that sets replicas needs --force-conflicts once";
                return tracing::warn!(object = %key, %error, "cannot edit managedFields, so {consequence}");
            }
        }
    }
}

async fn try_to_disown(http: &Http, kind: Kind, key: &Key) -> Result<(), ApiError> {
    let Some(mut object) = http.find::<Value>(kind, key).await? else { return Ok(()) };
    let Some(Value::Array(entries)) = object.pointer_mut("/metadata/managedFields") else { return Ok(()) };
    let own = entries.iter_mut().filter(|entry| entry["manager"] == MANAGER);
    let mut specs = own.filter_map(|entry| entry.pointer_mut("/fieldsV1/f:spec")?.as_object_mut());
    if specs.any(|spec| spec.remove("f:replicas").is_some()) {
        let metadata = &object["metadata"];
        let patch = json!({ "metadata": {
            "resourceVersion": metadata["resourceVersion"], "managedFields": metadata["managedFields"],
        } });
        http.write::<IgnoredAny>(Method::PATCH, kind, &path(kind, key), &patch).await?;
    }
    Ok(())
}
