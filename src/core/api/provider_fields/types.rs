//! The types that a provider field can have, each with the function that starts its entry in the table.

use std::ops::RangeInclusive;

use super::{Field, Section};
use crate::api::fields::{choose, go_bool};

/// A field's type as plain data, for the normal form and the schema.
pub enum Shape {
    Text,
    /// Text that may be written as a number.
    Amount,
    Flag,
    Number(RangeInclusive<i32>),
    /// One of these words, in any case.
    Choice(Vec<&'static str>),
    List {
        item: Box<Shape>,
        limit: Option<usize>,
        is_ordered: bool,
    },
    Object(Section),
    /// EC2 tags, whose keys keep their case.
    Tags {
        limit: usize,
    },
    /// A map in another program's format. Its keys keep their case, and only `null` means unset.
    Document,
    /// Anything is accepted, and nothing is read.
    Unused,
}

impl Shape {
    /// The fields of a map, or of the maps in a list. Other types have none.
    pub fn inner_fields(&self) -> Section {
        match self {
            Self::Object(section) => section,
            Self::List { item, .. } => item.inner_fields(),
            _ => &[],
        }
    }
}

pub trait FieldType: Sync {
    fn shape(&self) -> Shape;
}

/// A single value, which a spec gives in place or by a reference.
pub trait Scalar: FieldType {
    type Value;

    /// `Ok(None)` means that the text stands for an unset field. An error continues a sentence that starts with the
    /// value ("is not a ...; use ..."), so it must not repeat the value.
    fn parse(&self, text: &str) -> Result<Option<Self::Value>, String>;

    /// A secret is parsed exactly as given, and no error shows it. Other text is trimmed first.
    fn is_secret(&self) -> bool {
        false
    }
}

type Parser<T> = fn(&str) -> Result<T, String>;

/// The parser for text that needs no check.
pub(super) fn any_text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

pub struct Text<T = String> {
    parse: Parser<T>,
    is_secret: bool,
    is_amount: bool,
    choices: Option<fn() -> Vec<&'static str>>,
}

pub(super) const fn text<T>(name: &'static str, parse: Parser<T>) -> Field<Text<T>> {
    Field::new(name, Text { parse, is_secret: false, is_amount: false, choices: None })
}

/// Text that may hold a password or a key.
pub(super) const fn secret<T>(name: &'static str, parse: Parser<T>) -> Field<Text<T>> {
    Field::new(name, Text { parse, is_secret: true, is_amount: false, choices: None })
}

impl<T> Field<Text<T>> {
    pub(super) const fn or_number(mut self) -> Self {
        self.value_type.is_amount = true;
        self
    }

    /// Names the words that the parser accepts, for a choice whose words are listed outside the table.
    pub(super) const fn one_of(mut self, choices: fn() -> Vec<&'static str>) -> Self {
        self.value_type.choices = Some(choices);
        self
    }
}

impl<T> FieldType for Text<T> {
    fn shape(&self) -> Shape {
        self.choices
            .map_or(if self.is_amount { Shape::Amount } else { Shape::Text }, |choices| Shape::Choice(choices()))
    }
}

impl<T> Scalar for Text<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Result<Option<T>, String> {
        (self.parse)(text).map(Some)
    }

    fn is_secret(&self) -> bool {
        self.is_secret
    }
}

pub struct Flag;

/// A boolean. It is false unless the entry gives another default.
pub(super) const fn flag(name: &'static str) -> Field<Flag> {
    Field::new(name, Flag)
}

impl FieldType for Flag {
    fn shape(&self) -> Shape {
        Shape::Flag
    }
}

impl Scalar for Flag {
    type Value = bool;

    fn parse(&self, text: &str) -> Result<Option<bool>, String> {
        go_bool(text).map(Some).ok_or_else(|| "is not a boolean; use true or false".to_owned())
    }
}

pub struct Number(RangeInclusive<i32>);

/// A whole number. Go writes 0 for an unset one, so 0 reads as unset unless `range` has it.
pub(super) const fn number(name: &'static str, range: RangeInclusive<i32>) -> Field<Number> {
    Field::new(name, Number(range))
}

