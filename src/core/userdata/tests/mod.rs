//! Tests of whole documents. `tools` runs the outside programs that `hack/validators` installs.

mod certificate;
mod disks;
mod eks;
mod rendering;
mod script;
mod settings;
mod simulated_node;
mod software;
mod text_stays_text;
mod tools;
mod update;
mod validators;

use std::{collections::BTreeMap, fs, io::Read, os::unix::fs::PermissionsExt, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::*;
use crate::api::{fields::Reading, names::KUBELET_CONFIG_PREFIX, provider_fields::os};

const TOKEN: &str = "abc123.0123456789abcdef";

/// The systems that drover's script sets up.
fn scripted_systems() -> Vec<OperatingSystem> {
    OperatingSystem::ALL.into_iter().filter(|system| Joining::BootstrapToken.family(*system).is_ok()).collect()
}

/// Owns what a [`Boot`] borrows.
struct Pool {
    system: OperatingSystem,
    spec: SystemSpec,
    defaults: NodeDefaults,
    kubelet: KubeVersion,
    settings: KubeletSettings,
    provider: CloudProvider,
    region: String,
    size: InstanceSize,
    mounts: Vec<Mount>,
    hostname_type: HostnameType,
    ip_family: IpFamily,
    keys: Vec<String>,
    ca_key: Option<String>,
    cloud_config: Option<Sensitive>,
    labels: StringMap,
    taints: Vec<Taint>,
    from_secrets: Vec<Sensitive>,
    cluster: ClusterAccess,
    token: Sensitive,
}

impl Pool {
    fn new(system: OperatingSystem, kubelet: &str) -> Self {
        Self {
            system,
            spec: SystemSpec::default(),
            defaults: NodeDefaults::default(),
            kubelet: kubelet.parse().unwrap(),
            settings: KubeletSettings::default(),
            provider: CloudProvider::External,
            region: "eu-central-1".to_owned(),
            size: InstanceSize { cpus: 2, network_interfaces: 3, ipv4_addresses_per_interface: 6 },
            mounts: Vec::new(),
            hostname_type: HostnameType::IpName,
            ip_family: IpFamily::V4,
            keys: Vec::new(),
            ca_key: None,
            cloud_config: None,
            labels: StringMap::new(),
            taints: Vec::new(),
            from_secrets: Vec::new(),
            cluster: ClusterAccess {
                api_server: "https://api.example:6443".to_owned(),
                ca_pem: certificate(),
                dns: vec![[10, 96, 0, 10].into()],
                network: Default::default(),
                service_addresses: vec![[10, 96, 0, 1].into()],
                sts_host: "sts.example".to_owned(),
                service_cidr: String::new(),
                ca_created_at: None,
            },
            token: Sensitive::new(TOKEN),
        }
    }

    /// A pool with most settings in use.
    fn elaborate(system: OperatingSystem, kubelet: &str) -> Self {
        let mut pool = Self::new(system, kubelet).with(json!({
            "preJoinCommands": ["echo pre $NODE_NAME >>/var/commands"],
            "postJoinCommands": ["echo post >>/var/commands"],
            "httpProxy": "http://me:hunter2@proxy.example:3128",
            "caCertificates": certificate(),
            "registryMirrors": ["https://mirror.example:5000/v2/hub", "*=http://cache.example"],
            "insecureRegistries": ["mirror.example:5000"],
            "registryCredentials": r#"{"auths": {"https://index.docker.io/v1/": {"auth": "bWU6cHc="}}}"#,
            "pauseImage": "registry.example/pause:3.10",
            "rhelOrganizationName": "Example, Inc.",
            "rhelActivationKey": "a key",
            "kubeletConfig": {"clusterDomain": "corp.example", "podPidsLimit": 4096},
            "containerdConfig": "[plugins.'io.containerd.grpc.v1.cri']\nmax_concurrent_downloads = 7",
        }));
        let annotations = [
            ("MaxPods", "90"),
            ("KubeReserved", "memory=1Gi"),
            ("SystemReserved", "cpu=100m"),
            ("EvictionHard", "memory.available<5%"),
            ("ContainerLogMaxSize", "20Mi"),
            ("ContainerLogMaxFiles", "3"),
            ("ImageGCHighThresholdPercent", "70"),
            ("ImageGCLowThresholdPercent", "60"),
            ("ImageMinimumGCAge", "5m"),
        ];
        let annotations = annotations.map(|(key, value)| (format!("{KUBELET_CONFIG_PREFIX}{key}"), value.to_owned()));
        pool.settings = KubeletSettings::read(&annotations.into()).unwrap();
        pool.defaults.feature_gates.insert("RotateKubeletServerCertificate".to_owned(), true);
        pool.keys = vec![rsa_4096_key(0)];
        pool.ca_key =
            Some("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g".to_owned());
        let labels = ["pool", "node.kubernetes.io/class", "node-role.kubernetes.io/worker", "x.k8s.io/y"];
        pool.labels = labels.map(|key| (key.to_owned(), "a".to_owned())).into();
        pool.taints = vec![Taint { key: "example.com/gpu".into(), effect: "NoSchedule".into(), ..Taint::default() }];
        pool
    }

    fn with(self, system_spec: Value) -> Self {
        let reading = Reading::new("default", None);
        let spec = SystemSpec::read(&reading.object("", Some(&system_spec), os::FIELDS), self.system);
        Self { spec: reading.finish().0.or_value(spec).unwrap(), ..self }
    }

    fn render(&self) -> Result<Document, Problem> {
        render(&self.boot()).map(|userdata| userdata.document)
    }

    fn withheld(&self) -> Option<Withheld> {
        render(&self.boot()).unwrap().admission?.withheld
    }

    fn boot(&self) -> Boot<'_> {
        Boot {
            expand_template: super::custom_template::expand,
            system: self.system,
            system_spec: &self.spec,
            defaults: &self.defaults,
            kubelet: &self.kubelet,
            kubelet_settings: &self.settings,
            cloud_provider: self.provider,
            region: &self.region,
            size: self.size,
            mounts: &self.mounts,
            hostname_type: self.hostname_type,
            ip_family: self.ip_family,
            ssh_public_keys: &self.keys,
            ca_public_key: self.ca_key.as_deref(),
            cloud_config: self.cloud_config.as_ref(),
            labels: &self.labels,
            taints: &self.taints,
            from_secrets: &self.from_secrets,
            cluster: &self.cluster,
            token: &self.token,
        }
    }

    /// The document in the bytes that EC2 gets.
    fn document(&self) -> Value {
        let bytes = self.render().unwrap().bytes;
        match self.system {
            OperatingSystem::Flatcar => {
                let outer: Value = serde_json::from_slice(&bytes).unwrap();
                let mut merged: Value = serde_json::from_str(&merged_config(&outer)).unwrap();
                let files = outer["storage"]["files"].as_array().into_iter().flatten();
                merged["storage"]["files"].as_array_mut().unwrap().extend(files.cloned());
                merged
            }
            _ => serde_saphyr::from_str(&gunzip(&bytes)).unwrap(),
        }
    }

    /// The files of a node that has its certificate.
    fn disk(&self) -> Disk {
        Disk::of(&self.document()).with(self.withheld())
    }
}

