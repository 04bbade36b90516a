//! The pods and volumes that would hold a change, because they have nowhere to go.

use std::sync::Arc;

use super::forecast::Forecast;
use crate::{
    api::{deployment::MachineDeployment, reason::Reason},
    plan::{
        Context,
        gate::{
            somewhere::{Destinations, Obstacle},
            survey::{Survey, SurveyRequest},
        },
        pods::{Pod, volumes::Volumes},
        snapshot::Snapshot,
    },
};

pub fn survey(
    live: &Snapshot,
    pool: &MachineDeployment,
    pods: Vec<Arc<Pod>>,
    volumes: &Arc<Volumes>,
    context: &Context,
) -> Survey {
    let nodes = live.machines_of(pool).filter_map(|machine| machine.node_name()).map(str::to_owned).collect();
    Survey {
        volumes: Arc::clone(volumes),
        ..Survey::of(&SurveyRequest { nodes, ..SurveyRequest::default() }, pods, context.now)
    }
}

pub fn obstacles(
    live: &Snapshot,
    pool: &MachineDeployment,
    survey: &Survey,
    forecast: &Forecast,
    context: &Context,
) -> Vec<Obstacle> {
    let (policy, template) = (&pool.spec.policy, &pool.spec.template.spec);
    let destinations = Destinations::new(live, survey, policy, template, live.machines_of(pool));
    let checks_pods = (forecast.launches > 0 || !forecast.updated_nodes.is_empty())
        && policy.health_gate_or(context.health_gate).is_some();
    let mut obstacles = Vec::new();
    for machine in live.machines_of(pool).filter(|machine| !machine.zone().is_some_and(|zone| policy.evacuates(zone))) {
        let is_drained = forecast.drained_nodes.iter().any(|node| machine.node_name() == Some(node));
        let is_updated = forecast.updated_nodes.iter().any(|node| machine.node_name() == Some(node));
        if is_updated && checks_pods {
            obstacles.extend(destinations.pods_without_place(machine).filter(|it| matches!(it, Obstacle::Template(_))));
        } else if is_drained && checks_pods {
            obstacles.extend(destinations.pods_without_place(machine));
        } else if !is_drained && forecast.end.reason == Reason::LocalVolume {
            obstacles.extend(destinations.local_volume(machine).map(Obstacle::Node));
        }
    }
    obstacles
}
