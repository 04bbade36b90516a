//! How many nodes a plan touches, for one pool and for all of them.

use serde::Serialize;

use super::{
    Preview,
    forecast::Forecast,
    price::{PriceChange, signed},
};
use crate::commands::pool_accounts::to_cents;
use crate::plan::{counted, listed};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeChanges {
    replaced_nodes: usize,
    added_nodes: usize,
    removed_nodes: usize,
    /// Those that are changed in place.
    updated_nodes: usize,
}

impl NodeChanges {
    pub fn of(forecast: &Forecast) -> Self {
        let mut changes = Self::default();
        changes.add(forecast);
        changes
    }

    fn add(&mut self, forecast: &Forecast) {
        let replaced = forecast.launches.min(forecast.removals);
        self.replaced_nodes += replaced.saturating_sub(forecast.extra_nodes);
        self.added_nodes += forecast.launches - replaced;
        self.removed_nodes += forecast.removals - replaced;
        self.updated_nodes += forecast.updates;
    }

    /// It is empty if no node is touched.
    pub fn describe(&self) -> String {
        let parts = [
            (self.replaced_nodes, "replaces", ""),
            (self.added_nodes, "adds", ""),
            (self.removed_nodes, "removes", ""),
            (self.updated_nodes, "changes", " in place"),
        ];
        let parts = parts.iter().filter(|(count, ..)| *count > 0);
        listed(parts.map(|(count, verb, how)| format!("{verb} {}{how}", counted(*count, "node"))))
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Total {
    pools: usize,
    /// The pools that are new, or that differ from the files.
    pub changed_pools: usize,
    #[serde(flatten)]
    nodes: NodeChanges,
    /// In US dollars a month. `None` if that of any pool is unknown.
    cost_difference: Option<f64>,
}

impl Total {
    pub fn of(previews: &[Preview]) -> Self {
        let mut total = Self { pools: previews.len(), ..Self::default() };
        let differences = previews.iter().filter_map(|preview| preview.cost.as_ref()).map(PriceChange::difference);
        total.cost_difference = differences.sum::<Option<f64>>().map(to_cents);
        for preview in previews {
            total.changed_pools += usize::from(!preview.exists || !preview.differences.is_empty());
            total.nodes.add(&preview.forecast);
        }
        total
    }

    pub fn summary(&self) -> String {
        let work = Some(self.nodes.describe()).filter(|work| !work.is_empty());
        let work = work.as_deref().unwrap_or("touches no node");
        let cost = self.cost_difference.filter(|it| *it != 0.0).map(|it| format!("; {} a month", signed(it)));
        let cost = cost.unwrap_or_default();
        format!("In total: changes {} of {}; {work}{cost}", self.changed_pools, counted(self.pools, "pool"))
    }
}
