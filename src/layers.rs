//! Checks the rules of `docs/architecture.md` about which folder may use what, by reading the source.

use std::{
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A folder may use the folders after it in this list. The simulation is test code and may use anything.
const LAYERS: [&str; 9] = ["simulation", "commands", "controller", "kube", "aws", "process", "plan", "userdata", "api"];
const PURE_LAYERS: [&str; 3] = ["plan", "userdata", "api"];

fn rank(folder: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| *layer == folder)
}

struct SourceFile {
    path: PathBuf,
    layer: String,
    /// How many `super::` lead from this file's module to the crate's root.
    depth: usize,
    tokens: Vec<String>,
}

impl SourceFile {
    fn new(path: &Path, source: &str) -> Self {
        let mut module: Vec<_> = path.with_extension("").iter().skip(1).map(|it| it.display().to_string()).collect();
        module.pop_if(|name| name == "mod");
        Self {
            path: path.to_owned(),
            layer: module[0].clone(),
            depth: module.len(),
            tokens: tokens(source.parse().unwrap()),
        }
    }

    fn has(&self, sequence: &[&str]) -> bool {
        self.tokens.windows(sequence.len()).any(|window| window == sequence)
    }

    /// The layers that it names from the crate's root, as in `crate::{a::b, c}` or `super::super::a`.
    fn used_layers(&self) -> Vec<&str> {
        let by_super = ["super", "::"].repeat(self.depth);
        let mut names = Vec::new();
        for root in [&["crate", "::"][..], &by_super] {
            let starts = self.tokens.windows(root.len()).enumerate().filter(|(_, window)| *window == root);
            names.extend(starts.flat_map(|(index, _)| first_segments(&self.tokens[index + root.len()..])));
        }
        names.retain(|name| rank(name).is_some());
        names
    }
}

/// The first segment of the path that starts here, or of each path in a `{...}` group.
fn first_segments(tokens: &[String]) -> Vec<&str> {
    let (mut segments, mut nesting) = (Vec::new(), 0);
    for (index, token) in tokens.iter().enumerate() {
        match token.as_str() {
            "{" => nesting += 1,
            "}" => nesting -= 1,
            name if index == 0 || (nesting == 1 && ["{", ","].contains(&&*tokens[index - 1])) => segments.push(name),
            _ => {}
        }
        if nesting == 0 {
            break;
        }
    }
    segments
}

/// The words and punctuation of Rust source, without its comments and literals.
fn tokens(stream: TokenStream) -> Vec<String> {
    let mut flat: Vec<String> = Vec::new();
    for tree in stream {
        match tree {
            TokenTree::Literal(_) => {}
            TokenTree::Group(group) => {
                let [open, close] = if group.delimiter() == Delimiter::Brace { ["{", "}"] } else { ["(", ")"] };
                flat.extend([vec![open.to_owned()], tokens(group.stream()), vec![close.to_owned()]].concat());
            }
            TokenTree::Punct(punct) if punct.as_char() == ':' && flat.pop_if(|last| last == ":").is_some() => {
                flat.push("::".to_owned());
            }
            other => flat.push(other.to_string()),
        }
    }
    flat
}

/// Every Rust file in the folders of `src`.
fn source_files() -> Vec<SourceFile> {
    let entries = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut pending: Vec<_> = entries(Path::new("src")).filter(|path| path.is_dir()).collect();
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(entries(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(SourceFile::new(&path, &fs::read_to_string(&path).unwrap()));
        }
    }
    files
}

fn files_where(matches: impl Fn(&SourceFile) -> bool) -> Vec<PathBuf> {
    source_files().into_iter().filter(matches).map(|file| file.path).collect()
}

#[test]
fn imports_are_found_in_every_spelling_and_not_in_text() {
    let source = r#"
        // crate::commands
        use crate::{api::{a, controller}, plan};
        fn f() { let _ = ('"', "\" crate::commands"); crate::aws::g(super::super::process::now(), super::kube); }
    "#;
    assert_eq!(SourceFile::new(Path::new("src/api/x.rs"), source).used_layers(), ["api", "plan", "aws", "process"]);
}

#[test]
fn imports_point_down_the_list_of_layers() {
    for file in source_files() {
        let own = rank(&file.layer).unwrap_or_else(|| panic!("add src/{} to the list of layers", file.layer));
        for used in file.used_layers() {
            assert!(rank(used) >= Some(own), "{} must not use crate::{used}", file.path.display());
        }
    }
}

#[test]
fn only_the_aws_folder_imports_the_sdk() {
    let is_sdk = |token: &String| {
        ["aws_sdk_", "aws_smithy_", "aws_config", "aws_credential_types"].iter().any(|name| token.starts_with(name))
    };
    let is_allowed = |file: &SourceFile| ["aws", "simulation"].contains(&file.layer.as_str());
    assert_eq!(files_where(|file| !is_allowed(file) && file.tokens.iter().any(is_sdk)), [] as [PathBuf; 0]);
}

/// The crate gets no more releases, so it must stay easy to replace.
#[test]
fn only_one_file_imports_backoff() {
    let importers = files_where(|file| file.has(&["use", "backoff", "::"]));
    assert_eq!(importers.len(), 1, "{importers:?}");
}

#[test]
fn decisions_have_no_client_no_async_no_clock_and_no_randomness() {
    let clients = ["Client", "Api", "kube_runtime"];
    let concurrency = ["async", "await", "tokio", "futures"];
    let clocks = ["Instant", "SystemTime"];
    let randomness = ["rand", "getrandom", "RandomState"];
    for file in source_files().iter().filter(|file| PURE_LAYERS.contains(&file.layer.as_str())) {
        for word in [&clients[..], &concurrency, &clocks, &randomness].concat() {
            assert!(!file.has(&[word]), "{} must not use `{word}`", file.path.display());
        }
        assert!(!file.has(&["::", "now", "("]), "{} must take the time as an argument", file.path.display());
    }
}
