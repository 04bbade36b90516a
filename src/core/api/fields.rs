//! Reads the fields that `provider_fields` describes, by upstream's rules: keys match without regard to case,
//! and `null`, `""` and absent are the same.
//!
//! A spec is read twice. The first reading has no referenced values: it checks what is written in
//! place and lists the references. The second, just before a launch, has them and checks the rest.

use std::{cell::RefCell, collections::BTreeSet};

use serde_json::{Map, Value};

use super::{
    config_var::{ConfigVar, Reference, Referenced, Sensitive, SourceKind},
    normalise::without_nulls,
    object::StringMap,
    problem::{Problems, nearest, quoted, shortened},
    provider_fields::{
        Field, Section,
        types::{Document, Flag, List, Object, Scalar, Shape, Tags},
    },
};

/// One pass over a spec, and what it has found so far.
pub struct Reading<'a> {
    namespace: &'a str,
    referenced: Option<&'a Referenced>,
    problems: RefCell<Problems>,
    references: RefCell<BTreeSet<Reference>>,
}

impl<'a> Reading<'a> {
    /// `namespace` is that of the object. Without `referenced`, a referenced field reads as absent.
    pub fn new(namespace: &'a str, referenced: Option<&'a Referenced>) -> Self {
        Self { namespace, referenced, problems: RefCell::default(), references: RefCell::default() }
    }

    /// Starts to read `value`, a map that has the fields of `section`.
    pub fn object(&'a self, path: impl Into<String>, value: Option<&'a Value>, section: Section) -> Fields<'a> {
        let path = path.into();
        let value = value.filter(|value| !is_blank(value));
        if value.is_some_and(|value| !value.is_object()) {
            self.problems.borrow_mut().add(&path, "must be a map of fields");
        }
        Fields { reading: self, path, section, map: value.and_then(Value::as_object), known: RefCell::default() }
    }

    pub fn finish(&self) -> (Problems, BTreeSet<Reference>) {
        // Several rules may read one field, and each of them reports the same bad value.
        let (mut problems, mut seen) = (self.problems.take(), BTreeSet::new());
        problems.0.retain(|problem| seen.insert(problem.to_string()));
        (problems, self.references.take())
    }
}

