//! The reason codes that more than one decision refers to. Like all reasons, they are part of the interface.

pub const COMPLETE: &str = "Complete";
pub const SCALING: &str = "Scaling";
pub const ROLLING_OUT: &str = "RollingOut";
pub const PAUSED: &str = "Paused";
pub const DELETING: &str = "Deleting";
pub const INVALID_SPEC: &str = "InvalidSpec";
pub const KUBELET_TOO_NEW: &str = "KubeletTooNew";
pub const LAST_NODE_IN_ZONE: &str = "LastNodeInZone";
pub const PROGRESS_DEADLINE_EXCEEDED: &str = "ProgressDeadlineExceeded";

pub const WAITING_FOR_LAUNCH: &str = "WaitingForLaunch";
pub const LOOKING_FOR_INSTANCE: &str = "LookingForInstance";
pub const WAITING_FOR_NODE: &str = "WaitingForNode";
pub const NODE_STARTING: &str = "NodeStarting";
pub const DRAINING: &str = "Draining";
pub const WAITING_FOR_VOLUMES: &str = "WaitingForVolumes";
pub const TERMINATING: &str = "Terminating";

pub const AWS_THROTTLED: &str = "AWSThrottled";
pub const AWS_UNREACHABLE: &str = "AWSUnreachable";
pub const LAUNCH_UNCERTAIN: &str = "LaunchUncertain";

/// Whether a launch that waits for this reason has been turned down, rather than delayed.
pub fn is_refusal(reason: &str) -> bool {
    !is_routine(reason) && ![AWS_THROTTLED, AWS_UNREACHABLE, LAUNCH_UNCERTAIN].contains(&reason)
}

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
