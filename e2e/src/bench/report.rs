//! A run as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::meter::Load;
use super::{Milestone, Phase, Run};

/// The share of the host's CPU from which the lab, or other work, holds drover back.
const LAB_LIMITS_FROM: f64 = 0.6;
const DISTURBED_FROM: f64 = 0.15;

fn listed<T: Display>(counts: impl IntoIterator<Item = (impl Display, T)>) -> String {
    counts.into_iter().map(|(name, count)| format!("{name} {count}")).collect::<Vec<_>>().join(", ")
}

fn seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}

fn total(counts: &BTreeMap<String, usize>) -> f64 {
    counts.values().sum::<usize>() as f64
}

impl Load {
    fn explain(&self, f: &mut Formatter) -> fmt::Result {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let share = |time: Duration| time.div_duration_f64(self.wall) / cores as f64;
        let lab = self.lab.values().sum();
        let parts = listed(self.lab.iter().map(|(name, cpu)| (name, seconds(*cpu))));
        writeln!(f, "  lab's CPU   {:.0}% of {cores} cores: {parts}", 100.0 * share(lab))?;
        if share(lab) > LAB_LIMITS_FROM && lab > 3 * self.drover {
            writeln!(f, "              The lab, not drover, is the limit.")?;
        }
        let others = share(self.host.saturating_sub(lab + self.drover));
        if others > DISTURBED_FROM {
            writeln!(
                f,
                "              Other work took {:.0}% of the host, so these times are too long.",
                100.0 * others
            )?;
        }
        Ok(())
    }
}

impl Phase {
    pub(super) fn show_costs(&self, machines: u32, f: &mut Formatter) -> fmt::Result {
        let per_machine = |amount: f64| amount / f64::from(machines);
        let (cpu, calls, writes) = (self.load.drover, total(&self.aws_calls), total(&self.writes));
        let each = per_machine(cpu.as_secs_f64() * 1000.0);
        writeln!(
            f,
            "  drover      CPU {:.2} s ({each:.1} ms per Machine), peak {:.0} MiB ({:.0} of them code), {} reconciles",
            cpu.as_secs_f64(),
            self.peak_mib,
            self.file_mib,
            self.reconciles
        )?;
        let (each, throttled) = (per_machine(calls), self.throttled);
        writeln!(
            f,
            "  AWS calls   {calls} ({each:.2} per Machine, {throttled} throttled): {}",
            listed(&self.aws_calls)
        )?;
        let (each, approvals) = (per_machine(writes), self.approvals);
        writeln!(
            f,
            "  API writes  {writes} ({each:.2} per Machine, {approvals} approvals aside): {}",
            listed(&self.writes)
        )?;
        let reads = total(&self.reads);
        writeln!(f, "  API reads   {reads} ({:.2} per Machine): {}", per_machine(reads), listed(&self.reads))?;
        self.load.explain(f)
    }
}

impl Run {
    fn baseline_of(&self, milestone: &Milestone) -> Duration {
        self.baseline.per_write.mul_f64(milestone.writes as f64) + milestone.least
    }

    fn ratio(&self, milestone: &Milestone) -> f64 {
        milestone.after.div_duration_f64(self.baseline_of(milestone))
    }

    fn per_machine(&self, amount: f64) -> f64 {
        amount / f64::from(self.plan.machines)
    }

    fn show(&self, phase: &Phase, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "\n{}", phase.name)?;
        for milestone in &phase.milestones {
            write!(f, "  {:<11} {}", milestone.name, seconds(milestone.after))?;
            // A restart needs no writes, so there is nothing to compare it with.
            if phase.name != "restart" {
                let (least, writes) = (milestone.least, self.baseline_of(milestone) - milestone.least);
                let parts = format!("{} for {} writes, {} for EC2", seconds(writes), milestone.writes, seconds(least));
                write!(f, ", {:.1} times the baseline ({parts})", self.ratio(milestone))?;
            }
            writeln!(f)?;
        }
        phase.show_costs(self.plan.machines, f)
    }

    /// Each with its measure, its limit and their unit.
    fn targets(&self) -> Option<Vec<(&'static str, f64, f64, &'static str)>> {
        let (up, down) = (self.phases.first()?, self.phases.last()?);
        let time = |phase: &Phase, name| phase.milestone(name).map(|milestone| milestone.after.as_secs_f64());
        let peak = self.phases.iter().map(|phase| phase.peak_mib).fold(0.0, f64::max);
        let mut targets = vec![];
        if self.plan.machines >= 1000 {
            targets.push(("launch / baseline", self.ratio(up.milestone("launched")?), 2.0, ""));
        }
        match (self.plan.machines, self.plan.pools) {
            (1000, 1) => targets.extend([
                ("all launched", time(up, "launched")?, 15.0, " s"),
                ("all available", time(up, "available")?, 30.0, " s"),
                ("all terminated", time(down, "terminated")?, 20.0, " s"),
                ("CPU until available", up.load.drover.as_secs_f64(), 8.0, " s"),
                ("peak memory", peak, 60.0, " MiB"),
                ("AWS calls per Machine", self.per_machine(total(&up.aws_calls)), 2.2, ""),
                ("API writes per Machine", self.per_machine(total(&up.writes)), 7.0, ""),
            ]),
            (5000, _) => targets.push(("peak memory", peak, 150.0, " MiB")),
            _ => {}
        }
        Some(targets)
    }
}

pub(super) fn verdict(measure: f64, limit: f64) -> &'static str {
    if measure <= limit { "met" } else { "MISSED" }
}

impl Display for Run {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "=== Machines: {}, pools: {}", self.plan.machines, self.plan.pools)?;
        writeln!(f, "The API server takes {:.2} ms per plain write.", self.baseline.per_write.as_secs_f64() * 1000.0)?;
        writeln!(
            f,
            "A pool of one, made after the fleet's first launch, was launched in {}.",
            seconds(self.bystander)
        )?;
        self.phases.iter().try_for_each(|phase| self.show(phase, f))?;
        let targets = self.targets().unwrap_or_default();
        if !targets.is_empty() {
            writeln!(f, "\ntargets")?;
        }
        for (name, measure, limit, unit) in targets {
            writeln!(f, "  {name:<23} {measure:.2}{unit}, at most {limit}{unit}: {}", verdict(measure, limit))?;
        }
        Ok(())
    }
}

/// How CPU per Machine grows from 500 to 5,000 in one pool, if both were run.
pub fn growth(runs: &[Run]) -> Option<String> {
    let cost = |machines| {
        let run = runs.iter().find(|run| (run.plan.machines, run.plan.pools) == (machines, 1))?;
        Some(run.per_machine(run.phases.first()?.load.drover.as_secs_f64()))
    };
    let factor = cost(5000)? / cost(500)?;
    Some(format!("CPU per Machine, 5,000 against 500: {factor:.2} times, at most 1.5: {}", verdict(factor, 1.5)))
}
