//! Whether a node has the software that a new node would get, and whether it can get that in place.

use std::time::Duration;

use super::{listed, saved_lookups::SavedLookups};
use crate::{
    api::{
        joining::Joining,
        machine::Machine,
        machine_set::MachineSet,
        reason::Reason,
        status::Cause,
        system::runtime::Release,
        time::{Time, minutes},
    },
    userdata::{NodeDefaults, software::Software},
};

/// A node reports its runc just after it has registered.
const REPORTS_WITHIN: Duration = minutes(30);

/// Why a node that has joined cannot be updated in place, if it cannot.
pub fn why_not_updatable(machine: &Machine, joining: &Joining) -> Option<&'static str> {
    let instance = machine.status.instance.as_ref();
    if !joining.installs_software() {
        Some("its image decides its software")
    } else if machine.spec.provider.has_userdata_template {
        Some("it was set up by a userdataTemplate")
    } else if instance.is_some_and(|it| it.inherited) || machine.is_ignored() {
        Some("drover did not launch it")
    } else if instance.is_some_and(|it| it.launch.is_some() && it.image_created_at.is_none()) {
        Some("drover 0.1.0 launched it")
    } else {
        None
    }
}

pub fn not_updatable<'a>(machines: impl Iterator<Item = &'a Machine>, joining: &Joining) -> Option<Cause> {
    let found: Vec<_> = machines.filter_map(|it| Some((it.meta.name(), why_not_updatable(it, joining)?))).collect();
    let (names, why) = (listed(found.iter().map(|(name, _)| name)), found.first()?.1);
    let message = format!("an upgrade replaces Machine {names} instead of updating it in place, because {why}");
    Some(Cause::new(Reason::NotUpdatable, message))
}

/// Whether the node runs another image than the set launches.
pub fn has_other_image(machine: &Machine, lookups: &SavedLookups) -> bool {
    let image = machine.status.instance.as_ref().map(|it| &it.image).filter(|image| !image.is_empty());
    image.zip(lookups.image.as_ref()).is_some_and(|(image, pinned)| *image != pinned.value)
}

/// One warning for each part in which some of the set's Machines are behind its next one. The releases in a system's own
/// packages are not known beforehand, so only downloads count.
pub fn behind<'a>(
    set: &MachineSet,
    machines: impl Iterator<Item = &'a Machine> + Clone,
    defaults: &NodeDefaults,
    now: Time,
) -> Vec<Cause> {
    let (spec, lookups) = (&set.spec.template.spec, SavedLookups::of(&set.meta));
    let pool = set.deployment_key().unwrap_or_else(|| set.meta.key.clone());
    let pool = format!("{} -n {}", pool.name, pool.namespace);
    let warning = |what: String, command: String, is_behind: &dyn Fn(&Machine) -> bool| {
        let names = listed(machines.clone().filter(|it| is_behind(it)).map(|it| it.meta.name()));
        let message = format!("a new node would get {what}, unlike Machine {names}; run `drover {command}`");
        (!names.is_empty()).then(|| Cause::new(Reason::NodesBehind, message))
    };
    let of_image = lookups.image.as_ref().and_then(|image| {
        warning(format!("image {}", image.value), format!("upgrade {pool} --image latest"), &|it| {
            has_other_image(it, &lookups)
        })
    });
    let of_ca = lookups.ca_created_at.and_then(|newest| {
        // Of an adopted node it is known only that it cannot have a CA which is younger than itself.
        let has = |it: &Machine| it.status.instance.as_ref().map(|it| it.ca_created_at.unwrap_or(it.launched_at));
        let what = format!("the cluster's CA of {newest}, without which a node drops out when EKS activates that CA");
        warning(what, format!("rollout restart {pool}"), &|it| has(it).is_some_and(|has| has < newest))
    });
    let is_installed = defaults.joining.installs_software() && !spec.provider.has_userdata_template;
    let software = spec.provider.system.zip(spec.kubelet.as_ref()).filter(|_| is_installed);
    let software = software
        .and_then(|(system, kubelet)| Software::choose(system, &spec.provider.system_spec, defaults, kubelet).ok());
    let [containerd, runc] = software.map(|it| it.downloaded_runtime).unwrap_or_default();
    let of_containerd = containerd.and_then(|wanted| {
        let is_behind = |it: &Machine| release_in(&it.status.software.containerd).is_some_and(|has| has < wanted);
        warning(format!("containerd {wanted}"), format!("upgrade {pool} --containerd {wanted}"), &is_behind)
    });
    let of_runc = runc.and_then(|wanted| {
        let is_behind = |it: &Machine| match release_in(&it.status.software.runc) {
            Some(has) => has < wanted,
            None if it.status.software.containerd.is_empty() || now < it.started_at() + REPORTS_WITHIN => false,
            None => it.spec.provider.system_spec.runc_version != Some(wanted),
        };
        warning(format!("runc {wanted}"), format!("upgrade {pool} --runc {wanted}"), &is_behind)
    });
    [of_ca, of_image, of_containerd, of_runc].into_iter().flatten().collect()
}

/// A system's build has a suffix, as in `1.7.24~ds1`.
fn release_in(version: &str) -> Option<Release> {
    Release::parse(version.split(|c: char| c != '.' && !c.is_ascii_digit()).next()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::fixtures::{decode, machine_spec, overlaid};

    #[test]
    fn a_node_is_behind_if_its_runtime_is_older_than_a_new_node_would_download() {
        let versions = json!({"containerdVersion": "2.3.7", "runcVersion": "1.4.4"});
        let spec =
            overlaid(machine_spec(json!({})), json!({"providerSpec": {"value": {"operatingSystemSpec": versions}}}));
        let set: MachineSet = decode(&json!({"spec": {"template": {"spec": spec}}}));
        for (containerd, runc, flags) in [
            ("2.3.7", "1.4.4", &[][..]),
            ("2.4.0", "1.4.3", &["--runc 1.4.4"]),
            ("1.7.24~ds1", "1.4.3", &["--containerd 2.3.7", "--runc 1.4.4"]),
        ] {
            let status = json!({"software": {"containerd": containerd, "runc": runc}});
            let machine: Machine = decode(&json!({"metadata": {"name": "a"}, "spec": spec, "status": status}));
            let warnings = behind(&set, [&machine].into_iter(), &NodeDefaults::default(), Time(0));
            assert_eq!(warnings.len(), flags.len(), "{warnings:?}");
            assert!(warnings.iter().zip(flags).all(|(it, flag)| it.message.contains(flag)), "{warnings:?}");
        }
    }
}
