//! The operating system and `operatingSystemSpec`.

pub mod environment;
pub mod registry;
pub mod runtime;

pub use environment::NodeEnvironment;
use runtime::Release;
use serde_json::{Map, Value};

use super::{
    config_var::Sensitive,
    fields::{Fields, choose},
    kubelet_config,
    provider_fields::{
        Field, os,
        types::{Flag, List, Text},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OperatingSystem {
    Ubuntu,
    Debian,
    Amzn2023,
    Amzn2,
    RockyLinux,
    Rhel,
    Flatcar,
    Bottlerocket,
}

impl OperatingSystem {
    pub const ALL: [Self; 8] = [
        Self::Ubuntu,
        Self::Debian,
        Self::Amzn2023,
        Self::Amzn2,
        Self::RockyLinux,
        Self::Rhel,
        Self::Flatcar,
        Self::Bottlerocket,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ubuntu => "ubuntu",
            Self::Debian => "debian",
            Self::Amzn2023 => "amzn2023",
            Self::Amzn2 => "amzn2",
            Self::RockyLinux => "rockylinux",
            Self::Rhel => "rhel",
            Self::Flatcar => "flatcar",
            Self::Bottlerocket => "bottlerocket",
        }
    }

    /// An error does not repeat `text`.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "centos" => Err("has reached its end of life; use its successor, rockylinux".to_owned()),
            "coreos" => Err("has reached its end of life; use its successor, flatcar".to_owned()),
            _ => choose(text, &Self::ALL.map(|system| (system.name(), system))),
        }
    }
}

/// What `operatingSystemSpec` asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SystemSpec {
    pub dist_upgrade_on_boot: bool,
    pub unattended_upgrades: bool,
    /// Flatcar: do not download updates, even with `unattended_upgrades`.
    pub disable_update_engine: bool,
    /// Flatcar: reboot into the updates of `unattended_upgrades`.
    pub unattended_reboots: bool,
    /// Flatcar: do not reboot into updates, even with `unattended_reboots`.
    pub disable_locksmithd: bool,
    pub subscription: Option<Subscription>,
    pub pre_join_commands: Vec<Sensitive>,
    pub post_join_commands: Vec<Sensitive>,
    pub pre_pull_images: Vec<String>,
    pub userdata_template: Option<Sensitive>,
    pub environment: NodeEnvironment,
    pub kubelet_config: Map<String, Value>,
    pub max_pods: Option<MaxPods>,
    /// Whether the kubelet's reservations follow the instance type.
    pub reserves_by_size: bool,
    /// TOML.
    pub containerd_config: Option<Sensitive>,
    pub containerd_version: Option<Release>,
    pub runc_version: Option<Release>,
    pub uses_instance_store: bool,
    /// Bottlerocket's own settings.
    pub settings: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxPods {
    /// As many as the VPC CNI can give an address.
    Auto,
    Count(i32),
}

impl MaxPods {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(count @ 1..) => Ok(Self::Count(count)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err("must be auto, or a whole number of 1 or more".to_owned()),
        }
    }
}

/// How a RHEL node registers with Red Hat or a Satellite server.
#[derive(Clone, Debug, PartialEq)]
pub struct Subscription {
    pub login: SubscriptionLogin,
    pub organization: Option<String>,
    pub satellite: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SubscriptionLogin {
    ActivationKey(Sensitive),
    Password { user: Sensitive, password: Sensitive, auto_attach: bool },
}

impl SystemSpec {
    pub fn read(fields: &Fields, system: OperatingSystem) -> Self {
        let flag = |field: &Field<Flag>| field.applies_to(system) && fields.flag(field);
        let spec = Self {
            dist_upgrade_on_boot: flag(&os::DIST_UPGRADE_ON_BOOT) && system != OperatingSystem::Flatcar,
            unattended_upgrades: flag(&os::UNATTENDED_UPGRADES),
            // `|` reads both fields, so that a bad value in either is reported.
            disable_update_engine: flag(&os::DISABLE_AUTO_UPDATE) | flag(&os::DISABLE_UPDATE_ENGINE),
            unattended_reboots: flag(&os::UNATTENDED_REBOOTS),
            disable_locksmithd: flag(&os::DISABLE_LOCKSMITHD),
            subscription: (system == OperatingSystem::Rhel).then(|| Subscription::read(fields)).flatten(),
            pre_join_commands: commands(fields, &os::PRE_JOIN_COMMANDS),
            post_join_commands: commands(fields, &os::POST_JOIN_COMMANDS),
            pre_pull_images: fields.list(&os::PRE_PULL_IMAGES),
            userdata_template: fields.get(&os::USERDATA_TEMPLATE).map(Sensitive::new),
            environment: NodeEnvironment::read(fields),
            kubelet_config: kubelet_config::read(fields),
            max_pods: fields.get(&os::MAX_PODS),
            reserves_by_size: fields.get(&os::RESERVED_RESOURCES).is_some(),
            containerd_config: fields.get(&os::CONTAINERD_CONFIG),
            containerd_version: fields.get(&os::CONTAINERD_VERSION),
            runc_version: fields.get(&os::RUNC_VERSION),
            uses_instance_store: fields.get(&os::INSTANCE_STORE_POLICY).is_some(),
            settings: fields.document(&os::SETTINGS),
        };
        if !spec.settings.is_empty() && system != OperatingSystem::Bottlerocket {
            fields.problem(os::SETTINGS.name, "is for bottlerocket only; remove it");
        }
        if os::PROVISIONING_UTILITY.applies_to(system) {
            // The value is only checked. Every Flatcar image runs Ignition, so pools that chose cloud-init get it too.
            fields.get(&os::PROVISIONING_UTILITY);
        }
        fields.refuse_unknown();
        spec
    }

