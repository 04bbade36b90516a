//! `drover plan`: what applying some files would do to the pools. It only reads.

mod budgets;
pub mod difference;
mod forecast;
mod pace;
mod price;
pub mod reads;
mod somewhere;
#[cfg(test)]
mod tests;
mod total;

use std::{path::PathBuf, sync::Arc};

use anyhow::{bail, ensure};
use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde_json::Value;

use self::{
    budgets::BlockingBudget,
    difference::{Difference, Effect},
    forecast::{Forecast, RolloutStep},
    price::PriceChange,
    reads::Reads,
    total::{NodeChanges, Total},
};
use super::{
    applier::{Applier, Method, applied},
    manifest::is_kind,
    output::{
        BAD, BOLD, CAUTION, FAINT, Format, GOOD, PLAIN, Reported, headings, paint, report_error, short_aws_text,
        succeed_if, table,
    },
    pool::{decoded, resume_command},
    target::{Target, block_on},
    validate::read_valid,
};
use crate::{
    api::{
        deployment::MachineDeployment,
        object::{Key, Object},
        policy::InPlace,
        problem::shortened,
        reason::Reason,
    },
    plan::{
        Context, counted,
        gate::{self, somewhere::Obstacle},
        listed,
        pods::Pod,
        pool::{choices, holds::order::earlier_pools},
        skew, software,
    },
    process::now,
    userdata::NodeDefaults,
};

/// A longer rollout shows its first and last steps.
const STEPS_SHOWN: usize = 12;
const HOLDS_SHOWN: usize = 10;
pub const POOLS_AT_ONCE: usize = 16;
/// Parts of the names of the fields that a pool's price depends on.
const PRICED_FIELDS: [&str; 3] = ["spec.replicas", "cloudproviderspec", "node-group-m"];

#[derive(clap::Args)]
pub struct Args {
    /// Files or folders with MachineDeployments; - is standard input
    #[arg(short, long, value_name = "FILE", required = true, num_args = 1..)]
    filename: Vec<PathBuf>,
    /// Exit with 1 if the files change a pool, with 0 if they do not, and with 2 after an error
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    #[serde(flatten)]
    key: Key,
    exists: bool,
    differences: Vec<Difference>,
    #[serde(flatten)]
    forecast: Forecast,
    /// What makes the rollout wait, in words.
    pace: Vec<String>,
    /// The types that the pool's `instanceRequirements` allow.
    instance_types: Vec<String>,
    /// Absent if the change concerns neither the pool's size nor its instances.
    cost: Option<PriceChange>,
    blocking_budgets: Vec<BlockingBudget>,
    /// The pods and the volumes that have nowhere to go.
    holds: Vec<String>,
    warnings: Vec<String>,
    /// Why the controller would not carry the change through.
    #[serde(rename = "obstacle")]
    pub blocked_by: Option<String>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    match show(args) {
        Ok(total) => succeed_if(!args.exit_code || total.changed_pools == 0),
        Err(error) if args.exit_code => {
            report_error(&error);
            Err(Reported(2).into())
        }
        Err(error) => Err(error),
    }
}

fn show(args: &Args) -> anyhow::Result<Total> {
    let mut manifests = read_valid(&args.filename)?;
    let previews = block_on(async {
        let (http, namespace) = args.target.connect().await?;
        let mut files = Vec::new();
        for manifest in &mut manifests {
            manifest.default_to(&namespace);
            for file in manifest.objects.iter().filter(|object| is_kind::<MachineDeployment>(object)) {
                let key = decoded(file)?.meta.key;
                ensure!(!key.name.is_empty(), "{}: a MachineDeployment has no metadata.name; add it", manifest.source);
                if let Some(flag) = args.target.namespace.as_ref().filter(|flag| **flag != key.namespace) {
                    bail!(
                        "{} puts {} in namespace {}, not {flag}; drop --namespace",
                        manifest.source,
                        key.name,
                        key.namespace
                    );
                }
                files.push((key, file));
            }
        }
        let reads = Reads::begin(&http).await?;
        let preview = async |(key, file): (Key, &Value)| match http.find::<Value>(MachineDeployment::KIND, &key).await?
        {
            Some(live) => Preview::of_applying(&reads, &live, file).await,
            None => Preview::of(&reads, None, file, false).await,
        };
        futures::stream::iter(files).map(preview).buffered(POOLS_AT_ONCE).try_collect::<Vec<_>>().await
    })?;
    let total = Total::of(&previews);
    let text = || {
        let last = (previews.len() > 1).then(|| vec![paint(BOLD, total.summary())]);
        previews.iter().map(Preview::lines).chain(last).collect::<Vec<_>>().join(&String::new())
    };
    args.format.print(&serde_json::json!({ "pools": previews, "total": total }), text)?;
    succeed_if(previews.iter().all(|preview| preview.blocked_by.is_none())).map(|()| total)
}