impl Field<Number> {
    /// The same field with a narrower range, for one whose bounds depend on another field.
    pub fn within(&self, range: RangeInclusive<i32>) -> Self {
        Self { value_type: Number(range), ..*self }
    }
}

impl FieldType for Number {
    fn shape(&self) -> Shape {
        Shape::Number(self.0.clone())
    }
}

impl Scalar for Number {
    type Value = i32;

    fn parse(&self, text: &str) -> Result<Option<i32>, String> {
        match text.parse() {
            Ok(number) if self.0.contains(&number) => Ok(Some(number)),
            Ok(0) => Ok(None),
            _ => Err(format!("must be a whole number from {} to {}", self.0.start(), self.0.end())),
        }
    }
}

pub struct Choice<T: 'static>(&'static [(&'static str, T)]);

/// One of a fixed set of words, each with the value that it stands for.
pub(super) const fn choice<T>(name: &'static str, choices: &'static [(&'static str, T)]) -> Field<Choice<T>> {
    Field::new(name, Choice(choices))
}

impl<T: Sync> FieldType for Choice<T> {
    fn shape(&self) -> Shape {
        Shape::Choice(self.0.iter().map(|(word, _)| *word).collect())
    }
}

impl<T: Copy + Sync> Scalar for Choice<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Result<Option<T>, String> {
        choose(text, self.0).map(Some)
    }
}

/// Another name for `original`, with the same type. The normal form treats the two as unrelated fields. So moving a
/// value from one to the other replaces the nodes, and overriding the alias with the original's default does not.
pub(super) const fn alias<T>(name: &'static str, mut original: Field<T>) -> Field<T> {
    (original.name, original.default, original.compared_as) = (name, None, None);
    original
}

pub struct List<T = Text> {
    pub item: T,
    pub limit: Option<usize>,
    pub drops_repeats: bool,
    is_ordered: bool,
}

impl Field<Text> {
    /// Makes the field a list, whose items are read as the field would have been.
    pub(super) const fn list(self) -> Field<List> {
        Field::new(self.name, List { item: self.value_type, limit: None, drops_repeats: false, is_ordered: true })
    }
}

impl Field<Object> {
    pub(super) const fn list(self) -> Field<List<Object>> {
        Field::new(self.name, List { item: self.value_type, limit: None, drops_repeats: false, is_ordered: true })
    }
}

impl<T> Field<List<T>> {
    pub(super) const fn at_most(mut self, limit: usize) -> Self {
        self.value_type.limit = Some(limit);
        self
    }
}

impl Field<List> {
    pub(super) const fn distinct(mut self) -> Self {
        self.value_type.drops_repeats = true;
        self
    }

    /// Reordering the list replaces no node.
    pub(super) const fn unordered(mut self) -> Self {
        self.value_type.is_ordered = false;
        self
    }
}

impl<T: FieldType> FieldType for List<T> {
    fn shape(&self) -> Shape {
        Shape::List { item: Box::new(self.item.shape()), limit: self.limit, is_ordered: self.is_ordered }
    }
}

pub struct Object(pub Section);

/// A map that has the fields of `section`.
pub(super) const fn object(name: &'static str, section: Section) -> Field<Object> {
    Field::new(name, Object(section))
}

impl FieldType for Object {
    fn shape(&self) -> Shape {
        Shape::Object(self.0)
    }
}

pub struct Tags {
    pub limit: usize,
}

pub(super) const fn tags(name: &'static str, limit: usize) -> Field<Tags> {
    Field::new(name, Tags { limit })
}

impl FieldType for Tags {
    fn shape(&self) -> Shape {
        Shape::Tags { limit: self.limit }
    }
}

pub struct Document;

pub(super) const fn document(name: &'static str) -> Field<Document> {
    Field::new(name, Document)
}

impl FieldType for Document {
    fn shape(&self) -> Shape {
        Shape::Document
    }
}

pub struct Unused;

/// A field of upstream's that drover accepts and does not read.
pub(super) const fn unused(name: &'static str) -> Field<Unused> {
    Field::new(name, Unused)
}

impl FieldType for Unused {
    fn shape(&self) -> Shape {
        Shape::Unused
    }
}
