//! Instances that drover launched for this cluster and that no Machine claims.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Context, instance::Instance, live_read::LiveRead, request::owner_tag, snapshot::Snapshot, spares::has_any,
};
use crate::api::{instance_spec::AccountSpec, names::tag};

/// The limit is low so that a mistake, such as a restore that is still running, costs few instances before an admin
/// sees it.
pub const MOST_PER_PASS: usize = 3;

/// Before an orphan is terminated, the decision is made again after these reads, in case the cache lacks its owner.
pub const LIVE_READS: [LiveRead; 2] = [LiveRead::AllLaunches, LiveRead::AllNodes];

/// An instance counts as an orphan only when two passes in a row find it unclaimed. A single pass may see it after its
/// launch and before it is bound to its Machine.
#[derive(Default)]
pub struct Suspects {
    earlier: BTreeSet<String>,
    current: BTreeSet<String>,
}

impl Suspects {
    pub fn begin_pass(&mut self) {
        self.earlier = std::mem::take(&mut self.current);
    }

    /// Notes an unclaimed instance, and returns whether the previous pass saw it too. It returns true only once in a
    /// pass, even if two accounts list the instance.
    pub fn confirm(&mut self, id: &str) -> bool {
        self.current.insert(id.to_owned()) && self.earlier.contains(id)
    }

    pub fn include(&self, id: &str) -> bool {
        self.current.contains(id)
    }
}

/// The accounts in which a launch can happen. A pool that has no Machine at the moment may still have left an instance
/// there. A deployment's old sets do not count, because the admin may have revoked their keys.
pub fn accounts_to_search(snapshot: &Snapshot) -> Vec<AccountSpec> {
    let lone_sets = snapshot.lone_sets().map(|set| &set.spec);
    let templates = snapshot.deployments.all().map(|it| &it.spec).chain(lone_sets).map(|pool| &pool.template.spec);
    let waiting = snapshot.machines.all().filter(|machine| machine.awaits_launch()).map(|machine| &machine.spec);
    let mut accounts = Vec::new();
    for spec in templates.chain(waiting).filter(|spec| spec.problems.0.is_empty()) {
        if !accounts.contains(&spec.provider.account) {
            accounts.push(spec.provider.account.clone());
        }
    }
    accounts
}

pub fn find(snapshot: &Snapshot, candidates: Vec<Arc<Instance>>, cluster_uid: &str) -> Vec<Arc<Instance>> {
    // A record that cannot be read may hold any launch.
    if candidates.is_empty() || snapshot.records.all().any(|record| record.unreadable.is_some()) {
        return Vec::new();
    }
    let launches = || snapshot.records.all().flat_map(|record| &record.launches);
    let open: BTreeSet<_> = launches().map(|launch| launch.client_token.as_str()).collect();
    let starting: BTreeSet<_> = launches().flat_map(|launch| &launch.spares).map(|spare| &spare.id).collect();
    // A set with spares terminates those that it does not want.
    let warm: BTreeSet<_> =
        snapshot.sets.all().filter(|set| has_any(set)).map(|set| owner_tag(&set.meta.key)).collect();
    // A Machine that has another instance will never claim this one. A restore of etcd can cause that.
    let unbound = snapshot.machines.all().filter(|machine| machine.instance_id().is_none());
    let machine_uids: BTreeSet<_> = unbound.map(|machine| machine.meta.uid.as_str()).collect();
    let is_orphan = |instance: &Arc<Instance>| {
        instance.cluster_uid() == Some(cluster_uid)
            && !instance.state.is_ending()
            && !open.contains(instance.client_token.as_str())
            && !starting.contains(&instance.id)
            && !instance.tag(tag::WARM).is_some_and(|set| warm.contains(set))
            && snapshot.machines_with_instance(&instance.id).next().is_none()
            && !instance.tag(tag::MACHINE_UID).is_some_and(|uid| machine_uids.contains(uid))
    };
    candidates.into_iter().filter(is_orphan).collect()
}

/// Those of `orphans` that may be terminated in this pass.
pub fn to_terminate(
    snapshot: &Snapshot,
    orphans: &[Arc<Instance>],
    min_age: Duration,
    context: &Context,
) -> Vec<String> {
    let may_go = |instance: &&Arc<Instance>| {
        let has_node = snapshot.nodes_with_instance(&instance.id).next().is_some();
        let is_abandoned = instance.tag(tag::ABANDONED) == Some("true");
        !has_node && !is_abandoned && context.now >= instance.launched_at.max(context.watching_since) + min_age
    };
    orphans.iter().filter(may_go).take(MOST_PER_PASS).map(|instance| instance.id.clone()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{fixtures::decode, time::Time};

    #[test]
    fn an_abandoned_instance_is_left_to_the_admin() {
        let context = Context {
            now: Time(1000),
            watching_since: Time(0),
            server: "1.34.0".parse().unwrap(),
            cluster_uid: "cluster".into(),
            join_timeout: None,
            drain_timeout: None,
            health_gate: None,
            node_defaults: Default::default(),
        };
        let lost = Instance { id: "i-1".to_owned(), ..Instance::default() };
        let tags = [(tag::ABANDONED.into(), "true".into())].into();
        let orphans = [lost, Instance { id: "i-2".to_owned(), tags, ..Instance::default() }].map(Arc::new);
        assert_eq!(to_terminate(&Snapshot::default(), &orphans, Duration::ZERO, &context), ["i-1"]);
    }

    #[test]
    fn the_uid_of_a_machine_protects_an_instance_only_until_that_machine_has_another() {
        let tags = [(tag::CLUSTER_UID, "cluster"), (tag::MACHINE_UID, "one")].map(|(k, v)| (k.into(), v.into()));
        let instance = Arc::new(Instance { id: "i-1".to_owned(), tags: tags.into(), ..Instance::default() });
        for (spec, orphans) in [(json!({}), 0), (json!({"providerID": "aws:///eu-central-1a/i-2"}), 1)] {
            let mut snapshot = Snapshot::default();
            snapshot.machines.replace(decode(&json!({"metadata": {"name": "one", "uid": "one"}, "spec": spec})));
            assert_eq!(find(&snapshot, vec![Arc::clone(&instance)], "cluster").len(), orphans);
        }
    }
}