impl Preview {
    async fn of_applying(reads: &Reads, live: &Value, file: &Value) -> anyhow::Result<Self> {
        let (mut released, mut warnings) = (None, Vec::new());
        if let Some(helm) = Applier::of(live).filter(|it| it.method == Method::Helm) {
            match helm.released(&reads.http, &reads.helm_releases).await {
                Ok(object) => released = Some(object),
                Err(error) => warnings.push(format!(
                    "cannot read the pool's Helm release ({error:#}), so this plan may show changes that Helm would not make"
                )),
            }
        }
        let wanted = applied(live, file, released.as_ref());
        let mut preview = Self::of(reads, Some(live), &wanted, false).await?;
        preview.warnings.extend(warnings.into_iter().chain(difference::warnings_about_applying(live, file, &wanted)));
        Ok(preview)
    }

    /// An urgent rollout waits for no window and no canary.
    pub async fn of(reads: &Reads, live: Option<&Value>, wanted: &Value, is_urgent: bool) -> anyhow::Result<Self> {
        let mut deployment = decoded(wanted)?;
        if is_urgent {
            (deployment.spec.policy.canary, deployment.spec.policy.rollout_window) = (None, None);
        }
        if live.is_none() {
            // The file may have been exported from another cluster, so its UID and status mean nothing here.
            (deployment.meta.uid, deployment.status) = Default::default();
        }
        let key = deployment.meta.key.clone();
        let (Reads { http, accounts, .. }, snapshot) = (reads, reads.snapshot(&key.namespace).await?);
        let (now, server) = (now(), reads.server.clone());
        let mut warnings: Vec<_> =
            skew::warnings(&deployment.spec.template.spec, &server).into_iter().map(|cause| cause.message).collect();
        let joining = reads.joining.clone().or_assumed_for(deployment.spec.template.spec.provider.system);
        let context = Context {
            now,
            watching_since: now,
            server,
            cluster_uid: String::new(),
            join_timeout: None,
            drain_timeout: None,
            health_gate: Some(gate::DEFAULT_DURATION),
            node_defaults: Arc::new(NodeDefaults { joining, ..NodeDefaults::default() }),
        };
        let (running, volumes) = match snapshot.sets_of(&deployment).next() {
            Some(_) => reads
                .pods_and_volumes()
                .await
                .clone()
                .inspect_err(|error| warnings.push(format!("pods and volumes were not checked: {error}")))
                .unwrap_or_default(),
            None => Default::default(),
        };
        let survey_of = |pods| somewhere::survey(&snapshot, &deployment, pods, &volumes, &context);
        let followed = survey_of(running.clone());
        let unfollow = |pod: &Arc<Pod>| Arc::new(Pod { is_followed: false, ..Pod::clone(pod) });
        let account = &deployment.spec.template.spec.provider.account;
        let mut all_types = Arc::default();
        if choices::needs_instance_types(&snapshot, &deployment) {
            match accounts.with(http, account, async |ec2| ec2.all_types().await.map_err(|it| it.cause.message)).await {
                Ok(all) => all_types = all,
                Err(why) => {
                    let why = short_aws_text(&why);
                    let message =
                        "this plan replaces every node, but those that meet the instanceRequirements would stay";
                    warnings.push(format!("{message}; telling which those are needs AWS ({why})"));
                }
            }
        }
        let survey = survey_of(followed.by_node.values().flatten().map(unfollow).collect());
        let mut forecast = forecast::forecast(&snapshot, deployment.clone(), &survey, &all_types, &context);
        if deployment.paused {
            // The price is that of the pool once it has been resumed.
            let resumed = MachineDeployment { paused: false, ..deployment.clone() };
            forecast.kept = forecast::forecast(&snapshot, resumed, &survey, &all_types, &context).kept;
        }
        let is_rollout = (forecast.launches > 0 && forecast.removals > 0) || !forecast.updated_nodes.is_empty();
        let pace = if is_rollout {
            pace::describe(&deployment, !forecast.updated_nodes.is_empty(), &context)
        } else {
            Vec::new()
        };
        // This is only a warning, because the missing pool may be in the same files.
        warnings.extend(earlier_pools(&snapshot, &deployment).err().map(|cause| cause.message));

        let machines = snapshot.machines_of(&deployment);
        let joined = machines.filter(|it| it.has_joined() && deployment.spec.policy.in_place == InPlace::All);
        warnings.extend(software::not_updatable(joined.map(|it| &**it), context.joining()).map(|cause| cause.message));

        let mut blocking_budgets = Vec::new();
        if !forecast.drained_nodes.is_empty() {
            match reads.budgets().await {
                Ok((budgets, pods)) => {
                    blocking_budgets = budgets::blockers(budgets, pods, &forecast.drained_nodes, now)
                }
                Err(error) => warnings.push(format!("disruption budgets were not checked: {error}")),
            }
            let surges_workloads = is_rollout && deployment.spec.policy.surge_workloads;
            blocking_budgets
                .retain(|it| !(surges_workloads && it.pods.iter().all(|pod| pace::is_restarted(&running, pod))));
            let is_protected = |name: &&String| snapshot.node_named(name).is_some_and(|node| node.is_protected(now));
            let protected = listed(forecast.drained_nodes.iter().filter(is_protected));
            let message = format!("these Nodes are annotated do-not-disrupt, and would not be drained: {protected}");
            warnings.extend((!protected.is_empty()).then_some(message));
            warnings.extend(pace::disruptions(&running, &forecast.drained_nodes, surges_workloads, now));
        }
        let obstacles = somewhere::obstacles(&snapshot, &deployment, &followed, &forecast, &context);
        let end = &forecast.end;
        let blocked_by = match &end.reason {
            Reason::InvalidSpec | Reason::Deleting | Reason::KubeletTooNew | Reason::LastNodeInZone => {
                Some(end.message.clone())
            }
            Reason::Paused => {
                warnings.push(format!("the pool is paused, so no node is replaced until {}", resume_command(&key)));
                None
            }
            _ if obstacles.iter().any(|it| matches!(it, Obstacle::Template(_))) => {
                Some("the rollout would evict nothing, because pods could not run on the new nodes".to_owned())
            }
            other => {
                let is_stuck = ![Reason::Complete, Reason::LocalVolume].contains(other) && !forecast.truncated;
                warnings.extend(is_stuck.then(|| format!("the change would not complete: {end}")));
                None
            }
        };
        let mut differences = live.map(|live| difference::differences(live, wanted)).unwrap_or_default();
        if let Some((from, to)) = forecast.new_image.clone().filter(|_| !differences.is_empty()) {
            let (field, effect) = ("image".to_owned(), Effect::WithNewNodes);
            differences.push(Difference { field, from: from.into(), to: to.into(), effect });
        }
        let holds = obstacles.into_iter().map(|(Obstacle::Template(why) | Obstacle::Node(why))| why.message).collect();
        let concerns_price = |it: &Difference| {
            let field = it.field.to_lowercase();
            let decides_image =
                field.ends_with("system") || (field.ends_with(".kubelet") && !context.joining().installs_software());
            it.effect != Effect::None && (PRICED_FIELDS.iter().any(|part| field.contains(part)) || decides_image)
        };
        let is_priced = live.is_none() || differences.iter().any(concerns_price);
        let mut preview = Self {
            instance_types: Vec::new(),
            cost: None,
            key,
            exists: live.is_some(),
            differences,
            forecast,
            pace,
            blocking_budgets,
            holds,
            warnings,
            blocked_by,
        };
        if is_priced {
            preview.add_cost(http, accounts, &snapshot, &deployment, context.joining()).await;
        }
        Ok(preview)
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![paint(BOLD, format!("MachineDeployment {}: {}", self.key, self.summary()))];
        if !self.differences.is_empty() {
            lines.push(String::new());
            lines.extend(self.differences.iter().flat_map(describe));
        }
        if !self.forecast.steps.is_empty() {
            lines.push(String::new());
            lines.extend(self.steps().iter().map(|line| format!("  {line}")));
            lines.extend(self.pace.iter().map(|line| format!("  {}", paint(PLAIN, line))));
        }
        let types =
            (!self.instance_types.is_empty()).then(|| format!("Instance types: {}", self.instance_types.join(", ")));
        let of_aws: Vec<_> = types.into_iter().chain(self.cost.iter().flat_map(PriceChange::lines)).collect();
        lines.extend((!of_aws.is_empty()).then(String::new));
        lines.extend(of_aws.iter().map(|line| format!("  {}", paint(PLAIN, line))));
        let mut notes = Vec::new();
        for BlockingBudget { budget, message, pods } in &self.blocking_budgets {
            let text = format!("a drain would wait at pod {}: budget {budget} {message}", listed(pods));
            notes.push((CAUTION, "blocked:", text));
        }
        notes.extend(self.holds.iter().take(HOLDS_SHOWN).map(|text| (CAUTION, "blocked:", text.clone())));
        if self.holds.len() > HOLDS_SHOWN {
            notes.push((
                CAUTION,
                "blocked:",
                format!("and {} more, which -o json lists", self.holds.len() - HOLDS_SHOWN),
            ));
        }
        notes.extend(self.warnings.iter().map(|text| (CAUTION, "warning:", text.clone())));
        notes.extend(self.blocked_by.iter().map(|text| (BAD, "error:", text.clone())));
        lines.extend((!notes.is_empty()).then(String::new));
        lines.extend(
            notes.iter().map(|(style, label, text)| format!("  {} {}", paint(*style, label), paint(PLAIN, text))),
        );
        lines
    }

