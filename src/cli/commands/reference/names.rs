//! Annotations, labels, taints, finalizers and tags, from the source of `api::names` and its comments.

use super::markdown::{code, prose, table};

const SOURCE: &str = include_str!("../../../core/api/names.rs");

/// One constant of the source.
struct Entry {
    heading: &'static str,
    /// The line that has its string literals.
    value: &'static str,
    about: String,
}

fn entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    let (mut heading, mut about) = ("", Vec::new());
    // An indented line is inside one of the modules.
    let mut lines = SOURCE.lines().filter_map(|line| line.strip_prefix("    "));
    while let Some(line) = lines.next() {
        if let Some(text) = line.strip_prefix("/// ") {
            about.push(text);
            continue;
        }
        let about = std::mem::take(&mut about).join(" ");
        heading = line.strip_prefix("// ").unwrap_or(heading);
        let Some((constant, _)) = line.strip_prefix("pub const ").and_then(|rest| rest.split_once(':')) else {
            continue;
        };
        if constant == "PREFIX" || constant.ends_with("_VALUE") {
            continue;
        }
        assert!(!about.is_empty(), "give {constant} in src/core/api/names.rs a doc comment, for the reference");
        let value = if line.ends_with('=') { lines.next().unwrap() } else { line };
        entries.push(Entry { heading, value, about });
    }
    entries
}

pub fn meaning_of(name: &str) -> String {
    entries().into_iter().find(|entry| entry.value.contains(&format!("{name:?}"))).unwrap().about
}

pub fn sections() -> String {
    let mut sections: Vec<(&str, Vec<[String; 2]>)> = Vec::new();
    for Entry { heading, value, about } in entries() {
        let row = [names_in(value), prose(&about)];
        match sections.iter_mut().find(|(known, _)| *known == heading) {
            Some((_, rows)) => rows.push(row),
            None => sections.push((heading, vec![row])),
        }
    }
    sections.sort_by_key(|(heading, _)| heading.ends_with("only reads"));
    let section = |(heading, rows)| format!("### {heading}\n\n{}", table(["Name", "Meaning"], rows));
    sections.into_iter().map(section).collect::<Vec<_>>().join("\n\n")
}

fn names_in(line: &str) -> String {
    let completed = |name: &str| code(&format!("{name}{}", if name.ends_with('/') { "NAME" } else { "" }));
    line.split('"').skip(1).step_by(2).map(completed).collect::<Vec<_>>().join(", ")
}
