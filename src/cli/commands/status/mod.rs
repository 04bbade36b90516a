//! `drover status`: the pools of one or more clusters, as a tree.

mod tree;

use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;

use self::tree::Entry;
use super::{
    machine,
    output::{BAD, BOLD, PLAIN, Screen, paint, print, succeed_if},
    pool,
    target::{Target, Targets, block_on, explained},
};
use crate::{
    api::{
        deployment::MachineDeployment,
        object::{Key, Object},
    },
    kube::{
        follow::{Followed, follow},
        http::Http,
        read,
    },
    process::error_chain,
};

/// A cluster that does not answer must not hold up the view of the others for long.
const FIRST_ANSWER: Duration = Duration::from_secs(10);
const DRAW_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Show only this MachineDeployment, MachineSet or Machine, or the Machine of this Node or instance id
    #[arg(value_parser = pool::name)]
    name: Option<String>,
    /// Keep the view up to date until Ctrl-C
    #[arg(short, long)]
    watch: bool,
    /// The form of the output; wide adds each Machine's Node, instance type, capacity type, image, containerd and runc
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Form,
    #[command(flatten)]
    targets: Targets,
    /// Show every namespace
    #[arg(short = 'A', long, help_heading = "Cluster")]
    all_namespaces: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Form {
    Text,
    Wide,
    Json,
}

/// One cluster. An empty namespace is all of them.
struct Source {
    context: Option<String>,
    connection: Option<(Http, String)>,
    followed: Mutex<Followed>,
}

#[derive(Serialize)]
struct View {
    context: Option<String>,
    error: Option<String>,
    items: Vec<Entry>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    block_on(async {
        let sources = join_all(args.targets.each().into_iter().map(|target| args.open(target))).await;
        if let [only] = sources.as_slice() {
            args.fail_if_unusable(only).await?;
        }
        if args.watch {
            return args.watch(&sources).await;
        }
        let views = args.views(&sources);
        match args.output {
            Form::Json => print([format!("{:#}", serde_json::json!({ "clusters": views }))])?,
            Form::Text | Form::Wide => print(args.lines(&sources, &views, false))?,
        }
        succeed_if(views.iter().all(|view| view.error.is_none()))
    })
}

impl Args {
    async fn open(&self, target: Target) -> Source {
        let mut connection = None;
        let read = async {
            let (http, namespace) = target.connect().await?;
            let (http, namespace) =
                connection.insert((http, if self.all_namespaces { String::new() } else { namespace }));
            let answer = tokio::time::timeout(FIRST_ANSWER, read::server_version(http)).await;
            answer.ok().context("no answer from the API server: timed out")??;
            let pools = read::pools(http, namespace).await.map_err(explained)?;
            let Some(name) = self.name.as_deref().filter(|name| tree::entries(&pools, Some(name)).is_empty()) else {
                return Ok(pools);
            };
            let Some(machine) = machine::of_node_or_instance(http, namespace, name).await? else { return Ok(pools) };
            *namespace = machine.meta.key.namespace;
            read::pools(http, namespace).await.map_err(explained)
        };
        let followed = match read.await {
            Ok(snapshot) => Followed { snapshot, error: None },
            Err(error) => Followed { error: Some(error_chain(error.as_ref())), ..Followed::default() },
        };
        Source { context: target.cluster.context, connection, followed: Mutex::new(followed) }
    }

    /// If only one cluster was asked for, an error in reading it fails the command.
    async fn fail_if_unusable(&self, source: &Source) -> anyhow::Result<()> {
        let view = self.view(source);
        match (view.error, &self.name, &source.connection) {
            (Some(error), ..) => bail!(error),
            (None, Some(name), _) if view.items.is_empty() && self.all_namespaces => {
                bail!("no namespace has a pool {name}")
            }
            (None, Some(name), Some((http, namespace))) if view.items.is_empty() => {
                Err(pool::not_found(http, MachineDeployment::KIND, &Key::new(namespace, name)).await)
            }
            _ => Ok(()),
        }
    }

    fn view(&self, source: &Source) -> View {
        let followed = source.followed.lock();
        let items = tree::entries(&followed.snapshot, self.name.as_deref());
        View { context: source.context.clone(), error: followed.error.clone(), items }
    }

    fn views(&self, sources: &[Source]) -> Vec<View> {
        sources.iter().map(|source| self.view(source)).collect()
    }

    /// A `brief` view counts the healthy Machines instead of listing them.
    fn lines(&self, sources: &[Source], views: &[View], brief: bool) -> Vec<String> {
        // When a watch goes to a log, changing ages would print the view again at every refresh.
        let with_age = !self.watch || Screen::size().is_some();
        let wide = self.output == Form::Wide;
        let style = tree::Style { with_namespace: self.all_namespaces, with_age, brief, wide, narrow: false };
        let section = |(source, view): (&Source, &View)| {
            let title =
                view.context.as_ref().filter(|_| views.len() > 1).map(|it| paint(BOLD, format!("Context {it}")));
            let mut lines = Vec::from_iter(title);
            lines.extend(
                view.error.iter().map(|error| format!("{} {}", paint(BAD, "unreachable:"), paint(PLAIN, error))),
            );
            match source.connection.as_ref().map(|(_, namespace)| namespace.as_str()) {
                _ if !view.items.is_empty() => {
                    lines.extend(style.draw_within(&view.items, Screen::size().map(|(columns, _)| columns)))
                }
                _ if view.error.is_some() => {}
                _ if self.name.is_some() => lines.push("No pool has that name.".to_owned()),
                Some("") | None => lines.push("No pools.".to_owned()),
                Some(namespace) => lines.push(format!("No pools in namespace {namespace}. -A shows every namespace.")),
            }
            lines
        };
        sources.iter().zip(views).map(section).collect::<Vec<_>>().join(&String::new())
    }

    async fn watch(&self, sources: &[Source]) -> anyhow::Result<()> {
        let watches = sources.iter().filter_map(|source| {
            let (http, namespace) = source.connection.as_ref()?;
            Some(follow(http, namespace, &source.followed))
        });
        let draw = async {
            let (mut screen, mut printed) = (Screen::default(), String::new());
            loop {
                let views = self.views(sources);
                if self.output == Form::Json {
                    let line = serde_json::json!({ "clusters": views }).to_string();
                    print((line != printed).then_some(&line))?;
                    printed = line;
                } else {
                    let mut lines = self.lines(sources, &views, false);
                    if !Screen::has_room_for(&lines) {
                        lines = self.lines(sources, &views, true);
                    }
                    lines.extend(Screen::size().is_none().then(String::new));
                    screen.show(lines)?;
                }
                tokio::time::sleep(DRAW_EVERY).await;
            }
        };
        tokio::select! {
            failure = draw => failure,
            _ = join_all(watches) => bail!("none of the contexts can be used"),
        }
    }
}
