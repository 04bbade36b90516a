//! Reads Kubernetes objects from a file, in any form that `kubectl apply -f` takes.

mod footprint;
mod outline;
pub mod syntax;

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, value::RawValue};

use self::{
    outline::Outline,
    syntax::{documents, text},
};
use crate::{
    api::{
        config_var::{ReadError, Reference, Sensitive, SourceKind},
        names,
        object::{Object, Wire, typed},
        problem::Problem,
    },
    plan::listed,
};

/// A backup of 5,000 Machines is about half of this.
const LARGEST_FILE_MIB: u64 = 64;

/// The objects in one file, with lists opened. It has no `Debug`, as there may be Secrets among them.
pub struct Manifest {
    /// What messages call the file.
    pub source: String,
    pub objects: Vec<Value>,
    text: String,
    /// The positions in `objects` of those that have each name.
    by_name: HashMap<String, Vec<usize>>,
}

/// The files that `-f` flags name. A folder stands for the manifests directly in it.
pub fn files(given: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let is_manifest = |path: &PathBuf| path.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json");
    let mut files = Vec::new();
    for path in given {
        if path == Path::new("-") || !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut inside: Vec<_> = entries.with_context(|| format!("cannot read {}", path.display()))?;
        inside.retain(is_manifest);
        inside.sort();
        anyhow::ensure!(!inside.is_empty(), "{} has no .yaml, .yml or .json file", path.display());
        files.extend(inside);
    }
    Ok(files)
}

/// What messages call a file.
pub fn source_name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn is_kind<K: Object>(object: &Value) -> bool {
    object["kind"] == K::KIND.name && object["apiVersion"] == K::KIND.api_version
}

/// An object with no namespace is in `default`.
pub fn decode<K: Object>(object: &Value) -> Result<K, Problem> {
    let mut wire: Wire<K::Spec, K::Status> = typed(object)?;
    wire.metadata.namespace = Some(namespace(object).to_owned());
    Ok(K::decode(wire))
}

