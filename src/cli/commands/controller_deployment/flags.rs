//! Reads and edits a container's command-line flags, in Go's spelling or clap's.

pub struct Flag {
    pub name: String,
    /// It is `"true"` for a flag that has no value.
    pub value: String,
    /// The words that it was written as, such as `-a 1` or `--a=1`.
    words: Vec<String>,
}

/// Reads flags with one dash or two. Words before the first flag are left out.
pub fn parse<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<Flag> {
    let mut flags: Vec<Flag> = Vec::new();
    for word in words {
        if word.starts_with('-') {
            let flag = word.trim_start_matches('-');
            let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
            flags.push(Flag { name: name.to_owned(), value: value.to_owned(), words: vec![word.to_owned()] });
        } else if let Some(flag) = flags.last_mut() {
            word.clone_into(&mut flag.value);
            flag.words.push(word.to_owned());
        }
    }
    flags
}

/// The namespaces of `--watch-namespace`, or `None` if that flag is not among these.
pub fn watched_namespaces(flags: &[Flag]) -> Option<Vec<String>> {
    let values: Vec<_> =
        flags.iter().filter(|flag| flag.name == "watch-namespace").map(|flag| flag.value.as_str()).collect();
    (!values.is_empty()).then(|| distinct_names(values.into_iter().flat_map(|value| value.split(','))))
}

/// Sorts the names, and drops repeats and the empty name.
pub fn distinct_names<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let names: std::collections::BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// `arguments`, with each flag of `words` in the place of those with its name, or else at the end.
pub fn replace(arguments: &[String], words: &[String]) -> Vec<String> {
    let present = parse(arguments.iter().map(String::as_str));
    let given = parse(words.iter().map(String::as_str));
    let mut result: Vec<_> = arguments.iter().take_while(|word| !word.starts_with('-')).cloned().collect();
    let mut placed = Vec::new();
    for name in present.iter().chain(&given).map(|flag| &flag.name) {
        if !placed.contains(&name) {
            let source = if given.iter().any(|flag| flag.name == *name) { &given } else { &present };
            result.extend(source.iter().filter(|flag| flag.name == *name).flat_map(|flag| flag.words.clone()));
            placed.push(name);
        }
    }
    result
}
