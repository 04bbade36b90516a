//! Reads the cluster and EC2 for a migration's plan, and applies its steps.

use std::collections::HashMap;

use anyhow::{anyhow, bail};
use serde_json::Value;

use super::plan::{
    Effect, MigrationStep, Observation, forward,
    templates::{self, Documents},
};
use crate::{
    api::{
        builtin::{LEASE, MUTATING_WEBHOOKS},
        deployment::MachineDeployment,
        instance_spec::Identity,
        machine_set::MachineSet,
        names::{self, SYSTEM_NAMESPACE},
        object::{Key, Kind, Object},
    },
    aws::Ec2,
    commands::json::key_of,
    kube::{
        admin::Admin,
        references::{Reader, References},
    },
    plan::failure::Class,
    process::now,
};

pub struct Clients {
    pub admin: Admin,
    accounts: HashMap<Identity, Ec2>,
    /// The webhook's answers by deployment and spec. It calls EC2 several times for each, so it is asked only once.
    answers: HashMap<(Key, String), Result<Value, String>>,
}

impl Clients {
    pub fn new(admin: Admin) -> Self {
        Self { admin, accounts: HashMap::new(), answers: HashMap::new() }
    }

    async fn ec2(&mut self, identity: &Identity) -> &Ec2 {
        if !self.accounts.contains_key(identity) {
            self.accounts.insert(identity.clone(), crate::aws::connect(identity).await);
        }
        &self.accounts[identity]
    }

    /// The controllers, their pods and the Lease.
    pub async fn observe_controllers(&self) -> anyhow::Result<Observation> {
        let admin = &self.admin;
        let mut observed = Observation::default();
        observed.controllers = admin.controllers().await?;
        for deployment in observed.controllers.upstream().chain(&observed.controllers.drover) {
            observed.pods.extend(admin.pods_of(deployment).await?);
        }
        observed.lease = admin.find(LEASE, &Key::new(SYSTEM_NAMESPACE, names::LEASE)).await?.unwrap_or_default();
        observed.now = now();
        Ok(observed)
    }

    /// Everything in the cluster but the pools' documents.
    pub async fn observe(&self) -> anyhow::Result<Observation> {
        let admin = &self.admin;
        // Read the controllers before the Machines, so that the snapshot has everything that a stopped controller
        // wrote.
        let mut observed = self.observe_controllers().await?;
        observed.webhooks = admin.list(MUTATING_WEBHOOKS, "", "").await?;
        for (kind, key) in observed.controllers.sources() {
            observed.sources.extend(admin.entries(kind, &key).await?.map(|entries| ((kind, key), entries)));
        }
        observed.snapshot = admin.snapshot().await?;
        Ok(observed)
    }

    pub async fn documents(&mut self) -> anyhow::Result<Documents> {
        let mut deployments = Vec::new();
        for stored in self.undeleted(MachineDeployment::KIND).await? {
            let question = (key_of(&stored), stored["spec"].to_string());
            if !self.answers.contains_key(&question) {
                let probe = templates::probe(&stored);
                let answer = self.admin.dry_run_patch(MachineDeployment::KIND, &question.0, &probe).await;
                self.answers.insert(question.clone(), answer.map_err(|error| error.to_string()));
            }
            deployments.push((stored, self.answers[&question].clone()));
        }
        Ok(Documents { deployments, sets: self.undeleted(MachineSet::KIND).await? })
    }

    async fn undeleted(&self, kind: Kind) -> anyhow::Result<Vec<Value>> {
        let mut objects = self.admin.list(kind, "", "").await?;
        objects.retain(|object| object["metadata"]["deletionTimestamp"].is_null());
        Ok(objects)
    }

    pub async fn ask_ec2(&mut self, observed: &mut Observation) -> anyhow::Result<()> {
        let references = References::new(Reader::User);
        let mut answers: HashMap<Identity, Result<Identity, String>> = HashMap::new();
        let machines: Vec<_> = observed.snapshot.machines.all().filter(|it| !it.is_ignored()).cloned().collect();
        for machine in machines {
            let spec = &machine.spec.provider.account;
            let referenced = references.read(&self.admin.0, spec.references().cloned().collect()).await?;
            let account = match spec.resolve(&referenced) {
                Ok(mut identity) => {
                    observed.controllers.complete(&mut identity, &observed.sources);
                    if !answers.contains_key(&identity) {
                        let listed = self.ec2(&identity).await.machine_instances().await;
                        let answer = listed.map(|instances| {
                            instances.into_iter().for_each(|instance| observed.add_instance(instance));
                            identity.clone()
                        });
                        answers.insert(identity.clone(), answer.map_err(|failure| failure.cause.message));
                    }
                    answers[&identity].clone()
                }
                Err(problem) => Err(problem.to_string()),
            };
            observed.accounts.insert(machine.meta.key.clone(), account);
        }
        Ok(())
    }

    /// Copies the cluster tag of each instance from upstream to its volumes, network interface and spot request, so that
    /// drover's IAM policy reaches them.
    pub async fn tag_parts(&mut self) -> anyhow::Result<()> {
        let mut observed = self.observe().await?;
        self.ask_ec2(&mut observed).await?;
        for (identity, instance, tags) in forward::inherited_instances(&observed) {
            self.ec2(identity)
                .await
                .tag_parts(instance, &tags)
                .await
                .map_err(|failure| anyhow!(failure.cause.message))?;
        }
        Ok(())
    }

    /// Applies a step's effects. It stops at a temporary error and returns that, and the next plan has the remaining
    /// effects.
    pub async fn apply(&mut self, step: &MigrationStep) -> anyhow::Result<Option<String>> {
        for effect in &step.effects {
            let written = match effect {
                Effect::Create(kind, object) => {
                    self.admin.put(*kind, &key_of(object), None, object, false).await.map(drop)
                }
                Effect::Patch(kind, key, patch) => self.admin.patch(*kind, key, patch).await,
                Effect::Replace(kind, object) => {
                    self.admin.put(*kind, &key_of(object), Some(object), object, false).await.map(drop)
                }
                Effect::Tag(identity, id, tags) => match self.ec2(identity).await.tag_instance(id, tags).await {
                    Ok(()) => continue,
                    Err(failure) if matches!(failure.class, Class::NotFound | Class::Throttled) => {
                        return Ok(Some(failure.cause.message));
                    }
                    Err(failure) => bail!(failure.cause.message),
                },
            };
            match written {
                // The API server goes on calling a webhook for a moment after it is switched off.
                Err(error) if error.is_conflict() || error.code() == Some(500) => return Ok(Some(error.to_string())),
                other => other?,
            }
        }
        Ok(None)
    }
}
