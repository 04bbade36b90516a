//! Turns a file's bytes into YAML or JSON documents, or says which line is wrong and how to fix it.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, Options, UserMessageFormatter, budget::BudgetBreach};

use super::footprint::{self, Footprint};

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
}

/// Decodes UTF-8, unless a byte-order mark says UTF-16, which Windows PowerShell writes for `kubectl get > file`.
pub fn text(bytes: &[u8]) -> Result<String, SyntaxError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text.into_owned());
    }
    let valid_part = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
    let form = if encoding == encoding_rs::UTF_8 { "UTF-8" } else { "valid UTF-16" };
    Err(SyntaxError {
        line: valid_part.split('\n').count(),
        message: format!("it is not {form}; save the file as UTF-8"),
    })
}

/// Reads the text twice, so that one which would fill the memory is refused before anything is built.
pub fn documents(text: &str) -> Result<Vec<Value>, SyntaxError> {
    // With these, the parser keeps no copy of a map's keys.
    let forgetful = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
    };
    if parse::<Footprint, Footprint>(text, forgetful)?.0 > footprint::budget(text.len()) {
        return Err(too_many_values(1));
    }
    let mut documents: Vec<Value> = parse(text, Options::default())?;
    documents.iter_mut().for_each(drop_decimal_points);
    Ok(documents)
}

fn parse<T: DeserializeOwned, All: FromIterator<T>>(text: &str, mut options: Options) -> Result<All, SyntaxError> {
    // Objects one after another, as `jq` prints them, are JSON but not YAML.
    let json: Result<All, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    json.or_else(|_| {
        // The parser's default budget would refuse a large cluster's list of Machines. Aliases have limits of their own.
        let nodes = footprint::budget(text.len()) / footprint::SCALAR;
        options.budget = serde_saphyr::budget! { max_nodes: nodes, max_events: 2 * nodes, max_documents: 100_000 };
        // A snippet could show a Secret.
        options.with_snippet = false;
        let documents = serde_saphyr::from_multiple_with_options::<T>(text, options);
        Ok(documents.map_err(|error| explain(text, &error))?.into_iter().collect())
    })
}

fn too_many_values(line: usize) -> SyntaxError {
    let message = "the file has too many values to hold in memory; remove what is no part of a pool, or split the file";
    SyntaxError { line, message: message.to_owned() }
}

/// kubectl sends `5.0` as `5`.
fn drop_decimal_points(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_decimal_points),
        Value::Object(fields) => fields.values_mut().for_each(drop_decimal_points),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().and_then(|float| float.to_string().parse::<i64>().ok()) {
                *value = whole.into();
            }
        }
        _ => {}
    }
}

fn explain(text: &str, error: &serde_saphyr::Error) -> SyntaxError {
    let line = error.location().and_then(|place| usize::try_from(place.line()).ok()).unwrap_or(1).max(1);
    if let serde_saphyr::Error::Budget { breach: BudgetBreach::Nodes { .. } | BudgetBreach::Events { .. }, .. } = error
    {
        return too_many_values(line);
    }
    // The parser reports these mistakes up to two lines late, and with a message that does not name them.
    let nearby = text.lines().zip(1..).take(line).skip(line.saturating_sub(3));
    if let Some(error) =
        nearby.filter_map(|(text, line)| Some(SyntaxError { line, message: common_mistake(text)?.into() })).last()
    {
        return error;
    }
    let said = error.render_with_formatter(&UserMessageFormatter);
    let said = said.rsplit_once(" at line ").map_or(said.as_str(), |(said, _)| said);
    let fix = match error {
        serde_saphyr::Error::DuplicateMappingKey { .. } => "remove one, or put --- between two objects",
        _ => "check the indentation, quotes and brackets here and above",
    };
    SyntaxError { line, message: format!("it is not valid YAML or JSON ({said}); {fix}") }
}

/// Recognises what is often left in a line that was copied from a web page, a chat or a Helm chart.
fn common_mistake(line: &str) -> Option<&'static str> {
    let content = line.trim_start_matches([' ', '\t']);
    let is_yaml = !content.starts_with(['"', '{', '}', '[', ']', '#']);
    let mistakes = [
        (content.starts_with("```"), "it is a Markdown fence; remove it"),
        (content.starts_with("//"), "neither YAML nor JSON has // comments; remove it"),
        (line.contains('\u{a0}'), "it has a no-break space; retype its spaces"),
        (content.contains("{{"), "it has a template's {{ }}; render the template first"),
        (is_yaml && line[..line.len() - content.len()].contains('\t'), "it is indented with a tab; use spaces"),
    ];
    mistakes.into_iter().find_map(|(applies, message)| applies.then_some(message))
}
