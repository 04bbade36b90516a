//! Releases instances from their Auto Scaling groups.

use super::plan::{Action, Worker};
use crate::{
    aws::admin::{Group, MOST_IDS_TO_DETACH},
    plan::{listed, takeover::Plan},
};

pub fn release(plan: &mut Plan<Action>, groups: &[Group], workers: &[Worker]) -> Result<(), String> {
    for group in groups {
        let members = workers.iter().filter_map(|it| group.members.get_key_value(&it.instance.id));
        let members: Vec<_> = members.filter(|(_, member)| !member.state.starts_with("Detach")).collect();
        if members.is_empty() {
            continue;
        }
        let name = &group.name;
        check(group)?;
        if let Some((id, member)) = members.iter().find(|(_, member)| member.state != "InService") {
            return Err(format!("{id} is {} in Auto Scaling group {name}; wait until it is InService", member.state));
        }
        // The group would otherwise replace instances in the zones that have more left.
        if group.rebalances && (members.len() < group.members.len() || members.len() > MOST_IDS_TO_DETACH) {
            plan.step(
                format!("suspend AZRebalance in Auto Scaling group {name}"),
                Action::SuspendRebalancing(name.clone()),
            );
        }
        let left = (group.desired - members.iter().map(|(_, member)| member.weight).sum::<i32>()).max(0);
        if group.minimum > left {
            let description =
                format!("lower the minimum size of Auto Scaling group {name} from {} to {left}", group.minimum);
            plan.step(description, Action::SetMinimum(name.clone(), left));
        }
        for members in members.chunks(MOST_IDS_TO_DETACH) {
            let ids: Vec<_> = members.iter().map(|(id, _)| (*id).clone()).collect();
            let description =
                format!("detach {} from Auto Scaling group {name}, and lower its desired capacity", listed(&ids));
            plan.step(description, Action::Detach(name.clone(), ids));
        }
        plan.notes.push(format!(
            "Auto Scaling group {name} keeps a capacity of {left}. Lower it wherever the group is defined too, and keep \
             the nodes' role and security groups if you delete its stack"
        ));
    }
    Ok(())
}

fn check(Group { name, traffic_sources, is_refreshing, .. }: &Group) -> Result<(), String> {
    if !traffic_sources.is_empty() {
        return Err(format!(
            "Auto Scaling group {name} registers its instances with {}, and a detached one would get no traffic; send \
             that through a Service or a TargetGroupBinding, and detach it from the group",
            listed(traffic_sources)
        ));
    }
    if *is_refreshing {
        return Err(format!("Auto Scaling group {name} is in an instance refresh; wait for it, or cancel it"));
    }
    Ok(())
}