impl Manifest {
    /// `-` is standard input.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        if path.starts_with("https:") || path.starts_with("http:") {
            bail!("-f takes no URL; download the file, or pipe it to -f -");
        }
        let (source, mut bytes) = (source_name(path), Vec::new());
        let mut read = |input: &mut dyn Read| input.take((LARGEST_FILE_MIB << 20) + 1).read_to_end(&mut bytes);
        let length = if path == Path::new("-") {
            read(&mut io::stdin())
        } else {
            File::open(path).and_then(|mut file| read(&mut file))
        };
        if length.with_context(|| format!("cannot read {source}"))? as u64 > LARGEST_FILE_MIB << 20 {
            bail!(
                "{source} is larger than {LARGEST_FILE_MIB} MiB, which is the most that drover reads; split it into several files"
            );
        }
        Self::parse(source, &bytes)
    }

    pub fn parse(source: String, bytes: &[u8]) -> anyhow::Result<Self> {
        let read = || {
            let (text, mut objects) = (text(bytes)?, Vec::new());
            for (index, document) in documents(&text)?.into_iter().enumerate() {
                collect(document, &mut objects).with_context(|| format!("document {}", index + 1))?;
            }
            anyhow::Ok((objects, text))
        };
        let (objects, text) = read().with_context(|| source.clone())?;
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for (index, object) in objects.iter().enumerate() {
            by_name.entry(object["metadata"]["name"].as_str().unwrap_or_default().to_owned()).or_default().push(index);
        }
        Ok(Self { source, objects, text, by_name })
    }

    /// Puts the objects that name no namespace in this one.
    pub fn default_to(&mut self, namespace: &str) {
        for metadata in self.objects.iter_mut().filter_map(|object| object.get_mut("metadata")?.as_object_mut()) {
            if metadata.get("namespace").is_none_or(|given| given.is_null() || given == "") {
                metadata.insert("namespace".to_owned(), namespace.into());
            }
        }
    }

    /// The objects of one kind, in the file's order.
    pub fn all<K: Object>(&self) -> anyhow::Result<Vec<K>> {
        let decode = |object: &Value| {
            decode(object).map_err(|problem| {
                anyhow!("{}: {} {}: {problem}", self.source, K::KIND.name, object["metadata"]["name"])
            })
        };
        self.objects.iter().filter(|object| is_kind::<K>(object)).map(decode).collect()
    }

    /// One for each object, or none at all if they cannot be paired up.
    pub fn outlines(&self) -> Vec<Outline> {
        let mut outlines = Vec::new();
        match serde_json::Deserializer::from_str(&self.text).into_iter().collect::<Result<Vec<&RawValue>, _>>() {
            Ok(documents) => {
                let (mut rest, mut lines_before) = (self.text.as_str(), 0);
                for json in documents.iter().map(|document| document.get()) {
                    let (gap, after) = rest.split_once(json).unwrap_or_default();
                    lines_before += gap.matches('\n').count();
                    outlines.extend(Outline::of_objects(json, lines_before));
                    (rest, lines_before) = (after, lines_before + json.matches('\n').count());
                }
            }
            Err(_) => outlines = Outline::of_objects(&self.text, 0),
        }
        if outlines.len() == self.objects.len() { outlines } else { Vec::new() }
    }

    /// Says that the file has none of the `wanted` kinds, and what it has instead.
    pub fn lacks(&self, wanted: &str) -> String {
        let part = |object: &Value, key: &str| object[key].as_str().unwrap_or_default().escape_debug().to_string();
        let kinds: BTreeSet<_> = self
            .objects
            .iter()
            .map(|object| format!("{} {}", part(object, "apiVersion"), part(object, "kind")))
            .collect();
        let found = if kinds.is_empty() { "it is empty".to_owned() } else { format!("it has {}", listed(kinds)) };
        format!("{} has no {wanted} of {}; {found}", self.source, names::API_VERSION)
    }

    /// What a reference points to, if its Secret or ConfigMap is in the file.
    pub fn referenced(&self, reference: &Reference) -> Option<Result<Sensitive, ReadError>> {
        let (kind, plain, encoded) = match reference.kind {
            SourceKind::Secret => ("Secret", "stringData", "data"),
            SourceKind::ConfigMap => ("ConfigMap", "data", "binaryData"),
        };
        let mut named = self.by_name.get(&reference.name)?.iter().filter_map(|index| self.objects.get(*index));
        let object = named.rfind(|object| object["kind"] == kind && namespace(object) == reference.namespace)?;
        let text = match (object[plain][&reference.key].as_str(), object[encoded][&reference.key].as_str()) {
            (Some(text), _) => Ok(text.to_owned()),
            (None, Some(base64)) => (STANDARD.decode(base64.replace(['\r', '\n'], "")).ok())
                .and_then(|bytes| String::from_utf8(bytes).ok())
                .ok_or_else(|| ReadError::invalid("it is not text in base64")),
            (None, None) => Err(ReadError::invalid("there is no such key with text in it")),
        };
        Some(text.map(Sensitive::new))
    }
}

pub fn namespace(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or("default")
}

