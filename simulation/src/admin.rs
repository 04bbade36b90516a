//! The admin: applies one MachineDeployment and keeps changing it.

use serde_json::{Value, json};

use crate::{
    api::{
        deployment::MachineDeployment,
        machine::Machine,
        machine_set::MachineSet,
        names::annotation,
        object::{Key, Object},
    },
    dice::Dice,
    ec2::ZONES,
    nodes::BROKEN_VERSION,
    world::World,
};

const GOOD_VERSIONS: [&str; 3] = ["1.32.0", "1.33.4", "1.34.3"];
/// maxSurge and maxUnavailable.
const STRATEGIES: [(&str, &str); 7] =
    [("1", "0"), ("1", "0"), ("0", "1"), ("2", "1"), ("50%", "0"), ("0", "30%"), ("100%", "25%")];

#[derive(Clone, Debug)]
pub struct Admin {
    pub replicas: usize,
    pub version: &'static str,
    pub strategy: (&'static str, &'static str),
    pub min_ready: u64,
    pub paused: bool,
    pub renews: bool,
    pub repairs: bool,
    pub is_deleted: bool,
    zones: usize,
    is_spot: bool,
    is_autoscaled: bool,
    /// A node label, which changes in place or by a rollout.
    pub tier: u64,
    pub in_place: bool,
}

pub fn pool_key() -> Key {
    Key::new("kube-system", "pool")
}

pub fn decode<K: Object>(manifest: Value) -> K {
    K::decode(serde_json::from_value(manifest).expect("a manifest"))
}

impl Admin {
    pub fn new(dice: &mut Dice) -> Self {
        Self {
            replicas: 1 + dice.below(5),
            version: GOOD_VERSIONS[0],
            strategy: dice.one_of(&STRATEGIES),
            min_ready: dice.one_of(&[0, 0, 20]),
            paused: false,
            renews: dice.percent(10),
            repairs: dice.percent(30),
            is_deleted: false,
            zones: dice.one_of(&[1, 3]),
            is_spot: dice.percent(30),
            is_autoscaled: dice.percent(20),
            tier: 0,
            in_place: dice.percent(30),
        }
    }

    fn machine_spec(&self) -> Value {
        let subnets: Vec<_> = ZONES[..self.zones].iter().map(|zone| format!("subnet-{zone}")).collect();
        let instance = json!({"region": "eu-central-1", "instanceType": "t3.large", "subnetIds": subnets, "isSpotInstance": self.is_spot});
        json!({
            "metadata": {"labels": {"tier": self.tier.to_string()}},
            "versions": {"kubelet": self.version},
            "providerSpec": {"value": {"cloudProvider": "aws", "operatingSystem": "ubuntu", "cloudProviderSpec": instance}},
        })
    }

    fn deployment(&self) -> MachineDeployment {
        let amount = |text: &str| text.parse::<u32>().map_or_else(|_| json!(text), |count| json!(count));
        let annotations = json!({
            annotation::MAX_AGE: if self.renews { "8m" } else { "" },
            annotation::REPAIR_AFTER: if self.repairs { "1m" } else { "" },
            annotation::IN_PLACE: self.in_place.to_string(),
            annotation::AUTOSCALER_MAX_SIZE: if self.is_autoscaled { "9" } else { "" },
        });
        let deployment: MachineDeployment = decode(json!({
            "metadata": {"namespace": "kube-system", "name": "pool", "annotations": annotations},
            "spec": {
                "replicas": self.replicas,
                "paused": self.paused,
                "minReadySeconds": self.min_ready,
                "strategy": {"rollingUpdate": {"maxSurge": amount(self.strategy.0), "maxUnavailable": amount(self.strategy.1)}},
                "selector": {"matchLabels": {"pool": "pool"}},
                "template": {"metadata": {"labels": {"pool": "pool"}}, "spec": self.machine_spec()},
            },
        }));
        assert!(deployment.spec.problems.0.is_empty(), "{}", deployment.spec.problems);
        deployment
    }
}

