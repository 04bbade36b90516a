//! The reason codes that more than one decision refers to. Like all reasons, they are part of the interface.

pub const COMPLETE: &str = "Complete";
pub const SCALING: &str = "Scaling";
pub const ROLLING_OUT: &str = "RollingOut";
pub const PAUSED: &str = "Paused";
pub const DELETING: &str = "Deleting";
pub const INVALID_SPEC: &str = "InvalidSpec";

pub const WAITING_FOR_LAUNCH: &str = "WaitingForLaunch";
pub const LOOKING_FOR_INSTANCE: &str = "LookingForInstance";
pub const WAITING_FOR_NODE: &str = "WaitingForNode";
pub const NODE_STARTING: &str = "NodeStarting";
pub const DRAINING: &str = "Draining";
pub const WAITING_FOR_VOLUMES: &str = "WaitingForVolumes";
pub const TERMINATING: &str = "Terminating";

/// Whether a state passes by itself, so that no admin need look.
pub fn is_routine(reason: &str) -> bool {
    [
        COMPLETE,
        SCALING,
        ROLLING_OUT,
        PAUSED,
        DELETING,
        WAITING_FOR_LAUNCH,
        LOOKING_FOR_INSTANCE,
        WAITING_FOR_NODE,
        NODE_STARTING,
        DRAINING,
        WAITING_FOR_VOLUMES,
        TERMINATING,
    ]
    .contains(&reason)
}
