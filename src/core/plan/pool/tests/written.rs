//! Edits of the values that need no rollout.

use super::*;

fn cloud(fields: Value) -> Value {
    json!({"spec": {"template": {"spec": {"providerSpec": {"value": {"cloudProviderSpec": fields}}}}}})
}

fn hop_limit(limit: Value) -> Value {
    json!({"instanceMetadataOptions": {"httpPutResponseHopLimit": limit}})
}

impl Cluster {
    fn hop_limits(&self, has_joined: bool) -> Vec<Option<i32>> {
        let machines = self.machines(|machine| machine.has_joined() == has_joined);
        let mut limits: Vec<_> = machines.iter().map(|machine| machine.spec.hop_limit()).collect();
        limits.dedup();
        limits
    }
}

#[test]
fn a_written_old_default_and_its_removal_reach_the_pending_machines_and_replace_none() {
    let mut cluster = Cluster::settled(json!({}));
    cluster.apply(json!({"spec": {"replicas": 4}}));
    for (field, value) in [
        ("assignPublicIP", json!(true)),
        ("sourceDestCheck", json!(true)),
        ("ebsVolumeEncrypted", json!(false)),
        ("diskType", json!("standard")),
        ("instanceMetadataOptions", json!({"httpPutResponseHopLimit": 3})),
    ] {
        for value in [value, Value::Null] {
            let before = cluster.pool().spec.template.clone();
            cluster.apply(cloud(json!({field: value})));
            let wanted = &cluster.pool().spec.template;
            assert!(!wanted.is_equivalent_to(&before), "{field}");
            let sets: Vec<_> = cluster.snapshot.sets.all().collect();
            assert!(sets.len() == 1 && sets[0].spec.template.is_equivalent_to(wanted), "{field}: {value}");
            let pending = cluster.machines(Machine::awaits_launch);
            assert!(pending.len() == 1 && pending[0].spec.writes_like(&wanted.spec), "{field}: {value}");
            assert_eq!(cluster.staying().len(), 4);
        }
    }
}

#[test]
fn a_hop_limit_reaches_the_running_machines_in_place() {
    let mut cluster = Cluster::settled(cloud(hop_limit(json!(2))));
    for limit in [Some(1), Some(3), None] {
        cluster.apply(cloud(hop_limit(json!(limit))));
        assert_eq!((cluster.hop_limits(true), cluster.hop_limits(false)), (vec![limit], vec![]));
        assert_eq!(cluster.progress().reason, Reason::Complete);
    }
    cluster.apply(cloud(hop_limit(json!(65))));
    assert_eq!((cluster.hop_limits(true), cluster.progress().reason), (vec![None], Reason::InvalidSpec));
}

#[test]
fn a_set_that_lags_behind_follows_the_written_values_and_keeps_its_template() {
    let mut cluster = Cluster::settled(json!({}));
    let fields = overlaid(hop_limit(json!(2)), json!({"ASSIGNPUBLICIP": true, "diskType": "gp2"}));
    cluster.apply(overlaid(cloud(fields), json!({"spec": {"paused": true, "replicas": 4}})));

    let pending = cluster.machines(Machine::awaits_launch);
    let instance = &pending[0].spec.provider.instance;
    assert_eq!((instance.written.public_ip, instance.root_volume.kind.as_str()), (Some(true), "gp3"));
    assert_eq!((cluster.hop_limits(true), cluster.hop_limits(false)), (vec![Some(2)], vec![Some(2)]));
    assert!(cluster.snapshot.sets.all().all(|set| set.spec.template.spec.hop_limit().is_none()));
}

#[test]
fn a_lowered_hop_limit_reaches_a_paused_pool() {
    let mut cluster = Cluster::settled(cloud(hop_limit(json!(3))));
    for limit in [Some(1), None] {
        cluster.apply(overlaid(cloud(hop_limit(json!(limit))), json!({"spec": {"paused": true, "replicas": 4}})));
        assert_eq!((cluster.hop_limits(true), cluster.hop_limits(false)), (vec![limit], vec![limit]));
    }
}
