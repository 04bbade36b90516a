//! What a change does to a pool's list price, and the instance types that its requirements allow.

use std::sync::Arc;

use serde::Serialize;

use super::Preview;
use crate::{
    api::{
        deployment::MachineDeployment, joining::Joining, machine::Machine, names::annotation, reason::Reason,
        status::Cause,
    },
    aws::{Ec2, lookups::LaunchConfigQuery},
    commands::{
        output::short_aws_text,
        pool_accounts::{PoolAccounts, dollars, monthly, to_cents},
    },
    kube::http::Http,
    plan::{
        cost::{self, Cost, PricedNode},
        counted,
        launch_config::{ResolvedLaunchConfig, cluster_ids},
        placement::preview::resized,
        saved_lookups::SavedLookups,
        snapshot::Snapshot,
    },
    process::now,
};

/// The admin's credentials may be for another account, so only what holds in every account is an error.
const CERTAIN: [Reason; 3] = [Reason::InstanceTypeNotFound, Reason::ArchitectureMismatch, Reason::InvalidSpec];

impl Preview {
    /// Also lists the instance types, which the same look-ups find.
    pub(super) async fn add_cost(
        &mut self,
        http: &Http,
        accounts: &PoolAccounts,
        snapshot: &Snapshot,
        wanted: &MachineDeployment,
        joining: &Joining,
    ) {
        let latest = snapshot.latest_set_of(wanted);
        let saved = latest.map(|set| SavedLookups::of(&set.meta)).unwrap_or_default();
        let is_same = latest.is_some_and(|set| set.spec.template.means_the_same_as(&wanted.spec.template));
        let next_saved = if is_same { saved.clone() } else { saved.clone().for_successor() };
        let estimate = async |side: Side<'_>| {
            let work = async |ec2: &Ec2| match side.look_up(ec2, joining).await {
                Ok(config) => Ok((side.estimate(ec2, &config).await, Ok(config.market.instance_types))),
                Err(cause) => Ok((Err(cause.message.clone()), Err(cause))),
            };
            let found = accounts.with(http, &side.pool.spec.template.spec.provider.account, work).await;
            found.unwrap_or_else(|why| (Err(why), Ok(Vec::new())))
        };
        let machines: Vec<_> =
            snapshot.machines_of(wanted).filter(|machine| !machine.is_deleting_or_retired()).cloned().collect();
        let before = match snapshot.deployments.get(&self.key) {
            Some(pool) => estimate(Side { pool, machines: &machines, saved }).await.0,
            None => Ok(Estimate::default()),
        };
        let (after, types) = estimate(Side { pool: wanted, machines: &self.forecast.kept, saved: next_saved }).await;
        match types {
            Err(cause) if CERTAIN.contains(&cause.reason) => _ = self.blocked_by.get_or_insert(cause.message),
            types => {
                let has_requirements = wanted.spec.template.spec.provider.instance.requirements.is_some();
                self.instance_types = types.ok().filter(|_| has_requirements).unwrap_or_default();
                self.cost = Some(PriceChange::between(before, after));
            }
        }
    }
}

/// A pool, before or after the change.
struct Side<'a> {
    pool: &'a MachineDeployment,
    /// Those of today's Machines that it has.
    machines: &'a [Arc<Machine>],
    saved: SavedLookups,
}

/// The amounts are US dollars a month.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Estimate {
    pub total: f64,
    /// For an autoscaled pool, at its least and its greatest size, if both are known.
    pub range: Option<[Point; 2]>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Point {
    nodes: usize,
    total: f64,
}

