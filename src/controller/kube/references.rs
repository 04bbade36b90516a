//! Reads the Secrets and ConfigMaps that specs refer to. They are fetched by name, never watched.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};

use super::http::{ApiError, Http};
use crate::api::{
    builtin::{CONFIG_MAP, SECRET},
    config_var::{ReadError, Reference, Referenced, Sensitive, SourceKind},
    object::Key,
    problem::ProblemKind,
};

/// Whether `--watch-namespace` covers a namespace. Without the flag, drover watches all of them.
pub fn is_watched(watched: &[String], namespace: &str) -> bool {
    watched.is_empty() || watched.iter().any(|name| name == namespace)
}

/// How long a read is reused, so that a thousand Machines with one Secret cause one request.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// An object's entries, or why they cannot be had.
type Content = Result<BTreeMap<String, Sensitive>, ReadError>;
type Reading = (Instant, Arc<OnceCell<Content>>);

/// Whose permissions apply.
#[derive(Clone, Copy)]
pub enum Reader {
    Controller,
    User,
}

impl Reader {
    /// The error for an object that this reader has no permission to get.
    fn forbidden(self) -> ReadError {
        let message = match self {
            Self::Controller => "drover may not read it; grant its ServiceAccount `get`",
            Self::User => "you may not read it; ask for `get` on it",
        };
        ReadError { kind: ProblemKind::Forbidden, message: message.to_owned() }
    }
}

pub struct References {
    reader: Reader,
    /// If it is not empty, a reference to any other namespace is refused.
    namespaces: Vec<String>,
    readings: Mutex<HashMap<(SourceKind, Key), Reading>>,
}

impl References {
    pub fn new(reader: Reader) -> Self {
        Self { reader, namespaces: Vec::new(), readings: Mutex::default() }
    }

    pub fn limited_to(self, namespaces: Vec<String>) -> Self {
        Self { namespaces, ..self }
    }

    /// Fails only if the API server gives no usable answer. A missing or forbidden object is reported as an error of
    /// its own entries.
    pub async fn read(&self, http: &Http, references: Vec<Reference>) -> Result<Referenced, ApiError> {
        let mut referenced = Referenced::new();
        for reference in references {
            // RBAC alone would not do, because drover may always read the Secrets in kube-system.
            if !is_watched(&self.namespaces, &reference.namespace) {
                let why = "its namespace is not in drover's --watch-namespace; move it to the pool's namespace";
                referenced.insert(reference, Err(ReadError::invalid(why)));
                continue;
            }
            let key = Key::new(&reference.namespace, &reference.name);
            let cell = {
                let mut readings = self.readings.lock();
                readings.retain(|_, (began, _)| began.elapsed() < FRESH_FOR);
                Arc::clone(
                    &readings
                        .entry((reference.kind, key.clone()))
                        .or_insert_with(|| (Instant::now(), Arc::default()))
                        .1,
                )
            };
            let content = cell.get_or_try_init(|| fetch(http, self.reader, reference.kind, &key)).await?;
            let entry = content.as_ref().map_err(Clone::clone).and_then(|entries| {
                entries
                    .get(&reference.key)
                    .cloned()
                    .ok_or_else(|| ReadError::invalid("it has no such key; add the key, or correct the reference"))
            });
            referenced.insert(reference, entry);
        }
        Ok(referenced)
    }
}

/// `None` if the object does not exist.
pub async fn entries(
    http: &Http,
    kind: SourceKind,
    key: &Key,
) -> Result<Option<BTreeMap<String, Sensitive>>, ApiError> {
    let texts = match kind {
        SourceKind::Secret => http.find::<Secret>(SECRET, key).await?.map(|secret| {
            let text = |(name, bytes): (String, k8s_openapi::ByteString)| {
                (name, String::from_utf8_lossy(&bytes.0).into_owned())
            };
            secret.data.unwrap_or_default().into_iter().map(text).collect()
        }),
        SourceKind::ConfigMap => http.find::<ConfigMap>(CONFIG_MAP, key).await?.map(|it| it.data.unwrap_or_default()),
    };
    Ok(texts.map(|texts| texts.into_iter().map(|(name, text)| (name, Sensitive::new(text))).collect()))
}

async fn fetch(http: &Http, reader: Reader, kind: SourceKind, key: &Key) -> Result<Content, ApiError> {
    match entries(http, kind, key).await {
        Ok(Some(entries)) => Ok(Ok(entries)),
        Ok(None) => Ok(Err(ReadError::invalid("it does not exist; create it"))),
        Err(error) if error.code() == Some(403) => Ok(Err(reader.forbidden())),
        Err(error) => Err(error),
    }
}
