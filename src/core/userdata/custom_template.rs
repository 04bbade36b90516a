//! Renders an admin's `userdataTemplate` in place of the built-in userdata.

use std::io;

use minijinja::{Error, ErrorKind, value::Serde};
use serde_json::{Value, json};

use super::{
    Boot, MAX_BYTES,
    document::{Document, compressed, gzip, template_values},
    files::File,
    kubelet,
    script::cloud_provider_name,
    templates,
};
use crate::api::{
    config_var::Sensitive,
    host::Taint,
    problem::{Problem, nearest, quoted},
    system::OperatingSystem,
};

const FIELD: &str = "operatingSystemSpec.userdataTemplate";
/// These two limits give a template with a very long loop a clear error.
const MAX_STEPS: u64 = 200_000;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

pub fn render(template: &Sensitive, boot: &Boot, files: &[File], built_in: &Document) -> Result<Document, Problem> {
    let variables = variables(boot, files, built_in);
    // cloud-init expects `#cloud-config` or `#!` at the first byte, so a byte-order mark and leading space are removed.
    let source = template.expose().trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text =
        (boot.expand_template)(&source, &variables).map_err(|why| Problem::new(FIELD, why))?.trim_start().to_owned();
    if text.is_empty() {
        return Err(Problem::new(FIELD, "gives no output; write a document, or remove the field"));
    }
    // cloud-init keeps only the last of two equal keys, which would silently drop the bootstrap.
    let is_repeated = |key: &&str| text.lines().filter(|line| line.starts_with(*key)).count() > 1;
    let keys = ["runcmd:", "write_files:", "ssh_authorized_keys:"];
    if let Some(key) = keys.into_iter().find(is_repeated).filter(|_| text.starts_with("#cloud-config")) {
        let advice = "add commands and files by preJoinCommands, and keys by sshPublicKeys";
        return Err(Problem::new(FIELD, format!("gives `{key}` twice, and cloud-init would drop the first; {advice}")));
    }
    let bytes = match (boot.system, serde_json::from_str::<Value>(&text)) {
        (OperatingSystem::Flatcar, Ok(ignition)) if text.len() > MAX_BYTES => {
            compressed(&ignition).to_string().into_bytes()
        }
        (OperatingSystem::Flatcar, Ok(ignition)) => ignition.to_string().into_bytes(),
        (OperatingSystem::Flatcar, Err(error)) if text.starts_with('{') => {
            let place = format!("line {}, column {}", error.line(), error.column());
            return Err(Problem::new(FIELD, format!("gives no valid JSON for Ignition; see {place} of its output")));
        }
        (OperatingSystem::Flatcar, Err(_)) => text.clone().into_bytes(),
        _ => gzip(&text),
    };
    Ok(Document { text: Sensitive::new(text), bytes })
}

fn variables(boot: &Boot, files: &[File], built_in: &Document) -> Value {
    let content = |path: &str| files.iter().find(|file| file.path == path).map(|file| &file.content);
    json!({
        "operatingSystem": boot.system.name(),
        "region": boot.region,
        "cloudProvider": cloud_provider_name(boot.cloud_provider),
        "apiServer": boot.cluster.api_server,
        "caCertificate": boot.cluster.ca_pem,
        "clusterDNS": boot.cluster.dns,
        "token": boot.token,
        "bootstrapKubeconfig": content(kubelet::BOOTSTRAP_KUBECONFIG_PATH),
        "kubeletVersion": boot.kubelet.to_string(),
        "kubeletConfig": content(kubelet::CONFIG_PATH),
        "kubeletFlags": kubelet::flags(boot, &boot.environment()),
        "labels": boot.labels,
        "taints": boot.taints.iter().map(Taint::to_string).collect::<Vec<_>>(),
        "sshPublicKeys": boot.ssh_public_keys,
        "files": template_values(files),
        "defaultUserdata": built_in.text,
    })
}

/// Call this only in a process of its own. A template can still overflow the stack or take all the memory.
pub fn expand(source: &str, variables: &Value) -> Result<String, String> {
    let mut engine = templates::engine().map_err(|error| explain(&error))?;
    engine.set_fuel(Some(MAX_STEPS));
    let template = engine.template_from_str(source).map_err(|error| explain(&error))?;
    let mut output = io::Cursor::new(vec![0; MAX_OUTPUT_BYTES].into_boxed_slice());
    if let Err(error) = template.render_captured_to(Serde(variables), &mut output) {
        let known: Vec<_> = variables.as_object().into_iter().flat_map(|map| map.keys()).map(String::as_str).collect();
        let is_unknown = |name: &String| !known.contains(&name.as_str()) && engine.globals().all(|(it, _)| it != name);
        let unknown = template.undeclared_variables(false).into_iter().filter(is_unknown).min();
        return Err(match unknown.filter(|_| error.kind() == ErrorKind::UndefinedError) {
            Some(name) => match nearest(&name, known.iter().copied()) {
                Some(meant) => format!("uses the unknown variable {}; did you mean {meant}?", quoted(&name)),
                None => format!("uses the unknown variable {}; the variables are {}", quoted(&name), known.join(", ")),
            },
            None => explain(&error),
        });
    }
    let length = output.position() as usize;
    Ok(String::from_utf8_lossy(&output.get_ref()[..length]).into_owned())
}

/// Describes a template error. The detail of an error at run time is left out, because it can quote the token.
fn explain(error: &Error) -> String {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel | ErrorKind::WriteFailure, _) => {
            "runs too long or writes too much; shorten its loops".into()
        }
        (ErrorKind::SyntaxError, Some(detail)) => {
            format!(
                "syntax error{line}: {detail}; \
                 put text that only looks like Jinja between {{% raw %}} and {{% endraw %}}"
            )
        }
        (kind, _) => format!("{kind}{line}; correct that line, and try it with drover render"),
    }
}
