//! Shows and takes the steps of `restore` and `adopt`.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::{
    json::{key_of, text},
    output::{CAUTION, PLAIN, confirm, say, say_list},
};
use crate::{
    api::{
        crd,
        object::{Key, Kind},
    },
    kube::admin::Admin,
    plan::takeover::{Effect, Plan},
};

#[derive(clap::Args)]
pub struct Consent {
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before making the changes
    #[arg(short, long)]
    pub yes: bool,
}

impl Consent {
    /// Shows the plan, and returns whether to carry it out. `nothing` is said of a plan without steps.
    pub fn is_given_for<E>(&self, plan: &Plan<E>, nothing: &str) -> anyhow::Result<bool> {
        say_list("Steps:", PLAIN, plan.steps.iter().map(|step| &step.description));
        say_list("Note:", CAUTION, &plan.notes);
        if plan.steps.is_empty() {
            say(nothing);
        } else if self.dry_run {
            say("This was a dry run: nothing was changed.");
        } else if !self.yes {
            confirm("Go ahead?")?;
        }
        Ok(!plan.steps.is_empty() && !self.dry_run)
    }
}

/// Takes the steps in order, up to the first that fails.
pub async fn carry_out<E>(plan: Plan<E>, mut take: impl AsyncFnMut(E) -> anyhow::Result<()>) -> anyhow::Result<()> {
    for step in plan.steps {
        let explain = |error| anyhow!("cannot {}: {error:#}; run the same command again to continue", step.description);
        take(step.effect).await.map_err(explain)?;
    }
    Ok(())
}

pub struct Writer<'a> {
    admin: &'a Admin,
    /// The UIDs that have been read of owners which did not exist when the plan was made.
    uids: BTreeMap<(&'static str, Key), Value>,
}

impl<'a> Writer<'a> {
    pub fn new(admin: &'a Admin) -> Self {
        Self { admin, uids: BTreeMap::new() }
    }

    pub async fn write(&mut self, effect: Effect) -> anyhow::Result<()> {
        match effect {
            Effect::Create(kind, object) => self.create(kind, object).await,
            Effect::Patch(kind, key, patch) => Ok(self.admin.patch(kind, &key, &patch).await?),
            Effect::Delete(kind, key) => self.admin.delete(kind, &key, false).await.map(drop),
        }
    }

    async fn create(&mut self, kind: Kind, mut object: Value) -> anyhow::Result<()> {
        let key = key_of(&object);
        if let Some(owner) = object.pointer_mut("/metadata/ownerReferences/0").filter(|owner| owner["uid"] == "") {
            let owner_kind = crd::KINDS.into_iter().find(|it| owner["kind"] == it.name).context("unknown owner")?;
            let owner_id = (owner_kind.name, Key::new(&key.namespace, text(&owner["name"])));
            if !self.uids.contains_key(&owner_id) {
                let mut found =
                    self.admin.find(owner_kind, &owner_id.1).await?.context("its owner has been deleted")?;
                self.uids.insert(owner_id.clone(), found["metadata"]["uid"].take());
            }
            owner["uid"] = self.uids[&owner_id].clone();
        }
        Ok(self.admin.put(kind, &key, None, &object, false).await.map(drop)?)
    }
}
