//! `drover render`: prints the userdata of the pools in a file, with no cluster and no AWS.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, bail};

use super::{
    manifest::Manifest,
    node_flags::NodeFlags,
    node_template::{self, NodeTemplate},
};
use crate::api::config_var::Sensitive;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// YAML or JSON with MachineDeployments, MachineSets or Machines; - is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,

    /// Render only the object with this name
    #[arg(long)]
    name: Option<String>,

    /// Print a script that installs the pool's software in an image, for Packer or EC2 Image Builder
    #[arg(long)]
    prepare: bool,

    /// Whether kubelets use an external cloud provider [default: true from kubelet 1.27]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    node_external_cloud_provider: Option<bool>,

    #[command(flatten)]
    node: NodeFlags,
}

#[derive(Debug)]
struct Output {
    documents: Vec<Sensitive>,
    notes: Vec<String>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let output = render(args, &Manifest::read(&args.filename)?)?;
    // Standard output holds the documents alone, so that it can go to a validator.
    output.notes.iter().try_for_each(|note| writeln!(io::stderr(), "{note}"))?;
    let documents: Vec<_> = output.documents.iter().map(|text| text.expose().trim_end_matches('\n')).collect();
    match writeln!(io::stdout(), "{}", documents.join("\n---\n")) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot write the userdata"),
        _ => Ok(()),
    }
}

fn render(args: &Args, manifest: &Manifest) -> anyhow::Result<Output> {
    let defaults = args.node.defaults()?;
    let placeholders = "The API server, its CA, the cluster DNS and any token are placeholders. A real CA adds 1 to 2 kB. \
                        A real launch also takes the DNS domain from the cluster, and maxPods from its VPC CNI.";
    let templates = templates(manifest, args.name.as_deref())?;
    let (wanted, notes) = match args.prepare {
        false => (node_template::Output::Userdata, vec![placeholders.to_owned()]),
        true if templates.len() == 1 => (node_template::Output::PrepareScript, Vec::new()),
        true => {
            let names: Vec<_> = templates.iter().map(|it| it.meta.name()).take(10).collect();
            bail!(
                "--prepare prints one script, and {} has several pools; set --name to one of {names:?}",
                manifest.source
            )
        }
    };
    let mut output = Output { documents: Vec::new(), notes };
    for template in templates {
        let title = format!("{} {}", template.kind, template.meta.key.to_string().escape_debug());
        let (document, notes) = template
            .render(wanted, |reference| manifest.referenced(reference), &defaults, args.node_external_cloud_provider)
            .with_context(|| format!("{}: {title}", manifest.source))?;
        output.documents.push(document);
        output.notes.extend(notes.iter().map(|note| format!("{title}: {note}")));
    }
    Ok(output)
}

