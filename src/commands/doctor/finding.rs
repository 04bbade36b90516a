//! What doctor makes of what it has seen.

use std::fmt::Display;

use serde::Serialize;

use crate::api::status::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Level {
    Ok,
    /// It could not be checked.
    Skipped,
    Warning,
    Error,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// A stable name for what was checked.
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    pub cure: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Display) -> Self {
        Self { check, level: Level::Ok, message: message.to_string(), cure: None }
    }

    fn new(level: Level, check: &'static str, message: impl Display, cure: impl Display) -> Self {
        Self { check, level, message: message.to_string(), cure: Some(cure.to_string()) }
    }

    pub fn skipped(check: &'static str, why: impl Display, cure: impl Display) -> Self {
        Self::new(Level::Skipped, check, why, cure)
    }

    pub fn warning(check: &'static str, message: impl Display, cure: impl Display) -> Self {
        Self::new(Level::Warning, check, message, cure)
    }

    pub fn error(check: &'static str, message: impl Display, cure: impl Display) -> Self {
        Self::new(Level::Error, check, message, cure)
    }

    /// The controller's messages end with their cure, where they know one.
    pub fn of_cause(level: Level, check: &'static str, cause: &Cause, otherwise: &str) -> Self {
        let (message, cure) = cause.message.rsplit_once("; ").unwrap_or((&cause.message, otherwise));
        Self::new(level, check, message, cure)
    }
}

/// The faults or, if there are none, a finding that says what is well.
pub fn or_ok(faults: impl IntoIterator<Item = Finding>, check: &'static str, well: impl Display) -> Vec<Finding> {
    let faults: Vec<_> = faults.into_iter().collect();
    if faults.is_empty() { vec![Finding::ok(check, well)] } else { faults }
}