    fn summary(&self) -> String {
        let work = NodeChanges::of(&self.forecast).describe();
        match (self.exists, self.differences.is_empty(), work.is_empty()) {
            (false, _, true) => "new".to_owned(),
            (false, _, false) => format!("new; {work}"),
            (true, true, true) => "no change".to_owned(),
            (true, true, false) => format!("no change; the work under way {work}"),
            (true, false, true) => "touches no node".to_owned(),
            (true, false, false) => work,
        }
    }

    fn steps(&self) -> Vec<String> {
        let Forecast { steps, most_instances, fewest_available, truncated, .. } = &self.forecast;
        let row = |(index, step): (usize, &RolloutStep)| {
            let actions = [(step.launch, "launch"), (step.remove, "drain"), (step.update, "update")];
            let actions = actions.iter().filter(|(count, _)| *count > 0).map(|(count, verb)| format!("{verb} {count}"));
            vec![(index + 1).to_string(), listed(actions), step.instances.to_string(), step.available.to_string()]
        };
        let mut rows: Vec<_> = steps.iter().enumerate().map(row).collect();
        if rows.len() > STEPS_SHOWN {
            let end = if *truncated { rows.len() } else { rows.len() - 2 };
            rows.splice(STEPS_SHOWN / 2..end, [vec![paint(FAINT, "...")]]);
        }
        rows.insert(0, headings(&["STEP", "ACTION", "INSTANCES", "AVAILABLE"]));
        let (most, fewest) = (counted(*most_instances, "instance"), counted(*fewest_available, "available node"));
        let causes = listed(self.forecast.causes.iter().map(|(cause, count)| format!("{cause} ({count})")));
        let causes = if causes.is_empty() { causes } else { format!(" Nodes leave for: {causes}.") };
        let extra =
            (self.forecast.extra_nodes > 0).then(|| "One extra node makes room, and goes at the end.".to_owned());
        [table(&rows), vec![format!("At most {most}, at least {fewest}.{causes}")], Vec::from_iter(extra)].concat()
    }
}

