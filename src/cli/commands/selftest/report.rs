//! Runs and times the steps, and writes the report.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    api::{deployment::MachineDeployment, names::label, provider::ProviderSpec, version::KubeVersion},
    commands::output::{BAD, GOOD, PLAIN, paint, say},
    plan::listed,
    userdata::diagnosis::redact,
};

pub struct Report {
    /// What was tested, without any name or id of the admin's.
    subject: Vec<String>,
    steps: Vec<Step>,
    /// Ctrl-C and SIGTERM.
    signals: [Signal; 2],
    is_interrupted: bool,
}

struct Step {
    name: String,
    took: Duration,
    failure: Option<String>,
}

impl Step {
    fn line(&self) -> String {
        let verdict = if self.failure.is_some() { paint(BAD, "FAIL") } else { paint(GOOD, "ok  ") };
        let why = self.failure.as_ref().map(|why| paint(PLAIN, format!(": {why}"))).unwrap_or_default();
        format!("{verdict} {:>6.1}s  {}{why}", self.took.as_secs_f64(), self.name)
    }
}

impl Report {
    /// From here on a signal no longer ends the process, so that the clean-up can run.
    pub fn start(pool: &MachineDeployment, provider: &ProviderSpec, server: &KubeVersion) -> anyhow::Result<Self> {
        let (instance, kubelet) = (&provider.instance, &pool.spec.template.spec.kubelet);
        let subject = vec![
            format!("drover {}, API server {server}", env!("CARGO_PKG_VERSION")),
            format!(
                "{} {} in {}, {}, kubelet {}",
                label::capacity_type(instance.spot.is_some()),
                listed(&instance.instance_types),
                instance.region,
                listed(provider.system.map(|system| system.name())),
                listed(kubelet.iter().map(KubeVersion::to_string)),
            ),
        ];
        let signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        Ok(Self { subject, steps: Vec::new(), signals, is_interrupted: false })
    }

    /// Runs a step that a signal ends. `None` if it fails, or if an earlier step was interrupted.
    pub async fn step<T>(&mut self, name: &str, work: impl Future<Output = anyhow::Result<T>>) -> Option<T> {
        if self.is_interrupted { None } else { self.last_step(name, work).await }
    }

    /// Runs a step that cleans up, even after an interruption. Only another signal ends it.
    pub async fn last_step<T>(&mut self, name: &str, work: impl Future<Output = anyhow::Result<T>>) -> Option<T> {
        let began = Instant::now();
        let outcome = tokio::select! {
            biased;
            () = self.interruption() => Err(anyhow!("interrupted")),
            outcome = Box::pin(work) => outcome,
        };
        self.record(name, began, outcome)
    }

    /// Runs a step to its end even if a signal comes, because the clean-up needs its result.
    pub async fn whole_step<T>(&mut self, name: &str, work: impl Future<Output = anyhow::Result<T>>) -> Option<T> {
        if self.is_interrupted {
            return None;
        }
        let (began, mut work) = (Instant::now(), Box::pin(work));
        let outcome = tokio::select! {
            biased;
            () = self.interruption() => work.await,
            outcome = &mut work => outcome,
        };
        self.record(name, began, outcome)
    }

    async fn interruption(&mut self) {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if !std::mem::replace(&mut self.is_interrupted, true) {
            say("Cleaning up. If you interrupt that too, the next run finishes it.");
        }
    }

    fn record<T>(&mut self, name: &str, began: Instant, outcome: anyhow::Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(|error| without_identities(&format!("{error:#}")));
        let step = Step { name: name.to_owned(), took: began.elapsed(), failure };
        say(step.line());
        self.steps.push(step);
        outcome.ok()
    }

    pub fn has_passed(&self) -> bool {
        !self.is_interrupted && self.steps.iter().all(|step| step.failure.is_none())
    }

    pub fn lines(&self) -> Vec<String> {
        let verdict = match self.has_passed() {
            true => "passed",
            false if self.is_interrupted => "was interrupted",
            false => "failed",
        };
        let title =
            format!("The selftest {verdict}. This report has no secret or account id, and can go into a bug report.");
        let lines = self.subject.iter().cloned().chain(self.steps.iter().map(Step::line));
        [title, String::new()].into_iter().chain(lines.map(|line| format!("    {line}"))).collect()
    }
}

/// Hides what [`redact`] does, and also ARNs, account ids and access key ids.
fn without_identities(message: &str) -> String {
    let is_identity = |run: &str| {
        let is_key_id = run.len() == 20 && (run.starts_with("AKIA") || run.starts_with("ASIA"));
        is_key_id || run.split(|c: char| !c.is_ascii_digit()).any(|digits| digits.len() == 12)
    };
    let hide = |word: &str| match word.split_once("arn:") {
        Some((before, _)) => format!("{before}arn:***"),
        None => (word.split(|c: char| !c.is_ascii_alphanumeric()).filter(|run| is_identity(run)))
            .fold(word.to_owned(), |word, run| word.replace(run, "***")),
    };
    redact(message).split(' ').map(hide).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_shows_no_identity_or_token() {
        let message = "User: arn:aws:sts::123456789012:assumed-role/ops/ada with AKIAIOSFODNN7EXAMPLE cannot pull \
                       123456789012.dkr.ecr.eu-central-1.amazonaws.com/app on i-0abc (abcdef.0123456789abcdef)";
        let expected =
            "User: arn:*** with *** cannot pull ***.dkr.ecr.eu-central-1.amazonaws.com/app on i-0abc (abcdef.***)";
        assert_eq!(without_identities(message), expected);
    }
}
