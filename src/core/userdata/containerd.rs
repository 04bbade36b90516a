//! containerd's unit and configuration, and the logins for registries.

use std::collections::BTreeMap;

use minijinja::{context, value::Serde};
use serde::Serialize;
use serde_json::{Value, json};

use super::{files::File, merge::overlay, templates};
use crate::api::{
    problem::Problem,
    system::{
        NodeEnvironment, SystemSpec,
        registry::{self, ANY_REGISTRY, DOCKER_HUB, RegistryLogin},
        runtime::CRI_PLUGIN,
    },
};

#[derive(Serialize)]
struct Host {
    url: String,
    skip_verify: bool,
    override_path: bool,
}

pub fn files(spec: &SystemSpec, environment: &NodeEnvironment) -> Result<Vec<File>, Problem> {
    let credentials = &environment.registry_credentials;
    // An admin's own configuration may have logins too.
    let may_have_login = !credentials.is_empty() || spec.containerd_config.is_some();
    let config = File::new("/etc/containerd/config.toml", config(spec, environment)?).origin("containerdConfig");
    let mut files = vec![
        // Every system gets this unit, so that a downloaded containerd takes the place of the packaged one.
        File::unit("containerd.service", include_str!("templates/containerd.service")),
        config.withheld_if(may_have_login),
    ];
    files.extend(registry_hosts(environment)?);

    // The logins are written twice. The kubelet uses this file for pods' images, and that will still work once
    // containerd drops its deprecated table of logins. Mirrors and the pause image can use only containerd's table.
    if !credentials.is_empty() {
        let auths: BTreeMap<_, _> = credentials.iter().map(|it| (&it.pattern, json!({"auth": it.auth}))).collect();
        let content = format!("{}\n", json!({"auths": auths}));
        files.push(File::new("/etc/drover/registry.json", content).withheld_if(true).origin("registryCredentials"));
    }
    Ok(files)
}

pub fn registry_hosts(environment: &NodeEnvironment) -> Result<Vec<File>, Problem> {
    let file = |(registry, hosts): (&str, Vec<Host>)| {
        let directory = if registry == ANY_REGISTRY { "_default" } else { registry };
        let hosts = templates::render(include_str!("templates/hosts.toml.j2"), context! { hosts => Serde(&hosts) })?;
        Ok(File::new(format!("/etc/containerd/certs.d/{directory}/hosts.toml"), hosts).origin("registryMirrors"))
    };
    hosts(environment).into_iter().map(file).collect()
}

/// Only the pool's own settings, for an image that has a configuration. `None` if the pool has none.
pub fn overrides(spec: &SystemSpec, environment: &NodeEnvironment) -> Result<Option<String>, Problem> {
    let has_any = spec.containerd_config.is_some() || environment.pause_image.is_some();
    has_any.then(|| with_pools_settings(json!({}), spec, environment)).transpose()
}

fn config(spec: &SystemSpec, environment: &NodeEnvironment) -> Result<String, Problem> {
    let mut cri = json!({
        // Debian's build looks in /usr/lib/cni unless told.
        "cni": {"bin_dir": "/opt/cni/bin", "conf_dir": "/etc/cni/net.d"},
        "containerd": {"runtimes": {"runc": {
            "runtime_type": "io.containerd.runc.v2",
            "options": {"SystemdCgroup": true},
        }}},
        "registry": {"config_path": "/etc/containerd/certs.d"},
    });
    for login in &environment.registry_credentials {
        if let Some(host) = login_host(login) {
            cri["registry"]["configs"][host] = json!({"auth": {"auth": login.auth}});
        }
    }
    with_pools_settings(cri, spec, environment)
}

fn with_pools_settings(mut cri: Value, spec: &SystemSpec, environment: &NodeEnvironment) -> Result<String, Problem> {
    overlay(&mut cri, json!({"sandbox_image": environment.pause_image}));
    // Version 2 is the one format that containerd 1.6 and 2.x both read.
    let mut config = json!({"version": 2, "plugins": {CRI_PLUGIN: cri}});
    // The libraries' errors are left out, because they may quote a password.
    let unusable = || Problem::new("operatingSystemSpec.containerdConfig", "has a value that is not finite; remove it");
    if let Some(text) = &spec.containerd_config {
        overlay(&mut config, toml::from_str(text.expose()).map_err(|_| unusable())?);
    }
    toml::to_string(&config).map_err(|_| unusable())
}

/// The host name under which containerd looks up this login. `None` if the login has a path or a wildcard.
fn login_host(login: &RegistryLogin) -> Option<String> {
    let name = login.pattern.split_once("://").map_or(&*login.pattern, |(_, rest)| rest).trim_end_matches('/');
    let host = registry::host(name.trim_end_matches("/v1").trim_end_matches("/v2")).ok()?;
    Some(if [DOCKER_HUB, "index.docker.io"].contains(&&*host) { "registry-1.docker.io".to_owned() } else { host })
}

/// For each registry, the hosts to try in order before the registry itself.
fn hosts(environment: &NodeEnvironment) -> BTreeMap<&str, Vec<Host>> {
    let insecure = &environment.insecure_registries;
    let mirrors = environment.registry_mirrors.iter().map(|mirror| {
        let (host, path) = mirror.host_and_path();
        let skip_verify = insecure.iter().any(|name| name.eq_ignore_ascii_case(host));
        (&mirror.registry, Host { url: mirror.url.clone(), skip_verify, override_path: path.starts_with("/v2/") })
    });
    let unverified = insecure.iter().flat_map(|name| {
        ["https", "http"]
            .map(|scheme| (name, Host { url: format!("{scheme}://{name}"), skip_verify: true, override_path: false }))
    });

    let mut by_registry = BTreeMap::<_, Vec<Host>>::new();
    for (registry, host) in mirrors.chain(unverified) {
        let hosts = by_registry.entry(registry.as_str()).or_default();
        // TOML forbids the same table twice.
        if hosts.iter().all(|other| other.url != host.url) {
            hosts.push(host);
        }
    }
    by_registry
}
