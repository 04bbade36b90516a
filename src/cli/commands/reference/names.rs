//! Annotations, labels, taints, finalizers and tags, from their tables in `api::names`.

use super::markdown::{code, prose, table};
use crate::api::names::{self, Name};

pub fn meaning_of(key: &str) -> &'static str {
    names::all().find(|(_, name)| name.spellings.contains(&key)).unwrap().1.about.trim()
}

pub fn sections() -> String {
    let completed = |name: &&str| code(&format!("{name}{}", if name.ends_with('/') { "NAME" } else { "" }));
    let mut sections: Vec<(&str, Vec<[String; 2]>)> = Vec::new();
    for (_, Name { heading, spellings, about }) in names::all() {
        let row = [spellings.iter().map(completed).collect::<Vec<_>>().join(", "), prose(about.trim())];
        match sections.iter_mut().find(|(known, _)| known == heading) {
            Some((_, rows)) => rows.push(row),
            None => sections.push((heading, vec![row])),
        }
    }
    sections.sort_by_key(|(heading, _)| heading.ends_with("only reads"));
    let section = |(heading, rows)| format!("### {heading}\n\n{}", table(["Name", "Meaning"], rows));
    sections.into_iter().map(section).collect::<Vec<_>>().join("\n\n")
}
