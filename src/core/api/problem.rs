//! What is wrong with an object, field by field.

use std::fmt;

/// One fault in an admin's input. The message says what is wrong and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub field: String,
    pub message: String,
    pub kind: ProblemKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    Invalid,
    /// The field is a map, and the key or value with this text is invalid.
    InvalidEntry(String),
    /// The field refers to a Secret or ConfigMap that the reader has no permission for, so it may well be valid.
    Forbidden,
}

impl Problem {
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into(), kind: ProblemKind::Invalid }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.message)
    }
}

/// Every fault found in one object, so that an admin can fix them all in one edit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub fn add(&mut self, field: impl Into<String>, message: impl Into<String>) {
        self.0.push(Problem::new(field, message));
    }

    /// Reports a key or a value of the map at `field`. `why` continues a sentence that starts with `text`.
    pub fn add_for_entry(&mut self, field: &str, text: &str, why: &str) {
        let kind = ProblemKind::InvalidEntry(text.to_owned());
        self.0.push(Problem { kind, ..Problem::new(field, format!("{} {why}", quoted(text))) });
    }

    /// `value`, unless a problem was found while reading it.
    pub fn or_value<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }

    /// The same problems, with their fields placed below `parent`.
    pub fn below(&self, parent: &str) -> Self {
        Self(self.0.iter().map(|p| Problem { field: format!("{parent}.{}", p.field), ..p.clone() }).collect())
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Only the first few are shown, so that a status stays readable even if the input has hundreds of faults.
        const SHOWN: usize = 8;
        for (index, problem) in self.0.iter().take(SHOWN).enumerate() {
            write!(f, "{}{problem}", if index == 0 { "" } else { "; " })?;
        }
        match self.0.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

impl std::error::Error for Problems {}

/// The paths that a field's path starts with, from the shortest up to the whole of it.
pub fn parent_fields(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    // No real path is this long. The limit keeps a key that is all dots from costing the square of its length.
    let start = &path[..path.floor_char_boundary(1024)];
    let parents = start.match_indices(['.', '[']).map(|(end, _)| &path[..end]);
    parents.chain([path]).filter(|parent| !parent.is_empty())
}

/// How a problem names an annotation.
pub fn annotation_field(name: &str) -> String {
    format!("metadata.annotations[{name}]")
}

/// The known word that `given` is most likely a misspelling of.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given: String = given.chars().take(64).flat_map(char::to_lowercase).collect();
    known
        .into_iter()
        .map(|word| (strsim::jaro_winkler(&given, &word.to_lowercase()), word))
        .filter(|(similarity, _)| *similarity > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

/// An admin's text, quoted and cut to a length that suits a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", shortened(text, 80))
}

pub fn shortened(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
