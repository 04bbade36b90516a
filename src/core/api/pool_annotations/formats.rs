//! The kinds of value that a pool annotation can have.

use std::time::Duration;

use crate::api::{
    fields::choose,
    instance_spec::zone_name,
    labels,
    object::object_name,
    problem::quoted,
    time::{minutes, parse_duration},
    window::Window,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeletePolicy {
    #[default]
    Random,
    Newest,
    Oldest,
}

impl DeletePolicy {
    pub fn parse(text: &str) -> Result<Self, String> {
        choose(text, &[("Random", Self::Random), ("Newest", Self::Newest), ("Oldest", Self::Oldest)])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Timeout {
    #[default]
    Unset,
    Never,
    After(Duration),
}

impl Timeout {
    pub fn or(self, default: Option<Duration>) -> Option<Duration> {
        match self {
            Self::Unset => default,
            Self::Never => None,
            Self::After(timeout) => Some(timeout),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Canary {
    For(Duration),
    Manual,
}

/// What a pool changes on its running nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum InPlace {
    #[default]
    Nothing,
    Metadata,
    All,
}

/// A Node condition, and the status with which it means that the node is unhealthy.
#[derive(Clone, Debug, PartialEq)]
pub struct RepairCondition {
    pub kind: String,
    pub holds: bool,
}

impl RepairCondition {
    fn parse(text: &str) -> Option<Self> {
        let (kind, status) = text.split_once('=').unwrap_or((text, "True"));
        let holds = choose(status, &[("True", true), ("False", false)]).ok()?;
        // Repair always acts on `Ready`, and naming it alone would replace every healthy node.
        let is_valid = labels::is_label(kind, "") && !kind.eq_ignore_ascii_case("Ready");
        is_valid.then(|| Self { kind: kind.to_owned(), holds })
    }
}

/// A number with a unit, several of those, or a duration of ISO 8601.
const DURATION_PATTERN: &str = "0|P[0-9TWDHMS.]+|([0-9.]+ ?\
    (w|wks?|weeks?|d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?|ms),? ?)+";

/// For the tools that cannot run drover's own parser.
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

impl Syntax {
    /// A regular expression for the whole value, which may be empty. RE2 and JavaScript read it alike.
    pub fn pattern(self) -> Option<String> {
        let in_any_case = |word: &&str| -> String {
            word.chars().map(|letter| format!("[{}{}]", letter.to_uppercase(), letter.to_lowercase())).collect()
        };
        let alternatives = match self {
            Self::Flag => "true|false".to_owned(),
            Self::Choice(words) => words.iter().map(in_any_case).collect::<Vec<_>>().join("|"),
            Self::Duration(words) => [words, &[DURATION_PATTERN]].concat().join("|"),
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

pub(super) struct Format<T> {
    pub syntax: Syntax,
    parse: fn(&str) -> Result<T, String>,
    /// The setting while the text cannot be read.
    if_invalid: fn() -> T,
}

const fn format<T: Default>(syntax: Syntax, parse: fn(&str) -> Result<T, String>) -> Format<T> {
    Format { syntax, parse, if_invalid: T::default }
}

impl<T> Format<T> {
    pub fn read(self, text: &str, field: &mut T) -> Result<(), String> {
        *field = (self.if_invalid)();
        *field = (self.parse)(text).map_err(|why| format!("{} {why}", quoted(text)))?;
        Ok(())
    }
}

/// Only `true` and `false` are accepted, because the admission policy for `drover/protect` compares text.
pub(super) const FLAG: Format<bool> =
    format(Syntax::Flag, |text| text.parse().map_err(|_| "is not a boolean; use \"true\" or \"false\"".to_owned()));
pub(super) const DURATION: Format<Option<Duration>> =
    format(Syntax::Duration(&[]), |text| parse_duration(text).map(Some));
pub(super) const PERIOD: Format<Option<Duration>> = format(Syntax::Duration(&["never"]), period);
/// A mistyped timeout never cuts a drain short or replaces a node.
pub(super) const TIMEOUT: Format<Timeout> = Format {
    if_invalid: || Timeout::Never,
    ..format(PERIOD.syntax, |text| Ok(period(text)?.map_or(Timeout::Never, Timeout::After)))
};
/// `None` leaves it to `--health-gate`, and zero turns the gate off. A mistyped value must not let a drain pass unchecked.
pub(super) const GATE: Format<Option<Duration>> = Format {
    if_invalid: || Some(minutes(10)),
    ..format(PERIOD.syntax, |text| Ok(Some(period(text)?.unwrap_or_default())))
};
pub(super) const CANARY_LENGTH: Format<Option<Canary>> =
    format(Syntax::Duration(&["manual", "never"]), |text| match text {
        "manual" => Ok(Some(Canary::Manual)),
        _ => Ok(period(text).map_err(|why| format!("{why}, or manual"))?.map(Canary::For)),
    });
pub(super) const WINDOW: Format<Option<Window>> =
    format(Syntax::Pattern("(.* )?[0-9]+:[0-9]+-[0-9]+:[0-9]+.*", "Sat,Sun 02:00-06:00 Europe/Berlin"), |text| {
        text.parse().map(Some)
    });
pub(super) const DELETE_POLICIES: Format<Option<DeletePolicy>> =
    format(Syntax::Choice(&["Random", "Newest", "Oldest"]), |text| DeletePolicy::parse(text).map(Some));
pub(super) const METADATA_MODES: Format<bool> = format(Syntax::Choice(&["EnsureExists", "Reconcile"]), |text| {
    choose(text, &[("EnsureExists", false), ("Reconcile", true)])
});
pub(super) const IN_PLACE_MODES: Format<InPlace> = format(Syntax::Choice(&["true", "false", "all"]), |text| {
    choose(text, &[("true", InPlace::Metadata), ("false", InPlace::Nothing), ("all", InPlace::All)])
});
pub(super) const IMAGE_MODES: Format<bool> =
    format(Syntax::Choice(&["manual", "auto"]), |text| choose(text, &[("manual", false), ("auto", true)]));
pub(super) const VOLUME_MODES: Format<bool> =
    format(Syntax::Choice(&["keep", "disposable"]), |text| choose(text, &[("keep", false), ("disposable", true)]));
pub(super) const SPARE_COUNT: Format<usize> = format(Syntax::Pattern("[0-9]{1,2}|100", "3"), |text| {
    text.parse().ok().filter(|count| *count <= 100).ok_or_else(|| "is no whole number from 0 to 100".to_owned())
});
pub(super) const POOL_NAMES: Format<Vec<String>> = format(Syntax::Pattern("[a-z0-9., -]+", "system,ingress"), |text| {
    list(text, "MachineDeployment names", |name| object_name(name).ok())
});
pub(super) const TAINT_KEYS: Format<Vec<String>> =
    format(Syntax::Pattern("[A-Za-z0-9./_, -]+", "example.com/starting"), |text| {
        list(text, "taint keys", |key| labels::is_label(key, "").then(|| key.to_owned()))
    });
pub(super) const ZONES: Format<Vec<String>> =
    format(Syntax::Pattern("( *[a-z0-9-]*[0-9][a-z0-9-]*[a-z] *,?)+", "eu-central-1a"), |text| {
        list(text, "zone names", |zone| zone_name(zone).is_ok().then(|| zone.to_owned()))
    });
pub(super) const CONDITIONS: Format<Vec<RepairCondition>> =
    format(Syntax::Pattern("[A-Za-z0-9./_=, -]+", "KernelDeadlock,StorageReady=False"), |text| {
        list(
            text,
            "Node conditions other than Ready, such as KernelDeadlock or StorageReady=False",
            RepairCondition::parse,
        )
    });

fn period(text: &str) -> Result<Option<Duration>, String> {
    match text {
        "never" => Ok(None),
        _ => Ok(Some(parse_duration(text).map_err(|why| format!("{why}, or never"))?).filter(|it| !it.is_zero())),
    }
}

fn list<T>(text: &str, what: &str, parse: fn(&str) -> Option<T>) -> Result<Vec<T>, String> {
    let items: Option<_> = text.split(',').map(|item| parse(item.trim())).collect();
    items.ok_or_else(|| format!("is not a list of {what}; separate them by commas"))
}
