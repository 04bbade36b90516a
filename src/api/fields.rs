//! Reads the free-form parts of a spec by upstream's rules: keys match without regard to case,
//! and `null`, `""` and absent are the same.
//!
//! A spec is read twice. The first reading has no referenced values: it checks what is written in
//! place and lists the references. The second, just before a launch, has them and checks the rest.

use std::{cell::RefCell, collections::BTreeSet, ops::RangeInclusive};

use serde_json::{Map, Value};

use super::{
    config_var::{ConfigVar, Reference, Referenced, Sensitive, SourceKind},
    object::TextMap,
    problem::{Problems, nearest, quoted, shortened},
};

/// One pass over a spec, and what it has found so far.
pub struct Reading<'a> {
    namespace: &'a str,
    referenced: Option<&'a Referenced>,
    problems: RefCell<Problems>,
    references: RefCell<BTreeSet<Reference>>,
    /// The path of every key that would have been accepted.
    #[cfg(test)]
    pub accepted: RefCell<BTreeSet<String>>,
}

impl<'a> Reading<'a> {
    /// `namespace` is that of the object. Without `referenced`, a referenced field reads as absent.
    pub fn new(namespace: &'a str, referenced: Option<&'a Referenced>) -> Self {
        Self {
            namespace,
            referenced,
            problems: RefCell::default(),
            references: RefCell::default(),
            #[cfg(test)]
            accepted: RefCell::default(),
        }
    }

    pub fn object(&'a self, path: impl Into<String>, value: Option<&'a Value>) -> Fields<'a> {
        let path = path.into();
        let value = value.filter(|value| !is_blank(value));
        if value.is_some_and(|value| !value.is_object()) {
            self.problems.borrow_mut().add(&path, "must be a map of fields");
        }
        Fields { reading: self, path, map: value.and_then(Value::as_object), known: RefCell::default() }
    }

    pub fn finish(&self) -> (Problems, BTreeSet<Reference>) {
        (self.problems.take(), self.references.take())
    }
}

/// The fields of one object. Each getter reports a bad value and returns as if it were absent.
pub struct Fields<'a> {
    reading: &'a Reading<'a>,
    path: String,
    map: Option<&'a Map<String, Value>>,
    known: RefCell<Vec<&'static str>>,
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str() == Some("")
}

fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A boolean as Go's `strconv.ParseBool` reads it.
pub fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

impl<'a> Fields<'a> {
    pub fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn problem(&self, key: &str, message: impl Into<String>) {
        self.reading.problems.borrow_mut().add(self.path_of(key), message);
    }

    fn spellings(&self, key: &'static str) -> impl Iterator<Item = &'a Value> + use<'a> {
        let entries = self.map.into_iter().flatten();
        entries.filter(move |(name, value)| name.eq_ignore_ascii_case(key) && !is_blank(value)).map(|(_, value)| value)
    }

