//! The one place where AWS errors are sorted into classes.

use crate::{
    api::{problem::shortened, reason::Reason, status::Cause},
    plan::failure::{AwsFailure, Class},
    userdata::diagnosis::redact,
};

const CAPACITY: &[&str] = &[
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "InsufficientHostCapacity",
    "InsufficientVolumeCapacity",
    "InsufficientAddressCapacity",
    "InsufficientReservedInstanceCapacity",
];

/// These are reported as a lack of capacity, though another pool's request for the same offering may work.
const UNSUITABLE: &[&str] =
    &["UnfulfillableCapacity", "ReservationCapacityExceeded", "SpotMaxPriceTooLow", "Unsupported"];

const QUOTA: &[&str] = &[
    "VcpuLimitExceeded",
    "InstanceLimitExceeded",
    "MaxSpotInstanceCountExceeded",
    "MaxFleetCountExceeded",
    "VolumeLimitExceeded",
    "MaxIOPSLimitExceeded",
    "NetworkInterfaceLimitExceeded",
    "TagLimitExceeded",
];

const DENIED: &[&str] = &[
    "UnauthorizedOperation",
    "AuthFailure.ServiceLinkedRoleCreationNotPermitted",
    "AccessDenied",
    "AccessDeniedException",
    "PendingVerification",
    "OptInRequired",
];

const AUTH: &[&str] =
    &["AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch", "RequestExpired", "ExpiredToken", "Blocked"];

/// By code, not status: a lack of capacity is an HTTP 500, yet a definite refusal.
fn class_of(code: &str, status: u16) -> Class {
    match code {
        _ if CAPACITY.contains(&code) => Class::Capacity,
        "InsufficientFreeAddressesInSubnet" => Class::SubnetFull,
        _ if UNSUITABLE.contains(&code) => Class::Configuration,
        _ if DENIED.contains(&code) => Class::Denied,
        _ if QUOTA.contains(&code) => Class::Quota,
        _ if AUTH.contains(&code) => Class::Auth,
        "RequestLimitExceeded"
        | "RequestResourceCountExceeded"
        | "Throttling"
        | "ThrottlingException"
        | "TooManyRequestsException" => Class::Throttled,
        "IdempotentParameterMismatch" | "IdempotentInstanceTerminated" => Class::TokenUsed,
        "InvalidInstanceID.NotFound" | "InvalidSpotInstanceRequestID.NotFound" => Class::NotFound,
        // With no code the answer may be a proxy's, which says nothing about what EC2 did.
        "" | "InternalError" | "InternalFailure" | "Unavailable" | "ServiceUnavailable" | "RequestTimeout" => {
            Class::Unknown
        }
        _ if (400..500).contains(&status) => Class::Configuration,
        _ => Class::Unknown,
    }
}

pub fn failure(class: Class, code: &str, message: String) -> AwsFailure {
    let reason = match class {
        Class::Capacity | Class::SubnetFull => Reason::InsufficientCapacity,
        _ if UNSUITABLE.contains(&code) => Reason::InsufficientCapacity,
        Class::Quota => Reason::QuotaExceeded,
        Class::Configuration | Class::NotFound => Reason::AWSRefused,
        Class::Auth | Class::Denied => Reason::AWSUnauthorized,
        Class::Throttled => Reason::AWSThrottled,
        Class::NotSent | Class::Unknown => Reason::AWSUnreachable,
        Class::TokenUsed => Reason::LaunchUncertain,
    };
    AwsFailure { class, code: code.to_owned(), cause: Cause::new(reason, shortened(&redact(&message), 700)) }
}

/// Drops what differs on every call. The canonical string also repeats a session token.
pub fn steady_part(words: &str) -> &str {
    let end =
        ["Encoded authorization failure", "The Canonical String"].iter().filter_map(|mark| words.find(mark)).min();
    words[..end.unwrap_or(words.len())].trim_end().trim_end_matches('.')
}

/// Adds to a denial the flag with which `drover aws policy` allows the call.
pub fn with_policy_advice(failure: AwsFailure, flag: &str) -> Cause {
    let AwsFailure { class: Class::Denied, cause, .. } = &failure else { return failure.cause };
    Cause::new(cause.reason.clone(), format!("{cause}; add `{flag}` to `drover aws policy`, and update the policy"))
}

pub fn not_leader(action: &str) -> AwsFailure {
    failure(
        Class::NotSent,
        "",
        format!("{action} was not sent, because this process could not renew its Lease in time"),
    )
}

/// Classifies an HTTP response with an error status. `code` is empty if its body is not an error of AWS's.
pub fn error_response(action: &str, status: u16, code: &str, words: &str) -> AwsFailure {
    let message = match code {
        "" => format!("{action}: HTTP {status}"),
        _ => format!("{action}: {code}: {}", steady_part(words)),
    };
    let class = class_of(code, status);
    let advice = match class {
        Class::SubnetFull => "; free some addresses, or give the pool more subnets with subnetIds or subnetSelector",
        _ => "",
    };
    failure(class, code, message + advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_loses_what_changes_or_is_secret() {
        assert_eq!(steady_part("Not authorized. Encoded authorization failure message: AbC"), "Not authorized");
        assert_eq!(steady_part("Bad signature.\n\nThe Canonical String was x-amz-security-token:t"), "Bad signature");
    }

    #[test]
    fn only_an_answer_from_ec2_counts_as_a_refusal() {
        for (code, status, class) in [
            ("InsufficientInstanceCapacity", 500, Class::Capacity),
            ("SpotMaxPriceTooLow", 400, Class::Configuration),
            ("InsufficientAddressCapacity", 500, Class::Capacity),
            ("InsufficientReservedInstanceCapacity", 500, Class::Capacity),
            ("MaxIOPSLimitExceeded", 400, Class::Quota),
            ("UnauthorizedOperation", 403, Class::Denied),
            ("VcpuLimitExceeded", 400, Class::Quota),
            ("RequestLimitExceeded", 503, Class::Throttled),
            ("RequestExpired", 400, Class::Auth),
            ("InvalidSubnetID.NotFound", 400, Class::Configuration),
            ("IdempotentParameterMismatch", 400, Class::TokenUsed),
            ("InternalError", 500, Class::Unknown),
            ("SomethingNew", 503, Class::Unknown),
            ("", 408, Class::Unknown),
        ] {
            assert_eq!(class_of(code, status), class, "{code}");
        }
    }
}