fn collect(mut document: Value, objects: &mut Vec<Value>) -> anyhow::Result<()> {
    let kind = document["kind"].as_str().unwrap_or_default().to_owned();
    let api_version = document["apiVersion"].clone();
    match document {
        Value::Null => {}
        Value::Array(items) => items.into_iter().try_for_each(|item| collect(item, objects))?,
        _ if kind.is_empty() || !api_version.is_string() => {
            bail!("it is not a Kubernetes object; give it apiVersion and kind")
        }
        _ => match kind.strip_suffix("List").zip(document.get_mut("items").and_then(Value::as_array_mut)) {
            Some((item_kind, items)) => {
                for mut item in items.drain(..) {
                    // The items of a typed list, such as a MachineList, may leave these out.
                    if let Some(fields) = item.as_object_mut() {
                        fields.entry("kind").or_insert_with(|| item_kind.into());
                        fields.entry("apiVersion").or_insert_with(|| api_version.clone());
                    }
                    collect(item, objects)?;
                }
            }
            None => objects.push(document),
        },
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::machine::Machine;

    const YAML: &str = "apiVersion: cluster.k8s.io/v1alpha1\nkind: Machine\nmetadata:\n  name: é\n";
    const JSON: &str = r#"{"apiVersion": "cluster.k8s.io/v1alpha1", "kind": "Machine", "metadata": {"name": "é"}}"#;

    fn machines(bytes: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let machines = Manifest::parse("f".to_owned(), bytes.as_ref()).and_then(|file| file.all::<Machine>());
        Ok(machines.map_err(|error| format!("{error:#}"))?.iter().map(|it| it.meta.key.to_string()).collect())
    }

    #[test]
    fn reads_files_as_tools_and_editors_write_them() {
        let other = r#"{"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": "Machine"}"#;
        let forms = [
            format!("\u{feff}{}", YAML.replace('\n', "\r\n")),
            format!("# a note\n---\n---\n{other}\n---\n{YAML}---\n"),
            format!("{other}\n{JSON}\n"),
            format!("apiVersion: v1\nkind: List\nitems:\n- {JSON}\n"),
            "{apiVersion: cluster.k8s.io/v1alpha1, kind: MachineList, items: [{metadata: {name: é}}]}".to_owned(),
        ];
        let utf16 = [u16::to_le_bytes, u16::to_be_bytes].map(|unit| forms[0].encode_utf16().flat_map(unit).collect());
        for form in forms.map(String::into_bytes).into_iter().chain(utf16) {
            assert_eq!(machines(&form).unwrap(), ["default/é"], "{}", String::from_utf8_lossy(&form));
        }
    }

    #[test]
    fn a_file_that_would_fill_the_memory_is_refused_and_a_backup_is_read() {
        let list = |item: &str, count| format!("[{}]", vec![item; count].join(","));
        let aliases = format!("[&a {}, {}]", list("{a: 1}", 1000), list("*a", 50));
        let in_json = JSON.replace(r#""kind""#, &format!(r#""spec": {}, "kind""#, list("1", 600_000)));
        let in_yaml = |spec: String| format!("{YAML}spec: {spec}\n");
        let keys = in_yaml((0..120_000).map(|index| format!("\n {index:x}k: 1")).collect());
        for dense in [keys, in_yaml(list("1", 600_000)), in_yaml(list("{a: 1}", 40_000)), in_yaml(aliases), in_json] {
            let error = machines(&dense).unwrap_err();
            assert!(error.contains("too many values") && error.contains("split"), "{error}");
        }
        let stored: Value =
            serde_json::from_str(include_str!("../../../controller/simulation/golden/open-launch-6dda031.json"))
                .unwrap();
        let footprint: footprint::Footprint = serde_json::from_value(stored.clone()).unwrap();
        let copies = (32 << 20) / stored.to_string().len();
        assert!(footprint.0 * copies < footprint::budget(32 << 20), "{} bytes for each copy", footprint.0);
    }

    #[test]
    fn a_bad_file_gets_its_place_named_and_is_not_quoted() {
        for (bytes, place) in [
            (&b"a: b\npassword: [hunter2\n"[..], "line "),
            (b"a: b\nc: \xe9\n", "line 2: it is not UTF-8"),
            (b"\xff\xfea\0\n\0\0\xd8", "line 2: it is not valid UTF-16"),
            (b"a: b\nc:\xc2\xa0d\ne: f\n", "line 2: it has a no-break space"),
            (b"```yaml\na: b\n```\n", "line 1: it is a Markdown fence"),
            (b"a:\n\tb: hunter2\n", "line 2: it is indented with a tab"),
            (b"a: b\nc: {{ .Values.c }}\n", "line 2: it has a template"),
            (b"// a note\n{\n  \"a\": \"b\"\n}\n", "line 1: neither YAML nor JSON"),
            (
                b"a: b\na: hunter2\n",
                "line 2: it is not valid YAML or JSON (duplicate mapping key `a` is not allowed here); remove one",
            ),
            (b"hunter2\n", "document 1: it is not a Kubernetes object"),
        ] {
            let error = machines(bytes).unwrap_err();
            assert!(error.contains(place) && !error.contains("hunter2"), "{error}");
        }
    }
}
