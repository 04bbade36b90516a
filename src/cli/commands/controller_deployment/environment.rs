//! A controller's environment variables and mounted files, and the Secrets and ConfigMaps that they come from.

use std::{collections::BTreeMap, path::Path};

use k8s_openapi::api::core::v1::{
    ConfigMapKeySelector, EnvFromSource, EnvVar, EnvVarSource, KeyToPath, SecretKeySelector, Volume, VolumeMount,
};

use super::ControllerDeployment;
use crate::api::{
    config_var::{Sensitive, SourceKind},
    instance_spec::Identity,
    names::SYSTEM_NAMESPACE,
    object::Key,
};

pub const KEY_VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
pub const ROLE_VARIABLES: [&str; 2] = ["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"];

/// A Secret or a ConfigMap.
type Source = (SourceKind, Key);

/// The entries of Secrets and ConfigMaps.
pub type Sources = BTreeMap<Source, BTreeMap<String, Sensitive>>;

pub struct Variable {
    /// The entry for a container's `env` that gives the same value.
    pub definition: EnvVar,
    /// It is `None` if the variable refers to a key that does not exist.
    pub value: Option<Sensitive>,
}

pub fn plain_variable(name: &str, value: &str) -> EnvVar {
    EnvVar { name: name.to_owned(), value: Some(value.to_owned()), value_from: None }
}

pub fn from_secret(variable: &str, secret: &str, key: &str) -> EnvVar {
    from_source(variable, &source(SourceKind::Secret, secret), key)
}

fn from_source(variable: &str, (kind, object): &Source, key: &str) -> EnvVar {
    let (name, key) = (object.name.clone(), key.to_owned());
    let mut from = EnvVarSource::default();
    match kind {
        SourceKind::Secret => from.secret_key_ref = Some(SecretKeySelector { name, key, optional: None }),
        SourceKind::ConfigMap => from.config_map_key_ref = Some(ConfigMapKeySelector { name, key, optional: None }),
    }
    EnvVar { name: variable.to_owned(), value: None, value_from: Some(from) }
}

fn source(kind: SourceKind, name: &str) -> Source {
    (kind, Key::new(SYSTEM_NAMESPACE, name))
}

/// The key of a Secret or ConfigMap that a variable takes its value from.
struct KeyReference<'a> {
    source: Source,
    key: &'a str,
    is_optional: bool,
}

fn key_reference(variable: &EnvVar) -> Option<KeyReference<'_>> {
    let from = variable.value_from.as_ref()?;
    let (kind, name, key, optional) = match (&from.secret_key_ref, &from.config_map_key_ref) {
        (Some(it), _) => (SourceKind::Secret, &it.name, &it.key, it.optional),
        (None, Some(it)) => (SourceKind::ConfigMap, &it.name, &it.key, it.optional),
        (None, None) => return None,
    };
    Some(KeyReference { source: source(kind, name), key, is_optional: optional == Some(true) })
}

fn env_from_source(entry: &EnvFromSource) -> Option<Source> {
    let secret = entry.secret_ref.as_ref().map(|it| source(SourceKind::Secret, &it.name));
    secret.or_else(|| entry.config_map_ref.as_ref().map(|it| source(SourceKind::ConfigMap, &it.name)))
}

/// The Secret or ConfigMap behind a volume, and the keys that the volume gives other file names.
fn volume_source(volume: &Volume) -> Option<(Source, &[KeyToPath])> {
    let (kind, name, renamed) = match (&volume.secret, &volume.config_map) {
        (Some(it), _) => (SourceKind::Secret, it.secret_name.as_ref()?, &it.items),
        (None, Some(it)) => (SourceKind::ConfigMap, &it.name, &it.items),
        (None, None) => return None,
    };
    Some((source(kind, name), renamed.as_deref().unwrap_or_default()))
}

/// Puts `entry` in the place of the one that `is_it` picks, or else at the end. `None` removes that one.
fn set_entry<T>(list: &mut Option<Vec<T>>, is_it: impl Fn(&T) -> bool, entry: Option<T>) {
    match (list.iter().flatten().position(is_it), entry) {
        (Some(index), Some(entry)) => list.get_or_insert_default()[index] = entry,
        (Some(index), None) => drop(list.get_or_insert_default().remove(index)),
        (None, Some(entry)) => list.get_or_insert_default().push(entry),
        (None, None) => {}
    }
}

impl ControllerDeployment {
    fn env(&self) -> &[EnvVar] {
        self.container().and_then(|container| container.env.as_deref()).unwrap_or_default()
    }

    fn env_from(&self) -> &[EnvFromSource] {
        self.container().and_then(|container| container.env_from.as_deref()).unwrap_or_default()
    }

