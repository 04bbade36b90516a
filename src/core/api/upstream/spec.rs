//! A Machine's spec as upstream reads it. Upstream decodes into Go types, which allow fewer spellings than drover does.

use serde_json::{Map, Value, json};

use self::GoType::{Any, Bool, Int, List, Struct, Tags, Text, Var, Word};
use crate::api::{
    normalise,
    provider_fields::{cloud, top_level},
};

/// What upstream accepts for a field.
enum GoType {
    Any,
    Text,
    /// One of these, in this case of letters.
    Word(&'static [&'static str]),
    Int,
    Bool,
    /// A value, or a reference to a Secret or ConfigMap.
    Var(&'static GoType),
    List(&'static GoType),
    Tags,
    Struct(Fields),
}

type Fields = &'static [(&'static str, GoType)];

const PROVIDER: Fields = &[
    ("cloudProvider", Word(&["aws"])),
    ("cloudProviderSpec", Struct(CLOUD)),
    ("operatingSystem", Word(&["ubuntu", "amzn2", "rhel", "flatcar", "rockylinux"])),
    ("operatingSystemSpec", Struct(SYSTEM)),
    ("sshPublicKeys", List(&Text)),
    ("caPublicKey", Text),
    ("network", Struct(NETWORK)),
    ("overwriteCloudConfig", Text),
];

const NETWORK: Fields =
    &[("ipFamily", Word(&["IPv4", "IPv6", "IPv4+IPv6", "IPv6+IPv4"])), ("cidr", Text), ("gateway", Text), ("dns", Any)];

const CLOUD: Fields = &[
    ("accessKeyId", Var(&Text)),
    ("secretAccessKey", Var(&Text)),
    ("assumeRoleARN", Var(&Text)),
    ("assumeRoleExternalID", Var(&Text)),
    ("region", Var(&Text)),
    ("availabilityZone", Var(&Text)),
    ("vpcId", Var(&Text)),
    ("subnetId", Var(&Text)),
    ("securityGroupIDs", List(&Var(&Text))),
    ("instanceProfile", Var(&Text)),
    ("instanceType", Var(&Text)),
    ("ami", Var(&Text)),
    ("diskSize", Int),
    ("diskType", Var(&Text)),
    ("diskIops", Int),
    ("ebsVolumeEncrypted", Var(&Bool)),
    ("tags", Tags),
    ("assignPublicIP", Bool),
    ("isSpotInstance", Bool),
    ("spotInstanceConfig", Struct(SPOT)),
];

const SPOT: Fields =
    &[("maxPrice", Var(&Text)), ("persistentRequest", Var(&Bool)), ("interruptionBehavior", Var(&Text))];

const SYSTEM: Fields = &[
    ("distUpgradeOnBoot", Bool),
    ("disableAutoUpdate", Bool),
    ("disableLocksmithD", Bool),
    ("disableUpdateEngine", Bool),
    ("provisioningUtility", Text),
    ("attachSubscription", Bool),
    ("rhelUseSatelliteServer", Bool),
    ("rhelSubscriptionManagerUser", Text),
    ("rhelSubscriptionManagerPassword", Text),
    ("rhsmOfflineToken", Text),
    ("rhelSatelliteServer", Text),
    ("rhelOrganizationName", Text),
    ("rhelActivationKey", Text),
];

/// drover looks these up or does without them, but upstream launches nothing unless the spec gives them.
const REQUIRED: [&str; 5] = ["vpcId", "availabilityZone", "subnetId", "securityGroupIDs", "instanceProfile"];
const DISK_TYPES: [&str; 6] = ["standard", "gp2", "gp3", "io1", "sc1", "st1"];
const MOST_IOPS: u64 = 64_000;

/// The lists name fields, and hold no value that could be secret.
#[derive(Debug, Default)]
pub struct Translation {
    /// The spec in upstream's spelling. To drover it means the same as before.
    pub spec: Value,
    /// With any of these, upstream cannot even delete the Machine.
    pub unreadable: Vec<String>,
    /// With any of these, upstream launches nothing.
    pub unlaunchable: Vec<String>,
    /// drover's own settings in `operatingSystemSpec`.
    pub ignored: Vec<String>,
    /// Whether upstream's webhook also removes the ignored settings.
    pub is_erased: bool,
}

/// `spec` is a Machine's or a template's, and `namespace` is that of its object.
pub fn translate(spec: &Value, namespace: &str) -> Translation {
    let mut spec = spec.clone();
    let mut translator = Translator { namespace, found: Translation::default() };
    let name = if spec["providerSpec"]["value"].is_null() { "providerConfig" } else { "providerSpec" };
    let mut provider = spec[name]["value"].clone();
    let is_aws = field(&provider, "cloudProvider").as_str().is_none_or(|name| name.eq_ignore_ascii_case("aws"));
    if let Some(fields) = spec.as_object_mut().filter(|_| is_aws && provider.is_object()) {
        translator.convert(&mut provider, &Struct(PROVIDER), "");
        fill_in(&mut provider);
        translator.check_cloud(field(&provider, "cloudProviderSpec"));
        translator.found.is_erased = field(&provider, "operatingSystem") == "flatcar";
        fields.remove("providerConfig");
        fields.insert("providerSpec".to_owned(), json!({ "value": provider }));
        // The webhook answers with a JSON patch that assumes this map, and the API server fails the write without it.
        set_default(&mut spec, "metadata", json!({}));
    }
    Translation { spec, ..translator.found }
}

fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value == "" || value == 0 || value.as_array().is_some_and(Vec::is_empty)
}

fn set_default(object: &mut Value, name: &str, default: Value) {
    if let (true, Some(fields)) = (is_blank(field(object, name)), object.as_object_mut()) {
        fields.retain(|key, _| !key.eq_ignore_ascii_case(name));
        fields.insert(name.to_owned(), default);
    }
}

