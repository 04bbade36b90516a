//! Gives drover's Deployment the credentials, proxy and node settings in upstream's.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use k8s_openapi::api::core::v1::{EnvVar, SecretVolumeSource, Volume};
use serde_json::{Map, Value, json};

use super::{Effect, MigrationStep, Observation, Plan, kubeone};
use crate::{
    api::{
        builtin::{DEPLOYMENT, SECRET},
        config_var::{Sensitive, SourceKind},
        fields::go_bool,
        kubelet_settings::feature_gate,
        names::{MIGRATED_KEYS_SECRET, MIGRATED_SECRET, SYSTEM_NAMESPACE},
        object::{Key, StringMap},
        system::{
            environment::{certificates, no_proxy, proxy_url},
            registry::{self, RegistryMirror},
        },
        time::parse_duration,
        upstream,
    },
    commands::controller_deployment::{
        ControllerDeployment, KEY_VARIABLES, ROLE_VARIABLES, Sources, from_secret, plain_variable,
    },
};

pub const REGISTRY_LOGINS: &str = "node-registry-credentials-secret";
const FOLDER: &str = "/etc/drover/migrated";
const TRUST_VARIABLE: &str = "SSL_CERT_FILE";
/// Go trusts the certificates in this folder in addition to `SSL_CERT_FILE`. Rust's TLS does so only if this variable
/// is set, and would otherwise refuse AWS's certificates.
const PUBLIC_TRUST: (&str, &str) = ("SSL_CERT_DIR", "/etc/ssl/certs");

/// Flags that concern only upstream's own process.
const OF_THE_PROCESS: [&str; 11] = [
    "log-debug",
    "log-format",
    "health-probe-address",
    "metrics-address",
    "worker-health-probe-address",
    "worker-metrics-address",
    "enable-leader-election",
    "leader-elect",
    "leader-election-namespace",
    "namespace",
    "node-csr-approver",
];