    pub fn raw(&self, key: &'static str) -> Option<&'a Value> {
        self.known.borrow_mut().push(key);
        let mut values = self.spellings(key);
        let first = values.next()?;
        if values.any(|other| other != first) {
            self.problem(key, "is given twice in different case, with different values; keep one");
        }
        Some(first)
    }

    /// Whether the field is set, in place or by a reference that may not have been read yet.
    pub fn has(&self, key: &'static str) -> bool {
        self.spellings(key).any(|value| value.as_array().is_none_or(|items| !items.is_empty()))
    }

    pub fn require(&self, key: &'static str, cure: &str) {
        if !self.has(key) {
            self.problem(key, format!("is required; {cure}"));
        }
    }

    /// Accepts keys that mean nothing here.
    pub fn ignore(&self, keys: &[&'static str]) {
        self.known.borrow_mut().extend(keys);
    }

    pub fn object(&self, key: &'static str) -> Fields<'a> {
        self.reading.object(self.path_of(key), self.raw(key))
    }

    fn items(&self, key: &'static str) -> impl Iterator<Item = (String, &'a Value)> + use<'a> {
        let value = self.raw(key);
        if value.is_some_and(|value| !value.is_array()) {
            self.problem(key, "must be a list");
        }
        let items = value.and_then(Value::as_array).into_iter().flatten().enumerate();
        items.filter(|(_, item)| !is_blank(item)).map(move |(index, item)| (format!("{key}[{index}]"), item))
    }

    pub fn objects(&self, key: &'static str) -> Vec<Fields<'a>> {
        self.items(key).map(|(name, item)| self.reading.object(self.path_of(&name), Some(item))).collect()
    }

    fn var_at(&self, name: &str, value: &'a Value) -> Option<ConfigVar> {
        if let Some(text) = scalar_text(value) {
            return Some(ConfigVar::Value(Sensitive::new(text)));
        }
        if !value.is_object() {
            self.problem(name, "must be a single value, or have value, secretKeyRef or configMapKeyRef");
            return None;
        }
        let forms = self.reading.object(self.path_of(name), Some(value));
        let secret = forms.reference("secretKeyRef", SourceKind::Secret);
        let config_map = forms.reference("configMapKeyRef", SourceKind::ConfigMap);
        let in_place = forms.plain("value").map(|text| ConfigVar::Value(Sensitive::new(text)));
        forms.refuse_unknown();
        secret.or(config_map).map(ConfigVar::Reference).or(in_place)
    }

    fn reference(&self, key: &'static str, kind: SourceKind) -> Option<Reference> {
        let parts = self.object(key);
        let namespace = parts.plain("namespace").unwrap_or_else(|| self.reading.namespace.to_owned());
        let (name, entry) = (parts.plain("name"), parts.plain("key"));
        parts.ignore(&["apiVersion", "kind", "uid", "resourceVersion", "fieldPath"]);
        parts.refuse_unknown();
        // These become part of a request path.
        let is_name = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        match (name, entry) {
            (Some(name), Some(key)) if is_name(&name) && is_name(&namespace) => {
                return Some(Reference { kind, namespace, name, key });
            }
            (Some(_), Some(_)) => self.problem(key, "name and namespace may hold only letters, digits, - and ."),
            (None, None) => {}
            _ => self.problem(key, "needs both name and key"),
        }
        None
    }

    fn plain(&self, key: &'static str) -> Option<String> {
        let text = scalar_text(self.raw(key)?);
        if text.is_none() {
            self.problem(key, "must be a single value");
        }
        text
    }

    /// The field as written, for a caller that reads the reference itself.
    pub fn var(&self, key: &'static str) -> Option<ConfigVar> {
        self.var_at(key, self.raw(key)?)
    }

    fn resolve(&self, name: &str, var: &ConfigVar) -> Option<String> {
        self.reading.references.borrow_mut().extend(var.reference().cloned());
        let text = match var {
            ConfigVar::Value(text) => text,
            ConfigVar::Reference(_) => var
                .resolve(&self.path_of(name), self.reading.referenced?)
                .map_err(|problem| self.reading.problems.borrow_mut().0.push(problem))
                .ok()?,
        };
        Some(text.expose().to_owned()).filter(|text| !text.is_empty())
    }

    /// Text exactly as given, in place or by reference.
    pub fn text(&self, key: &'static str) -> Option<String> {
        self.resolve(key, &self.var(key)?)
    }

    pub fn sensitive(&self, key: &'static str) -> Option<Sensitive> {
        self.text(key).map(Sensitive::new)
    }

    fn parse_at<T>(&self, name: &str, var: &ConfigVar, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let text = self.resolve(name, var)?;
        let complain = |why: String| match var {
            // Pasted in place of its public half, say.
            ConfigVar::Value(_) if text.contains("PRIVATE KEY") => self.problem(name, why),
            ConfigVar::Value(_) => self.problem(name, format!("{} {why}", quoted(&text))),
            ConfigVar::Reference(reference) => self.problem(name, format!("the value in {reference} {why}")),
        };
        parse(text.trim()).map_err(complain).ok()
    }

    /// Trimmed text, passed through `parse`. Its error continues a sentence that starts with the value
    /// ("is not a ...; use ..."), so it must not repeat the value, and the field must not be a secret.
    pub fn parsed<T>(&self, key: &'static str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        self.parse_at(key, &self.var(key)?, parse)
    }

    /// Like [`Self::parsed`], for a secret: the message never shows the value.
    pub fn parsed_secret<T>(&self, key: &'static str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        parse(&self.text(key)?).map_err(|why| self.problem(key, why)).ok()
    }

    pub fn parsed_list<T>(&self, key: &'static str, parse: impl Fn(&str) -> Result<T, String>) -> Vec<T> {
        self.items(key).filter_map(|(name, item)| self.parse_at(&name, &self.var_at(&name, item)?, &parse)).collect()
    }

    /// A list of at most `limit` items, without repeats.
    pub fn distinct_list(
        &self,
        key: &'static str,
        limit: usize,
        parse: impl Fn(&str) -> Result<String, String>,
    ) -> Vec<String> {
        let mut items = self.parsed_list(key, parse);
        if items.len() > limit {
            self.problem(key, format!("has {} entries; keep at most {limit}", items.len()));
        }
        let mut seen = BTreeSet::new();
        items.retain(|item| seen.insert(item.clone()));
        items
    }

    /// Each item exactly as given, in place or by reference.
    pub fn texts(&self, key: &'static str) -> Vec<String> {
        self.items(key).filter_map(|(name, item)| self.resolve(&name, &self.var_at(&name, item)?)).collect()
    }

    pub fn flag(&self, key: &'static str) -> Option<bool> {
        self.parsed(key, |text| go_bool(text).ok_or_else(|| "is not a boolean; use true or false".to_owned()))
    }

    /// A whole number. Go writes 0 for an unset one, so 0 reads as absent unless `range` has it.
    pub fn number(&self, key: &'static str, range: RangeInclusive<i32>) -> Option<i32> {
        self.parsed(key, |text| match text.parse() {
            Ok(number) if range.contains(&number) => Ok(Some(number)),
            Ok(0) => Ok(None),
            _ => Err(format!("must be a whole number from {} to {}", range.start(), range.end())),
        })?
    }

    /// One of a fixed set of words.
    pub fn choice<T: Copy>(&self, key: &'static str, choices: &[(&str, T)]) -> Option<T> {
        self.parsed(key, |text| choose(text, choices))
    }

    /// A map of text. Its keys keep their case, and an empty value is a value.
    pub fn text_map(&self, key: &'static str) -> TextMap {
        let entries = self.object(key).map.into_iter().flatten();
        let read = |(name, value): (&String, &Value)| {
            let text = if value.is_null() { Some(String::new()) } else { scalar_text(value) };
            if text.is_none() {
                self.problem(&format!("{key}[{}]", quoted(name)), "must be text");
            }
            Some((name.clone(), text?))
        };
        entries.filter_map(read).collect()
    }

    /// Reports every key that no getter has asked for. Call it last.
    pub fn refuse_unknown(&self) {
        let known = self.known.borrow();
        #[cfg(test)]
        self.reading.accepted.borrow_mut().extend(known.iter().map(|key| self.path_of(key)));
        for name in self.map.into_iter().flat_map(Map::keys) {
            if !known.iter().any(|key| key.eq_ignore_ascii_case(name)) {
                let cure = nearest(name, known.iter().copied())
                    .map_or_else(|| "remove it".to_owned(), |key| format!("did you mean {key}?"));
                self.problem(&shortened(name, 64), format!("unknown field; {cure}"));
            }
        }
    }
}

/// Matches `text` to one of `choices` without regard to case. The error suits [`Fields::parsed`].
pub fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        format!("is not supported; use one of {}", words.join(", "))
    })
}