/// The named objects, or else all but those whose owner is in the file too.
fn templates(manifest: &Manifest, name: Option<&str>) -> anyhow::Result<Vec<NodeTemplate>> {
    let mut all = Vec::new();
    all.extend(manifest.all()?.into_iter().map(NodeTemplate::of_deployment));
    all.extend(manifest.all()?.into_iter().map(NodeTemplate::of_set));
    all.extend(manifest.all()?.into_iter().map(NodeTemplate::of_machine));
    if all.is_empty() {
        bail!(manifest.lacks(node_template::KINDS));
    }

    let present: BTreeSet<_> = all.iter().map(|it| (it.kind, it.meta.key.namespace.as_str(), it.meta.name())).collect();
    let is_top = |it: &&NodeTemplate| {
        it.meta
            .controller()
            .is_none_or(|owner| !present.contains(&(&*owner.kind, &*it.meta.key.namespace, &*owner.name)))
    };
    let tops: Vec<_> = all.iter().filter(is_top).map(|it| (it.kind, it.meta.key.clone())).collect();
    all.retain(|it| name.map_or_else(|| tops.contains(&(it.kind, it.meta.key.clone())), |name| it.meta.name() == name));
    if all.is_empty() {
        let names: Vec<_> = tops.iter().map(|(_, key)| &key.name).take(10).collect();
        bail!("{} has no object of that name; set --name to one of {names:?}", manifest.source);
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::names;

    #[derive(clap::Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }

    fn deployment(name: &str, system_spec: Value) -> Value {
        json!({
            "apiVersion": names::API_VERSION,
            "kind": "MachineDeployment",
            "metadata": {"name": name, "annotations": {format!("{}MaxPods", names::KUBELET_CONFIG_PREFIX): "77"}},
            "spec": {
                "selector": {"matchLabels": {"pool": name}},
                "template": {
                    "metadata": {"labels": {"pool": name}},
                    "spec": {
                        "versions": {"kubelet": "1.34.3"},
                        "providerSpec": {"value": {
                            "cloudProvider": "aws",
                            "cloudProviderSpec": {
                                "region": "eu-west-1", "subnetId": "subnet-0123abcd",
                                "instanceType": "t3.large", "diskSize": 50,
                            },
                            "operatingSystem": "ubuntu",
                            "operatingSystemSpec": system_spec,
                        }},
                    },
                },
            },
        })
    }

    fn rendered(objects: Value, flags: &[&str]) -> Result<Output, String> {
        let args = <Command as clap::Parser>::parse_from(["render", "-f", "-"].iter().chain(flags)).args;
        let manifest = Manifest::parse("f".to_owned(), objects.to_string().as_bytes()).unwrap();
        render(&args, &manifest).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn renders_a_pool_once_with_its_annotations_and_the_flags() {
        let pool = deployment("a", json!({}));
        let mut set = pool.clone();
        set["kind"] = json!("MachineSet");
        set["metadata"] = json!({"name": "a-1", "ownerReferences": [
            {"apiVersion": names::API_VERSION, "kind": "MachineDeployment", "name": "a", "controller": true},
        ]});
        let objects = json!([set, pool, {"apiVersion": "v1", "kind": "Namespace"}]);
        let output = rendered(objects.clone(), &["--node-pause-image=r.example/pause:1"]).unwrap();
        assert_eq!(output.documents.len(), 1);
        for expected in ["\"maxPods\": 77", "r.example/pause:1", "BOOTSTRAP-TOKEN", "--cloud-provider=external"] {
            assert!(output.documents[0].expose().contains(expected), "{expected}");
        }
        assert!(rendered(objects.clone(), &["--name=a-1"]).unwrap().notes[1].starts_with("MachineSet default/a-1"));
        assert!(rendered(objects, &["--name=b"]).unwrap_err().ends_with("one of [\"a\"]"));
    }

    #[test]
    fn references_come_from_the_file_or_get_a_note() {
        let pool = deployment(
            "a",
            json!({
                "preJoinCommands": [{"configMapKeyRef": {"name": "setup", "key": "script"}}],
                "httpProxy": {"secretKeyRef": {"name": "proxy", "key": "url"}},
            }),
        );
        let map = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "setup"}, "data": {"script": "echo hi"},
        });
        let output = rendered(json!([pool, map]), &[]).unwrap();
        assert!(output.documents[0].expose().contains("echo hi"));
        assert!(output.notes[1].contains("key url of Secret default/proxy is not in the file"), "{:?}", output.notes);
    }

    #[test]
    fn a_prepare_script_is_for_one_pool() {
        let pools = json!([deployment("a", json!({})), deployment("b", json!({"runcVersion": "1.4.9"}))]);
        assert!(rendered(pools.clone(), &["--prepare"]).unwrap_err().ends_with("one of [\"a\", \"b\"]"));
        let output = rendered(pools, &["--prepare", "--name=b", "--node-default-containerd-version=2.3.9"]).unwrap();
        let script = output.documents[0].expose();
        assert!(script.contains("\nrunc 1.4.9 ") && script.contains("\ncontainerd 2.3.9 "));
    }

    #[test]
    fn an_error_names_the_object_and_the_field() {
        let error = rendered(deployment("a", json!({"pauseImage": "a b"})), &[]).unwrap_err();
        assert!(error.starts_with("f: MachineDeployment default/a: ") && error.contains(".pauseImage: "), "{error}");
        let error = rendered(json!({"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": "Machine"}), &[]).unwrap_err();
        assert!(error.ends_with("it has cluster.x-k8s.io/v1beta1 Machine"), "{error}");
    }
}
