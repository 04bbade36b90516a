//! What `drover install` writes: each shipped object, with the command line's choices and the admin's edits.

use k8s_openapi::api::core::v1::{ProjectedVolumeSource, ServiceAccountTokenProjection, Volume, VolumeProjection};
use serde_json::Value;

use super::{
    merge,
    network::{Network, default_strategy},
};
use crate::{
    api::{
        builtin::{CRD, DEPLOYMENT, POLICY},
        names::annotation,
    },
    commands::{
        controller_deployment::{
            ControllerDeployment, KEY_VARIABLES, ROLE_VARIABLES, flags, from_secret, plain_variable,
        },
        shipped::{PROTECTION_POLICY, ShippedObject},
    },
};

const TOKEN_VOLUME: &str = "aws-token";
const TOKEN_FOLDER: &str = "/var/run/secrets/aws";

pub enum Credentials {
    /// The keys of the Secret, in the order of [`KEY_VARIABLES`].
    Secret {
        name: String,
        keys: Vec<&'static str>,
    },
    Role(String),
    InstanceProfile,
}

impl Credentials {
    /// For a Secret that cannot be read.
    pub fn with_usual_keys(name: &str) -> Self {
        Self::Secret { name: name.to_owned(), keys: KEY_VARIABLES[..2].to_vec() }
    }

    /// From a Secret with the AWS variables as its keys, or with the keys of upstream's examples.
    pub fn in_secret(name: &str, has_key: impl Fn(&str) -> bool) -> Result<Self, String> {
        let spellings = [KEY_VARIABLES, ["accessKeyId", "secretAccessKey", "sessionToken"]];
        let keys = spellings.into_iter().find(|keys| has_key(keys[0]) && has_key(keys[1]));
        let keys = keys.ok_or_else(|| format!("needs the keys {} and {}", KEY_VARIABLES[0], KEY_VARIABLES[1]))?;
        Ok(Self::Secret { name: name.to_owned(), keys: keys.into_iter().filter(|key| has_key(key)).collect() })
    }

    fn give_to(&self, deployment: &mut ControllerDeployment) {
        let definitions = match self {
            Self::Secret { name, keys } => {
                KEY_VARIABLES.iter().zip(keys).map(|(variable, key)| from_secret(variable, name, key)).collect()
            }
            Self::Role(arn) => {
                let file = format!("{TOKEN_FOLDER}/token");
                vec![plain_variable(ROLE_VARIABLES[0], arn), plain_variable(ROLE_VARIABLES[1], &file)]
            }
            Self::InstanceProfile => Vec::new(),
        };
        for name in KEY_VARIABLES.into_iter().chain(ROLE_VARIABLES) {
            match definitions.iter().find(|definition| definition.name == name) {
                Some(definition) => deployment.set_variable(definition.clone()),
                None => deployment.remove_variable(name),
            }
        }
        match self {
            Self::Role(_) => deployment.mount(token_volume(), TOKEN_FOLDER),
            _ => deployment.unmount(TOKEN_VOLUME),
        }
    }
}

/// A ServiceAccount token for STS. On EKS a webhook adds this volume, but other clusters seldom have that webhook.
fn token_volume() -> Volume {
    let audience = Some("sts.amazonaws.com".to_owned());
    let token = ServiceAccountTokenProjection { audience, path: "token".to_owned(), ..Default::default() };
    let source = VolumeProjection { service_account_token: Some(token), ..Default::default() };
    let projected = ProjectedVolumeSource { sources: Some(vec![source]), ..Default::default() };
    Volume { name: TOKEN_VOLUME.to_owned(), projected: Some(projected), ..Default::default() }
}

/// What the command line says. Like an admin's edit, each stays until a later install says otherwise.
#[derive(Default)]
pub struct Choices {
    pub image: Option<String>,
    pub credentials: Option<Credentials>,
    pub flags: Vec<String>,
    /// It follows from the credentials that drover will have.
    pub network: Network,
    /// Upstream is installed, so a new drover waits for `drover migrate` to give it upstream's settings.
    pub start_stopped: bool,
}

