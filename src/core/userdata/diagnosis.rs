//! Reads an instance's console and says why its node has not joined.
//!
//! The node's script writes `drover: stage|ok|failed|waiting|done ...`, and below that any lines
//! that it quotes. Each such report replaces the ones before it, so only the last one counts.

mod causes;
mod redaction;
#[cfg(test)]
mod tests;

pub use redaction::redact;

use self::causes::{Cause, IN_BARE_LOGS, IN_LOGS, IN_REPORTS};
use crate::api::{problem::shortened, reason::Reason};

const PREFIX: &str = "drover: ";
const MAX_LINE_CHARS: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    pub reason: Reason,
    /// What the console shows and how to fix it. It is redacted, so it is safe to put in a status.
    pub message: String,
}

pub fn diagnose(console: &str) -> Option<Diagnosis> {
    let lines: Vec<_> = console.split(['\n', '\r']).map(redact).filter(|line| !line.is_empty()).collect();
    let lines: Vec<_> = lines.iter().map(String::as_str).collect();
    let Some((at, report)) = last_report(&lines) else {
        return (!lines.is_empty()).then(|| without_report(&lines));
    };
    let quoted: Vec<_> = lines[at + 1..]
        .iter()
        .filter_map(|line| script_output(line))
        .take_while(|text| text.starts_with("| "))
        .map(|text| &text[2..])
        .collect();
    Some(from_report(report, &quoted, &lines[at + 1..]))
}

/// What the node's script wrote on this line. A login prompt or a time stamp may come before the prefix.
fn script_output(line: &str) -> Option<&str> {
    line.split_once(PREFIX).map(|(_, text)| text)
}

fn last_report<'a>(lines: &[&'a str]) -> Option<(usize, &'a str)> {
    let is_report =
        |text: &&str| ["stage ", "ok ", "failed ", "waiting ", "done "].iter().any(|it| text.starts_with(it));
    let reports: Vec<_> =
        lines.iter().enumerate().filter_map(|(at, line)| Some((at, script_output(line).filter(is_report)?))).collect();
    // After a failure the script restarts and reports the same stage again. That is not progress, so
    // the failure still counts.
    match reports[..] {
        [.., failure, last] if failure.1.starts_with("failed ") && last.1.starts_with("stage ") => {
            let is_repeat =
                reports.iter().rev().skip(1).find(|it| it.1.starts_with("stage ")).map(|it| it.1) == Some(last.1);
            Some(if is_repeat { failure } else { last })
        }
        _ => reports.last().copied(),
    }
}

fn from_report(report: &str, quoted: &[&str], later: &[&str]) -> Diagnosis {
    // Until the Node exists, the kubelet's log explains a delay better than the script's report does.
    let waits_for_kubelet =
        ["kubelet", "certificate", "registration"].map(|it| format!("waiting {it}")).contains(&report.to_owned());
    if let Some(found) = find_known_cause(quoted, IN_LOGS).filter(|_| waits_for_kubelet) {
        return found;
    }
    let evidence = [&[report], last(quoted, 3)].concat();
    let whole = evidence.join("\n");
    if let Some(cause) = IN_REPORTS.iter().find(|cause| cause.matches(&whole)) {
        return cause.with_evidence(if cause.quotes_logs { &evidence } else { &evidence[..1] });
    }
    find_known_cause(later, IN_LOGS).unwrap_or_else(|| causes::STILL_BOOTING.with_evidence(&[report]))
}

/// Diagnoses a console with no report. Either the pool has a custom template, or the boot never reached the script.
fn without_report(lines: &[&str]) -> Diagnosis {
    find_known_cause(lines, IN_LOGS).or_else(|| find_known_cause(lines, IN_BARE_LOGS)).unwrap_or_else(|| {
        let is_relevant = |line: &&str| {
            let line = line.to_lowercase();
            ["error", "fail", "fatal", "panic", "denied", "cannot", "unable"].iter().any(|word| line.contains(word))
        };
        let relevant: Vec<_> = lines.iter().copied().filter(is_relevant).collect();
        causes::NO_REPORT.with_evidence(last(if relevant.is_empty() { lines } else { &relevant }, 3))
    })
}

/// The latest line with a known cause. A symptom is chosen only if no line shows a root cause.
fn find_known_cause(lines: &[&str], causes: &[Cause]) -> Option<Diagnosis> {
    let found = lines.iter().filter_map(|line| Some((causes.iter().find(|cause| cause.matches(line))?, *line)));
    found.max_by_key(|(cause, _)| !cause.is_symptom).map(|(cause, line)| cause.with_evidence(&[line]))
}

fn last<'a, 'b>(lines: &'a [&'b str], count: usize) -> &'a [&'b str] {
    &lines[lines.len().saturating_sub(count)..]
}

impl Cause {
    fn with_evidence(&self, lines: &[&str]) -> Diagnosis {
        let lines: Vec<_> = lines.iter().map(|line| excerpt(line)).collect();
        let message = format!("{}. The console says: {}. {}.", self.what, lines.join(" | "), self.advice);
        Diagnosis { reason: self.reason.clone(), message }
    }
}

/// A Go error has its root cause at the end, so a long line is shortened in the middle.
fn excerpt(line: &str) -> String {
    let length = line.chars().count();
    if length <= MAX_LINE_CHARS {
        return line.to_owned();
    }
    let end: String = line.chars().skip(length - MAX_LINE_CHARS * 2 / 3).collect();
    shortened(line, MAX_LINE_CHARS / 3) + &end
}
