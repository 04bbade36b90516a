//! Warnings about settings that change a node under upstream, and do not under drover.

use crate::api::{
    names::annotation, node_spec::NodeSpec, object::Meta, problem::quoted, reason::Reason, status::Cause,
};

/// The profiles that operating-system-manager ships. drover's own userdata does what they do.
const STOCK_PROFILES: [&str; 7] =
    ["osp-ubuntu", "osp-amzn2", "osp-rhel", "osp-rockylinux", "osp-centos", "osp-flatcar", "osp-flatcar-cloud-init"];

pub fn custom_profile(deployment: &Meta) -> Option<&str> {
    deployment.annotation(annotation::SYSTEM_PROFILE).filter(|name| !STOCK_PROFILES.contains(name))
}

pub fn profile_warning(deployment: &Meta) -> Option<Cause> {
    let message = format!(
        "new nodes do not get the custom OS profile {}; put what the profile adds in operatingSystemSpec, and remove \
         the annotation {}",
        quoted(custom_profile(deployment)?),
        annotation::SYSTEM_PROFILE
    );
    Some(Cause::new(Reason::ProfileIgnored, message))
}

pub fn flatcar_updates_warning(spec: &NodeSpec) -> Option<&'static str> {
    spec.expects_flatcar_updates().then_some(
        "disableAutoUpdate: false does not turn Flatcar's updates on; set operatingSystemSpec.unattendedUpgrades to \
         true for that, or to false to confirm that they stay off",
    )
}
