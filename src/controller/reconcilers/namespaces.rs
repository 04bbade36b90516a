//! Which of the namespaces in `--watch-namespace` drover may read.
//!
//! Deleting a namespace also deletes drover's RoleBinding there. The pools of the other namespaces must go on, so each
//! term as leader covers the namespaces that were readable when it began.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    api::crd,
    kube::{
        http::{ApiError, Http},
        read::{list_one, or_none},
    },
};

/// This is shorter than the time after which a refused watch fails the liveness probe.
const CHECK_EVERY: Duration = Duration::from_secs(10);

async fn check(http: &Http, wanted: &[String]) -> Result<Vec<String>, ApiError> {
    let mut readable = wanted.to_vec();
    for namespace in wanted {
        for kind in crd::KINDS {
            // A missing CRD is for the watches to report.
            match or_none(list_one(http, kind, namespace).await) {
                Ok(_) => {}
                Err(error) if error.code() == Some(403) => {
                    readable.retain(|name| name != namespace);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(readable)
}

/// `None` if drover watches the whole cluster.
pub async fn readable(http: &Http, wanted: &[String]) -> Option<Vec<String>> {
    if wanted.is_empty() {
        return None;
    }
    let readable = loop {
        match check(http, wanted).await {
            Ok(readable) => break readable,
            Err(error) => tracing::warn!(%error, "cannot check the namespaces of --watch-namespace"),
        }
        sleep(Duration::from_secs(2)).await;
    };
    for namespace in wanted.iter().filter(|name| !readable.contains(name)) {
        tracing::warn!(
            namespace,
            "drover may not read this namespace, and ignores its pools; bind the ClusterRole drover:pools to drover in \
             this namespace"
        );
    }
    Some(readable)
}

/// Returns when the readable namespaces are no longer those in `known`.
pub async fn change(http: &Http, wanted: &[String], known: Option<&[String]>) {
    let Some(known) = known else { return std::future::pending().await };
    loop {
        sleep(CHECK_EVERY).await;
        if check(http, wanted).await.is_ok_and(|readable| readable != known) {
            return tracing::info!("listing everything again, because the readable namespaces have changed");
        }
    }
}