    fn volumes(&self) -> &[Volume] {
        self.pod().and_then(|pod| pod.volumes.as_deref()).unwrap_or_default()
    }

    pub fn set_variable(&mut self, definition: EnvVar) {
        let name = definition.name.clone();
        set_entry(&mut self.container_mut().env, |it| it.name == name, Some(definition));
    }

    pub fn remove_variable(&mut self, name: &str) {
        set_entry(&mut self.container_mut().env, |it| it.name == name, None);
    }

    /// Adds the volume, and mounts it read-only at `folder`.
    pub fn mount(&mut self, volume: Volume, folder: &str) {
        let name = volume.name.clone();
        let mount = VolumeMount {
            name: name.clone(),
            mount_path: folder.to_owned(),
            read_only: Some(true),
            ..Default::default()
        };
        set_entry(&mut self.pod_mut().volumes, |it| it.name == name, Some(volume));
        set_entry(&mut self.container_mut().volume_mounts, |it| it.name == name, Some(mount));
    }

    pub fn unmount(&mut self, name: &str) {
        set_entry(&mut self.pod_mut().volumes, |it| it.name == name, None);
        set_entry(&mut self.container_mut().volume_mounts, |it| it.name == name, None);
    }

    /// The Secrets and ConfigMaps that its variables and volumes come from.
    pub fn sources(&self) -> Vec<Source> {
        let of_env = self.env().iter().filter_map(key_reference).map(|reference| reference.source);
        let of_env_from = self.env_from().iter().filter_map(env_from_source);
        let of_volumes = self.volumes().iter().filter_map(volume_source).map(|(source, _)| source);
        of_env.chain(of_env_from).chain(of_volumes).collect()
    }

    /// The container's variables by name. As in Kubernetes, `env` overrides `envFrom`.
    pub fn variables(&self, sources: &Sources) -> BTreeMap<String, Variable> {
        let mut variables = BTreeMap::new();
        for entry in self.env_from() {
            let Some(source) = env_from_source(entry) else { continue };
            for (key, value) in sources.get(&source).into_iter().flatten() {
                let name = format!("{}{key}", entry.prefix.as_deref().unwrap_or_default());
                let definition = from_source(&name, &source, key);
                variables.insert(name, Variable { definition, value: Some(value.clone()) });
            }
        }
        for definition in self.env() {
            let value = match key_reference(definition) {
                Some(KeyReference { source, key, is_optional }) => {
                    let found = sources.get(&source).and_then(|entries| entries.get(key)).cloned();
                    found.or_else(|| is_optional.then(Sensitive::default))
                }
                None => Some(Sensitive::new(definition.value.clone().unwrap_or_default())),
            };
            variables.insert(definition.name.clone(), Variable { definition: definition.clone(), value });
        }
        variables
    }

    /// A variable's value, unless that is missing or blank.
    pub fn variable(&self, name: &str, sources: &Sources) -> Option<Sensitive> {
        let value = self.variables(sources).remove(name)?.value?;
        let value = value.expose().trim();
        (!value.is_empty()).then(|| Sensitive::new(value))
    }

    /// Fills in the keys and the role that a spec leaves to the controller's environment. Temporary keys are left
    /// out, because an `Identity` has no place for a session token.
    pub fn fill_in_credentials(&self, identity: &mut Identity, sources: &Sources) {
        let variable = |name: &str| self.variable(name, sources);
        if identity.keys.is_none() && variable("AWS_SESSION_TOKEN").is_none() {
            identity.keys = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
        }
        if identity.role_arn.is_none() {
            identity.role_arn = variable("AWS_ASSUME_ROLE_ARN").map(|arn| arn.expose().to_owned());
        }
        if identity.external_id.is_none() {
            identity.external_id = variable("AWS_ASSUME_ROLE_EXTERNAL_ID");
        }
    }

    /// The content of a file in its container, if a Secret or ConfigMap supplies that.
    pub fn file<'a>(&self, path: &str, sources: &'a Sources) -> Option<&'a Sensitive> {
        self.container()?.volume_mounts.iter().flatten().find_map(|mount| {
            let below = Path::new(path).strip_prefix(&mount.mount_path).ok()?.to_str()?;
            let name = if below.is_empty() { mount.sub_path.as_deref()? } else { below };
            let volume = self.volumes().iter().find(|volume| volume.name == mount.name)?;
            let (source, renamed) = volume_source(volume)?;
            let key = renamed.iter().find(|item| item.path == name).map_or(name, |item| &item.key);
            sources.get(&source)?.get(key)
        })
    }
}