/// Refuses a flag that would put a password where anyone who may read pods can see it.
pub fn check_for_passwords(words: &[String]) -> Result<(), String> {
    let may_have_login = |name: &str| ["node-http-proxy", "node-download-mirror"].contains(&name);
    let given = flags::parse(words.iter().map(String::as_str));
    let Some(flag) = given.iter().find(|flag| may_have_login(&flag.name) && flag.value.contains('@')) else {
        return Ok(());
    };
    let variable = format!("DROVER_{}", flag.name.to_uppercase().replace('-', "_"));
    Err(format!(
        "--{} has a login, which the Deployment would show; put it in a Secret under the key {variable}, then run \
         `kubectl -n kube-system set env deployment/drover --from=secret/NAME`",
        flag.name
    ))
}

impl ShippedObject {
    /// The object as it should be, and the fields in which an admin's edit overrides a change of drover's.
    pub fn wanted(&self, live: Option<&Value>, choices: &Choices) -> anyhow::Result<(Value, Vec<String>)> {
        if self.kind.name == DEPLOYMENT.name {
            return self.wanted_deployment(live, choices);
        }
        let mut object = live.unwrap_or(&self.shipped).clone();
        let annotations = &self.shipped["metadata"]["annotations"];
        if self.kind.name == CRD.name || (self.kind.name == POLICY.name && self.key.name != PROTECTION_POLICY) {
            // These specs are always replaced, because they must describe exactly the fields that the controller reads.
            object["spec"] = self.shipped["spec"].clone();
            for (name, value) in annotations.as_object().into_iter().flatten() {
                object["metadata"]["annotations"][name] = value.clone();
            }
            return Ok((object, Vec::new()));
        }
        // An install made with kustomize has no record of what was shipped, so a missing RBAC rule is added.
        Ok(upgrade(&record(&object).unwrap_or_default(), &self.shipped, &object))
    }

    fn wanted_deployment(&self, live: Option<&Value>, choices: &Choices) -> anyhow::Result<(Value, Vec<String>)> {
        let shipped = choices.network.adapt(&self.shipped)?;
        // The replicas with which a stopped drover will start must suit the network too.
        let mut deployment = ControllerDeployment::decode(live.unwrap_or(&shipped).clone())?;
        let is_stopped = deployment.stopped_replicas().is_some();
        if is_stopped {
            deployment.start();
        }
        let live = deployment.to_json();
        // With no record, a field that is missing from the Deployment counts as the admin's edit.
        let mut previous = record(&live).map_or_else(|| Network::of(&live).adapt(&self.shipped), Ok)?;
        if shipped["spec"]["strategy"].is_object() && live["spec"]["strategy"] == default_strategy() {
            previous["spec"]["strategy"] = default_strategy();
        }
        let (object, kept) = upgrade(&previous, &shipped, &live);
        let mut deployment = choices.apply(object)?;
        if is_stopped || choices.start_stopped {
            deployment.stop();
        }
        Ok((deployment.to_json(), kept))
    }

    /// The object of a first install, without the record that a later one needs.
    pub fn with_choices(&self, choices: &Choices) -> anyhow::Result<Value> {
        if self.kind.name != DEPLOYMENT.name {
            return Ok(self.shipped.clone());
        }
        Ok(choices.apply(choices.network.adapt(&self.shipped)?)?.to_json())
    }
}

/// What the last install shipped.
fn record(object: &Value) -> Option<Value> {
    let record = serde_json::from_str(object["metadata"]["annotations"][annotation::INSTALLED].as_str()?);
    record.ok().filter(|record: &Value| record.is_object() && (record["spec"].is_object() || record["spec"].is_null()))
}

fn upgrade(previous: &Value, shipped: &Value, live: &Value) -> (Value, Vec<String>) {
    let mut kept = Vec::new();
    let mut object = merge::merge(previous, shipped, live, "", &mut kept);
    object["metadata"]["annotations"][annotation::INSTALLED] = shipped.to_string().into();
    (object, kept)
}

