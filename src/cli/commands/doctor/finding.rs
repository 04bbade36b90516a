//! The result of one of doctor's checks.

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
    #[serde(rename = "cure")]
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Display) -> Self {
        Self { check, level: Level::Ok, message: message.to_string(), fix: None }
    }

    fn new(level: Level, check: &'static str, message: impl Display, fix: impl Display) -> Self {
        Self { check, level, message: message.to_string(), fix: Some(fix.to_string()) }
    }

    pub fn skipped(check: &'static str, why: impl Display, fix: impl Display) -> Self {
        Self::new(Level::Skipped, check, why, fix)
    }

    pub fn warning(check: &'static str, message: impl Display, fix: impl Display) -> Self {
        Self::new(Level::Warning, check, message, fix)
    }

    pub fn error(check: &'static str, message: impl Display, fix: impl Display) -> Self {
        Self::new(Level::Error, check, message, fix)
    }

    /// Splits one of the controller's messages at its last semicolon, after which it says what to do. `otherwise` is
    /// the advice for a message that has none.
    pub fn of_cause(level: Level, check: &'static str, cause: &Cause, otherwise: &str) -> Self {
        let (message, fix) = cause.message.rsplit_once("; ").unwrap_or((&cause.message, otherwise));
        Self::new(level, check, message, fix)
    }
}

/// Returns the faults or, if there are none, one `ok` finding with the message `well`.
pub fn or_ok(faults: impl IntoIterator<Item = Finding>, check: &'static str, well: impl Display) -> Vec<Finding> {
    let faults: Vec<_> = faults.into_iter().collect();
    if faults.is_empty() { vec![Finding::ok(check, well)] } else { faults }
}
