//! Reads from the API server that bypass the cache: listings, discovery and the version.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::{
    apis::meta::v1::{APIResource, APIResourceList},
    version::Info,
};
use kube::core::ListMeta;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::http::{ApiError, Http, path};
use crate::{
    api::{
        object::{Key, Kind},
        version::KubeVersion,
    },
    plan::{
        snapshot::{Cached, Snapshot},
        store::Store,
    },
};

const PAGE_SIZE: &str = "500";
const PARALLEL_REQUESTS: usize = 8;

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Vec<T>,
}

/// Reads every page, and keeps only what `convert` makes of each item. An empty namespace is all of them.
pub async fn list<T: DeserializeOwned, Kept>(
    http: &Http,
    kind: Kind,
    namespace: &str,
    fields: &str,
    convert: impl Fn(T) -> Kept,
) -> Result<Vec<Kept>, ApiError> {
    list_by(http, kind, namespace, ("fieldSelector", fields), convert).await
}

pub async fn list_by<T: DeserializeOwned, Kept>(
    http: &Http,
    kind: Kind,
    namespace: &str,
    selector: (&str, &str),
    mut convert: impl FnMut(T) -> Kept,
) -> Result<Vec<Kept>, ApiError> {
    let (mut kept, mut next) = (Vec::new(), String::new());
    loop {
        let pairs = [("limit", PAGE_SIZE), selector, ("continue", &next)];
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let page: Page<T> = http.get(&format!("{}?{query}", path(kind, &Key::new(namespace, "")))).await?;
        kept.extend(page.items.into_iter().map(&mut convert));
        next = page.metadata.continue_.unwrap_or_default();
        if next.is_empty() {
            return Ok(kept);
        }
    }
}

/// Makes a request for each item, several at a time.
pub async fn all<T, R, F>(items: impl IntoIterator<Item = T>, request: impl FnMut(T) -> F) -> Result<Vec<R>, ApiError>
where
    F: Future<Output = Result<R, ApiError>>,
{
    stream::iter(items).map(request).buffered(PARALLEL_REQUESTS).try_collect().await
}

/// Shows at little cost whether the kind can be listed.
pub async fn list_one(http: &Http, kind: Kind, namespace: &str) -> Result<IgnoredAny, ApiError> {
    http.get(&format!("{}?limit=1", path(kind, &Key::new(namespace, "")))).await
}

/// A kind that is not served has no objects.
pub fn or_none<T: Default>(listing: Result<T, ApiError>) -> Result<T, ApiError> {
    listing.or_else(|error| if error.code() == Some(404) { Ok(T::default()) } else { Err(error) })
}

async fn resources(http: &Http, api_version: &'static str) -> Result<Vec<APIResource>, ApiError> {
    let root = path(Kind { api_version, name: "", plural: "" }, &Key::default());
    Ok(or_none(http.get::<APIResourceList>(&root).await)?.resources)
}

/// The resources and subresources of an API version. None, if it is not served.
pub async fn served(http: &Http, api_version: &'static str) -> Result<Vec<String>, ApiError> {
    Ok(resources(http, api_version).await?.into_iter().map(|resource| resource.name).collect())
}

/// Whether objects of the kind can be created. They cannot while its CRD is missing or being deleted.
pub async fn accepts_new(http: &Http, kind: Kind) -> Result<bool, ApiError> {
    let resources = resources(http, kind.api_version).await?;
    Ok(resources.iter().any(|it| it.name == kind.plural && it.verbs.iter().any(|verb| verb == "create")))
}

pub async fn store<K: Cached>(http: &Http, namespace: &str) -> Result<Store<K>, ApiError> {
    let mut store = Store::default();
    for object in list(http, K::KIND, namespace, "", K::decode).await? {
        store.replace(object);
    }
    Ok(store)
}

/// The deployments, sets and Machines.
pub async fn pools(http: &Http, namespace: &str) -> Result<Snapshot, ApiError> {
    let (deployments, sets, machines) =
        tokio::try_join!(store(http, namespace), store(http, namespace), store(http, namespace))?;
    Ok(Snapshot { deployments, sets, machines, ..Snapshot::default() })
}

pub async fn server_version(http: &Http) -> Result<KubeVersion, ApiError> {
    let info: Info = http.get("/version").await?;
    info.git_version.parse().map_err(|why| ApiError::Unanswered(format!("its version {:?} {why}", info.git_version)))
}
