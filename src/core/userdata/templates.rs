//! The template engine, and the filters that quote text for each format.

use std::fmt::Write;

use base64::{Engine, engine::general_purpose::STANDARD};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value, syntax::SyntaxConfig};

use crate::api::problem::Problem;

pub fn engine<'source>() -> Result<Environment<'source>, Error> {
    let mut engine = Environment::new();
    engine.set_syntax(SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build()?);
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    engine.set_auto_escape_callback(|_| AutoEscape::None);
    // Debug output quotes variables, and one of them is the token.
    engine.set_debug(false);
    engine.add_filter("yaml", |text: &str| yaml(text));
    engine.add_filter("toml", |text: &str| toml::Value::from(text).to_string());
    engine.add_filter("base64", |text: &str| STANDARD.encode(text));
    engine.add_filter("shell", |text: &str| {
        shell(text).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "a shell word cannot hold NUL"))
    });
    Ok(engine)
}

/// Renders one of drover's own templates.
pub fn render(source: &str, variables: Value) -> Result<String, Problem> {
    let render = || {
        let mut engine = engine()?;
        engine.add_filter("yaml_block", |text: &str| yaml_block(text));
        engine.render_str(source, variables)
    };
    render().map_err(|error: Error| Problem::new("userdata", format!("a built-in template failed: {error}")))
}

pub fn shell(text: &str) -> Option<String> {
    shlex::try_quote(text).ok().map(Into::into)
}

/// A quoted YAML scalar in plain ASCII. cloud-init reads YAML 1.1, which breaks lines at characters
/// that a YAML 1.2 or JSON writer leaves bare, and on Amazon Linux 2 it reads with Python 2.
fn yaml(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        // Writing to a String cannot fail.
        let _ = match c {
            '"' | '\\' => write!(quoted, "\\{c}"),
            '\n' => write!(quoted, "\\n"),
            ' '..='~' => write!(quoted, "{c}"),
            ..='\u{ffff}' => write!(quoted, "\\u{:04x}", u32::from(c)),
            _ => write!(quoted, "\\U{:08x}", u32::from(c)),
        };
    }
    quoted + "\""
}

/// The content of a `write_files` entry: a readable block where that keeps every byte, else quoted.
fn yaml_block(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_graphic())
        && text.strip_suffix('\n').is_some_and(|body| body.ends_with(|c: char| c.is_ascii_graphic()))
        && text.chars().all(|c| matches!(c, ' '..='~' | '\n'));
    if !is_plain {
        return yaml(text);
    }
    let indented = text.lines().flat_map(|line| [if line.is_empty() { "\n" } else { "\n    " }, line]);
    std::iter::once("|").chain(indented).collect()
}
