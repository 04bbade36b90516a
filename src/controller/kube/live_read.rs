//! Reads objects from the API server into the cache, when a decision cannot rely on the watches.

use futures::{StreamExt, TryStreamExt, stream};
use serde::de::IgnoredAny;

use super::{
    cache::{Cache, PARALLEL_REQUESTS},
    http::ApiError,
    read,
};
use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        node::Node,
        object::{Key, Meta, Object, Wire},
    },
    plan::{
        launch::record::{self, Record},
        live_read::LiveRead,
        pool::has_unseen_mark,
    },
};

impl Cache {
    pub async fn read_live(&self, read: &LiveRead) -> Result<(), ApiError> {
        match read {
            LiveRead::Deployment(key) => self.refresh::<MachineDeployment>(key).await,
            LiveRead::Set(key) => self.refresh::<MachineSet>(key).await,
            LiveRead::Node(key) => self.refresh::<Node>(key).await,
            LiveRead::Machines(keys) => self.refresh_machines(keys.clone()).await,
            LiveRead::MarkedMachines { namespace, selector } => {
                let keys = self.machines_with_unseen_marks(namespace, selector).await?;
                self.refresh_machines(keys).await
            }
            LiveRead::AllLaunches => {
                // A launch leaves its record only after its Machines are bound, so in this order none can be missed.
                self.refresh_all::<Record>(Some(record::ROLE)).await?;
                self.refresh_all::<Machine>(None).await
            }
            LiveRead::AllNodes => self.refresh_all::<Node>(None).await,
        }
    }

    pub(super) async fn refresh_machines(&self, keys: Vec<Key>) -> Result<(), ApiError> {
        let reads = stream::iter(keys).map(|key| async move { self.refresh::<Machine>(&key).await });
        reads.buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    /// Decodes only each Machine's metadata, so that a large pool takes little memory.
    async fn machines_with_unseen_marks(&self, namespace: &str, selector: &str) -> Result<Vec<Key>, ApiError> {
        let key_if_unseen = |wire: Wire<IgnoredAny, IgnoredAny>| {
            let live = Meta::from(wire.metadata);
            self.read(|snapshot| has_unseen_mark(snapshot, &live)).then_some(live.key)
        };
        let listed =
            read::list_by(&self.http, Machine::KIND, namespace, ("labelSelector", selector), key_if_unseen).await?;
        Ok(listed.into_iter().flatten().collect())
    }
}
