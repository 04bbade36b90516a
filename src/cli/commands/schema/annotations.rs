//! The syntax of each pool annotation, for the tools that cannot run drover's own parser.

use crate::api::{
    names::annotation as name,
    object::StringMap,
    policy::{self, Policy},
    problem::Problems,
};

/// A number with a unit, several of those, or a duration of ISO 8601.
const DURATION: &str = "0|P[0-9TWDHMS.]+|([0-9.]+ ?\
    (w|wks?|weeks?|d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?|ms),? ?)+";

#[derive(Clone, Copy)]
pub enum Syntax {
    Flag,
    /// One of these words, in any case.
    Choice(&'static [&'static str]),
    /// A duration, or one of these words.
    Duration(&'static [&'static str]),
    /// A regular expression that every valid value matches, and an example of such a value.
    Pattern(&'static str, &'static str),
    /// drover writes the value.
    Any,
}

const PERIOD: Syntax = Syntax::Duration(&["never"]);
const WINDOW: Syntax = Syntax::Pattern("(.* )?[0-9]+:[0-9]+-[0-9]+:[0-9]+.*", "Sat,Sun 02:00-06:00 Europe/Berlin");

pub fn all() -> impl Iterator<Item = (&'static str, Syntax)> {
    policy::KNOWN.iter().map(|key| (*key, syntax_of(key)))
}

fn syntax_of(key: &str) -> Syntax {
    match key {
        name::PROTECT | name::IN_PLACE | name::SURGE_WORKLOADS | name::ALLOW_NEWER_KUBELET => Syntax::Flag,
        name::DELETE_POLICY => Syntax::Choice(&["Random", "Newest", "Oldest"]),
        name::NODE_METADATA => Syntax::Choice(&["EnsureExists", "Reconcile"]),
        name::DRAIN_TIMEOUT | name::REPAIR_AFTER | name::MAX_AGE | name::HEALTH_GATE | name::RETURN_TO_SPOT => PERIOD,
        name::CANARY => Syntax::Duration(&["manual", "never"]),
        name::TERMINATION_DELAY => Syntax::Duration(&[]),
        name::MAINTENANCE_WINDOW | name::ROLLOUT_WINDOW => WINDOW,
        name::ROLL_AFTER => Syntax::Pattern("[a-z0-9., -]+", "system,ingress"),
        name::REPAIR_CONDITIONS => Syntax::Pattern("[A-Za-z0-9./_=, -]+", "KernelDeadlock,StorageReady=False"),
        name::STARTUP_TAINTS => Syntax::Pattern("[A-Za-z0-9./_, -]+", "example.com/starting"),
        name::EVACUATE_ZONES => Syntax::Pattern("( *[a-z0-9-]*[0-9][a-z0-9-]*[a-z] *,?)+", "eu-central-1a"),
        _ => Syntax::Any,
    }
}

impl Syntax {
    /// A regular expression for the whole value, which may be empty. RE2 and JavaScript read it alike.
    pub fn pattern(self) -> Option<String> {
        let in_any_case = |word: &&str| -> String {
            word.chars().map(|letter| format!("[{}{}]", letter.to_uppercase(), letter.to_lowercase())).collect()
        };
        let alternatives = match self {
            Self::Flag => "true|false".to_owned(),
            Self::Choice(words) => words.iter().map(in_any_case).collect::<Vec<_>>().join("|"),
            Self::Duration(words) => [words, &[DURATION]].concat().join("|"),
            Self::Pattern(pattern, _) => pattern.to_owned(),
            Self::Any => return None,
        };
        Some(format!("^({alternatives})?$"))
    }

    pub fn examples(self) -> Vec<&'static str> {
        match self {
            Self::Flag => vec!["true", "false"],
            Self::Choice(words) => words.to_vec(),
            Self::Duration(words) => [&["20m", "1h30m", "30d"], words].concat(),
            Self::Pattern(_, example) => vec![example],
            Self::Any => Vec::new(),
        }
    }
}

#[test]
fn the_parser_agrees_with_each_syntax() {
    let is_valid = |key: &str, text: &str| {
        let mut problems = Problems::default();
        Policy::read(&StringMap::from([(key.to_owned(), text.to_owned())]), &mut problems);
        problems.0.is_empty()
    };
    for (key, syntax) in all() {
        assert!(syntax.examples().iter().all(|example| is_valid(key, example)), "{key}");
        assert_eq!(is_valid(key, "?!"), syntax.pattern().is_none(), "give {key} its syntax in `syntax_of`");
    }
}