impl Side<'_> {
    /// Finds the subnets and the instance types, as a launch would.
    async fn look_up(&self, ec2: &Ec2, joining: &Joining) -> Result<ResolvedLaunchConfig, Cause> {
        let provider = &self.pool.spec.template.spec.provider;
        let spec = &provider.instance;
        // Only the controller has its --cluster-id, and named subnets do not depend on it.
        let needs_id = spec.subnets.is_empty() && spec.subnet_selector.is_none() && self.saved.subnet.is_none();
        let cluster_id_flag = (!needs_id && cluster_ids(&spec.tags).next().is_none()).then_some("");
        let query = LaunchConfigQuery {
            provider,
            kubelet: self.pool.spec.template.spec.kubelet.as_ref(),
            joining,
            cluster_id_flag,
            saved: &self.saved,
            workers: &[],
        };
        let mut config = ResolvedLaunchConfig::default();
        ec2.find_subnets(&query, &mut config).await?;
        ec2.find_types(&query, &mut config).await?;
        if spec.image.is_some() || !joining.installs_software() {
            let fault = ec2.find_image(&query, &mut config).await.err();
            fault.filter(|cause| CERTAIN.contains(&cause.reason)).map_or(Ok(()), Err)?;
        }
        config.market.prices = ec2.prices(&Ec2::prices_to_choose_by(spec, &config)).await;
        config.subnets.retain(|subnet| !self.pool.spec.policy.evacuates(&subnet.zone));
        Ok(config)
    }

    async fn estimate(&self, ec2: &Ec2, config: &ResolvedLaunchConfig) -> Result<Estimate, String> {
        let at = async |size: usize| {
            let existing = self.machines.iter().filter_map(|machine| PricedNode::of(machine)).collect();
            let nodes =
                resized(existing, size, &self.pool.spec.template.spec, (&config.subnets, &config.market), now())?;
            let total = Cost::of(&nodes, &ec2.prices(&cost::items(&nodes)).await).total()?;
            Ok::<_, String>(Point { nodes: size, total: monthly(total) })
        };
        let bound = |key| self.pool.meta.annotation(key)?.parse::<u16>().ok().map(usize::from);
        let bounds = bound(annotation::AUTOSCALER_MIN_SIZE).zip(bound(annotation::AUTOSCALER_MAX_SIZE));
        let unstated = || Some(self.machines.len()).filter(|count| *count > 0).or(bounds.map(|it| it.0)).unwrap_or(1);
        let size = self.pool.spec.replicas.and_then(|count| count.try_into().ok()).unwrap_or_else(unstated);
        let range = match bounds {
            Some((least, most)) => at(least).await.ok().zip(at(most).await.ok()).map(Into::into),
            None => None,
        };
        Ok(Estimate { total: at(size).await?.total, range })
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum PriceChange {
    Known { difference: f64, before: Estimate, after: Estimate },
    Unknown { unknown: String },
}

impl PriceChange {
    fn between(before: Result<Estimate, String>, after: Result<Estimate, String>) -> Self {
        match after.and_then(|after| Ok((before?, after))) {
            Ok((before, after)) => Self::Known { difference: to_cents(after.total - before.total), before, after },
            Err(why) => Self::Unknown { unknown: short_aws_text(&why).to_owned() },
        }
    }

    pub fn difference(&self) -> Option<f64> {
        if let Self::Known { difference, .. } = self { Some(*difference) } else { None }
    }

    pub fn lines(&self) -> Vec<String> {
        let (difference, before, after) = match self {
            Self::Known { difference, before, after } => (difference, before, after),
            Self::Unknown { unknown } => return vec![format!("Cost: unknown ({unknown})")],
        };
        let mut lines =
            vec![format!("Cost: {} a month at list prices, for {} in all.", signed(*difference), dollars(after.total))];
        if let Some([least, most]) = after.range {
            let sizes = format!("{} to {}", least.nodes, counted(most.nodes, "node"));
            let former =
                before.range.map(|[a, b]| format!(", instead of {} to {}", dollars(a.total), dollars(b.total)));
            let range = format!("{} to {}{}", dollars(least.total), dollars(most.total), former.unwrap_or_default());
            lines.push(format!("With {sizes}, the pool costs {range}."));
        }
        lines
    }
}

pub fn signed(amount: f64) -> String {
    format!("{}{}", if amount < 0.0 { "" } else { "+" }, dollars(amount))
}
