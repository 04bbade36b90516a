//! The latest survey of each pool that needs one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Shared;
use crate::{
    api::{reason::Reason, status::Cause},
    kube::{
        answers::bound_volumes,
        http::ApiError,
        survey::{self, KnownWorkloads},
    },
    plan::{
        gate::survey::{Survey, SurveyRequest},
        wake::Task,
    },
};

/// A pool that only waits spends no more than one part in this many of its time on surveys.
const REST_PER_SURVEY: u32 = 5;
/// A survey on which a node is chosen reads the volumes anew in any case.
const VOLUMES_FRESH_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Surveys(Mutex<BTreeMap<Task, Arc<Latest>>>);

pub struct Latest {
    pub survey: Result<Survey, Cause>,
    made_at: Instant,
    volumes_read_at: Instant,
    took: Duration,
    workloads: KnownWorkloads,
}

impl Latest {
    /// How long it still serves the request.
    pub fn time_left(&self, request: &SurveyRequest) -> Duration {
        let lacks_workloads = self.survey.as_ref().is_ok_and(|it| request.follows_workloads && !it.follows_workloads);
        match request.max_age.is_zero() || lacks_workloads {
            true => Duration::ZERO,
            false => request.max_age.max(self.took * REST_PER_SURVEY).saturating_sub(self.made_at.elapsed()),
        }
    }
}

impl Surveys {
    pub fn latest(&self, pool: &Task) -> Option<Arc<Latest>> {
        self.0.lock().get(pool).cloned()
    }

    pub fn forget(&self, pool: &Task) {
        self.0.lock().remove(pool);
    }

    /// A failure is a result too, because the pool must go on with all that needs no survey. The former survey is dropped
    /// first, so that a large pool's pods are in memory only once.
    pub async fn make(&self, shared: &Shared, pool: &Task, request: &SurveyRequest) -> Arc<Latest> {
        let (http, made_at) = (&shared.cache.http, Instant::now());
        let latest = self.0.lock().remove(pool);
        let mut workloads = latest.as_ref().map(|latest| latest.workloads.clone()).unwrap_or_default();
        let recent_volumes = latest
            .and_then(|latest| Some((latest.volumes_read_at, Arc::clone(&latest.survey.as_ref().ok()?.volumes))))
            .filter(|(read_at, _)| !request.max_age.is_zero() && read_at.elapsed() < VOLUMES_FRESH_FOR);
        let volumes_read_at = recent_volumes.as_ref().map_or(made_at, |(read_at, _)| *read_at);
        let cluster_nodes = shared.cache.read(|snapshot| snapshot.nodes.all().count());
        let read = async {
            let volumes = match recent_volumes.clone() {
                Some((_, volumes)) => volumes,
                None => bound_volumes(http).await?,
            };
            survey::read(http, request, cluster_nodes, &mut workloads, volumes).await
        };
        let explain = |error: ApiError| {
            let passing =
                || Cause::new(Reason::WaitingForWorkloads, format!("cannot read the pool's pods and volumes: {error}"));
            error.persistent_cause().unwrap_or_else(passing)
        };
        let survey = read.await.map_err(explain);
        let latest = Arc::new(Latest { survey, made_at, volumes_read_at, took: made_at.elapsed(), workloads });
        self.0.lock().insert(pool.clone(), Arc::clone(&latest));
        latest
    }
}
