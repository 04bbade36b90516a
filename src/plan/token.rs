//! Bootstrap tokens: one for each launch, alive until its instances have joined.

use std::{sync::Arc, time::Duration};

use k8s_openapi::ByteString;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    Recheck,
    launch::record::Launch,
    snapshot::Snapshot,
    store::{Index, Indexed},
    write::{self, Write},
};
use crate::api::{
    config_var::Sensitive,
    names::{self, label},
    object::{Key, Kind, Meta, Object, Wire},
    time::{Time, minutes},
};

/// A token outlives a controller that has gone for good by at most this long.
const LIFETIME: Duration = minutes(60);
const NAME_PREFIX: &str = "bootstrap-token-";
pub const ROLE: &str = "token";

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub meta: Meta,
    pub secret: Sensitive,
    pub expires: Time,
}

impl Token {
    pub fn key(id: &str) -> Key {
        Key::new(names::SYSTEM_NAMESPACE, format!("{NAME_PREFIX}{id}"))
    }

    pub fn id(&self) -> &str {
        self.meta.name().trim_start_matches(NAME_PREFIX)
    }

    pub fn for_launch(launch: &Launch, now: Time) -> Self {
        let labels = [(label::SECRET_ROLE.to_owned(), ROLE.to_owned())].into();
        let meta = Meta { key: Self::key(&launch.token_id), labels, ..Meta::default() };
        Self { meta, secret: launch.token_secret.clone(), expires: now + LIFETIME }
    }
}

impl Object for Token {
    const KIND: Kind = Kind { api_version: "v1", name: "Secret", plural: "secrets" };
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn decode(wire: Wire<IgnoredAny, IgnoredAny>) -> Self {
        let text = |key| wire.data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0)).unwrap_or_default();
        let expires = text("expiration").parse::<jiff::Timestamp>().map(Time::from).unwrap_or_default();
        Self { secret: Sensitive::new(text("token-secret")), expires, meta: wire.metadata.into() }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn body(&self) -> Value {
        let bytes = |text: &str| ByteString(text.into());
        json!({
            "type": "bootstrap.kubernetes.io/token",
            "data": {
                "token-id": bytes(self.id()),
                "token-secret": bytes(self.secret.expose()),
                "expiration": bytes(&self.expires.to_string()),
                "usage-bootstrap-authentication": bytes("true"),
                "auth-extra-groups": bytes(names::BOOTSTRAP_GROUP),
                "description": bytes("Admits the instances of one drover launch"),
            },
        })
    }
}

impl Indexed for Token {}

pub fn decide(snapshot: &Snapshot, token: &Arc<Token>, now: Time) -> (Option<Write>, Recheck) {
    let mut recheck = Recheck::default();
    let index = Index::Token(token.id().to_owned());
    let mut launches = snapshot.records.by(&index).flat_map(|record| &record.launches);
    let is_needed = launches.any(|launch| launch.token_id == token.id() && launch.is_wanted(snapshot))
        || snapshot.machines.by(&index).any(|machine| machine.awaits_join());
    let write = if is_needed {
        let renew_at = Time(token.expires.0.saturating_sub_unsigned(LIFETIME.as_secs() / 2));
        recheck.reached(renew_at, now).then(|| write::edit(token, |token| token.expires = now + LIFETIME)).flatten()
    } else {
        // With no trace of its launch, a new token may be another leader's whose record has not reached this cache.
        let is_known = snapshot.machines.by(&index).next().is_some();
        (is_known || recheck.reached(token.meta.created + minutes(1), now)).then(|| write::delete(token))
    };
    (write, recheck)
}
