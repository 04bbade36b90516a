//! What a light node takes from the userdata that drover sent.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use serde_json::Value;

use crate::cluster::{Endpoint, Object};

const KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";

pub struct UserData {
    files: BTreeMap<String, String>,
}

impl UserData {
    /// Reads a cloud-config or an Ignition config, compressed or not.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = inflate(bytes)?;
        let files = if text.starts_with("#cloud-config") {
            let config: Value = serde_saphyr::from_str(&text)?;
            let file = |file: &Value| (file.text("/path").into(), file.text("/content").into());
            config.items("/write_files").iter().map(file).collect()
        } else {
            let config: Value = serde_json::from_str(&text).context("neither cloud-config nor Ignition")?;
            ignition_files(&config)?
        };
        Ok(Self { files })
    }

    /// Adds the files that a node gets with its first certificate, from the Secret of its bootstrap token.
    pub fn add_withheld_files(&mut self, secret: &Value) -> Result<()> {
        let packed = BASE64_STANDARD.decode(BASE64_STANDARD.decode(secret.text("/data/drover-files"))?)?;
        for line in inflate(&packed)?.lines() {
            let [_mode, path, content] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { bail!("no file: {line}") };
            self.files.insert(path.to_owned(), String::from_utf8(BASE64_STANDARD.decode(content)?)?);
        }
        Ok(())
    }

    pub fn file(&self, path: &str) -> Result<&str> {
        self.files.get(path).map(String::as_str).with_context(|| format!("the userdata writes no {path}"))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.files.values().any(|content| content.contains(text))
    }

    fn yaml(&self, path: &str) -> Result<Value> {
        serde_saphyr::from_str(self.file(path)?).with_context(|| path.to_owned())
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let server = self.yaml(KUBECONFIG)?.text("/clusters/0/cluster/server").into();
        Ok(Endpoint { server, ca: self.file("/etc/kubernetes/pki/ca.crt")?.into() })
    }

    pub fn token(&self) -> Result<String> {
        Ok(self.yaml(KUBECONFIG)?.text("/users/0/user/token").into())
    }

    pub fn kubelet_config(&self) -> Result<Value> {
        self.yaml("/etc/kubernetes/kubelet.yaml")
    }

    pub fn kubelet_version(&self) -> Result<String> {
        self.setting("KUBELET_VERSION")
    }

    /// A shell variable of the bootstrap.
    pub fn setting(&self, name: &str) -> Result<String> {
        let words = shlex::split(self.file("/etc/drover/node.env")?).context("node.env is not shell")?;
        let value = words.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        value.map(String::from).with_context(|| format!("node.env does not set {name}"))
    }
}

/// The files of a config, with those of the configs that it merges.
fn ignition_files(config: &Value) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for merged in config.items("/ignition/config/merge") {
        files.extend(ignition_files(&serde_json::from_str(&data_url(merged.text("/source"))?)?)?);
    }
    for file in config.items("/storage/files") {
        files.insert(file.text("/path").into(), data_url(file.text("/contents/source"))?);
    }
    Ok(files)
}

fn inflate(bytes: &[u8]) -> Result<String> {
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(String::from_utf8(bytes.into())?);
    }
    let mut text = String::new();
    GzDecoder::new(bytes).read_to_string(&mut text)?;
    Ok(text)
}

fn data_url(url: &str) -> Result<String> {
    let (kind, data) = url.split_once(',').unwrap_or_default();
    let data: Vec<u8> = percent_encoding::percent_decode_str(data).collect();
    inflate(&if kind.ends_with(";base64") { BASE64_STANDARD.decode(data)? } else { data })
}