/// Writes out what upstream requires, and what means the same to drover as its absence.
fn fill_in(provider: &mut Value) {
    set_default(provider, top_level::OPERATING_SYSTEM_SPEC.name, json!({}));
    let mut fields = provider.as_object_mut().into_iter().flatten();
    if let Some((_, spec)) = fields.find(|(key, _)| key.eq_ignore_ascii_case(top_level::CLOUD_PROVIDER_SPEC.name)) {
        set_default(spec, cloud::DISK_SIZE.name, json!(cloud::DISK_SIZE.default_value()));
        if field(spec, cloud::IS_SPOT_INSTANCE.name) == true {
            set_default(spec, cloud::SPOT_INSTANCE_CONFIG.name, json!({}));
        }
    }
}

/// The value in `{value: x}`, or else `value` itself.
fn unwrapped(value: &Value) -> &Value {
    let is_wrapped = value.as_object().is_some_and(|fields| fields.len() == 1) && !field(value, "value").is_null();
    if is_wrapped { field(value, "value") } else { value }
}

/// The same value as a scalar of this type, if it can be written so.
fn scalar(value: &Value, wanted: &GoType) -> Option<Value> {
    let text = match unwrapped(value) {
        Value::String(text) => text.clone(),
        plain @ (Value::Number(_) | Value::Bool(_)) => plain.to_string(),
        _ => return None,
    };
    match wanted {
        Int | Bool if text.is_empty() => Some(Value::Null),
        Int => text.parse::<i32>().ok().filter(|number| number.to_string() == text).map(Value::from),
        Bool => text.parse::<bool>().ok().map(Value::from),
        Word(words) if !text.is_empty() && !words.contains(&text.as_str()) => None,
        _ => Some(text.into()),
    }
}

struct Translator<'a> {
    namespace: &'a str,
    found: Translation,
}

impl Translator<'_> {
    fn convert(&mut self, value: &mut Value, wanted: &GoType, path: &str) {
        match (wanted, &mut *value) {
            // Upstream would read this `null` as the text "null".
            (Var(Text), Value::Null) => *value = "".into(),
            (Any, _) | (_, Value::Null) => {}
            (Struct(_) | List(_) | Tags, Value::String(text)) if text.is_empty() => *value = Value::Null,
            (Struct(known), Value::Object(fields)) => self.convert_fields(fields, known, path),
            (List(item), Value::Array(items)) => {
                items.retain(|it| !it.is_null() && it != "");
                items.iter_mut().for_each(|it| self.convert(it, item, path));
            }
            (Tags, Value::Object(tags)) => tags.values_mut().for_each(|it| self.convert(it, &Text, path)),
            (Var(inner), Value::Object(forms)) => {
                for (form, content) in forms.iter_mut().filter(|(_, content)| !content.is_null()) {
                    if form.eq_ignore_ascii_case("value") {
                        self.convert(content, inner, path);
                    } else if !is_blank(field(content, "name")) {
                        // Upstream skips a reference that has no namespace.
                        set_default(content, "namespace", self.namespace.into());
                    }
                }
            }
            (Var(inner), _) => self.convert(value, inner, path),
            (Struct(_) | List(_) | Tags, _) => self.refuse(format!("{path} has the wrong type")),
            (Text | Word(_) | Int | Bool, _) => match (scalar(value, wanted), wanted) {
                (Some(plain), _) => *value = plain,
                (None, Word(words)) => self.refuse(format!("{path} must be one of {}", words.join(" "))),
                (None, Int) => self.refuse(format!("{path} must be a number, written as a literal")),
                (None, Bool) => self.refuse(format!("{path} must be true or false, written as a literal")),
                (None, _) => self.refuse(format!("{path} must be a literal value")),
            },
        }
    }

    fn convert_fields(&mut self, fields: &mut Map<String, Value>, known: Fields, path: &str) {
        fields.retain(|key, value| {
            let inner = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
            if let Some((_, wanted)) = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)) {
                self.convert(value, wanted, &inner);
                return true;
            }
            let is_default = normalise::provider_spec(&json!({ key: value }), self.namespace).0.is_null();
            if path.eq_ignore_ascii_case(top_level::OPERATING_SYSTEM_SPEC.name) {
                self.found.ignored.extend((!is_default).then_some(inner));
                return true;
            }
            if !is_default {
                self.refuse(format!("{inner} is unknown"));
            }
            !is_default
        });
    }

    fn refuse(&mut self, why: String) {
        if !self.found.unreadable.contains(&why) {
            self.found.unreadable.push(why);
        }
    }

    /// A value that is behind a reference is left to upstream's webhook to check.
    fn check_cloud(&mut self, spec: &Value) {
        let text = |name| unwrapped(field(spec, name)).as_str().unwrap_or_default();
        let disk_type = text(cloud::DISK_TYPE.name);
        if disk_type == "gp3" && field(spec, cloud::DISK_IOPS.name).as_u64().is_some_and(|iops| iops > MOST_IOPS) {
            self.refuse(format!("cloudProviderSpec.diskIops is over {MOST_IOPS}"));
        }
        let found = &mut self.found.unlaunchable;
        let missing = REQUIRED.into_iter().filter(|name| is_blank(field(spec, name)));
        found.extend(missing.map(|name| format!("{name} is required")));
        if !disk_type.is_empty() && !DISK_TYPES.contains(&disk_type) {
            found.push(format!("diskType must be one of {}", DISK_TYPES.join(" ")));
        }
        if text(cloud::INSTANCE_PROFILE.name).starts_with("arn:") {
            found.push("instanceProfile must be a name".to_owned());
        }
    }
}
