//! What one phase cost, from `/proc`, EC2's log of calls and the API server's audit log.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::Lab;
use crate::cluster::ApiCall;
use crate::drover::Drover;

/// The unit of the times in `/proc`, on every Linux.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct Milestone {
    pub name: &'static str,
    pub after: Duration,
    /// The least that EC2's limits and the nodes' boot allow.
    pub least: Duration,
    /// The writes that drover had made by then, without certificate approvals.
    pub writes: usize,
}

/// CPU time.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub wall: Duration,
    pub drover: Duration,
    /// By process.
    pub lab: BTreeMap<String, Duration>,
    /// Of the whole host, these included.
    pub host: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Phase {
    pub name: &'static str,
    pub milestones: Vec<Milestone>,
    /// Until the phase's goal was reached. Tags may follow later.
    pub load: Load,
    /// Since drover started.
    pub peak_mib: f64,
    /// The part of that which is pages of the binary and its libraries.
    pub file_mib: f64,
    pub reconciles: f64,
    /// By action.
    pub aws_calls: BTreeMap<String, usize>,
    pub throttled: usize,
    /// By verb and resource, certificate approvals aside.
    pub writes: BTreeMap<String, usize>,
    pub approvals: usize,
    /// By verb and resource.
    pub reads: BTreeMap<String, usize>,
}

impl Phase {
    pub fn milestone(&self, name: &str) -> Option<&Milestone> {
        self.milestones.iter().find(|milestone| milestone.name == name)
    }
}

pub(super) struct Meter<'a> {
    lab: &'a Lab,
    began: (Instant, Timestamp),
    before: Load,
    reconciles_before: f64,
    phase: Phase,
}

impl<'a> Meter<'a> {
    /// It also refills EC2's rate-limit buckets.
    pub async fn start(name: &'static str, lab: &'a Lab, drover: &Drover) -> Result<Self> {
        let reconciles_before = reconciles(drover).await;
        let mut meter = Self { reconciles_before, ..Self::before_start(name, lab)? };
        meter.before.drover = cpu_of(drover.process_id())?;
        Ok(meter)
    }

    /// For a phase in which drover starts.
    pub fn before_start(name: &'static str, lab: &'a Lab) -> Result<Self> {
        lab.aws.refill_rate_limits();
        let (began, phase) = ((Instant::now(), Timestamp::now()), Phase { name, ..Phase::default() });
        Ok(Self { lab, began, before: load_without_drover(lab)?, reconciles_before: 0.0, phase })
    }

    pub fn reached(&mut self, name: &'static str, at: Instant, least: Duration) {
        self.phase.milestones.push(Milestone { name, after: at - self.began.0, least, writes: 0 });
    }

    /// The phase's goal is reached now.
    pub fn finished(&mut self, name: &'static str, least: Duration, drover: &Drover) -> Result<()> {
        self.reached(name, Instant::now(), least);
        self.take_load(drover)
    }

    fn take_load(&mut self, drover: &Drover) -> Result<()> {
        let mut now = load_without_drover(self.lab)?;
        for (name, cpu) in &mut now.lab {
            *cpu -= self.before.lab.get(name).copied().unwrap_or_default();
        }
        self.phase.load = Load {
            wall: self.began.0.elapsed(),
            drover: cpu_of(drover.process_id())? - self.before.drover,
            lab: now.lab,
            host: now.host.saturating_sub(self.before.host),
        };
        Ok(())
    }

    pub async fn close(mut self, drover: &Drover) -> Result<Phase> {
        if self.phase.load.wall.is_zero() {
            self.take_load(drover)?;
        }
        let mut phase = self.phase;
        phase.peak_mib = mib(drover.process_id(), "VmHWM:")?;
        phase.file_mib = mib(drover.process_id(), "RssFile:")?;
        phase.reconciles = reconciles(drover).await - self.reconciles_before;
        for call in self.lab.aws.calls().into_iter().filter(|call| call.received >= self.began.0) {
            phase.throttled += usize::from(call.error.as_deref() == Some("RequestLimitExceeded"));
            *phase.aws_calls.entry(call.action).or_default() += 1;
        }
        let calls = self.lab.cluster.drover_calls()?.into_iter().filter(|call| call.received >= self.began.1);
        let (writes, reads): (Vec<_>, Vec<_>) = calls.partition(ApiCall::is_write);
        let (approvals, writes): (Vec<_>, Vec<_>) =
            writes.into_iter().partition(|call| call.uri.ends_with("/approval"));
        (phase.approvals, phase.writes, phase.reads) = (approvals.len(), count_by_kind(&writes), count_by_kind(&reads));
        for milestone in &mut phase.milestones {
            let end = self.began.1.checked_add(milestone.after)?;
            milestone.writes = writes.iter().filter(|call| call.received <= end).count();
        }
        Ok(phase)
    }
}

fn count_by_kind(calls: &[ApiCall]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for call in calls {
        let refused = if call.status >= 400 { " (refused)" } else { "" };
        *counts.entry(format!("{} {}{refused}", call.verb, call.resource)).or_default() += 1;
    }
    counts
}

/// The metric is absent until there has been one.
async fn reconciles(drover: &Drover) -> f64 {
    drover.metric("drover_reconciles_total", "").await.unwrap_or(0.0)
}

fn load_without_drover(lab: &Lab) -> Result<Load> {
    let others = lab.sandbox.process_ids().into_iter().filter(|(name, _)| !name.starts_with("drover"));
    let parts = others.chain([("nodes and EC2".to_owned(), std::process::id())]);
    let lab = parts.map(|(name, id)| Ok((name, cpu_of(id)?))).collect::<Result<_>>()?;
    // user, nice, system, and after idle and iowait the two kinds of interrupt.
    let host = ticks(&read_to_string("/proc/stat")?, &[1, 2, 3, 6, 7])?;
    Ok(Load { lab, host, ..Load::default() })
}

fn cpu_of(process: u32) -> Result<Duration> {
    let stat = read_to_string(format!("/proc/{process}/stat"))?;
    // utime and stime, counted from the end of the name, which may hold spaces.
    ticks(stat.rsplit(')').next().unwrap_or_default(), &[11, 12])
}

fn ticks(text: &str, positions: &[usize]) -> Result<Duration> {
    let field =
        |position: &usize| Ok(TICK * text.split_whitespace().nth(*position).context("a short line in /proc")?.parse()?);
    positions.iter().map(field).sum()
}

fn mib(process: u32, field: &str) -> Result<f64> {
    let status = read_to_string(format!("/proc/{process}/status"))?;
    let kib = status
        .split(field)
        .nth(1)
        .and_then(|rest| rest.split_whitespace().next())
        .with_context(|| format!("no {field}"))?;
    Ok(kib.parse::<f64>()? / 1024.0)
}
