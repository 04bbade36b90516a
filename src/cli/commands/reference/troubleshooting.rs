//! `docs/troubleshooting.md`: `troubleshooting.md`, with a table in place of each list of reasons in double braces.

use super::markdown::{code, table};
use crate::api::reason::Reason;

const TEMPLATE: &str = include_str!("troubleshooting.md");

fn row(name: &str) -> [String; 3] {
    let documented = Reason::DOCUMENTED.iter().find(|(reason, _)| reason.as_str() == name);
    let (_, doc) = documented.unwrap_or_else(|| panic!("troubleshooting.md lists {name}, which is not a reason"));
    let (meaning, fix) = doc.split_once(" Fix: ").unwrap_or((doc, "Nothing."));
    [code(name), meaning.trim().to_owned(), fix.to_owned()]
}

fn page() -> String {
    let mut parts = TEMPLATE.split("{{");
    let mut page = parts.next().unwrap().to_owned();
    for part in parts {
        let (names, text) = part.split_once("}}").unwrap();
        page += &table(["Reason", "Meaning", "What to do"], names.split_whitespace().map(row));
        page += text;
    }
    page
}

#[test]
fn every_reason_has_a_row() {
    let page = page();
    for (reason, _) in Reason::DOCUMENTED {
        assert!(page.contains(&format!("\n| `{reason}` |")), "add {reason} to a list in troubleshooting.md");
    }
}

#[test]
fn the_shipped_troubleshooting_page_is_current() {
    super::super::generated::keep_current("docs/troubleshooting.md", &page());
}