fn describe(difference: &Difference) -> [String; 2] {
    let (style, effect) = match difference.effect {
        Effect::None => (FAINT, "means the same as before"),
        Effect::Setting => (FAINT, "a setting of the pool"),
        Effect::Scale => (GOOD, "scales the pool"),
        Effect::NewNodes => (GOOD, "affects only nodes that launch later"),
        Effect::InPlace => (GOOD, "changes nodes in place"),
        Effect::Update => (GOOD, "updates nodes in place, and evicts no pod"),
        Effect::DrainAndUpdate => (CAUTION, "drains nodes and updates them in place"),
        Effect::WithNewNodes => (CAUTION, "comes with the new nodes"),
        Effect::ReplaceUnfit => (CAUTION, "replaces only the nodes that no longer fit"),
        Effect::ReplaceByPolicy => {
            (CAUTION, "replaces nodes; the annotation drover/in-place: \"true\" would avoid that")
        }
        Effect::Replace => (CAUTION, "replaces nodes, because the change needs a new instance"),
    };
    let shown = |value: &Value| {
        let text = match value {
            Value::Null => "(unset)".to_owned(),
            Value::String(text) if !text.is_empty() => text.clone(),
            other => other.to_string(),
        };
        paint(PLAIN, shortened(&text, 200))
    };
    [
        format!("  {}", paint(PLAIN, &difference.field)),
        format!("    {} -> {}   {}", shown(&difference.from), shown(&difference.to), paint(style, effect)),
    ]
}