/// The fields of one object. A getter reports a bad value as a problem, and then treats the field as absent.
pub struct Fields<'a> {
    reading: &'a Reading<'a>,
    path: String,
    section: Section,
    map: Option<&'a Map<String, Value>>,
    /// The keys that have been read or skipped.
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
    pub fn problem(&self, key: &str, message: impl Into<String>) {
        self.reading.problems.borrow_mut().add(self.path_of(key), message);
    }

    /// Whether the field is set, in place or by a reference that may not have been read yet.
    pub fn has<T>(&self, field: &Field<T>) -> bool {
        self.spellings(self.key_of(field)).any(|value| value.as_array().is_none_or(|items| !items.is_empty()))
    }

    /// Reports the field if it is required and absent.
    pub fn check_required<T>(&self, field: &Field<T>) {
        if let Some(advice) = field.required.filter(|_| !self.has(field)) {
            self.problem(field.name, format!("is required; {advice}"));
        }
    }

    /// The field's value, or else its default.
    pub fn get<T: Scalar>(&self, field: &Field<T>) -> Option<T::Value> {
        self.check_required(field);
        self.given(field).or_else(|| field.default_value())
    }

    pub fn flag(&self, field: &Field<Flag>) -> bool {
        self.get(field).unwrap_or(false)
    }

    /// The value that the spec gives. Unlike [`Self::get`], it applies no default and requires nothing.
    pub fn given<T: Scalar>(&self, field: &Field<T>) -> Option<T::Value> {
        self.parse(field.name, &self.var(field)?, &field.value_type)
    }

    /// The field as written, for a caller that reads the reference itself.
    pub fn var<T: Scalar>(&self, field: &Field<T>) -> Option<ConfigVar> {
        self.var_at(field.name, self.raw(self.key_of(field))?)
    }

    pub fn list(&self, field: &Field<List>) -> Vec<String> {
        let list = &field.value_type;
        let parse_item = |(name, item): (String, _)| self.parse(&name, &self.var_at(&name, item)?, &list.item);
        let mut items: Vec<_> = self.items(self.key_of(field)).filter_map(parse_item).collect();
        self.check_length(field, items.len());
        if list.drops_repeats {
            let mut seen = BTreeSet::new();
            items.retain(|item| seen.insert(item.clone()));
        }
        items
    }

    pub fn object(&self, field: &Field<Object>) -> Fields<'a> {
        self.map_at(self.key_of(field), field.value_type.0)
    }

    /// The maps in a list. A list that is too long gives none.
    pub fn objects(&self, field: &Field<List<Object>>) -> Vec<Fields<'a>> {
        let section = field.value_type.item.0;
        let read_item = |(name, item): (String, _)| self.reading.object(self.path_of(&name), Some(item), section);
        let items: Vec<_> = self.items(self.key_of(field)).map(read_item).collect();
        if self.check_length(field, items.len()) { items } else { Vec::new() }
    }

    /// Unlike a field's name, a tag's key keeps its case, and an empty value is a value.
    pub fn tags(&self, field: &Field<Tags>) -> StringMap {
        let key = self.key_of(field);
        let entries = self.map_at(key, &[]).map.into_iter().flatten();
        let read = |(name, value): (&String, &Value)| {
            let text = if value.is_null() { Some(String::new()) } else { scalar_text(value) };
            if text.is_none() {
                self.problem(&format!("{key}[{}]", quoted(name)), "must be text");
            }
            Some((name.clone(), text?))
        };
        entries.filter_map(read).collect()
    }

    pub fn document(&self, field: &Field<Document>) -> Map<String, Value> {
        self.map_at(self.key_of(field), &[]).map.map(without_nulls).unwrap_or_default()
    }

    /// Accepts fields with any value, for those that are read only if another field is set.
    pub fn skip(&self, fields: &[&Field]) {
        self.known.borrow_mut().extend(fields.iter().map(|field| self.key_of(*field)));
    }

    /// Reports every key that has been neither read nor skipped. Call it last.
    pub fn refuse_unknown(&self) {
        let mut known = self.known.borrow_mut();
        let may_be_unread = |field: &Field| field.only_on.is_some() || matches!(field.shape(), Shape::Unused);
        known.extend(self.section.iter().filter(|field| may_be_unread(field)).map(|field| field.name));
        for name in self.map.into_iter().flat_map(Map::keys) {
            if !known.iter().any(|key| key.eq_ignore_ascii_case(name)) {
                let advice = nearest(name, known.iter().copied())
                    .map_or_else(|| "remove it".to_owned(), |key| format!("did you mean {key}?"));
                self.problem(&shortened(name, 64), format!("unknown field; {advice}"));
            }
        }
    }

    fn key_of<T: ?Sized>(&self, field: &Field<T>) -> &'static str {
        let name = field.name;
        #[cfg(test)]
        assert!(self.section.iter().any(|it| it.name == name), "the table has no {}", self.path_of(name));
        name
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    /// The values of all the keys that equal `key` apart from case.
    fn spellings(&self, key: &'static str) -> impl Iterator<Item = &'a Value> + use<'a> {
        let entries = self.map.into_iter().flatten();
        entries.filter(move |(name, value)| name.eq_ignore_ascii_case(key) && !is_blank(value)).map(|(_, value)| value)
    }

    fn raw(&self, key: &'static str) -> Option<&'a Value> {
        self.known.borrow_mut().push(key);
        let mut values = self.spellings(key);
        let first = values.next()?;
        if values.any(|other| other != first) {
            self.problem(key, "is given twice in different case, with different values; keep one");
        }
        Some(first)
    }

    fn map_at(&self, key: &'static str, section: Section) -> Fields<'a> {
        self.reading.object(self.path_of(key), self.raw(key), section)
    }

    /// The items of a list that are not blank, each with the name that a problem gives it.
    fn items(&self, key: &'static str) -> impl Iterator<Item = (String, &'a Value)> + use<'a> {
        let value = self.raw(key);
        if value.is_some_and(|value| !value.is_array()) {
            self.problem(key, "must be a list");
        }
        let items = value.and_then(Value::as_array).into_iter().flatten().enumerate();
        items.filter(|(_, item)| !is_blank(item)).map(move |(index, item)| (format!("{key}[{index}]"), item))
    }

    /// Reports a list that is over its limit, and returns whether it is within it.
    fn check_length<T>(&self, field: &Field<List<T>>, length: usize) -> bool {
        let Some(limit) = field.value_type.limit.filter(|limit| length > *limit) else { return true };
        self.problem(field.name, format!("has {length} entries; keep at most {limit}"));
        false
    }

    fn var_at(&self, name: &str, value: &'a Value) -> Option<ConfigVar> {
        if let Some(text) = scalar_text(value) {
            return Some(ConfigVar::Value(Sensitive::new(text)));
        }
        if !value.is_object() {
            self.problem(name, "must be a single value, or have value, secretKeyRef or configMapKeyRef");
            return None;
        }
        let forms = self.reading.object(self.path_of(name), Some(value), &[]);
        let secret = forms.reference("secretKeyRef", SourceKind::Secret);
        let config_map = forms.reference("configMapKeyRef", SourceKind::ConfigMap);
        let in_place = forms.plain("value").map(|text| ConfigVar::Value(Sensitive::new(text)));
        forms.refuse_unknown();
        secret.or(config_map).map(ConfigVar::Reference).or(in_place)
    }

    fn reference(&self, key: &'static str, kind: SourceKind) -> Option<Reference> {
        let parts = self.map_at(key, &[]);
        let namespace = parts.plain("namespace").unwrap_or_else(|| self.reading.namespace.to_owned());
        let (name, entry) = (parts.plain("name"), parts.plain("key"));
        // Upstream's type embeds an ObjectReference, so it can write these too.
        parts.known.borrow_mut().extend(["apiVersion", "kind", "uid", "resourceVersion", "fieldPath"]);
        parts.refuse_unknown();
        // The name and the namespace become part of a request's path, so they must not be able to change that path.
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

    fn parse<T: Scalar>(&self, name: &str, var: &ConfigVar, value_type: &T) -> Option<T::Value> {
        let text = self.resolve(name, var)?;
        if value_type.is_secret() {
            return value_type.parse(&text).map_err(|why| self.problem(name, why)).ok()?;
        }
        let report = |why: String| match var {
            // An admin may paste a private key where the public one belongs, and the message must not repeat it.
            ConfigVar::Value(_) if text.contains("PRIVATE KEY") => self.problem(name, why),
            ConfigVar::Value(_) => self.problem(name, format!("{} {why}", quoted(&text))),
            ConfigVar::Reference(reference) => self.problem(name, format!("the value in {reference} {why}")),
        };
        value_type.parse(text.trim()).map_err(report).ok()?
    }
}

/// Matches `text` to one of `choices` without regard to case. An error does not repeat `text`.
pub fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        format!("is not supported; use one of {}", words.join(", "))
    })
}
