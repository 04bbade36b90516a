//! The launch record: a Secret in which each launch is written down before it is made.

use std::sync::Arc;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};

use crate::{
    api::{
        builtin,
        config_var::Sensitive,
        instance_spec::AccountSpec,
        names::{self, label},
        object::{Key, Kind, Meta, Object, StringMap, Wire},
        time::Time,
    },
    plan::{
        request::LaunchRequest,
        spares::Spare,
        store::{Index, Indexed},
        write::{self, Write},
    },
    userdata::Admission,
};

const FORMAT: &str = "1";
const NAME_PREFIX: &str = "drover-launches-";
pub const ROLE: &str = "launches";
const MOST_LAUNCHES: usize = 12;
const MOST_MACHINES: usize = 1000;

/// The open launches of one MachineSet or lone Machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub meta: Meta,
    pub launches: Vec<Launch>,
    /// Why the content cannot be read. Its owner then launches nothing, and the record is left as it is.
    pub unreadable: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Launch {
    pub client_token: String,
    /// `None` if the nodes join without one.
    #[serde(flatten)]
    pub token: Option<BootstrapToken>,
    pub created: Time,
    /// How many times RunInstances has been sent. It is raised before every send, so a leader that finds an unexpected
    /// number knows that another process has sent.
    pub sends: u32,
    pub account: AccountSpec,
    pub request: LaunchRequest,
    /// A launch that was recorded without this has userdata that gives no proof.
    #[serde(default, skip_serializing_if = "Admission::is_by_token_alone")]
    pub admission: Admission,
    /// When the request's image was created. A launch that 0.1.0 recorded does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_created: Option<Time>,
    /// When the newest CA in the userdata became valid, if EKS named it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_created: Option<Time>,
    /// The spec's own tags among the request's.
    pub spec_tags: StringMap,
    /// The spec's own hop limit, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec_hop_limit: Option<i32>,
    /// In the order of `AmiLaunchIndex`.
    pub machines: Vec<Claim>,
    /// If there are any, they get the request's userdata and are started, one for each Machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spares: Vec<Spare>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BootstrapToken {
    #[serde(rename = "tokenID")]
    pub id: String,
    #[serde(rename = "tokenSecret")]
    pub secret: Sensitive,
}

impl Launch {
    pub fn starts_spares(&self) -> bool {
        !self.spares.is_empty()
    }

    pub fn token_id(&self) -> Option<&str> {
        self.token.as_ref().map(|token| token.id.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(flatten)]
    pub key: Key,
    pub uid: String,
}

impl Record {
    pub fn key(owner_uid: &str) -> Key {
        Key::new(names::SYSTEM_NAMESPACE, format!("{NAME_PREFIX}{owner_uid}"))
    }

    pub fn owner_uid(&self) -> &str {
        self.meta.name().trim_start_matches(NAME_PREFIX)
    }

    /// Whether no further launch may be opened. The limits keep the record well below a Secret's maximum size, and
    /// bound the number of instances that can be unaccounted for while EC2 does not answer.
    pub fn is_full(&self) -> bool {
        self.launches.len() >= MOST_LAUNCHES
            || self.launches.iter().map(|launch| launch.machines.len()).sum::<usize>() >= MOST_MACHINES
    }

    /// Adds a launch. The write fails if the record is not as `existing` has it.
    pub fn open(existing: Option<&Arc<Self>>, owner_uid: &str, launch: Launch) -> Option<Write> {
        let Some(record) = existing else {
            let labels = [(label::SECRET_ROLE.to_owned(), ROLE.to_owned())].into();
            let meta = Meta { key: Self::key(owner_uid), labels, ..Meta::default() };
            return Some(write::create(Self { meta, launches: vec![launch], unreadable: None }));
        };
        write::edit(record, |record| record.launches.push(launch))
    }

    pub fn count_send(self: &Arc<Self>, client_token: &str) -> Option<Write> {
        write::edit(self, |record| {
            for launch in record.launches.iter_mut().filter(|launch| launch.client_token == client_token) {
                launch.sends = launch.sends.wrapping_add(1);
            }
        })
    }

    pub fn close(self: &Arc<Self>, client_token: &str) -> Option<Write> {
        if self.launches.iter().all(|launch| launch.client_token == client_token) {
            return Some(write::delete_if_unchanged(self));
        }
        write::edit(self, |record| record.launches.retain(|launch| launch.client_token != client_token))
    }
}

impl Object for Record {
    const KIND: Kind = builtin::SECRET;
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn decode(wire: Wire<IgnoredAny, IgnoredAny>) -> Self {
        let bytes = |key| wire.data.get(key).map(|bytes| bytes.0.as_slice()).unwrap_or_default();
        // The parser's own message is dropped, because it could quote the content, which holds a bootstrap token.
        let launches = if bytes("format") == FORMAT.as_bytes() {
            serde_json::from_slice(bytes("launches")).map_err(|_| "it is damaged")
        } else {
            Err("a newer version of drover wrote it")
        };
        let unreadable = launches.as_ref().err().map(|why| (*why).to_owned());
        Self { launches: launches.unwrap_or_default(), unreadable, meta: wire.metadata.into() }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn body(&self) -> Value {
        let launches = ByteString(json!(self.launches).to_string().into());
        json!({ "type": "drover/launches", "data": { "format": ByteString(FORMAT.into()), "launches": launches } })
    }
}

impl Indexed for Record {
    fn indexes(&self) -> Vec<Index> {
        let tokens = self.launches.iter().filter_map(|launch| Some(Index::Token(launch.token_id()?.to_owned())));
        let claims = self.launches.iter().flat_map(|launch| &launch.machines);
        tokens.chain(claims.map(|claim| Index::MachineUid(claim.uid.clone()))).collect()
    }
}