impl World {
    pub fn apply_pool(&mut self) {
        let Admin { replicas, version, strategy, paused, tier, .. } = self.admin;
        self.log(
            "admin applies",
            format!("replicas {replicas}, {version}, tier {tier}, bounds {strategy:?}, paused {paused}"),
        );
        let mut wanted = self.admin.deployment();
        if let Some(stored) = self.cluster.get::<MachineDeployment>(&pool_key()) {
            let annotations = std::mem::replace(&mut wanted.meta, stored.meta.clone()).annotations;
            wanted.meta.annotations.extend(annotations);
            wanted.meta.generation += 1;
            wanted.status = stored.status.clone();
        }
        self.ledger.wishes.push(self.admin.clone());
        self.cluster.put(wanted, self.now);
    }

    pub fn apply_lone_objects(&mut self) {
        let (metadata, spec) = (json!({"namespace": "kube-system", "name": "lone"}), self.admin.machine_spec());
        let template = json!({"metadata": {"labels": {"set": "lone"}}, "spec": spec});
        let set = json!({"replicas": 2, "selector": {"matchLabels": {"set": "lone"}}, "template": template});
        self.cluster.put(decode::<MachineSet>(json!({"metadata": metadata, "spec": set})), self.now);
        self.cluster.put(decode::<Machine>(json!({"metadata": metadata, "spec": spec})), self.now);
    }

    pub fn admin_acts(&mut self) {
        if self.admin.is_deleted || self.is_api_away() {
            return;
        }
        let machine = self.dice.pick(self.cluster.objects.machines.all().filter(|it| !it.is_leaving())).cloned();
        let (admin, dice, now) = (&mut self.admin, &mut self.dice, self.now);
        match (dice.below(100), machine) {
            (0..30, _) => admin.version = dice.one_of(&GOOD_VERSIONS),
            (30..37, _) => admin.version = BROKEN_VERSION,
            (37..60, _) => admin.replicas = dice.below(7),
            (60..68, _) => admin.paused = !admin.paused,
            (68..73, _) => admin.strategy = dice.one_of(&STRATEGIES),
            (73..79, _) => admin.tier = dice.up_to(2),
            (79..86, Some(machine)) if admin.replicas > 0 && machine.meta.labels.contains_key("pool") => {
                admin.replicas -= 1;
                self.log("admin marks", machine.meta.name());
                self.cluster.edit(&machine.meta.key, now, |it: &mut Machine| {
                    it.meta.annotate(annotation::DELETE_MACHINE, "yes")
                });
            }
            (86..94, Some(machine)) => {
                self.log("admin deletes", machine.meta.name());
                self.cluster.delete::<Machine>(&machine.meta.key, now);
                return self.ledger.excuse(&machine);
            }
            (94..98, Some(machine)) => {
                let mark = dice.one_of(&[annotation::REPLACE, annotation::INTERRUPTED]);
                self.log("doomed", format!("{} by {mark}", machine.meta.name()));
                self.cluster.edit(&machine.meta.key, now, |it: &mut Machine| it.meta.annotate(mark, "yes"));
                return self.ledger.excuse(&machine);
            }
            (98.., _) => {
                admin.is_deleted = true;
                self.log("admin deletes the pool", "");
                // kubectl deletes in the background, which drops the foreground finalizer.
                let delete =
                    |it: &mut MachineDeployment| (it.meta.deleted, it.meta.finalizers) = (Some(now), Vec::new());
                self.cluster.edit(&pool_key(), now, delete);
                return;
            }
            _ => return,
        }
        self.apply_pool();
    }

    /// Leaves a spec that can be reached, and no mark that the autoscaler would still have acted on.
    pub fn admin_settles(&mut self) {
        let marked =
            self.cluster.objects.machines.all().filter(|it| it.meta.annotation(annotation::DELETE_MACHINE).is_some());
        for key in marked.map(|machine| machine.meta.key.clone()).collect::<Vec<_>>() {
            self.cluster
                .edit(&key, self.now, |it: &mut Machine| _ = it.meta.annotations.remove(annotation::DELETE_MACHINE));
        }
        if !self.admin.is_deleted {
            (self.admin.paused, self.admin.renews) = (false, false);
            if self.admin.version == BROKEN_VERSION {
                self.admin.version = self.dice.one_of(&GOOD_VERSIONS);
            }
            self.apply_pool();
        }
    }
}