    pub fn depends_on_instance_type(&self) -> bool {
        self.reserves_by_size || self.max_pods == Some(MaxPods::Auto)
    }
}

fn commands(fields: &Fields, field: &Field<List>) -> Vec<Sensitive> {
    let commands = fields.list(field);
    if commands.iter().any(|command| command.contains('\0')) {
        fields.problem(field.name, "holds a NUL character, which no shell can read; remove it");
    }
    commands.into_iter().map(Sensitive::new).collect()
}

impl Subscription {
    fn read(fields: &Fields) -> Option<Self> {
        let use_satellite = fields.flag(&os::RHEL_USE_SATELLITE_SERVER);
        let require = |field: &Field<Text>, because_of: &str| {
            if !fields.has(field) {
                fields.problem(field.name, format!("is required with {because_of}"));
            }
        };
        if use_satellite {
            require(&os::RHEL_SATELLITE_SERVER, os::RHEL_USE_SATELLITE_SERVER.name);
            if !fields.has(&os::RHEL_USER) {
                require(&os::RHEL_ACTIVATION_KEY, os::RHEL_USE_SATELLITE_SERVER.name);
            }
        }
        for (given, needed) in [
            (os::RHEL_ACTIVATION_KEY, os::RHEL_ORGANIZATION_NAME),
            (os::RHEL_USER, os::RHEL_PASSWORD),
            (os::RHEL_PASSWORD, os::RHEL_USER),
        ] {
            if fields.has(&given) {
                require(&needed, given.name);
            }
        }

        let secret = |field: &Field<Text>| fields.get(field).map(Sensitive::new);
        let auto_attach = fields.flag(&os::ATTACH_SUBSCRIPTION);
        let account = secret(&os::RHEL_USER).zip(secret(&os::RHEL_PASSWORD));
        let organization = fields.get(&os::RHEL_ORGANIZATION_NAME);
        let satellite = if use_satellite { fields.get(&os::RHEL_SATELLITE_SERVER) } else { None };
        let login = secret(&os::RHEL_ACTIVATION_KEY)
            .map(SubscriptionLogin::ActivationKey)
            .or(account.map(|(user, password)| SubscriptionLogin::Password { user, password, auto_attach }))?;
        Some(Self { login, organization, satellite })
    }
}

/// Drops a final line break, because a Secret made with `echo` ends in one that is not part of the value.
pub(super) fn single_line(text: &str) -> Result<String, String> {
    match text.trim_end_matches(['\r', '\n']) {
        text if text.contains(char::is_control) => Err("must be one line of text".to_owned()),
        text => Ok(text.to_owned()),
    }
}

pub(super) fn satellite_host(text: &str) -> Result<String, String> {
    registry::host(text.trim_start_matches("https://"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::fields::Reading;

    fn read(system: OperatingSystem, value: Value) -> Result<SystemSpec, String> {
        let reading = Reading::new("default", None);
        let spec = SystemSpec::read(&reading.object("", Some(&value), os::FIELDS), system);
        reading.finish().0.or_value(spec).map_err(|problems| problems.to_string())
    }

    #[test]
    fn retired_systems_name_their_successor() {
        assert!(OperatingSystem::parse("centos").unwrap_err().contains("rockylinux"));
        assert!(OperatingSystem::parse("CoreOS").unwrap_err().contains("flatcar"));
        assert_eq!(OperatingSystem::parse("Amzn2023"), Ok(OperatingSystem::Amzn2023));
    }

    #[test]
    fn another_systems_keys_pass_and_unknown_ones_do_not() {
        let foreign = json!({"disableLocksmithD": true, "provisioningUtility": "x", "rhelActivationKey": "k"});
        assert_eq!(read(OperatingSystem::Ubuntu, foreign), Ok(SystemSpec::default()));
        let error = read(OperatingSystem::Ubuntu, json!({"preJoinCommand": ["true"]})).unwrap_err();
        assert_eq!(error, "preJoinCommand: unknown field; did you mean preJoinCommands?");
    }

    #[test]
    fn half_a_subscription_is_an_error_but_an_unread_reference_is_not() {
        let error = read(OperatingSystem::Rhel, json!({"rhelSubscriptionManagerUser": "ops"})).unwrap_err();
        assert!(error.starts_with("rhelSubscriptionManagerPassword: is required"), "{error}");
        let referenced = json!({
            "rhelSubscriptionManagerUser": "ops",
            "rhelSubscriptionManagerPassword": {"secretKeyRef": {"name": "rhel", "key": "password"}},
        });
        assert_eq!(read(OperatingSystem::Rhel, referenced), Ok(SystemSpec::default()));
    }

    #[test]
    fn errors_name_the_field_and_keep_secrets() {
        let cases = [
            ("httpProxy", json!("ftp://me:hunter2@proxy")),
            ("httpProxy", json!("http://me:hunter2@proxy:80\nA=b")),
            ("downloadMirror", json!("https://me:hunter2@mirror/?q")),
            ("registryMirrors", json!(["https://me:hunter2@mirror"])),
            ("registryCredentials", json!(r#"{"auths": "hunter2"}"#)),
            ("registryCredentials", json!(r#"{"auths": {"r.example": {"auth": "hunter2"}}}"#)),
            ("caCertificates", json!("-----BEGIN PRIVATE KEY-----\nhunter2=\n-----END PRIVATE KEY-----\n")),
            ("preJoinCommands", json!(["echo hunter2\0"])),
            ("rhelActivationKey", json!("hunter2\nmore")),
        ];
        for (key, value) in cases {
            let error = read(OperatingSystem::Rhel, json!({key: value, "rhelOrganizationName": "o"})).unwrap_err();
            assert!(error.starts_with(key) && !error.contains("hunter2"), "{error}");
        }
    }
}