/// What becomes of one of upstream's flags.
enum Translation {
    Dropped,
    /// drover's flag, and its value.
    Flag(&'static str, String),
    /// drover's flag, and the content of the file that it names.
    File(&'static str, String),
    /// drover's variable, whose value is kept out of its Deployment.
    Secret(&'static str, String),
    /// The certificate authorities that the controller itself trusts.
    Trust(String),
}

/// Adds the steps that configure `drover`, and a blocker for each setting that cannot be carried over.
pub fn settings(observed: &Observation, drover: &ControllerDeployment, plan: &mut Plan) {
    let (controllers, sources) = (&observed.controllers, &observed.sources);
    if let Err(why) = drover.check_limits() {
        plan.block(None, why);
    }
    let mut copier = SettingsCopier {
        sources,
        before: drover,
        after: drover.clone(),
        secrets: BTreeMap::new(),
        carried: BTreeSet::new(),
        plan,
    };
    if let Some(manager) = &controllers.system_manager {
        copier.flags(manager, |name, value| translate_node_flag(manager, name, value, sources));
    }
    if let Some(controller) = &controllers.machine_controller {
        let writes_userdata = controllers.system_manager.is_none();
        copier.flags(controller, |name, value| {
            translate_controller_flag(controller, name, value, writes_userdata, sources)
        });
        copier.variables(controller);
        if controller.flag("skip-eviction-after").or(copier.after.flag("skip-eviction-after")).is_none() {
            let change = "machine-controller gives up a blocked drain after 2h; drover does not, unless given --skip-eviction-after";
            copier.plan.findings.push(change.to_owned());
        }
    }
    copier.finish();
}

pub fn login_source(reference: &str) -> Option<(SourceKind, Key)> {
    let (namespace, name) = reference.split_once('/')?;
    let is_name = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    (is_name(namespace) && is_name(name)).then(|| (SourceKind::Secret, Key::new(namespace, name)))
}

fn translate_controller_flag(
    controller: &ControllerDeployment,
    name: &str,
    value: &str,
    writes_userdata: bool,
    sources: &Sources,
) -> Result<Translation, String> {
    let duration = |flag| parse_duration(value).map(|_| Translation::Flag(flag, value.to_owned()));
    upstream::check_limit(name, value)?;
    match name {
        "join-cluster-timeout" => duration("join-cluster-timeout"),
        "skip-eviction-after" => duration("skip-eviction-after"),
        "ca-bundle" => bundle(controller, value, sources).map(Translation::Trust),
        "cluster-dns" => Ok(Translation::Dropped),
        "node-external-cloud-provider" => translate_node_flag(controller, name, value, sources),
        _ if writes_userdata => translate_node_flag(controller, name, value, sources),
        // With operating-system-manager there, upstream ignores its own node flags.
        _ if name.starts_with("node-") => Ok(Translation::Dropped),
        _ => translate_node_flag(controller, name, value, sources),
    }
}

/// Each value is checked as `drover run` will check it. No error shows the value.
fn translate_node_flag(
    owner: &ControllerDeployment,
    name: &str,
    value: &str,
    sources: &Sources,
) -> Result<Translation, String> {
    fn each<T>(
        flag: &'static str,
        list: &str,
        check: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Translation, String> {
        let entries: Vec<_> = list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect();
        entries.iter().try_for_each(|entry| check(entry).map(drop))?;
        Ok(Translation::Flag(flag, entries.join(",")))
    }
    match name {
        "cluster-dns" => each("node-cluster-dns", value, |address| {
            address.parse::<IpAddr>().map_err(|_| "is not a list of IP addresses".to_owned())
        }),
        "pause-image" | "node-pause-image" => each("node-pause-image", value, registry::image),
        "node-http-proxy" => proxy_url(value).map(|_| Translation::Secret("DROVER_NODE_HTTP_PROXY", value.to_owned())),
        "node-no-proxy" => each("node-no-proxy", value, no_proxy),
        "node-insecure-registries" => each("node-insecure-registries", value, registry::host),
        "node-registry-mirrors" => each("node-registry-mirrors", value, RegistryMirror::parse),
        "node-containerd-registry-mirrors" => each("node-containerd-registry-mirrors", value, RegistryMirror::parse),
        "node-kubelet-feature-gates" => each("node-kubelet-feature-gates", value, |pair| {
            let (gate, state) = pair.split_once('=').unwrap_or((pair, ""));
            feature_gate(gate, state)
        }),
        "external-cloud-provider" | "node-external-cloud-provider" => {
            let is_external = go_bool(value).ok_or("is not a boolean")?;
            Ok(Translation::Flag("node-external-cloud-provider", is_external.to_string()))
        }
        "override-bootstrap-kubelet-apiserver" => {
            upstream::api_server(value).map(|url| Translation::Flag("node-api-server", url))
        }
        "ca-bundle" if owner.flag("host-ca-bundle").is_some() => Ok(Translation::Dropped),
        "ca-bundle" | "host-ca-bundle" => Ok(Translation::File("node-extra-ca-file", bundle(owner, value, sources)?)),
        "kubernetes-ca-bundle" => Ok(Translation::File("node-ca-file", bundle(owner, value, sources)?)),
        REGISTRY_LOGINS => Ok(Translation::File("node-registry-credentials-file", docker_config(value, sources)?)),
        "container-runtime" | "node-container-runtime" if value != "containerd" => {
            Err("drover's nodes run containerd".to_owned())
        }
        "initial-taints" => Err("put them in each MachineDeployment's spec.template.spec.taints".to_owned()),
        "bootstrap-token-service-account-name" => {
            Err("drover's nodes join by bootstrap token, so the API server must accept those".to_owned())
        }
        "kubeconfig" | "master" | "worker-cluster-kubeconfig" => {
            Err("drover manages the cluster that it runs in".to_owned())
        }
        _ if name == "container-runtime" || OF_THE_PROCESS.contains(&name) => Ok(Translation::Dropped),
        _ if upstream::IGNORED_FLAGS.iter().any(|(idle, _)| *idle == name) => Ok(Translation::Dropped),
        _ => Err("drover knows no such setting".to_owned()),
    }
}

fn bundle(owner: &ControllerDeployment, path: &str, sources: &Sources) -> Result<String, String> {
    let content = owner.file(path, sources).ok_or("the file comes from no Secret or ConfigMap that exists")?;
    Ok(certificates(content.expose())?.concat())
}

/// Upstream takes a Docker config, or a Secret with one key for each registry.
fn docker_config(reference: &str, sources: &Sources) -> Result<String, String> {
    let entries = login_source(reference).and_then(|source| sources.get(&source));
    let entries = entries.ok_or("it names no Secret that exists, as NAMESPACE/NAME")?;
    let login = |(registry, login): (&String, &Sensitive)| {
        (registry.clone(), serde_json::from_str::<Value>(login.expose()).unwrap_or_default())
    };
    let config = match entries.get(".dockerconfigjson") {
        Some(config) => config.expose().to_owned(),
        None => json!({ "auths": entries.iter().map(login).collect::<Map<_, _>>() }).to_string(),
    };
    registry::logins(&config).map(|_| config)
}

struct SettingsCopier<'a> {
    sources: &'a Sources,
    before: &'a ControllerDeployment,
    after: ControllerDeployment,
    /// The entries for drover's own Secrets, by the Secret's name.
    secrets: BTreeMap<&'static str, StringMap>,
    carried: BTreeSet<String>,
    plan: &'a mut Plan,
}

impl SettingsCopier<'_> {
    fn flags(&mut self, owner: &ControllerDeployment, translate: impl Fn(&str, &str) -> Result<Translation, String>) {
        let mut words = Vec::new();
        for flag in owner.flags().iter().filter(|flag| !flag.value.is_empty()) {
            match translate(&flag.name, &flag.value) {
                Ok(Translation::Dropped) => {}
                Ok(Translation::Flag(name, value)) => match self.after.flag(name) {
                    None => words.push(format!("--{name}={value}")),
                    Some(_) if self.after.flags().iter().any(|own| own.name == name && own.value == value) => {}
                    Some(_) => self
                        .plan
                        .findings
                        .push(format!("drover keeps its own --{name}, though {}'s differs", owner.name())),
                },
                Ok(Translation::File(name, content)) if self.after.flag(name).is_none() => {
                    words.push(format!("--{name}={}", self.file(name, content)));
                }
                Ok(Translation::File(..)) => {}
                Ok(Translation::Secret(name, value)) => self.secret_variable(name, value),
                Ok(Translation::Trust(content)) => self.trust(content),
                Err(why) => self.refuse(&flag.name, format!("the flag -{} of {}", flag.name, owner.name()), &why),
            }
        }
        self.carried.extend(words.iter().filter_map(|word| word.split('=').next()).map(str::to_owned));
        if !words.is_empty() {
            self.after.set_flags(&words);
        }
    }

    fn variables(&mut self, owner: &ControllerDeployment) {
        let has_credentials = KEY_VARIABLES.iter().chain(&ROLE_VARIABLES).any(|name| self.has_variable(name));
        for (name, variable) in owner.variables(self.sources) {
            let is_proxy = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"].contains(&name.to_uppercase().as_str());
            let is_key = KEY_VARIABLES.contains(&name.as_str());
            // Upstream reads only the role variables. An endpoint variable is copied too, because it belongs to the
            // same account.
            let is_aws = name.starts_with("AWS_ASSUME_ROLE_") || name.starts_with("AWS_ENDPOINT_URL");
            let is_wanted = is_proxy || is_aws || name == TRUST_VARIABLE || (is_key && !has_credentials);
            if !is_wanted || self.has_variable(&name) {
                continue;
            }
            let what = format!("the variable {name} of {}", owner.name());
            match variable.value.as_ref().map(Sensitive::expose) {
                None => self.refuse(&name, what, "its value is missing from the Secret or ConfigMap that it refers to"),
                Some("") => {}
                Some(path) if name == TRUST_VARIABLE => match bundle(owner, path, self.sources) {
                    Ok(content) => self.trust(content),
                    Err(why) => self.refuse(&name, what, &why),
                },
                // KubeOne stops updating its Secret once it no longer deploys upstream.
                Some(value) if variable.definition.value_from.is_none() || (is_key && kubeone::is_addon(owner)) => {
                    self.secret_variable(&name, value.to_owned());
                }
                // Copy the reference and not its value, so that the keys are still rotated in one place.
                Some(_) => self.variable(variable.definition),
            }
        }
    }

    fn refuse(&mut self, name: &str, what: String, why: &str) {
        self.plan.block(Some(name), format!("{what} cannot be carried over: {why}"));
    }

    fn has_variable(&self, name: &str) -> bool {
        self.after.variables(self.sources).contains_key(name)
    }

    fn variable(&mut self, definition: EnvVar) {
        self.carried.insert(definition.name.clone());
        self.after.set_variable(definition);
    }

    fn secret_variable(&mut self, name: &str, value: String) {
        if !self.has_variable(name) {
            // The keys have a Secret to themselves, so that replacing it to rotate them loses nothing else.
            let secret = if KEY_VARIABLES.contains(&name) { MIGRATED_KEYS_SECRET } else { MIGRATED_SECRET };
            self.secrets.entry(secret).or_default().insert(name.to_owned(), value);
            self.variable(from_secret(name, secret, name));
        }
    }

    fn trust(&mut self, content: String) {
        if !self.has_variable(TRUST_VARIABLE) {
            let path = self.file("ca-bundle", content);
            self.variable(plain_variable(TRUST_VARIABLE, &path));
            let (name, folder) = PUBLIC_TRUST;
            if !self.has_variable(name) {
                self.after.set_variable(plain_variable(name, folder));
            }
        }
    }

    /// Returns the file's path in drover's container.
    fn file(&mut self, name: &str, content: String) -> String {
        self.secrets.entry(MIGRATED_SECRET).or_default().insert(name.to_owned(), content);
        let secret = SecretVolumeSource { secret_name: Some(MIGRATED_SECRET.to_owned()), ..Default::default() };
        self.after.mount(Volume { name: "migrated".to_owned(), secret: Some(secret), ..Default::default() }, FOLDER);
        format!("{FOLDER}/{name}")
    }

    fn finish(self) {
        let description = format!("carry these settings over to drover: {}", Vec::from_iter(self.carried).join(", "));
        let Some(mut step) =
            MigrationStep::edit(description, DEPLOYMENT, &self.before.to_json(), &self.after.to_json())
        else {
            return;
        };
        for (name, entries) in self.secrets {
            let key = Key::new(SYSTEM_NAMESPACE, name);
            if name == MIGRATED_KEYS_SECRET {
                let advice = "rotate them there from then on";
                self.plan.findings.push(format!("drover gets a copy of the AWS keys in Secret {key}; {advice}"));
            }
            let secret = json!({ "metadata": key, "stringData": entries });
            let exists = self.sources.contains_key(&(SourceKind::Secret, key.clone()));
            step.effects
                .insert(0, if exists { Effect::Patch(SECRET, key, secret) } else { Effect::Create(SECRET, secret) });
        }
        self.plan.steps.push(step);
    }
}
