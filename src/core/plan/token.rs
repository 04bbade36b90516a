//! Bootstrap tokens: one for each launch, alive until its instances have joined.

use std::{sync::Arc, time::Duration};

use k8s_openapi::ByteString;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    RequeueAt,
    launch::record::Launch,
    live_read::LiveRead,
    snapshot::Snapshot,
    store::{Index, Indexed},
    write::{self, Write},
};
use crate::{
    api::{
        builtin,
        config_var::Sensitive,
        names::{self, label},
        object::{Key, Kind, Meta, Object, Wire},
        time::{Time, minutes},
    },
    userdata::{Admission, withheld::Withheld},
};

/// A token outlives a controller that has gone for good by at most this long.
const LIFETIME: Duration = minutes(60);
const NAME_PREFIX: &str = "bootstrap-token-";
pub const ROLE: &str = "token";
/// The Secret's keys for the launch's [`Admission`]. The API server ignores them.
const PROOF_KEY: &str = "drover-proof";
const FILES_KEY: &str = "drover-files";

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub meta: Meta,
    pub secret: Sensitive,
    pub expires: Time,
    pub admission: Admission,
}

impl Token {
    pub fn key(id: &str) -> Key {
        Key::new(names::SYSTEM_NAMESPACE, format!("{NAME_PREFIX}{id}"))
    }

    pub fn id(&self) -> &str {
        self.meta.name().trim_start_matches(NAME_PREFIX)
    }

    pub fn for_launch(launch: &Launch, now: Time) -> Option<Self> {
        let token = launch.token.as_ref()?;
        let labels = [(label::SECRET_ROLE.to_owned(), ROLE.to_owned())].into();
        let meta = Meta { key: Self::key(&token.id), labels, ..Meta::default() };
        Some(Self { meta, secret: token.secret.clone(), expires: now + LIFETIME, admission: launch.admission.clone() })
    }
}

impl Object for Token {
    const KIND: Kind = builtin::SECRET;
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn decode(wire: Wire<IgnoredAny, IgnoredAny>) -> Self {
        let text = |key| wire.data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0)).unwrap_or_default();
        let expires = text("expiration").parse::<jiff::Timestamp>().map(Time::from).unwrap_or_default();
        let admission = Admission {
            requires_proof: wire.data.contains_key(PROOF_KEY),
            withheld: wire.data.contains_key(FILES_KEY).then(|| Withheld(Sensitive::new(text(FILES_KEY)))),
        };
        Self { secret: Sensitive::new(text("token-secret")), expires, admission, meta: wire.metadata.into() }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn body(&self) -> Value {
        let bytes = |text: &str| ByteString(text.into());
        let mut body = json!({
            "type": "bootstrap.kubernetes.io/token",
            "data": {
                "token-id": bytes(self.id()),
                "token-secret": bytes(self.secret.expose()),
                "expiration": bytes(&self.expires.to_string()),
                "usage-bootstrap-authentication": bytes("true"),
                "auth-extra-groups": bytes(names::BOOTSTRAP_GROUP),
                "description": bytes("Admits the instances of one drover launch"),
            },
        });
        if self.admission.requires_proof {
            body["data"][PROOF_KEY] = json!(bytes("required"));
        }
        if let Some(Withheld(files)) = &self.admission.withheld {
            body["data"][FILES_KEY] = json!(bytes(files.expose()));
        }
        body
    }
}

impl Indexed for Token {}

#[derive(Debug)]
pub enum TokenStep {
    Write(Write),
    ReadLive(LiveRead),
}

/// `live_reads` are those that have been made since the reconcile began.
pub fn decide(
    snapshot: &Snapshot,
    token: &Arc<Token>,
    live_reads: &[LiveRead],
    now: Time,
) -> (Option<TokenStep>, RequeueAt) {
    let mut requeue = RequeueAt::default();
    let index = Index::Token(token.id().to_owned());
    let mut launches = snapshot.records.by(&index).flat_map(|record| &record.launches);
    let is_needed = launches.any(|launch| launch.token_id() == Some(token.id()) && launch.is_wanted(snapshot))
        || snapshot.machines.by(&index).any(|machine| machine.awaits_join());
    let step = if is_needed {
        let renew_at = token.expires - LIFETIME / 2;
        let renewal = || write::edit(token, |token| token.expires = now + LIFETIME).map(TokenStep::Write);
        requeue.reached(renew_at, now).then(renewal).flatten()
    } else if live_reads.contains(&LiveRead::AllLaunches) || snapshot.machines.by(&index).next().is_some() {
        Some(TokenStep::Write(write::delete(token)))
    } else {
        // The cache knows nothing of the token's launch, so the launch may be another leader's. The watches get a
        // minute to show it, which usually avoids the live listing.
        requeue.reached(token.meta.created + minutes(1), now).then_some(TokenStep::ReadLive(LiveRead::AllLaunches))
    };
    (step, requeue)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::fixtures::{decode, machine_spec, overlaid},
        plan::write::Change,
    };

    #[test]
    fn a_token_of_an_unknown_launch_goes_only_if_a_live_listing_shows_no_use_for_it() {
        let mut snapshot = Snapshot::default();
        let token = Token { expires: Time(0) + LIFETIME, ..decode(&json!({"metadata": Token::key("abcdef")})) };
        let token = Arc::new(token);
        let step = |snapshot: &Snapshot, done: &[LiveRead], now| decide(snapshot, &token, done, Time(now)).0;
        assert!(step(&snapshot, &[], 59).is_none());
        assert!(matches!(step(&snapshot, &[], 60), Some(TokenStep::ReadLive(LiveRead::AllLaunches))));
        assert!(matches!(
            step(&snapshot, &[LiveRead::AllLaunches], 60),
            Some(TokenStep::Write(Write::Token(Change::Delete(_))))
        ));

        snapshot.machines.replace(decode(&json!({
            "metadata": {"namespace": "pools", "name": "one"},
            "spec": overlaid(machine_spec(json!({})), json!({"providerID": "aws:///eu-central-1a/i-1"})),
            "status": {"instance": {"tokenID": "abcdef"}},
        })));
        assert!(step(&snapshot, &[LiveRead::AllLaunches], 60).is_none());
    }
}
