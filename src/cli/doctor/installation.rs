//! How the controller is set up, as far as its Deployment shows.

use serde_json::Value;

use crate::{
    api::{
        config_var::{Reference, Sensitive, SourceKind},
        names::SYSTEM_NAMESPACE,
        object::{Key, Kind},
    },
    cluster::{http::Http, references::References},
};

const DEPLOYMENT: Kind = Kind { api_version: "apps/v1", name: "Deployment", plural: "deployments" };
const NAME: &str = "drover";

/// It holds `null` if the controller runs in some other way.
pub struct Installation(Value);

impl Installation {
    pub async fn find(http: &Http) -> Self {
        Self(http.find(DEPLOYMENT, &Key::new(SYSTEM_NAMESPACE, NAME)).await.ok().flatten().unwrap_or_default())
    }

    pub fn exists(&self) -> bool {
        !self.0.is_null()
    }

    pub fn is_available(&self) -> bool {
        self.0["status"]["availableReplicas"].as_u64().is_some_and(|count| count > 0)
    }

    fn pod(&self) -> &Value {
        &self.0["spec"]["template"]["spec"]
    }

    pub fn service_account(&self) -> &str {
        self.pod()["serviceAccountName"].as_str().unwrap_or(NAME)
    }

    fn listed(&self, field: &str) -> impl Iterator<Item = &Value> {
        self.pod()["containers"][0][field].as_array().into_iter().flatten()
    }

    /// The value of one of `drover run`'s flags, such as `--cluster-id`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let mut words = self.listed("command").chain(self.listed("args")).filter_map(Value::as_str);
        let word = words.find(|word| word.split('=').next() == Some(name))?;
        word.split_once('=').map(|(_, value)| value).or_else(|| words.next())
    }

    /// An environment variable that the Deployment sets, in place or from a Secret.
    pub async fn variable(&self, http: &Http, name: &str) -> Option<Sensitive> {
        let in_secret = |secret: &Value, key: &str| {
            let (namespace, name) = (SYSTEM_NAMESPACE.to_owned(), secret["name"].as_str()?.to_owned());
            Some(Reference { kind: SourceKind::Secret, namespace, name, key: key.to_owned() })
        };
        let references: Vec<_> = match self.listed("env").find(|variable| variable["name"] == name) {
            Some(variable) if variable["value"].is_string() => return variable["value"].as_str().map(Sensitive::new),
            Some(variable) => {
                let source = &variable["valueFrom"]["secretKeyRef"];
                Vec::from_iter(in_secret(source, source["key"].as_str()?))
            }
            None => self.listed("envFrom").filter_map(|source| in_secret(&source["secretRef"], name)).collect(),
        };
        let values = References::default().read(http, references).await.ok()?;
        values.into_values().find_map(Result::ok).map(|value| Sensitive::new(value.expose().trim()))
    }
}