/// The files that a document writes: path, then mode and content.
struct Disk(BTreeMap<String, (u32, String)>);

impl Disk {
    fn of(document: &Value) -> Self {
        let list = |pointer| document.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let written = list("/write_files").map(|file| {
            (
                text(&file["path"]),
                (u32::from_str_radix(&text(&file["permissions"]), 8).unwrap(), text(&file["content"])),
            )
        });
        let stored = list("/storage/files").map(|file| {
            let content = String::from_utf8(data_url(&file["contents"]["source"])).unwrap();
            (text(&file["path"]), (file["mode"].as_u64().unwrap() as u32, content))
        });
        let units = list("/systemd/units")
            .filter(|unit| unit["contents"].is_string())
            .map(|unit| (format!("/etc/systemd/system/{}", text(&unit["name"])), (0o644, text(&unit["contents"]))));
        Self(written.chain(stored).chain(units).collect())
    }

    fn with(mut self, withheld: Option<Withheld>) -> Self {
        let lines = withheld.map(|it| gunzip(&STANDARD.decode(it.0.expose()).unwrap())).unwrap_or_default();
        for line in lines.lines() {
            let [mode, path, content] = line.split(' ').collect::<Vec<_>>().try_into().unwrap();
            let content = String::from_utf8(STANDARD.decode(content).unwrap()).unwrap();
            self.0.insert(path.to_owned(), (u32::from_str_radix(mode, 8).unwrap(), content));
        }
        self
    }

    fn read(&self, path: &str) -> &str {
        &self.0.get(path).unwrap_or_else(|| panic!("userdata does not write {path}")).1
    }

    fn kubelet_flags(&self) -> Vec<&str> {
        self.read("/etc/systemd/system/kubelet.service").split_whitespace().filter(|it| it.starts_with("--")).collect()
    }

    fn kubelet_config(&self) -> Value {
        serde_saphyr::from_str(self.read("/etc/kubernetes/kubelet.yaml")).unwrap()
    }

    fn write_below(&self, root: &Path) {
        for (path, (mode, content)) in &self.0 {
            write(&root.join(&path[1..]), *mode, content);
        }
    }
}

fn write(path: &Path, mode: u32, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn data_url(url: &Value) -> Vec<u8> {
    let (kind, data) = url.as_str().unwrap().split_once(',').unwrap();
    if kind == "data:;base64" {
        return STANDARD.decode(data).unwrap();
    }
    let mut parts = data.split('%');
    let start = parts.next().unwrap().bytes();
    start
        .chain(parts.flat_map(|part| u8::from_str_radix(&part[..2], 16).into_iter().chain(part[2..].bytes())))
        .collect()
}

/// The config that an Ignition config holds compressed.
fn merged_config(outer: &Value) -> String {
    gunzip(&data_url(&outer["ignition"]["config"]["merge"][0]["source"]))
}

fn gunzip(bytes: &[u8]) -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(bytes).read_to_string(&mut text).unwrap();
    text
}

fn certificate() -> String {
    rcgen::generate_simple_self_signed(["ca.example".to_owned()]).unwrap().cert.pem()
}

/// Bytes that do not compress.
fn noise(seed: u8, length: usize) -> Vec<u8> {
    (0..).flat_map(|block: u32| Sha256::digest(format!("{seed} {block}"))).take(length).collect()
}

fn rsa_4096_key(seed: u8) -> String {
    let blob = [&b"\0\0\0\x07ssh-rsa\0\0\0\x03\x01\0\x01\0\0\x02\x01\0"[..], &noise(seed, 512)].concat();
    crate::api::ssh::public_key(&format!("ssh-rsa {} admin{seed}@example.com", STANDARD.encode(blob))).unwrap()
}