impl Choices {
    fn apply(&self, object: Value) -> anyhow::Result<ControllerDeployment> {
        let mut deployment = ControllerDeployment::decode(object)?;
        deployment.set_flags(&self.flags);
        if let Some(image) = &self.image {
            deployment.set_image(image);
        }
        if let Some(credentials) = &self.credentials {
            credentials.give_to(&mut deployment);
        }
        Ok(deployment)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        api::{builtin, object::Kind},
        commands::{controller_deployment::Sources, shipped::parts},
    };

    #[test]
    fn a_new_source_of_credentials_replaces_the_old_and_other_choices_stay() {
        let part = parts().unwrap().pop().unwrap();
        let install = |live: Option<&Value>, choices| part.wanted(live, &choices).unwrap().0;
        let container = |object: &Value| object["spec"]["template"]["spec"]["containers"][0].clone();
        let with = |credentials| Choices { credentials: Some(credentials), ..Choices::default() };
        let variables = |object: &Value| {
            ControllerDeployment::decode(object.clone())
                .unwrap()
                .variables(&Sources::new())
                .into_keys()
                .collect::<Vec<_>>()
        };

        let secret = Credentials::in_secret("keys", |key| ["accessKeyId", "secretAccessKey"].contains(&key)).unwrap();
        let first = install(None, Choices { image: Some("i:1".to_owned()), ..with(secret) });
        assert_eq!(container(&first)["env"][1], json!(from_secret(KEY_VARIABLES[1], "keys", "secretAccessKey")));
        assert!(install(Some(&first), Choices::default()) == first);

        let second = install(Some(&first), with(Credentials::Role("arn".to_owned())));
        assert_eq!(variables(&second), ROLE_VARIABLES);
        assert_eq!(container(&second)["volumeMounts"][0]["mountPath"], TOKEN_FOLDER);
        let third = install(Some(&second), with(Credentials::InstanceProfile));
        assert!(variables(&third).is_empty() && container(&third)["volumeMounts"] == json!([]));
        assert_eq!(container(&third)["image"], "i:1");
        assert!(Credentials::in_secret("keys", |key| key == "accessKeyId").is_err());
    }

    #[test]
    fn drover_moves_between_the_networks_and_can_always_roll() {
        let part = parts().unwrap().pop().unwrap();
        let install = |live: Option<&Value>, network, start_stopped| {
            let (mut object, kept) =
                part.wanted(live, &Choices { network, start_stopped, ..Choices::default() }).unwrap();
            assert_eq!(kept, [""; 0]);
            if object["spec"]["strategy"].is_null() {
                object["spec"]["strategy"] = default_strategy();
            }
            object
        };
        let on_pod_network = install(None, Network::Pod, false);
        let mut from_kustomize = on_pod_network.clone();
        from_kustomize["metadata"]["annotations"].take();
        for live in [&on_pod_network, &from_kustomize] {
            let on_host = install(Some(live), Network::SHIPPED, false);
            assert_eq!(on_host["spec"], part.shipped["spec"]);
            assert_eq!(install(Some(&on_host), Network::Pod, false)["spec"], on_pod_network["spec"]);
        }
        let on_three = install(Some(&on_pod_network), Network::Host { control_plane_nodes: 3 }, false);
        assert_eq!(on_three["spec"]["replicas"], 2);

        let stopped = install(Some(&install(None, Network::Pod, true)), Network::SHIPPED, false);
        assert_eq!(ControllerDeployment::decode(stopped).unwrap().stopped_replicas(), Some(1));
    }

    #[test]
    fn what_an_overlay_removed_from_the_deployment_stays_removed_and_a_missing_permission_is_added() {
        let parts = parts().unwrap();
        let upgraded_without = |kind: Kind, pointer: &str| {
            let part = parts.iter().find(|part| part.kind.name == kind.name).unwrap();
            let mut live = part.shipped.clone();
            live.pointer_mut(pointer).unwrap().take();
            let choices = Choices { network: Network::SHIPPED, ..Choices::default() };
            part.wanted(Some(&live), &choices).unwrap().0.pointer(pointer).is_some_and(|it| !it.is_null())
        };
        assert!(!upgraded_without(DEPLOYMENT, "/spec/template/spec/affinity/nodeAffinity"));
        assert!(upgraded_without(builtin::CLUSTER_ROLE, "/rules"));
    }
}
